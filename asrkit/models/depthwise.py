"""A convolution over time with one filter a channel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from asrkit.core.errors import AsrkitError
from asrkit.core.kernels import kernel
from asrkit.core.threads import for_each


def check_odd(kernel_size: int) -> None:
    if kernel_size % 2 == 0:
        raise AsrkitError(f"kernel_size must be odd, not {kernel_size}.")


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    # As a channels-last image of height 1, the input needs no transposing copy in either direction.
    image = x.unsqueeze(1).permute(0, 3, 1, 2)
    out = F.conv2d(
        image,
        weight.unsqueeze(2),
        bias,
        [1, 1],
        [0, weight.shape[2] // 2 * dilation],
        [1, dilation],
        weight.shape[0],
    )
    return out.permute(0, 2, 3, 1).squeeze(1)


@kernel
def _correlate(x: Any, upstream: Any, out: Any, dilation: int) -> None:
    """Add Σ over t of upstream[t, c] · x[t + (k − half) · dilation, c] to out[k, c]."""
    frames, half = len(x), len(out) // 2
    for t in range(frames):
        for k in range(max(0, half - t // dilation), min(len(out), half + 1 + (frames - 1 - t) // dilation)):
            total, left, right = out[k], upstream[t], x[t + (k - half) * dilation]
            for c in range(len(total)):
                total[c] += left[c] * right[c]


class _CpuConvolution(torch.autograd.Function):
    """oneDNN's gradient of a depthwise filter takes twenty times as long as the convolution itself."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, dilation: int) -> Tensor:
        out, ctx.dilation = _convolve(x, weight, bias, dilation), dilation
        ctx.save_for_backward(x, weight)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        wide_x, wide_upstream = (values.detach().float().contiguous() for values in (x, upstream))
        sums = wide_x.new_zeros(len(x), weight.shape[2], weight.shape[0])
        arrays = (wide_x.numpy(), wide_upstream.numpy(), sums.numpy())
        for_each(lambda row: _correlate(*(array[row] for array in arrays), ctx.dilation), range(len(x)))
        x_grad = _convolve(upstream.contiguous(), weight.flip(2).to(upstream.dtype), None, ctx.dilation)
        return x_grad, sums.sum(0).T.contiguous()[:, None], wide_upstream.sum((0, 1)), None


class DepthwiseConv(nn.Module):
    """Maps [batch, frames, channels] to the same shape. The kernel's size is odd, and padding must be zero."""

    def __init__(self, channels: int, kernel_size: int, dilation: int = 1) -> None:
        super().__init__()
        self.dilation = dilation
        self.conv = nn.Conv1d(channels, channels, kernel_size, groups=channels)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a condition that stands alone)
            if self.training and x.is_cpu and x.dtype != torch.float64 and not torch.compiler.is_compiling():
                return _CpuConvolution.apply(x, self.conv.weight, self.conv.bias, self.dilation)
        return _convolve(x, self.conv.weight, self.conv.bias, self.dilation)
