"""Convolutions over time and frequency that work at the encoder's own frame rate, which makes them cheap.

Their filters are shared along the frequency axis, so what is learnt from one voice carries over to a higher one.
"""

import torch
from torch import Tensor, nn

from asrkit.models.layers.cpu_kernels import as_array, on_cpu
from asrkit.models.layers.image_conv import image_conv
from asrkit.models.layers.subsampling import stack_frames

_FRAMES = 3
REACH = 3
"""The three convolutions together see this many frames to each side."""


class _HalvingConv(nn.Module):
    """Maps [batch, frames, bins, channels] to half the bins. The filters are a matrix's rows, as Muon needs."""

    def __init__(self, before: int, channels: int, bins: int) -> None:
        super().__init__()
        self.filters = nn.Linear(_FRAMES * bins * before, channels)
        self.shape = [channels, _FRAMES, bins, before]
        self.padding = [_FRAMES // 2, bins // 2]

    def forward(self, x: Tensor) -> Tensor:
        weight = self.filters.weight.view(self.shape).permute(0, 3, 1, 2)
        image = x.permute(0, 3, 1, 2)  # [batch, channels, frames, bins], with the channels last in memory
        out = image_conv(image, weight, self.filters.bias, [1, 2], self.padding, self.training)
        return out.relu_().permute(0, 2, 3, 1)


class SpectralEmbedding(nn.Module):
    """The first convolution, whose input channels are the frames that were stacked."""

    def __init__(self, stacked: int, num_features: int, channels: int) -> None:
        super().__init__()
        self.stacked = stacked
        self.num_features = num_features
        self.conv = _HalvingConv(stacked, channels, 5)

    def convolve(self, x: Tensor) -> Tensor:
        """Return [batch, frames, bins / 2, channels] for stacked frames, [batch, frames, stacked · bins]."""
        image = x.view(x.shape[0], x.shape[1], self.stacked, self.num_features)
        return self.conv(image.transpose(2, 3).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        return self.convolve(x)


class SpectralLayers(nn.Module):
    """Two more convolutions, the last with twice the channels, and a projection to [batch, frames, width]."""

    def __init__(self, num_features: int, channels: int, width: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(_HalvingConv(channels, each, 3) for each in (channels, 2 * channels))
        self.project = nn.Linear(2 * channels * ((num_features + 7) // 8), width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """Return [batch, frames, width] for [batch, frames, bins / 2, channels] and its `frame_mask`."""
        for conv in self.convs:
            x = conv(self._zero_padding(x, mask))
        return self.project(x.flatten(2))

    def _zero_padding(self, x: Tensor, mask: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a condition that stands alone)
            if self.training and on_cpu(x):
                # Only the padding is written. The ReLU that made `x` passes no gradient where it finds a zero.
                as_array(x)[as_array(mask[:, :, 0] == 0)] = 0
                return x
        return x * mask[:, :, :, None]


class SpectralSubsampling(SpectralEmbedding):
    """The first convolution as a front end, which stacks the frames itself. `SpectralLayers` must follow it."""

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Return [batch, frames / stacked, bins / 2, channels] and its lengths."""
        stacked, lengths = stack_frames(features, lengths, self.stacked)
        return self.convolve(stacked), lengths
