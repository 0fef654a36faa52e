"""The ContextNet encoder (Han et al. 2020), with layer norm in place of its batch norm."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.models.layers.dropout import Dropout
from asrkit.models.layers.masking import frame_mask, strided_lengths
from asrkit.models.layers.spectral import SpectralLayers, SpectralSubsampling
from asrkit.models.layers.time_conv import SeparableConv

_STAGES = ((256, 2), (256, 4), (256, 0), (512, 8), (512, 0))
"""Each stage's channels, and the total subsampling after a stride at its end; 0 if it has no stride."""
_KERNEL_SIZE = 5


@dataclass(frozen=True)
class ContextNetConfig:
    width_factor: float = bounded(1.0, 0.01)
    """The paper's α, on all channel counts: 0.5, 1 and 2 are its small, medium and large models."""
    stage_blocks: tuple[int, ...] = bounded((3, 4, 3, 4, 7), 0)
    """Residual blocks in each of five stages: three of 256α channels, then two of 512α."""
    block_layers: int = bounded(5, 0)
    """Separable convolutions in a residual block, besides the one in its squeeze-and-excitation module."""
    subsampling: int = bounded(4, 1)
    """2, 4 or 8, or any number with the spectral front end. The paper has 8, which leaves too few frames for
    phones or characters."""
    dropout: float = bounded(0.1, 0, 0.9)
    """On each block's output."""
    spectral_channels: int = bounded(64, 0)
    """The spectral front end stacks frames and applies three convolutions over time and frequency, of which the
    first two have this many channels. 0 takes the paper's first block and strides."""
    identity_shortcuts: bool = True
    """Give each block that keeps its shape an identity shortcut, and start it near the identity. With false, every
    shortcut passes through a projection, a norm and the activation, as in the paper."""

    def __post_init__(self) -> None:
        if self.subsampling not in (2, 4, 8) and not self.spectral_channels:
            raise AsrkitError(
                f"subsampling must be 2, 4 or 8 for contextnet, not {self.subsampling}. "
                "Others need spectral_channels."
            )
        strided = [count for count, stage in zip(self.stage_blocks, _STAGES) if self.has_stride(stage[1])]
        if len(self.stage_blocks) != len(_STAGES) or not all(strided):
            raise AsrkitError(
                "stage_blocks must be five numbers, with a block in each stage that subsamples, such as 1,1,0,1,2."
            )

    def has_stride(self, reached: int) -> bool:
        """Return whether a stage ends with a stride. `reached` is the total subsampling after that stride."""
        return not self.spectral_channels and 0 < reached <= self.subsampling

    def build(self, num_features: int) -> nn.Module:
        return ContextNet(self, num_features)


class _Block(nn.Module):
    """act(SE(convolutions(x)) + projection(x)). SE scales each channel by a function of the utterance's mean.

    With an identity shortcut it is x + SE(convolutions(x)), and the last convolution has no activation.
    """

    def __init__(
        self, config: ContextNetConfig, before: int, channels: int, stride: int = 1, residual: bool = True
    ) -> None:
        super().__init__()
        layers = config.block_layers if residual else min(1, config.block_layers)
        self.stride = stride
        self.last_layer = layers
        self.identity = config.identity_shortcuts and residual and before == channels and stride == 1
        self.convs = nn.ModuleList(
            SeparableConv(channels if i else before, channels, _KERNEL_SIZE, stride if i == layers else 1)
            for i in range(layers + 1)
        )
        narrow = max(1, channels // 8)
        self.excite = nn.Sequential(
            nn.Linear(channels, narrow), nn.SiLU(), nn.Linear(narrow, channels), nn.Sigmoid()
        )
        self.residual = None
        if residual and not self.identity:
            self.residual = nn.Sequential(nn.Linear(before, channels), nn.LayerNorm(channels))
        self.dropout = Dropout(config.dropout)
        if config.identity_shortcuts:
            self._start_near_the_identity()

    @torch.no_grad()
    def _start_near_the_identity(self) -> None:
        for name, weight in self.convs.named_parameters():
            if name.endswith("depthwise.conv.weight"):
                weight[:, 0, _KERNEL_SIZE // 2] += 0.5
            if name == f"{self.last_layer}.norm.weight" and self.identity:
                weight.mul_(0.1)

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        mask = frame_mask(lengths, x)
        y = x
        for index, conv in enumerate(self.convs):
            y = conv(y, mask)
            if not (self.identity and index == self.last_layer):
                y = F.silu(y)
        mask = mask[:, :: self.stride].to(y.dtype)
        mean = (y * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
        y = y * self.excite(mean)
        if self.identity:
            return x + self.dropout(y), lengths
        if self.residual is not None:
            y = F.silu(y + self.residual(x[:, :: self.stride]))
        return self.dropout(y), strided_lengths(lengths, self.stride)


class ContextNet(nn.Module):
    def __init__(self, config: ContextNetConfig, num_features: int) -> None:
        super().__init__()
        width = round(256 * config.width_factor)
        self.output_dim = round(640 * config.width_factor)
        self.subsampling = config.subsampling
        self.embed: nn.Module
        self.spectral = None
        if config.spectral_channels:
            self.embed = SpectralSubsampling(config.subsampling, num_features, config.spectral_channels)
            self.spectral = SpectralLayers(num_features, config.spectral_channels, width)
        else:
            self.embed = _Block(config, num_features, width, residual=False)
        self.blocks = nn.ModuleList()
        for count, (stage_channels, reached) in zip(config.stage_blocks, _STAGES):
            channels = round(stage_channels * config.width_factor)
            for index in range(count):
                stride = 2 if index == count - 1 and config.has_stride(reached) else 1
                self.blocks.append(_Block(config, width, channels, stride))
                width = channels
        self.blocks.append(_Block(config, width, self.output_dim, residual=False))

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return [batch, frames, width] and its lengths, for [batch, input frames, bins] and theirs."""
        x, lengths = self.embed(features, lengths)
        if self.spectral is not None:
            x = self.spectral(x, frame_mask(lengths, x))
        for block in self.blocks:
            x, lengths = block(x, lengths)
        return x, lengths
