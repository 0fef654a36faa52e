"""A convolution over time with one filter a channel.

oneDNN 3.12, which torch 2.14 uses on CPUs, never finishes generating the code of some such convolutions. It gives
all vector registers to the sums and has none left for the filter. That takes all of these: half precision on a CPU
with AVX-512, no dilation, at least 15 taps, at least 31 frames, and a slice of the channels that fits one vector.
Those convolutions are computed in float32, where the fault does not arise.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from asrkit.core.errors import AsrkitError
from asrkit.core.kernels import inline, kernel
from asrkit.fsa.cpu.simd import LANES, fma, load, store
from asrkit.models.layers.chunks import Chunks, windows, with_past
from asrkit.models.layers.cpu_kernels import as_array, count_pieces, on_cpu, run_by_rows
from asrkit.models.layers.dropout import is_compiling_for_gpu
from asrkit.models.layers.image_conv import compute_dtype


def check_odd(kernel_size: int) -> None:
    if kernel_size % 2 == 0:
        raise AsrkitError(f"kernel_size must be odd, not {kernel_size}.")


def _conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    """Return torch's convolution of `x`, [batch, frames, channels], with `weight`, [channels, 1, taps]."""
    padding = weight.shape[2] // 2 * dilation
    if x.is_cuda:  # with the channels last, torch would choose cuDNN, which plans for 0.65 s for each shape
        channels_first = x.transpose(1, 2).contiguous()
        return F.conv1d(channels_first, weight, bias, [1], [padding], [dilation], weight.shape[0]).transpose(
            1, 2
        )
    # As a channels-last image of height 1, the input needs no transposing copy in either direction.
    image = x.unsqueeze(1).permute(0, 3, 1, 2)
    out = F.conv2d(
        image,
        weight.unsqueeze(2),
        bias,
        stride=[1, 1],
        padding=[0, padding],
        dilation=[1, dilation],
        groups=weight.shape[0],
    )
    return out.permute(0, 2, 3, 1).squeeze(1)


def _has_narrow_slice(batch: int, channels: int) -> bool:
    """Return whether oneDNN may work on a slice of 16 channels or fewer, which is one vector.

    It slices the channels only if the batch does not divide among the threads. The slices then have 64 channels,
    and the last has the rest; or, if the threads are a multiple of the vectors, they may have one vector each.
    """
    if channels <= 16:
        return True
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # the graph will run on other batches too
        return True
    threads = torch.get_num_threads()
    if batch % threads == 0:
        return False
    vectors = math.ceil(channels / 16)
    return vectors % 4 == 1 or threads % vectors == 0


def _is_long_on_cpu(x: Tensor, weight: Tensor, dilation: int) -> bool:
    """Return whether this is of the kind of convolution that can hang, if it runs in half precision."""
    return x.is_cpu and x.dtype != torch.float64 and dilation == 1 and weight.shape[2] >= 15


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    """Return `_conv2d`, computed in float32 where half precision could hang."""
    if not _is_long_on_cpu(x, weight, dilation):
        return _conv2d(x, weight, bias, dilation)
    dtype = compute_dtype(x)
    if dtype == torch.float32 or not _has_narrow_slice(x.shape[0], weight.shape[0]):
        return _conv2d(x, weight, bias, dilation)
    with torch.autocast("cpu", enabled=False):
        wide_bias = None if bias is None else bias.float()
        return _conv2d(x.float(), weight.float(), wide_bias, dilation).to(dtype)


