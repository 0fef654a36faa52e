"""Convolutions over time that mix channels. Both zero the padding first, and give ceil(frames / stride) frames."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.models.layers.depthwise import DepthwiseConv


class TimeConv(nn.Module):
    """A full convolution, as a linear map of shifted copies: one matrix product, and a matrix that Muon can take."""

    def __init__(self, before: int, after: int, kernel_size: int, stride: int = 1, dilation: int = 1) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.stride = stride
        self.dilation = dilation
        self.linear = nn.Linear(before * kernel_size, after)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """Return [batch, frames / stride, after] for [batch, frames, before] and its `frame_mask`."""
        reach = self.kernel_size // 2 * self.dilation
        padded = F.pad(x * mask.to(x.dtype), [0, 0, reach, reach])
        shifted = [
            padded.narrow(1, k * self.dilation, x.shape[1])[:, :: self.stride]
            for k in range(self.kernel_size)
        ]
        return self.linear(torch.cat(shifted, 2))


class SeparableConv(nn.Module):
    """A filter for each channel, a linear map across channels, and a norm. `stride` drops frames between the two."""

    def __init__(self, before: int, after: int, kernel_size: int, stride: int = 1, dilation: int = 1) -> None:
        super().__init__()
        self.stride = stride
        self.depthwise = DepthwiseConv(before, kernel_size, dilation)
        self.pointwise = nn.Linear(before, after)
        self.norm = nn.LayerNorm(after)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """Return [batch, frames / stride, after] for [batch, frames, before] and its `frame_mask`."""
        filtered = self.depthwise(x * mask.to(x.dtype))
        return self.norm(self.pointwise(filtered[:, :: self.stride]))
