"""The ContextNet encoder (Han et al. 2020), with layer norm in place of its batch norm."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.models.dropout import Dropout
from asrkit.models.masking import frame_mask, strided_lengths
from asrkit.models.time_conv import SeparableConv

_STAGES = ((256, 2), (256, 4), (256, 0), (512, 8), (512, 0))
"""Each stage's channels, and the subsampling that a stride at its end brings the encoder to."""


@dataclass(frozen=True)
class ContextNetConfig:
    width_factor: float = bounded(1.0, 0.01)
    """The paper's α, on all channel counts: 0.5, 1 and 2 are its small, medium and large models."""
    stage_blocks: tuple[int, ...] = bounded((3, 4, 3, 4, 7), 0)
    """Residual blocks in each of five stages: three of 256α channels, then two of 512α."""
    block_layers: int = bounded(5, 0)
    """Separable convolutions in a residual block, before the one of its squeeze-and-excitation module."""
    subsampling: int = 4
    """2, 4 or 8. The paper has 8, which leaves too few frames for phones or characters."""
    dropout: float = bounded(0.1, 0, 0.9)
    """On each block's output."""

    def __post_init__(self) -> None:
        if self.subsampling not in (2, 4, 8):
            raise AsrkitError(f"subsampling must be 2, 4 or 8 for contextnet, not {self.subsampling}.")
        strided = [
            count
            for count, (_, reached) in zip(self.stage_blocks, _STAGES)
            if 0 < reached <= self.subsampling
        ]
        if len(self.stage_blocks) != len(_STAGES) or not all(strided):
            raise AsrkitError(
                "stage_blocks must be five numbers, with a block in each stage that subsamples, such as 1,1,0,1,2."
            )

    def build(self, num_features: int) -> nn.Module:
        return ContextNet(self, num_features)


class _Block(nn.Module):
    """act(SE(convolutions(x)) + projection(x)). SE scales each channel by a function of the utterance's mean."""

    def __init__(
        self, before: int, channels: int, layers: int, stride: int, residual: bool, dropout: float
    ) -> None:
        super().__init__()
        self.stride = stride
        self.convs = nn.ModuleList(
            SeparableConv(channels if i else before, channels, 5, stride if i == layers else 1)
            for i in range(layers + 1)
        )
        narrow = max(1, channels // 8)
        self.excite = nn.Sequential(
            nn.Linear(channels, narrow), nn.SiLU(), nn.Linear(narrow, channels), nn.Sigmoid()
        )
        self.residual = (
            nn.Sequential(nn.Linear(before, channels), nn.LayerNorm(channels)) if residual else None
        )
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        y, mask = x, frame_mask(lengths, x)
        for conv in self.convs:
            y = F.silu(conv(y, mask))
        mask = mask[:, :: self.stride].to(y.dtype)
        y = y * self.excite((y * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True))
        if self.residual is not None:
            y = F.silu(y + self.residual(x[:, :: self.stride]))
        return self.dropout(y), strided_lengths(lengths, self.stride)


class ContextNet(nn.Module):
    def __init__(self, config: ContextNetConfig, num_features: int) -> None:
        super().__init__()
        width = round(256 * config.width_factor)
        self.output_dim, self.subsampling = round(640 * config.width_factor), config.subsampling
        self.embed = _Block(num_features, width, min(1, config.block_layers), 1, False, config.dropout)
        self.blocks = nn.ModuleList()
        for count, (channels, reached) in zip(config.stage_blocks, _STAGES):
            for i in range(count):
                stride = 2 if i == count - 1 and 0 < reached <= config.subsampling else 1
                before, width = width, round(channels * config.width_factor)
                self.blocks.append(_Block(before, width, config.block_layers, stride, True, config.dropout))
        self.blocks.append(
            _Block(width, self.output_dim, min(1, config.block_layers), 1, False, config.dropout)
        )

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x, lengths = self.embed(features, lengths)
        for block in self.blocks:
            x, lengths = block(x, lengths)
        return x, lengths
