"""The QuartzNet encoder (Kriman et al. 2020), with layer norm in place of its batch norm."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.models.layers.dropout import Dropout
from asrkit.models.layers.masking import frame_mask, strided_lengths
from asrkit.models.layers.time_conv import SeparableConv

_GROUPS = ((33, 1), (39, 1), (51, 2), (63, 2), (75, 2))
"""Each group of blocks: its kernel, and its channels as a multiple of the width."""


@dataclass(frozen=True)
class QuartzNetConfig:
    num_blocks: int = bounded(15, 5)
    """B in the paper's B×R, a multiple of 5: its models are 5x5, 10x5 and 15x5."""
    block_layers: int = bounded(5, 1)
    """R: the separable convolutions in a block."""
    width: int = bounded(256, 1)
    """Channels of the first two groups. The other three have twice as many, and the output four times."""
    kernel_scale: float = bounded(1.0, 0, above=True)
    """A factor on the published kernel sizes, which run from 33 to 87."""
    subsampling: int = bounded(2, 1)
    """The stride of the first convolution."""
    dropout: float = bounded(0.0, 0, 0.9)
    """After every activation in the blocks."""

    def __post_init__(self) -> None:
        if self.num_blocks % len(_GROUPS):
            raise AsrkitError(f"num_blocks must be a multiple of 5 for quartznet, not {self.num_blocks}.")

    def kernel(self, published: int) -> int:
        """Return a published kernel size times `kernel_scale`, rounded to an odd number."""
        return int(published * self.kernel_scale) // 2 * 2 + 1

    def build(self, num_features: int) -> nn.Module:
        return QuartzNet(self, num_features)


class _Block(nn.Module):
    def __init__(self, config: QuartzNetConfig, before: int, channels: int, kernel_size: int) -> None:
        super().__init__()
        self.first = SeparableConv(before, channels, kernel_size)
        self.others = nn.ModuleList(
            SeparableConv(channels, channels, kernel_size) for _ in range(config.block_layers - 1)
        )
        self.residual = nn.Sequential(nn.Linear(before, channels), nn.LayerNorm(channels))
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        y = self.first(x, mask)
        for conv in self.others:
            y = conv(self.dropout(F.relu(y)), mask)
        return self.dropout(F.relu(y + self.residual(x)))


class QuartzNet(nn.Module):
    def __init__(self, config: QuartzNetConfig, num_features: int) -> None:
        super().__init__()
        width = config.width
        self.output_dim = 4 * width
        self.subsampling = config.subsampling
        self.embed = SeparableConv(num_features, width, config.kernel(33), config.subsampling)
        self.blocks = nn.ModuleList()
        for kernel_size, multiple in _GROUPS:
            for _ in range(config.num_blocks // len(_GROUPS)):
                before = width
                width = multiple * config.width
                self.blocks.append(_Block(config, before, width, config.kernel(kernel_size)))
        self.dilated = SeparableConv(width, width, config.kernel(87), dilation=2)
        self.widen = nn.Sequential(
            nn.ReLU(), nn.Linear(width, self.output_dim), nn.LayerNorm(self.output_dim), nn.ReLU()
        )

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return [batch, frames, width] and its lengths, for [batch, input frames, bins] and theirs."""
        x = F.relu(self.embed(features, frame_mask(lengths, features)))
        lengths = strided_lengths(lengths, self.subsampling)
        mask = frame_mask(lengths, x)
        for block in self.blocks:
            x = block(x, mask)
        return self.widen(self.dilated(x, mask)), lengths
