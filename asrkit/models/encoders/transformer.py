"""The Transformer encoder (Vaswani et al. 2017), with its norms before each module."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.models.layers.attention import (
    PlainSelfAttention,
    RotarySelfAttention,
    key_bias,
    pool_frames,
    repeat_frames,
    residual_stream,
    rotations,
    sinusoids,
)
from asrkit.models.layers.depthwise import DepthwiseConv
from asrkit.models.layers.dropout import Dropout
from asrkit.models.layers.feed_forward import FeedForward
from asrkit.models.layers.masking import frame_mask, valid_frames
from asrkit.models.layers.spectral import SpectralLayers, SpectralSubsampling
from asrkit.models.layers.subsampling import ConvSubsampling, VggSubsampling


@dataclass(frozen=True)
class AttendingConfig:
    """What the Transformer and the Conformer have in common. The defaults give the papers' forms."""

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
    """Of those two front ends. By default the model's width, or 64 for VGG."""
    spectral_channels: int = bounded(0, 0)
    """In place of those front ends, stack frames and apply three convolutions over time and frequency, the
    first two of this many channels. It gives way to vgg_frontend and frontend_channels; 0 does without."""
    subsampling: int = bounded(4, 1)
    """Input frames to an output frame. Only the spectral front end takes another number than 4."""
    rotary_positions: bool = False
    """Give attention the frames' distances by turning queries and keys, in place of the paper's positions."""
    attention_stride: int = bounded(1, 1)
    """Attend between the means of this many frames, which divides attention's cost by its square."""
    residual_init: float = bounded(1.0, 0, 1, above=True)
    """The factor on the first weights of each module's last layer. With 0.1 a block starts near the identity."""

    def __post_init__(self) -> None:
        if self.attention_dim % self.nhead:
            raise AsrkitError(
                f"nhead {self.nhead} does not divide attention_dim {self.attention_dim}. Change either."
            )
        if self.subsampling != 4 and not self.is_spectral:
            raise AsrkitError(
                f"the papers' front ends subsample by 4, not by {self.subsampling}. Set subsampling to 4, or "
                "set spectral_channels and leave out vgg_frontend and frontend_channels."
            )

    @property
    def is_spectral(self) -> bool:
        return bool(self.spectral_channels) and not (self.vgg_frontend or self.frontend_channels)

    @property
    def head_dim(self) -> int:
        return self.attention_dim // self.nhead

    def frontend(self, num_features: int) -> nn.Module:
        """Return the module that maps features and their lengths to fewer frames and theirs."""
        if self.is_spectral:
            return SpectralSubsampling(self.subsampling, num_features, self.spectral_channels)
        if self.vgg_frontend:
            return VggSubsampling(num_features, self.attention_dim, self.frontend_channels or 64)
        return ConvSubsampling(num_features, self.attention_dim, self.frontend_channels or self.attention_dim)

    def spectral_layers(self, num_features: int) -> SpectralLayers | None:
        """Return the rest of the spectral front end, if that is the one chosen."""
        if not self.is_spectral:
            return None
        return SpectralLayers(num_features, self.spectral_channels, self.attention_dim)

    @torch.no_grad()
    def shrink(self, *last_layers: nn.Module) -> None:
        """Apply `residual_init` to the linear layers that end a block's modules."""
        for layer in last_layers:
            for parameter in layer.parameters():
                parameter.mul_(self.residual_init)


@dataclass(frozen=True)
class TransformerConfig(AttendingConfig):
    position_kernel_size: int = bounded(0, 0)
    """Each feed-forward module sees this many neighbouring frames, through a depthwise convolution; odd, or 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.position_kernel_size and self.position_kernel_size % 2 == 0:
            raise AsrkitError(f"position_kernel_size must be odd or 0, not {self.position_kernel_size}.")

    def build(self, num_features: int) -> nn.Module:
        return Transformer(self, num_features)


def with_positions(x: Tensor) -> Tensor:
    """Return `x`, [batch, frames, width], scaled by √width and with each frame's sinusoids added."""
    width = x.shape[2]
    positions = sinusoids(torch.arange(x.shape[1], device=x.device), width)
    return x * width**0.5 + positions.to(x.dtype)


class _Block(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        width = config.attention_dim
        attention = RotarySelfAttention if config.rotary_positions else PlainSelfAttention
        self.stride = config.attention_stride
        self.norm = nn.LayerNorm(width)
        self.attention = attention(width, config.nhead)
        self.feed_forward = FeedForward(width, config.feedforward_dim, nn.ReLU(), config.dropout)
        self.dropout = Dropout(config.dropout)
        self.neighbours = None
        if config.position_kernel_size:
            self.neighbours = DepthwiseConv(width, config.position_kernel_size)
            with torch.no_grad():  # it starts by looking mostly at its own frame
                self.neighbours.conv.weight[:, 0, config.position_kernel_size // 2] += 0.5
        config.shrink(self.attention.out, self.feed_forward[-1])

    def forward(self, x: Tensor, turns: Tensor, valid: Tensor, bias: Tensor) -> Tensor:
        attending = pool_frames(self.norm(x), valid, self.stride)
        attended = self.attention(attending, turns, bias)
        x = x + self.dropout(repeat_frames(attended, self.stride, x.shape[1]))
        seen = x
        if self.neighbours is not None:
            seen = self.neighbours(x * valid[:, :, None])
        return x + self.dropout(self.feed_forward(seen))


class Transformer(nn.Module):
    def __init__(self, config: TransformerConfig, num_features: int) -> None:
        super().__init__()
        self.output_dim = config.attention_dim
        self.subsampling = config.subsampling
        self.rotary = config.rotary_positions
        self.head_dim = config.head_dim
        self.stride = config.attention_stride
        self.embed = config.frontend(num_features)
        self.spectral = config.spectral_layers(num_features)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(_Block(config) for _ in range(config.num_encoder_layers))
        self.norm = nn.LayerNorm(config.attention_dim)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return [batch, frames, width] and its lengths, for [batch, input frames, bins] and theirs."""
        x, lengths = self.embed(features, lengths)
        if self.spectral is not None:
            x = self.spectral(x, frame_mask(lengths, x))
        valid = valid_frames(lengths, x)
        bias = key_bias(valid[:, None, None, :: self.stride], x)
        if self.rotary:
            turns = rotations(bias.shape[3], self.head_dim, x)
        else:
            turns = x.new_empty(0)
            x = with_positions(x)
        x = residual_stream(self.dropout(x))
        for block in self.blocks:
            x = block(x, turns, valid, bias)
        return self.norm(x), lengths
