"""What the open models' encoders share: a front end, a stack of layers, and new layers that raise the frame rate."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.machine import faster_in_bfloat16
from asrkit.models.encoders.convnet import ConvNetConfig
from asrkit.models.layers.masking import frame_mask, hidden_spans, strided_lengths, valid_frames

_MASKED_INPUT_FRAMES = 10
"""About the length of a masked span."""


class Upsampler(nn.Module):
    """Maps each frame to `factor` narrower ones, and runs a small convnet over those."""

    def __init__(self, input_width: int, factor: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.factor = factor
        self.split = nn.Linear(input_width, factor * width)
        config = ConvNetConfig(
            width, layers, 2 * width, 7, subsampling=1, dropout=dropout, spectral_channels=0
        )
        self.convnet = config.build(width)

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return [batch, factor · frames, width] and its lengths, for [batch, frames, input width] and theirs."""
        x = F.layer_norm(x, [self.split.in_features])  # an inner layer's output may have any scale
        x = self.split(x).reshape(x.shape[0], -1, self.split.out_features // self.factor).float()
        lengths = lengths * self.factor
        return self.convnet(x * frame_mask(lengths, x), lengths)


class OpenEncoder(nn.Module):
    """A subclass has its library's modules under their names there, and writes the first three methods."""

    takes_waveform = False
    upsampler: Upsampler | None

    def __init__(self, width: int, stride: int, mask_share: float) -> None:
        """The layers' frames have `width` values, and are `stride` input frames apart."""
        super().__init__()
        self.width = self.output_dim = width
        self.stride = self.subsampling = stride
        self.upsampler = None
        self.skipped_layers = 0
        """If it is not 0, `forward` takes the output of this many layers in place of features."""
        self._mask_share = mask_share

    def pretrained_layers(self) -> Sequence[nn.Module]:
        raise NotImplementedError

    def embed(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Return the first layer's input, [batch, ⌈input frames / stride⌉, width]."""
        raise NotImplementedError

    def run_layers(self, layers: Sequence[nn.Module], x: Tensor, valid: Tensor) -> Tensor:
        """Run some consecutive layers on [batch, frames, width]. `valid` is [batch, frames], and false for padding."""
        raise NotImplementedError

    def final_norm(self) -> nn.Module:
        """Return the module that follows the last layer."""
        return nn.Identity()

    def linear_layers(self, layer: nn.Module) -> dict[str, nn.Linear]:
        """Return, by name, the linear maps of one of the layers that can take a low-rank adapter."""
        return {name: each for name, each in layer.named_modules() if isinstance(each, nn.Linear)}

    def add_upsampler(self, factor: int, width: int, layers: int, dropout: float) -> None:
        self.upsampler = Upsampler(self.width, factor, width, layers, dropout)
        self.output_dim = width
        self.subsampling = self.stride // factor

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return strided_lengths(lengths, self.stride) * (self.stride // self.subsampling)

    def mask_spans(self, x: Tensor) -> Tensor:
        """In training, zero random spans of the frames of [batch, frames, width]."""
        if not (self.training and self._mask_share):
            return x
        return x * (1 - hidden_spans(x, self._mask_share, _MASKED_INPUT_FRAMES // self.stride | 1))

    def encode_layers(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the last layer's output, [batch, frames, width], and its lengths."""
        if self.skipped_layers:
            x = self.mask_spans(features)
        else:
            x = self.embed(features, lengths)
            lengths = strided_lengths(lengths, self.stride)
        layers = list(self.pretrained_layers())[self.skipped_layers :]
        return self.run_layers(layers, x, valid_frames(lengths, x)), lengths

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return [batch, frames, output_dim] and its lengths, for [batch, input frames, size] and theirs."""
        x, lengths = self.encode_layers(features, lengths)
        x = self.final_norm()(x)
        return (x, lengths) if self.upsampler is None else self.upsampler(x, lengths)

    def quicken(self, device: torch.device) -> torch.dtype:
        """Move to `device` for inference only, in the form that is quickest there. Return the type for autocast."""
        self.eval().requires_grad_(False).to(device)
        return torch.bfloat16 if device.type == "cpu" and faster_in_bfloat16() else torch.float32
