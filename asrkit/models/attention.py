"""Self-attention with relative positions (Dai et al. 2019)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """Return [positions, width]: sines and cosines of geometrically spaced frequencies."""
    frequencies = torch.exp(torch.arange(0, width, 2, device=positions.device) * (-math.log(10000.0) / width))
    angles = positions[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[:, :width]


class RelativeSelfAttention(nn.Module):
    """score(i, j) = [(qᵢ + u)·kⱼ + (qᵢ + v)·r(i − j)] / √d, with u and v learnt."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.position = nn.Linear(width, width, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(width))
        self.position_bias = nn.Parameter(torch.zeros(width))

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(2, [self.heads, -1]).transpose(1, 2)

    def forward(self, x: Tensor, distances: Tensor, valid: Tensor) -> Tensor:
        """`distances` is [2·frames, width], and encodes i − j from frames − 1 down to −frames."""
        frames = x.shape[1]
        query = self.query(x)
        positional = self._by_head(
            (query + self.position_bias.to(query.dtype)) * (x.shape[2] // self.heads) ** -0.5
        )
        by_distance = positional @ self._by_head(self.position(distances)[None]).transpose(2, 3)
        # Row i needs the columns from frames − 1 − i on. Rows read one element shorter start just there.
        shifted = by_distance.flatten(2)[:, :, frames - 1 : 2 * frames * frames - 1]
        bias = shifted.unflatten(2, [frames, 2 * frames - 1])[:, :, :, :frames]
        attended = F.scaled_dot_product_attention(
            self._by_head(query + self.content_bias.to(query.dtype)),
            self._by_head(self.key(x)),
            self._by_head(self.value(x)),
            attn_mask=bias.masked_fill(~valid[:, None, None, :], -1e4),
        )
        return self.out(attended.transpose(1, 2).flatten(2))
