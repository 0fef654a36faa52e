"""Multi-head attention, plain and with rotary or relative positions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.models.layers.chunks import Chunks, as_keys, visible_keys


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """Return [positions, width]: sines and cosines of geometrically spaced frequencies."""
    frequencies = torch.exp(torch.arange(0, width, 2, device=positions.device) * (-math.log(10000.0) / width))
    angles = positions[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[:, :width]


def by_head(x: Tensor, heads: int) -> Tensor:
    """Return [batch, heads, frames, head_dim] for [batch, frames, width]."""
    return x.reshape(x.shape[0], x.shape[1], heads, -1).transpose(1, 2)


def pooled(x: Tensor, valid: Tensor, stride: int) -> Tensor:
    """Return [batch, ceil(frames / stride), width]: the mean of every `stride` frames, with padding as zero."""
    if stride == 1:
        return x
    groups = (x.shape[1] - 1) // stride + 1
    padded = F.pad(x * valid[:, :, None], [0, 0, 0, groups * stride - x.shape[1]])
    return padded.reshape(x.shape[0], groups, stride, x.shape[2]).mean(2)


def unpooled(x: Tensor, stride: int, frames: int) -> Tensor:
    """Return [batch, frames, width], in which each frame of `x` stands `stride` times."""
    if stride == 1:
        return x
    return x[:, :, None].expand(-1, -1, stride, -1).flatten(1, 2)[:, :frames]


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, source: Tensor, valid: Tensor | None) -> Tensor:
        return self.attend(x, source, valid)

    def attend(self, x: Tensor, source: Tensor, valid: Tensor | None) -> Tensor:
        """Return [batch, frames, width]: what each frame of `x` finds in `source`.

        It sees the `valid` frames, [batch, source frames], or without `valid` those up to its own. A `source`
        of one row serves all rows of `x`.
        """
        attended = F.scaled_dot_product_attention(
            by_head(self.query(x), self.heads),
            by_head(self.key(source), self.heads).expand(x.shape[0], -1, -1, -1),
            by_head(self.value(source), self.heads).expand(x.shape[0], -1, -1, -1),
            attn_mask=None if valid is None else valid[:, None, None, :],
            is_causal=valid is None,
        )
        return self.out(attended.transpose(1, 2).flatten(2))


def rotations(frames: int, head_dim: int, like: Tensor) -> Tensor:
    """Return [2, frames, 1, head_dim]: the two factors with which `rotated` turns each frame."""
    waves = sinusoids(torch.arange(frames, device=like.device), head_dim // 2 * 2)
    unpaired = torch.ones_like(waves[:, : head_dim % 2])  # an odd last channel stays as it is
    sines = waves[:, 0::2]
    cosines = waves[:, 1::2]
    factors = torch.stack(
        [torch.cat([cosines, cosines, unpaired], 1), torch.cat([-sines, sines, 0 * unpaired], 1)]
    )
    return factors[:, :, None].to(like.dtype)


def rotated(x: Tensor, turns: Tensor, heads: int) -> Tensor:
    """Return [batch, heads, frames, head_dim], in which channels c and c + head_dim / 2 have turned as a pair."""
    x = x.reshape(x.shape[0], x.shape[1], heads, -1)
    half = x.shape[3] // 2
    swapped = torch.cat([x[..., half : 2 * half], x[..., :half], x[..., 2 * half :]], 3)
    return (x * turns[0].to(x.dtype) + swapped * turns[1].to(x.dtype)).transpose(1, 2)


def unfused_attention(query: Tensor, key: Tensor, value: Tensor, allowed: Tensor) -> Tensor:
    """Return [batch, heads, frames, head_dim]. `allowed` says whether the query of a row sees the key of a column.

    On few frames, the gradient of the CPU's fused kernel takes two or three times as long.
    """
    scores = (query * query.shape[3] ** -0.5) @ key.transpose(2, 3)
    return scores.masked_fill(~allowed, -1e4).softmax(3) @ value


class RotarySelfAttention(nn.Module):
    """score(i, j) = R(i) qᵢ · R(j) kⱼ / √d, where R(t) turns pairs of channels by angles that grow with t.

    The score depends on i − j alone (Su et al. 2021), yet there is no [frames, frames] bias to compute and
    keep, so the fused attention kernels apply.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.longest_unfused = 400  # frames
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, turns: Tensor, valid: Tensor, chunks: Chunks | None = None) -> Tensor:
        """Return [batch, frames, width]. `turns` is `rotations` of the keys, and `valid` is [batch, frames]."""
        query = rotated(self.query(x), turns if chunks is None else turns[:, chunks.left :], self.heads)
        key = rotated(as_keys(self.key(x), chunks), turns, self.heads)
        value = by_head(as_keys(self.value(x), chunks), self.heads)
        allowed = visible_keys(valid, chunks)
        if self.training and x.is_cpu and x.shape[1] <= self.longest_unfused:
            attended = unfused_attention(query, key, value, allowed)
        else:
            attended = F.scaled_dot_product_attention(query, key, value, attn_mask=allowed)
        return self.out(attended.transpose(1, 2).flatten(2))


class RelativeSelfAttention(nn.Module):
    """score(i, j) = (qᵢ/√d + u)·kⱼ + (qᵢ/√d + v)·r(i − j), with u and v learnt (Dai et al. 2019).

    With `scale_scores`, as in ESPnet, the whole score is divided by √d in place of the query.
    """

    def __init__(self, width: int, heads: int, scale_scores: bool) -> None:
        super().__init__()
        self.heads = heads
        self.scale = (width // heads) ** -0.5
        self.bias_scale = self.scale if scale_scores else 1.0
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        self.position = nn.Linear(width, width, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(width))
        self.position_bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, distances: Tensor, valid: Tensor, chunks: Chunks | None = None) -> Tensor:
        """Return [batch, frames, width].

        `distances` is [2 · frames, width], and encodes i − j from frames − 1 down to −frames.
        """
        assert chunks is None, "only rotary attention streams"
        frames = x.shape[1]
        query = self.query(x) * self.scale
        position_query = by_head(query + self.bias_scale * self.position_bias.to(query.dtype), self.heads)
        position_key = by_head(self.position(distances)[None], self.heads)
        by_distance = position_query @ position_key.transpose(2, 3)  # [batch, heads, frames, 2 · frames]
        # Row i needs the columns from frames − 1 − i on. Rows read one element shorter start just there.
        shifted = by_distance.flatten(2)[:, :, frames - 1 : 2 * frames * frames - 1]
        bias = shifted.reshape(x.shape[0], self.heads, frames, 2 * frames - 1)[:, :, :, :frames]
        attended = F.scaled_dot_product_attention(
            by_head(query + self.bias_scale * self.content_bias.to(query.dtype), self.heads),
            by_head(self.key(x), self.heads),
            by_head(self.value(x), self.heads),
            attn_mask=bias.masked_fill(~valid[:, None, None, :], -1e4),
            scale=1.0,
        )
        return self.out(attended.transpose(1, 2).flatten(2))
