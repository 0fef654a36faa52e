"""The Zipformer's block and its small parts (Yao et al. 2023).

Every part returns the dtype of its input. Under autocast, float32 weights and operations would otherwise turn the
widest tensors to float32, and the next layer would cast them back.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.models.layers.attention import apply_rotary, attention_weights, by_head, projections
from asrkit.models.layers.chunks import Chunks, as_keys
from asrkit.models.layers.depthwise import DepthwiseConv
from asrkit.models.layers.dropout import Dropout

_RESIDUAL_INIT = 0.1
_SWOOSH_L_INIT = 3.0
"""SwooshL bends near 4, which the usual initial weights would not reach."""


def _softplus(x: Tensor) -> Tensor:
    if not torch.jit.is_scripting():
        with torch.autocast(x.device.type, enabled=False):
            return F.softplus(x)
    return F.softplus(x)


def swoosh_r(x: Tensor) -> Tensor:
    return _softplus(x - 1).sub(x, alpha=0.08) - 0.313261687


def swoosh_l(x: Tensor) -> Tensor:
    return _softplus(x - 4).sub(x, alpha=0.08) - 0.035


def _linear(before: int, after: int, factor: float) -> nn.Linear:
    """Return a layer whose initial weights are `factor` times the usual ones."""
    layer = nn.Linear(before, after)
    with torch.no_grad():
        layer.weight.mul_(factor)
        layer.bias.mul_(factor)
    return layer


class BiasNorm(nn.Module):
    """x / RMS(x − bias) · exp(log_scale), which unlike layer norm can keep some information about a frame's norm."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(width))
        self.log_scale = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(
            x - self.bias.to(x.dtype), 2, [2], keepdim=True, dtype=self.bias.dtype
        )
        factor = torch.rsqrt(length.square() / x.shape[2] + 1e-8) * self.log_scale.exp()
        return x * factor.to(x.dtype)


class Bypass(nn.Module):
    """Each channel takes a learnt share of a module's output, and the rest from its input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.share = nn.Parameter(torch.full([width], 0.5))

    def forward(self, before: Tensor, after: Tensor) -> Tensor:
        return before + (after - before) * self.share.to(before.dtype)


class _FeedForward(nn.Module):
    def __init__(self, width: int, inner: int, dropout: float) -> None:
        super().__init__()
        self.expand = _linear(width, inner, _SWOOSH_L_INIT)
        self.dropout = Dropout(dropout)
        self.project = _linear(inner, width, _RESIDUAL_INIT)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(self.dropout(swoosh_l(self.expand(x))))


class _AttentionWeights(nn.Module):
    def __init__(self, width: int, heads: int, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.query = nn.Linear(width, heads * head_dim)
        self.key = nn.Linear(width, heads * head_dim)

    def forward(self, x: Tensor, rotary: Tensor, bias: Tensor, chunks: Chunks | None) -> Tensor:
        """Return [batch, heads, frames, keys]."""
        query, key = projections(x, [self.query.weight, self.key.weight], [self.query.bias, self.key.bias])
        query = apply_rotary(query, rotary if chunks is None else rotary[:, chunks.left :], self.head_dim)
        return attention_weights(query, apply_rotary(as_keys(key, chunks), rotary, self.head_dim), bias)


class _SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int, head_dim: int) -> None:
        super().__init__()
        self.heads = heads
        self.value = nn.Linear(width, heads * head_dim)
        self.out = _linear(heads * head_dim, width, _RESIDUAL_INIT)

    def forward(self, x: Tensor, weights: Tensor, chunks: Chunks | None) -> Tensor:
        values = by_head(as_keys(self.value(x), chunks), self.heads)
        return self.out((weights @ values).transpose(1, 2).flatten(2))


class _NonlinearAttention(nn.Module):
    """out(a ⊙ attention(tanh(b) ⊙ c)), with the first head's weights."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inner = max(1, 3 * width // 4)
        self.expand = nn.Linear(width, 3 * inner)
        self.out = _linear(inner, width, _RESIDUAL_INIT)

    def forward(self, x: Tensor, weights: Tensor, chunks: Chunks | None) -> Tensor:
        a, b, c = self.expand(x).chunk(3, 2)
        return self.out(a * (weights[:, 0] @ as_keys(b.tanh() * c, chunks)))


class _Convolution(nn.Module):
    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.expand = nn.Linear(width, 2 * width)
        self.conv = DepthwiseConv(width, kernel_size)
        self.project = _linear(width, width, _RESIDUAL_INIT)

    def forward(self, x: Tensor, valid: Tensor, chunks: Chunks | None) -> Tensor:
        return self.project(swoosh_r(self.conv(F.glu(self.expand(x)) * valid[:, :, None], chunks)))


class ZipformerBlock(nn.Module):
    """About two Conformer blocks, whose three attention modules share one set of weights."""

    def __init__(
        self,
        width: int,
        inner: int,
        heads: int,
        query_dim: int,
        value_dim: int,
        kernel_size: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.weights = _AttentionWeights(width, heads, query_dim)
        self.first_feed_forward = _FeedForward(width, max(1, 3 * inner // 4), dropout)
        self.nonlinear_attention = _NonlinearAttention(width)
        self.first_attention = _SelfAttention(width, heads, value_dim)
        self.first_convolution = _Convolution(width, kernel_size)
        self.second_feed_forward = _FeedForward(width, inner, dropout)
        self.middle_bypass = Bypass(width)
        self.second_attention = _SelfAttention(width, heads, value_dim)
        self.second_convolution = _Convolution(width, kernel_size)
        self.third_feed_forward = _FeedForward(width, 5 * inner // 4, dropout)
        self.norm = BiasNorm(width)
        self.bypass = Bypass(width)

    def forward(
        self, before: Tensor, rotary: Tensor, valid: Tensor, bias: Tensor, chunks: Chunks | None
    ) -> Tensor:
        """Return [batch, frames, width]. `rotary` is `rotations` of the keys, and `bias` is their `key_bias`."""
        weights = self.weights(before, rotary, bias, chunks)
        x = before + self.first_feed_forward(before)
        x = x + self.nonlinear_attention(x, weights, chunks)
        x = x + self.first_attention(x, weights, chunks)
        x = x + self.first_convolution(x, valid, chunks)
        x = x + self.second_feed_forward(x)
        x = self.middle_bypass(before, x)
        x = x + self.second_attention(x, weights, chunks)
        x = x + self.second_convolution(x, valid, chunks)
        x = x + self.third_feed_forward(x)
        return self.bypass(before, self.norm(x))
