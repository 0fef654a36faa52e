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
from asrkit.core.kernels import for_each, kernel
from asrkit.models.layers.chunks import Chunks, windows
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


@kernel
def _correlate(x: Any, upstream: Any, out: Any, dilation: int) -> None:
    """Add Σ over t of upstream[t, c] · x[t + (k − half) · dilation, c] to out[k, c]."""
    frames = len(x)
    taps = len(out)
    half = taps // 2
    for t in range(frames):
        first_tap = max(0, half - t // dilation)
        end_tap = min(taps, half + 1 + (frames - 1 - t) // dilation)
        for k in range(first_tap, end_tap):
            total = out[k]
            gradient = upstream[t]
            frame = x[t + (k - half) * dilation]
            for c in range(len(total)):
                total[c] += gradient[c] * frame[c]


def _weight_gradient(x: Tensor, upstream: Tensor, taps: int, dilation: int) -> Tensor:
    """Return the filters' gradient, [channels, 1, taps], from two float32 tensors of [batch, frames, channels]."""
    batch, _, channels = x.shape
    sums = x.new_zeros(batch, taps, channels)
    x_rows = x.numpy()
    upstream_rows = upstream.numpy()
    sum_rows = sums.numpy()
    for_each(lambda row: _correlate(x_rows[row], upstream_rows[row], sum_rows[row], dilation), range(batch))
    return sums.sum(0).T.contiguous()[:, None]


class _CpuConvolution(torch.autograd.Function):
    """The convolution with a faster gradient: oneDNN's, of the filter, takes twenty times the convolution's time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, dilation: int) -> Tensor:
        ctx.dilation = dilation
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight, bias, dilation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        wide_x = x.detach().float().contiguous()
        wide_upstream = upstream.detach().float().contiguous()
        weight_grad = _weight_gradient(wide_x, wide_upstream, weight.shape[2], ctx.dilation)
        bias_grad = wide_upstream.sum((0, 1))
        x_grad = _convolve(upstream.contiguous(), weight.flip(2).to(upstream.dtype), None, ctx.dilation)
        return x_grad, weight_grad, bias_grad, None


class DepthwiseConv(nn.Module):
    """Maps [batch, frames, channels] to the same shape. The kernel's size is odd, and padding must be zero."""

    def __init__(self, channels: int, kernel_size: int, dilation: int = 1) -> None:
        super().__init__()
        self.dilation = dilation
        self.reach = kernel_size // 2 * dilation
        self.conv = nn.Conv1d(channels, channels, kernel_size, groups=channels)

    def forward(self, x: Tensor, chunks: Chunks | None = None) -> Tensor:
        """With `chunks`, what lies beyond a frame's chunk counts as zero (Li et al. 2023)."""
        if chunks is None:
            return self._filter(x)
        reach = self.reach
        spaced = F.pad(windows(x, reach, chunks), [0, 0, 0, reach])
        filtered = self._filter(spaced.flatten(1, 2)).reshape(spaced.shape)
        return filtered[:, :, reach : reach + chunks.size].flatten(1, 2)[:, : x.shape[1]]

    def _filter(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return _convolve_in_script(x, self.conv.weight, self.conv.bias, self.dilation)
        if is_compiling_for_gpu(x):
            return _convolve_in_triton(x, self.conv.weight, self.conv.bias, self.dilation)
        if self.training and x.is_cpu and x.dtype != torch.float64 and not torch.compiler.is_compiling():
            return _CpuConvolution.apply(x, self.conv.weight, self.conv.bias, self.dilation)
        return _convolve(x, self.conv.weight, self.conv.bias, self.dilation)