def _convolve_in_script(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    """Return `_convolve` in TorchScript, which can neither count the threads nor leave autocast."""
    if not _is_long_on_cpu(x, weight, dilation):
        return _conv2d(x, weight, bias, dilation)
    number = weight[0, :, :1]
    dtype = torch.mm(number, number).dtype  # autocast's, if that is on
    if dtype == torch.float32:
        return _conv2d(x, weight, bias, dilation)
    taps = weight.shape[2]
    padded = F.pad(x.float(), [0, 0, taps // 2, taps // 2])
    filters = weight[:, 0].float().t().contiguous()
    out = torch.zeros_like(x, dtype=torch.float32)
    for k in range(taps):
        out.addcmul_(padded.narrow(1, k, x.shape[1]), filters[k])
    if bias is not None:
        out += bias
    return out.to(dtype)


def _convolve_in_triton(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    from asrkit.models.layers.triton_depthwise import depthwise_conv

    assert bias is not None
    y = depthwise_conv(x.to(compute_dtype(x)), weight[:, 0].t().float(), dilation)
    return (y + bias).to(y.dtype)


@inline
def _taps_within(t: int, first: int, end: int, taps: int, dilation: int) -> tuple[int, int]:
    """Return the range of the taps of frame `t` that fall on the frames from `first` to before `end`."""
    half = taps // 2
    return max(0, half - (t - first) // dilation), min(taps, half + 1 + (end - 1 - t) // dilation)


@kernel
def _filter_frames(
    _: int, x: Any, out: Any, filters: Any, bias: Any, dilation: int, chunk: int, transposed: bool
) -> None:
    """Write out[b, t] = bias + Σ over k of filters[k] · x[b, t + (k − half) · dilation].

    The sum stops at the end of t's chunk. If `transposed`, it starts at the chunk's start instead.
    """
    batch, frames, channels = x.shape
    taps = len(filters)
    step = dilation * channels
    for b in range(batch):
        for t in range(frames):
            start = t - t % chunk
            first, end = (start, frames) if transposed else (0, min(frames, start + chunk))
            first_tap, end_tap = _taps_within(t, first, end, taps, dilation)
            at = (b * frames + t) * channels
            for c in range(0, channels, LANES):
                total = load(bias, c)
                for k in range(first_tap, end_tap):
                    total = fma(
                        load(x, at + c + (k - taps // 2) * step), load(filters, k * channels + c), total
                    )
                store(out, at + c, total)


@kernel
def _correlate(piece: int, x: Any, upstream: Any, sums: Any, dilation: int, chunk: int) -> None:
    """Add the gradients of the filters, and after them that of the bias, to sums[piece], [taps + 1, channels]."""
    batch, frames, channels = x.shape
    own = sums[piece]
    taps = len(own) - 1
    step = dilation * channels
    for b in range(batch):
        for t in range(frames):
            first_tap, end_tap = _taps_within(t, 0, min(frames, t - t % chunk + chunk), taps, dilation)
            at = (b * frames + t) * channels
            for c in range(0, channels, LANES):
                given = load(upstream, at + c)
                store(own, taps * channels + c, given + load(own, taps * channels + c))
                for k in range(first_tap, end_tap):
                    frame = load(x, at + c + (k - taps // 2) * step)
                    store(own, k * channels + c, fma(given, frame, load(own, k * channels + c)))


class _CpuConvolution(torch.autograd.Function):
    """The convolution in training, where oneDNN's gradient of the filter takes twenty times its forward pass.

    `filters` is [taps, channels], and the channels fill whole vectors. No frame sees beyond its `chunk`.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, filters: Tensor, bias: Tensor, dilation: int, chunk: int) -> Tensor:
        x, filters = x.contiguous(), filters.contiguous()
        ctx.sizes = dilation, chunk
        ctx.save_for_backward(x, filters)
        out = torch.empty_like(x)
        run_by_rows(_filter_frames, [x, out], as_array(filters), as_array(bias), *ctx.sizes, False)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        x, filters = ctx.saved_tensors
        upstream = upstream.contiguous()
        x_grad = torch.empty_like(x)
        no_bias = as_array(torch.zeros_like(filters[0]))
        run_by_rows(_filter_frames, [upstream, x_grad], as_array(filters.flip(0)), no_bias, *ctx.sizes, True)
        sums = torch.zeros(count_pieces(x), len(filters) + 1, x.shape[2], dtype=torch.float32)
        run_by_rows(_correlate, [x, upstream], sums.numpy(), *ctx.sizes)
        return x_grad, sums[:, :-1].sum(0), sums[:, -1].sum(0), None, None


def _convolve_in_numba(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, chunk: int) -> Tensor:
    assert bias is not None
    channels = len(weight)
    parts = [x.to(compute_dtype(x)), weight[:, 0].T, bias]
    if x.shape[2] != channels:  # the kernels check no offset
        raise ValueError(f"the convolution has {channels} channels, and its input {x.shape[2]}")
    if channels % LANES:
        padded = [F.pad(part, [0, -channels % LANES]) for part in parts]
        return _CpuConvolution.apply(*padded, dilation, chunk)[:, :, :channels]
    return _CpuConvolution.apply(*parts, dilation, chunk)


class DepthwiseConv(nn.Module):
    """Maps [batch, frames, channels] to the same shape. The kernel's size is odd, and padding must be zero."""

    def __init__(self, channels: int, kernel_size: int, dilation: int = 1) -> None:
        super().__init__()
        self.dilation = dilation
        self.reach = kernel_size // 2 * dilation
        self.conv = nn.Conv1d(channels, channels, kernel_size, groups=channels)

    def forward(self, x: Tensor, chunks: Chunks | None = None) -> Tensor:
        """With `chunks`, what lies beyond a frame's chunk counts as zero (Li et al. 2023)."""
        reach = self.reach
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a condition that stands alone)
            if self.training and on_cpu(x) and not (chunks and chunks.past):
                if chunks:  # only for the state
                    with_past(x[:, -reach:], reach, chunks)
                size = chunks.size if chunks else x.shape[1]
                return _convolve_in_numba(x, self.conv.weight, self.conv.bias, self.dilation, size)
        if chunks is None:
            return self._filter(x)
        spaced = F.pad(windows(x, reach, chunks), [0, 0, 0, reach])
        filtered = self._filter(spaced.flatten(1, 2)).reshape(spaced.shape)
        return filtered[:, :, reach : reach + chunks.size].flatten(1, 2)[:, : x.shape[1]]

    def _filter(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return _convolve_in_script(x, self.conv.weight, self.conv.bias, self.dilation)
        if is_compiling_for_gpu(x):
            return _convolve_in_triton(x, self.conv.weight, self.conv.bias, self.dilation)
        return _convolve(x, self.conv.weight, self.conv.bias, self.dilation)
