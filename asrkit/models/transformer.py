"""The Transformer encoder (Vaswani et al. 2017), with its norms before each module."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.models.attention import Attention, sinusoids
from asrkit.models.dropout import Dropout
from asrkit.models.feed_forward import FeedForward
from asrkit.models.masking import valid_frames
from asrkit.models.subsampling import ConvSubsampling, VggSubsampling


@dataclass(frozen=True)
class TransformerConfig:
    attention_dim: int = bounded(256, 1)
    """The model's width."""
    nhead: int = bounded(4, 1)
    """Attention heads; they must divide the width."""
    num_encoder_layers: int = bounded(12, 1)
    """The number of blocks."""
    feedforward_dim: int = bounded(2048, 1)
    """The width inside the feed-forward modules."""
    dropout: float = bounded(0.1, 0, 0.9)
    """On each module's output, and inside the feed-forward modules."""
    vgg_frontend: bool = False
    """Subsample with two VGG blocks, in place of two strided convolutions."""
    frontend_channels: int | None = bounded(None, 1)
    """By default the model's width, or 64 for VGG."""

    def __post_init__(self) -> None:
        if self.attention_dim % self.nhead:
            raise AsrkitError(
                f"nhead {self.nhead} does not divide attention_dim {self.attention_dim}. Change either."
            )

    def frontend(self, num_features: int) -> nn.Module:
        if self.vgg_frontend:
            return VggSubsampling(num_features, self.attention_dim, self.frontend_channels or 64)
        return ConvSubsampling(num_features, self.attention_dim, self.frontend_channels or self.attention_dim)

    def build(self, num_features: int) -> nn.Module:
        return Transformer(self, num_features)


def with_positions(x: Tensor) -> Tensor:
    """Scale [batch, frames, width] by √width, and add each frame's sinusoids."""
    return x * x.shape[2] ** 0.5 + sinusoids(torch.arange(x.shape[1], device=x.device), x.shape[2]).to(
        x.dtype
    )


class _Block(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.attention_dim)
        self.attention = Attention(config.attention_dim, config.nhead)
        self.feed_forward = FeedForward(
            config.attention_dim, config.feedforward_dim, nn.ReLU(), config.dropout
        )
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        normed = self.norm(x)
        x = x + self.dropout(self.attention(normed, normed, valid))
        return x + self.dropout(self.feed_forward(x))


class Transformer(nn.Module):
    def __init__(self, config: TransformerConfig, num_features: int) -> None:
        super().__init__()
        self.output_dim, self.subsampling = config.attention_dim, 4
        self.embed = config.frontend(num_features)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(_Block(config) for _ in range(config.num_encoder_layers))
        self.norm = nn.LayerNorm(config.attention_dim)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x, lengths = self.embed(features, lengths)
        x, valid = self.dropout(with_positions(x)), valid_frames(lengths, x)
        for block in self.blocks:
            x = block(x, valid)
        return self.norm(x), lengths
