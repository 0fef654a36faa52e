"""WaveNet (van den Oord et al. 2016) as an encoder: over features, with non-causal convolutions."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from asrkit.core.settings import bounded
from asrkit.models.layers.depthwise import check_odd
from asrkit.models.layers.dropout import Dropout
from asrkit.models.layers.masking import frame_mask
from asrkit.models.layers.subsampling import stack_frames
from asrkit.models.layers.time_conv import TimeConv


@dataclass(frozen=True)
class WaveNetConfig:
    width: int = bounded(128, 1)
    """Channels of the residual and skip connections."""
    num_stacks: int = bounded(3, 1)
    """How often the dilations repeat."""
    dilations: tuple[int, ...] = bounded((1, 2, 4, 8, 16), 1)
    """Each stack has one block for each of these dilations."""
    kernel_size: int = bounded(7, 1)
    """Taps of each convolution; odd."""
    subsampling: int = bounded(3, 1)
    """Input frames stacked into one."""
    dropout: float = bounded(0.0, 0, 0.9)
    """On each gate's output."""

    def __post_init__(self) -> None:
        check_odd(self.kernel_size)

    def build(self, num_features: int) -> nn.Module:
        return WaveNet(self, num_features)


class _Block(nn.Module):
    def __init__(self, config: WaveNetConfig, dilation: int) -> None:
        super().__init__()
        self.conv = TimeConv(config.width, 2 * config.width, config.kernel_size, dilation=dilation)
        self.norm = nn.LayerNorm(2 * config.width)
        self.dropout = Dropout(config.dropout)
        self.project = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        content, gate = self.norm(self.conv(x, mask)).chunk(2, 2)
        return self.project(self.dropout(content.tanh() * gate.sigmoid()))


class WaveNet(nn.Module):
    """Each block's output joins both the residual stream and the sum of skip connections."""

    def __init__(self, config: WaveNetConfig, num_features: int) -> None:
        super().__init__()
        width = config.width
        self.output_dim = width
        self.subsampling = config.subsampling
        self.embed = nn.Linear(num_features * config.subsampling, width)
        stack = config.dilations or (1,)
        self.blocks = nn.ModuleList(_Block(config, dilation) for dilation in stack * config.num_stacks)
        self.head = nn.Sequential(nn.ReLU(), nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU())

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return [batch, frames, width] and its lengths, for [batch, input frames, bins] and theirs."""
        stacked, lengths = stack_frames(features, lengths, self.subsampling)
        x = self.embed(stacked)
        mask = frame_mask(lengths, x)
        skips = torch.zeros_like(x)
        for block in self.blocks:
            y = block(x, mask)
            x = x + y
            skips = skips + y
        return self.head(skips), lengths
