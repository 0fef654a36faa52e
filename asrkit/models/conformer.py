"""The Conformer encoder (Gulati et al. 2020), with layer norm in place of its batch norm."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.models.attention import RelativeSelfAttention, sinusoids
from asrkit.models.depthwise import DepthwiseConv
from asrkit.models.masking import valid_frames
from asrkit.models.subsampling import ConvSubsampling


@dataclass(frozen=True)
class ConformerConfig:
    attention_dim: int = bounded(256, 1)
    """The model's width."""
    nhead: int = bounded(4, 1)
    """Attention heads; they must divide the width."""
    num_encoder_layers: int = bounded(12, 1)
    """The number of blocks."""
    feedforward_dim: int = bounded(2048, 1)
    """The width inside the feed-forward modules."""
    kernel_size: int = bounded(31, 1)
    """Frames that each block's convolution sees; odd."""
    dropout: float = bounded(0.1, 0, 0.9)
    """On each module's output, and inside the feed-forward modules."""

    def __post_init__(self) -> None:
        if self.attention_dim % self.nhead:
            raise AsrkitError(
                f"nhead {self.nhead} does not divide attention_dim {self.attention_dim}. Change either."
            )
        if self.kernel_size % 2 == 0:
            raise AsrkitError(f"kernel_size must be odd, not {self.kernel_size}.")

    def build(self, num_features: int) -> "Conformer":
        return Conformer(self, num_features)


def _feed_forward(config: ConformerConfig) -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(config.attention_dim),
        nn.Linear(config.attention_dim, config.feedforward_dim),
        nn.SiLU(),
        nn.Dropout(config.dropout),
        nn.Linear(config.feedforward_dim, config.attention_dim),
    )


class _Convolution(nn.Module):
    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.input_norm, self.norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.expand, self.project = nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.conv = DepthwiseConv(width, kernel_size)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        x = F.glu(self.expand(self.input_norm(x))) * valid[:, :, None]
        return self.project(F.silu(self.norm(self.conv(x))))


class _Block(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        width = config.attention_dim
        self.first_feed_forward, self.second_feed_forward = _feed_forward(config), _feed_forward(config)
        self.attention_norm, self.norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = RelativeSelfAttention(width, config.nhead)
        self.convolution = _Convolution(width, config.kernel_size)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, distances: Tensor, valid: Tensor) -> Tensor:
        x = x.add(self.dropout(self.first_feed_forward(x)), alpha=0.5)
        x = x + self.dropout(self.attention(self.attention_norm(x), distances, valid))
        x = x + self.dropout(self.convolution(x, valid))
        return self.norm(x.add(self.dropout(self.second_feed_forward(x)), alpha=0.5))


class Conformer(nn.Module):
    def __init__(self, config: ConformerConfig, num_features: int) -> None:
        super().__init__()
        self.output_dim = config.attention_dim
        self.embed = ConvSubsampling(num_features, config.attention_dim)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(_Block(config) for _ in range(config.num_encoder_layers))

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return self.embed.output_lengths(lengths)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x, lengths = self.embed(features, lengths)
        x = self.dropout(x * self.output_dim**0.5)
        frames, valid = x.shape[1], valid_frames(lengths, x)
        distances = sinusoids(torch.arange(frames - 1, -frames - 1, -1, device=x.device), self.output_dim).to(
            x.dtype
        )
        for block in self.blocks:
            x = block(x, distances, valid)
        return x, lengths
