"""Convolutions over time and frequency that never make cuDNN plan for a shape that will not come again.

cuDNN makes a plan for each shape, which takes milliseconds for a dense convolution and 0.65 s for a depthwise one.
Training on a GPU has few shapes. Decoding has a new one for nearly every batch.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def compute_dtype(x: Tensor) -> torch.dtype:
    """Return the type in which a matrix product of `x` is computed: autocast's if that is on, or its own."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def image_conv(
    image: Tensor, weight: Tensor, bias: Tensor, stride: list[int], padding: list[int], training: bool
) -> Tensor:
    """Return the convolution of [batch, channels, frames, bins] with dense filters."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a condition that stands alone)
        if image.is_cuda and not training:
            dtype = compute_dtype(image)
            image, weight, bias = [part.to(dtype).contiguous() for part in (image, weight, bias)]
            return torch.ops.aten.thnn_conv2d(image, weight, weight.shape[2:], bias, stride, padding)
    return F.conv2d(image, weight, bias, stride, padding)


class ImageConv(nn.Conv2d):
    """torch's `Conv2d` with a bias and no dilation, and either dense or depthwise."""

    def forward(self, image: Tensor) -> Tensor:
        bias = self.bias
        assert bias is not None
        if self.groups == 1:
            padding: list[int] = list(self.padding)  # type: ignore[arg-type]
            return image_conv(image, self.weight, bias, list(self.stride), padding, self.training)
        # torch hands a depthwise convolution to cuDNN only if the channels come last in memory.
        return self._conv_forward(image.contiguous() if image.is_cuda else image, self.weight, bias)
