# mypy: disable-error-code="no-untyped-def"
"""The depthwise convolution of compiled blocks on a GPU, with the channels last and no plan for each shape.

y[t, c] = Σ over k of filters[k, c] · x[t + (k − taps // 2) · dilation, c], summed in float32
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_FRAMES = 128
_CHANNELS = 32
"""With `_FRAMES`, the tile of one program. Of six shapes, it was the fastest on an H100."""


@triton.jit
def _tile(frames, channels, FRAMES: tl.constexpr, CHANNELS: tl.constexpr):
    """Return this program's frames as a column, its channels as a row, and their offsets in the batch."""
    t = tl.program_id(1) * FRAMES + tl.arange(0, FRAMES)[:, None]
    c = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return t, c, (tl.program_id(0).to(tl.int64) * frames + t) * channels + c


@triton.jit
def _load_shifted(x, t, c, shift, frames, channels):
    inside = (t + shift >= 0) & (t + shift < frames) & (c < channels)
    return tl.load(x + shift * channels, inside, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["frames"])
def convolve_kernel(
    x, filters, y, frames, channels,
    TAPS: tl.constexpr, DILATION: tl.constexpr, FRAMES: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    t, c, at = _tile(frames, channels, FRAMES, CHANNELS)
    total = tl.zeros([FRAMES, CHANNELS], tl.float32)
    for k in range(TAPS):
        shifted = _load_shifted(x + at, t, c, (k - TAPS // 2) * DILATION, frames, channels)
        total += shifted * tl.load(filters + k * channels + c, c < channels, 0.0)
    tl.store(y + at, total, (t < frames) & (c < channels))


@triton.jit(do_not_specialize=["frames"])
def correlate_kernel(
    x, upstream, sums, frames, channels,
    TAPS: tl.constexpr, DILATION: tl.constexpr, FRAMES: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    t, c, at = _tile(frames, channels, FRAMES, CHANNELS)
    gradient = _load_shifted(upstream + at, t, c, 0, frames, channels)
    sums += (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * TAPS * channels
    for k in range(TAPS):
        shifted = _load_shifted(x + at, t, c, (k - TAPS // 2) * DILATION, frames, channels)
        tl.store(sums + k * channels + c, tl.sum(shifted * gradient, 0)[None, :], c < channels)


def _grid(x: Tensor) -> tuple[int, int, int]:
    return len(x), triton.cdiv(x.shape[1], _FRAMES), triton.cdiv(x.shape[2], _CHANNELS)


@torch.library.custom_op("asrkit::depthwise_conv", mutates_args=())
def depthwise_conv(x: Tensor, filters: Tensor, dilation: int) -> Tensor:
    """Return y for `x`, [batch, frames, channels], in its type. `filters` is [taps, channels] in float32."""
    y = x.new_empty(x.shape)
    convolve_kernel[_grid(x)](
        x.contiguous(), filters.contiguous(), y, *x.shape[1:], len(filters), dilation, _FRAMES, _CHANNELS
    )
    return y


@torch.library.custom_op("asrkit::depthwise_filter_gradient", mutates_args=())
def _filter_gradient(x: Tensor, upstream: Tensor, taps: int, dilation: int) -> Tensor:
    """Return [taps, channels] in float32. Each tile of frames has a sum of its own, so the order of adding is fixed."""
    grid = _grid(x)
    sums = x.new_empty((grid[0] * grid[1], taps, x.shape[2]), dtype=torch.float32)
    correlate_kernel[grid](
        x.contiguous(), upstream.contiguous(), sums, *x.shape[1:], taps, dilation, _FRAMES, _CHANNELS
    )
    return sums.sum(0)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    x, filters, ctx.dilation = inputs
    ctx.save_for_backward(x, filters)


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
    x, filters = ctx.saved_tensors
    x_grad = depthwise_conv(upstream, filters.flip(0), ctx.dilation)
    return x_grad, _filter_gradient(x, upstream, filters.shape[0], ctx.dilation), None


depthwise_conv.register_autograd(_backward, setup_context=_save)
depthwise_conv.register_fake(lambda x, *_: x.new_empty(x.shape))
_filter_gradient.register_fake(lambda x, _, taps, __: x.new_empty((taps, x.shape[2]), dtype=torch.float32))
