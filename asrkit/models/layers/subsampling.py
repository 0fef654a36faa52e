"""Front ends: from features to fewer, wider frames."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.models.layers.image_conv import ImageConv
from asrkit.models.layers.masking import frame_mask, strided_lengths
from asrkit.models.layers.subsampling_cpu import two_convolutions


def stack_frames(features: Tensor, lengths: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """Return [batch, frames / stride, stride · bins], with every `stride` frames side by side, and its lengths."""
    frames = (features.shape[1] - 1) // stride + 1  # in this form torch.compile can see that it is positive
    padded = F.pad(features, [0, 0, 0, frames * stride - features.shape[1]])
    stacked = padded.reshape(features.shape[0], frames, stride * features.shape[2])
    return stacked, strided_lengths(lengths, stride)


def _masked_image(image: Tensor, lengths: Tensor) -> Tensor:
    """Return [batch, channels, frames, bins] with the padding zeroed, for [batch, frames, bins, channels]."""
    return (image * frame_mask(lengths, image)[:, :, :, None]).permute(0, 3, 1, 2)


class ConvSubsampling(nn.Module):
    """Two padded 3×3 convolutions of stride 2."""

    def __init__(self, num_features: int, width: int, channels: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            ImageConv(before, channels, 3, stride=2, padding=1) for before in (1, channels)
        )
        self.project = nn.Linear(channels * ((num_features + 3) // 4), width)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return [batch, frames, width] and its lengths, for [batch, input frames, bins] and theirs."""
        if not torch.jit.is_scripting():  # TorchScript skips only a condition that stands alone
            eager_on_cpu = features.is_cpu and not torch.compiler.is_compiling()
            if self.training and eager_on_cpu and not features.requires_grad:
                x = two_convolutions(features, lengths, *self.convs)  # type: ignore[arg-type]
                return self.project(x.flatten(2)), strided_lengths(lengths, 4)
        x = features.unsqueeze(3)
        for conv in self.convs:
            x = F.relu(conv(_masked_image(x, lengths))).permute(0, 2, 3, 1)
            lengths = strided_lengths(lengths, 2)
        return self.project(x.flatten(2)), lengths


class _VggBlock(nn.Module):
    def __init__(self, before: int, channels: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(ImageConv(each, channels, 3, padding=1) for each in (before, channels))

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        for conv in self.convs:
            x = torch.relu(conv(_masked_image(x, lengths))).permute(0, 2, 3, 1)
        # After a ReLU, zeroed padding never wins a maximum.
        return F.max_pool2d(_masked_image(x, lengths), [2, 2], ceil_mode=True).permute(0, 2, 3, 1)


class VggSubsampling(nn.Module):
    """Two blocks of two 3×3 convolutions and a 2×2 maximum, the first with half the channels (Wang et al. 2020)."""

    def __init__(self, num_features: int, width: int, channels: int) -> None:
        super().__init__()
        half = (channels + 1) // 2
        self.blocks = nn.ModuleList([_VggBlock(1, half), _VggBlock(half, channels)])
        self.project = nn.Linear(channels * ((num_features + 3) // 4), width)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return [batch, frames, width] and its lengths, for [batch, input frames, bins] and theirs."""
        x = features.unsqueeze(3)
        for block in self.blocks:
            x = block(x, lengths)
            lengths = strided_lengths(lengths, 2)
        return self.project(x.flatten(2)), lengths
