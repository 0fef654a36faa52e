"""The Transformer encoder (Vaswani et al. 2017), with a layer norm before each module."""

from dataclasses import dataclass
from typing import ClassVar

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
    """The settings that the Transformer and the Conformer share.

    The defaults learn much faster than the papers' forms, which conf/conformer_paper.yaml of LibriSpeech shows.
    """

    ONLY_WITH: ClassVar[dict[str, tuple[str, ...]]] = {
        "--vgg-frontend false": ("spectral_channels",),
        "--frontend-channels none": ("spectral_channels",),
    }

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
    spectral_channels: int = bounded(64, 0)
    """The spectral front end stacks frames and applies three convolutions over time and frequency, of which the
    first two have this many channels. 0 takes the papers' front end of two strided convolutions."""
    vgg_frontend: bool = False
    """Subsample with two VGG blocks, in place of the spectral front end."""
    frontend_channels: int | None = bounded(None, 1)
    """Take the papers' front end, or with vgg_frontend the VGG one, and give it this many channels. If unset, they
    have the model's width and 64."""
    subsampling: int = bounded(4, 1)
    """Input frames for each output frame. Only the spectral front end allows another number than 4."""
    rotary_positions: bool = True
    """Rotary position embeddings. With false, the paper's positional encoding."""
    attention_stride: int = bounded(1, 1)
    """Average this many frames before attention, which divides attention's cost by the square of the number."""
    residual_init: float = bounded(0.1, 0, 1, above=True)
    """Scale the initial weights of each module's last layer by this, so that a block starts near the identity. The
    papers have 1."""

    def __post_init__(self) -> None:
        if self.vgg_frontend or self.frontend_channels:
            object.__setattr__(self, "spectral_channels", 0)  # so that the stored settings show the front end
        if self.attention_dim % self.nhead:
            raise AsrkitError(
                f"nhead {self.nhead} does not divide attention_dim {self.attention_dim}. Change either."
            )
        if self.subsampling != 4 and not self.spectral_channels:
            raise AsrkitError(
                f"the papers' front ends subsample by 4, not by {self.subsampling}. Set subsampling to 4, or "
                "set spectral_channels and leave out vgg_frontend and frontend_channels."
            )

    @property
    def head_dim(self) -> int:
        return self.attention_dim // self.nhead

    def frontend(self, num_features: int) -> nn.Module:
        """Return the module that subsamples the features, and returns the new lengths too."""
        if self.spectral_channels:
            return SpectralSubsampling(self.subsampling, num_features, self.spectral_channels)
        if self.vgg_frontend:
            return VggSubsampling(num_features, self.attention_dim, self.frontend_channels or 64)
        return ConvSubsampling(num_features, self.attention_dim, self.frontend_channels or self.attention_dim)

    def spectral_layers(self, num_features: int) -> SpectralLayers | None:
        """Return the rest of the spectral front end, if that is the one chosen."""
        if not self.spectral_channels:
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
    position_kernel_size: int = bounded(5, 0)
    """The kernel size of a depthwise convolution before each feed-forward module; odd. The paper has none: 0."""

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
            with torch.no_grad():  # the convolution starts close to the identity
                self.neighbours.conv.weight[:, 0, config.position_kernel_size // 2] += 0.5
        config.shrink(self.attention.out, self.feed_forward[-1])

    def forward(self, x: Tensor, rotation: Tensor, valid: Tensor, bias: Tensor) -> Tensor:
        attending = pool_frames(self.norm(x), valid, self.stride)
        attended = self.attention(attending, rotation, bias)
        x = x + self.dropout(repeat_frames(attended, self.stride, x.shape[1]))
        mixed = x
        if self.neighbours is not None:
            mixed = self.neighbours(x * valid[:, :, None])
        return x + self.dropout(self.feed_forward(mixed))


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
            rotation = rotations(bias.shape[3], self.head_dim, x)
        else:
            rotation = x.new_empty(0)
            x = with_positions(x)
        x = residual_stream(self.dropout(x))
        for block in self.blocks:
            x = block(x, rotation, valid, bias)
        return self.norm(x), lengths
