"""Multi-head attention, plain and with rotary or relative positions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.models.layers.attention_cpu import attend_on_cpu
from asrkit.models.layers.chunks import Chunks, as_keys
from asrkit.models.layers.cpu_kernels import on_cpu


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """Return [positions, width]: sines and cosines of geometrically spaced frequencies."""
    frequencies = torch.exp(torch.arange(0, width, 2, device=positions.device) * (-math.log(10000.0) / width))
    angles = positions[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[:, :width]


def by_head(x: Tensor, heads: int) -> Tensor:
    """Return [batch, heads, frames, head_dim] for [batch, frames, width]."""
    return x.reshape(x.shape[0], x.shape[1], heads, -1).transpose(1, 2)


def pool_frames(x: Tensor, valid: Tensor, stride: int) -> Tensor:
    """Return [batch, ceil(frames / stride), width]: the mean of every `stride` frames, with padding as zero."""
    if stride == 1:
        return x
    groups = (x.shape[1] - 1) // stride + 1
    padded = F.pad(x * valid[:, :, None], [0, 0, 0, groups * stride - x.shape[1]])
    return padded.reshape(x.shape[0], groups, stride, x.shape[2]).mean(2)


def residual_stream(x: Tensor) -> Tensor:
    """Return `x` in the type in which a stack of blocks adds to it.

    On a GPU that is float32: autocast computes each layer norm in it anyway, so half precision would only add casts
    and rounding. A CPU normalises in half precision, and is slow to add tensors of two types.
    """
    return x.float() if x.is_cuda and x.element_size() == 2 else x


def repeat_frames(x: Tensor, stride: int, frames: int) -> Tensor:
    """Return [batch, frames, width], with each frame of `x` repeated `stride` times."""
    if stride == 1:
        return x
    return x[:, :, None].expand(-1, -1, stride, -1).flatten(1, 2)[:, :frames]


def key_bias(visible: Tensor, like: Tensor) -> Tensor:
    """Return the additive attention mask: 0 where a key is `visible`, and −10,000 elsewhere."""
    return torch.where(visible, 0.0, -1e4).to(like.dtype)


def projections(x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> list[Tensor]:
    """Return several linear maps of `x`, all of one size, from one matrix product.

    The weights stay apart, since Muon makes each matrix's update orthogonal by itself.
    """
    return list(F.linear(x, torch.cat(weights), torch.cat(biases)).chunk(len(weights), 2))


class _MultiHead(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.head_dim = width // heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def query_key_value(self, x: Tensor) -> list[Tensor]:
        """Return the query, the key and the value, each [batch, frames, width]."""
        weights = [self.query.weight, self.key.weight, self.value.weight]
        return projections(x, weights, [self.query.bias, self.key.bias, self.value.bias])


class Attention(_MultiHead):
    def forward(self, x: Tensor, source: Tensor, valid: Tensor | None) -> Tensor:
        """Return [batch, frames, width]: attention with queries from `x`, and keys and values from `source`.

        `valid`, [batch, source frames], masks the keys; without it, the attention is causal. A `source` of one row
        serves all rows of `x`.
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
    """Return [2, frames, 1, head_dim]: the cosines and signed sines of the rotary position embedding."""
    waves = sinusoids(torch.arange(frames, device=like.device), head_dim // 2 * 2)
    unpaired = torch.ones_like(waves[:, : head_dim % 2])  # an odd last channel stays as it is
    sines = waves[:, 0::2]
    cosines = waves[:, 1::2]
    factors = torch.stack(
        [torch.cat([cosines, cosines, unpaired], 1), torch.cat([-sines, sines, 0 * unpaired], 1)]
    )
    return factors[:, :, None].to(like.dtype)


def apply_rotary(x: Tensor, rotary: Tensor, head_dim: int) -> Tensor:
    """Return [batch, heads, frames, head_dim], in which channels c and c + head_dim / 2 are rotated as a pair."""
    x = x.reshape(x.shape[0], x.shape[1], -1, head_dim)
    parts = list(x.split([head_dim // 2] * 2 + [1] * (head_dim % 2), 3))
    swapped = torch.cat([parts[1], parts[0]] + parts[2:], 3)  # noqa: RUF005 (TorchScript has no starred lists)
    return (x * rotary[0].to(x.dtype) + swapped * rotary[1].to(x.dtype)).transpose(1, 2)


def attention_weights(query: Tensor, key: Tensor, bias: Tensor) -> Tensor:
    """Return [batch, heads, frames, keys], in the type of the scores. `bias` is from `key_bias`."""
    scores = (query * query.shape[3] ** -0.5) @ key.transpose(2, 3)
    return (scores + bias.to(scores.dtype)).softmax(3, dtype=scores.dtype)


class PlainSelfAttention(_MultiHead):
    """Takes the arguments of `RotarySelfAttention`, and needs no positions."""

    def forward(self, x: Tensor, rotary: Tensor, bias: Tensor) -> Tensor:
        query, key, value = [by_head(each, self.heads) for each in self.query_key_value(x)]
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=bias)
        return self.out(attended.transpose(1, 2).flatten(2))


class RotarySelfAttention(_MultiHead):
    """score(i, j) = R(i) qᵢ · R(j) kⱼ / √d, where R(t) rotates pairs of channels by angles that grow with t.

    The score depends on i − j alone (Su et al. 2021), yet there is no [frames, frames] bias to compute and
    keep, so the fused attention kernels apply.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads)
        self.longest_unfused = 1000
        """In frames. Up to here, training on a CPU keeps the attention weights, which is faster and takes memory."""

    def forward(self, x: Tensor, rotary: Tensor, bias: Tensor, chunks: Chunks | None = None) -> Tensor:
        """Return [batch, frames, width]. `rotary` is `rotations` of the keys, and `bias` is their `key_bias`."""
        query, key, value = self.query_key_value(x)
        query = apply_rotary(query, rotary if chunks is None else rotary[:, chunks.left :], self.head_dim)
        key = apply_rotary(as_keys(key, chunks), rotary, self.head_dim)
        value = by_head(as_keys(value, chunks), self.heads)
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a condition that stands alone)
            if self.training and on_cpu(query) and x.shape[1] <= self.longest_unfused:
                attended = attend_on_cpu(query * self.head_dim**-0.5, key, value, bias)
                return self.out(attended.transpose(1, 2).flatten(2))
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=bias)
        return self.out(attended.transpose(1, 2).flatten(2))


class RelativeSelfAttention(_MultiHead):
    """score(i, j) = (qᵢ/√d + u)·kⱼ + (qᵢ/√d + v)·r(i − j), with u and v learnt (Dai et al. 2019).

    With `scale_scores`, as in ESPnet, the whole score is divided by √d in place of the query.
    """

    def __init__(self, width: int, heads: int, scale_scores: bool) -> None:
        super().__init__(width, heads)
        self.scale = self.head_dim**-0.5
        self.bias_scale = self.scale if scale_scores else 1.0
        self.position = nn.Linear(width, width, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(width))
        self.position_bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, distances: Tensor, bias: Tensor, chunks: Chunks | None = None) -> Tensor:
        """Return [batch, frames, width].

        `distances` is [2 · frames, width], and encodes i − j from frames − 1 down to −frames.
        """
        assert chunks is None, "only rotary attention streams"
        frames = x.shape[1]
        query, key, value = self.query_key_value(x)
        query = query * self.scale
        position_query = by_head(query + self.bias_scale * self.position_bias.to(query.dtype), self.heads)
        position_key = by_head(self.position(distances)[None], self.heads)
        query = by_head(query + self.bias_scale * self.content_bias.to(query.dtype), self.heads)
        key, value = by_head(key, self.heads), by_head(value, self.heads)
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a condition that stands alone)
            if self.training and on_cpu(query):
                attended = attend_on_cpu(query, key, value, bias, (position_query, position_key))
                return self.out(attended.transpose(1, 2).flatten(2))
        by_distance = position_query @ position_key.transpose(2, 3)  # [batch, heads, frames, 2 · frames]
        # Row i needs the columns from frames − 1 − i on. Rows read one element shorter start just there.
        shifted = by_distance.flatten(2)[:, :, frames - 1 : 2 * frames * frames - 1]
        by_position = shifted.reshape(x.shape[0], self.heads, frames, 2 * frames - 1)[:, :, :, :frames]
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=by_position + bias, scale=1.0)
        return self.out(attended.transpose(1, 2).flatten(2))
