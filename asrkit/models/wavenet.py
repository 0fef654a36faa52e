"""WaveNet (van den Oord et al. 2016) as an encoder: over features, and looking both ways in time."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from asrkit.core.settings import bounded
from asrkit.models.depthwise import check_odd
from asrkit.models.dropout import Dropout
from asrkit.models.masking import frame_mask
from asrkit.models.subsampling import stack_frames
from asrkit.models.time_conv import TimeConv


@dataclass(frozen=True)
class WaveNetConfig:
    width: int = bounded(128, 1)
    """Channels of the residual and skip connections."""
    num_stacks: int = bounded(3, 1)
    """How often the dilations repeat."""
    dilations: tuple[int, ...] = bounded((1, 2, 4, 8, 16), 1)
    """One block for each."""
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
        self.dropout, self.project = Dropout(config.dropout), nn.Linear(config.width, config.width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        content, gate = self.norm(self.conv(x, mask)).chunk(2, 2)
        return self.project(self.dropout(content.tanh() * gate.sigmoid()))


class WaveNet(nn.Module):
    """Each block's output joins both the residual stream and the sum of skip connections."""

    def __init__(self, config: WaveNetConfig, num_features: int) -> None:
        super().__init__()
        width = self.output_dim = config.width
        self.subsampling = config.subsampling
        self.embed = nn.Linear(num_features * config.subsampling, width)
        self.blocks = nn.ModuleList(
            _Block(config, dilation) for dilation in (config.dilations or (1,)) * config.num_stacks
        )
        self.head = nn.Sequential(nn.ReLU(), nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU())

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        stacked, lengths = stack_frames(features, lengths, self.subsampling)
        x = self.embed(stacked)
        mask, skips = frame_mask(lengths, x), torch.zeros_like(x)
        for block in self.blocks:
            y = block(x, mask)
            x, skips = x + y, skips + y
        return self.head(skips), lengths
