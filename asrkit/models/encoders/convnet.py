"""A convolutional encoder for small machines: nearly all of its work is large matrix products."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.settings import bounded
from asrkit.models.layers.chunks import Chunks, as_utterances, by_frame, coarser, join_chunks, running_sum
from asrkit.models.layers.depthwise import DepthwiseConv, check_odd
from asrkit.models.layers.dropout import Dropout
from asrkit.models.layers.layer_norm import LayerNorm
from asrkit.models.layers.masking import frame_mask, strided_lengths
from asrkit.models.layers.spectral import REACH, SpectralEmbedding, SpectralLayers
from asrkit.models.layers.subsampling import stack_frames


@dataclass(frozen=True)
class ConvNetConfig:
    width: int = bounded(256, 1)
    """Channels between blocks."""
    num_encoder_layers: int = bounded(10, 1)
    """The number of blocks."""
    feedforward_dim: int = bounded(512, 1)
    """Channels inside a block."""
    kernel_size: int = bounded(5, 1)
    """The kernel size of each block's depthwise convolution, in frames; odd."""
    subsampling: int = bounded(4, 1)
    """Input frames stacked into one."""
    dropout: float = bounded(0.0, 0, 0.9)
    """On each block's output."""
    spectral_channels: int = bounded(32, 0)
    """The spectral front end has three convolutions over time and frequency, of which the first two have this many
    channels. With 0, a linear layer takes the stacked frames."""
    context_every: int = bounded(3, 0)
    """After every this many blocks, add the utterance's mean to each frame, as global context. 0 turns that off."""

    def __post_init__(self) -> None:
        check_odd(self.kernel_size)

    def build(self, num_features: int) -> nn.Module:
        return ConvNet(self, num_features)


class _Block(nn.Module):
    def __init__(self, config: ConvNetConfig, with_context: bool) -> None:
        super().__init__()
        self.context = nn.Linear(config.width, config.width) if with_context else None
        self.conv = DepthwiseConv(config.width, config.kernel_size)
        self.norm = LayerNorm(config.width)
        self.expand = nn.Linear(config.width, config.feedforward_dim)
        self.project = nn.Linear(config.feedforward_dim, config.width)
        self.dropout = Dropout(config.dropout)
        with torch.no_grad():  # a new block starts close to the identity
            self.conv.conv.weight[:, 0, config.kernel_size // 2] += 0.5
            self.project.weight *= 0.1

    def forward(self, x: Tensor, mask: Tensor, chunks: Chunks | None) -> Tensor:
        if self.context is not None:
            total = (x * mask).sum(1, keepdim=True) if chunks is None else running_sum(x * mask, chunks)
            # The norm makes dividing by the length needless.
            mean = F.layer_norm(total, [self.context.in_features])
            context = self.context(mean)
            x = x + (context if chunks is None else by_frame(context, x.shape[1], chunks))
        mixed = self.norm(self.conv(x * mask, chunks))
        wide = F.relu(self.expand(mixed))
        return x + self.dropout(self.project(wide))


class ConvNet(nn.Module):
    """Stacked frames, then residual blocks of a depthwise convolution and a feed-forward layer."""

    def __init__(self, config: ConvNetConfig, num_features: int) -> None:
        super().__init__()
        self.output_dim = config.width
        self.subsampling = config.subsampling
        self.chunk_multiple = config.subsampling
        self.front_reach = REACH * config.subsampling if config.spectral_channels else 0
        self.embed: nn.Module
        self.spectral = None
        if config.spectral_channels:
            self.embed = SpectralEmbedding(config.subsampling, num_features, config.spectral_channels)
            self.spectral = SpectralLayers(num_features, config.spectral_channels, config.width)
        else:
            self.embed = nn.Linear(num_features * config.subsampling, config.width)
        self.blocks = nn.ModuleList()
        for index in range(config.num_encoder_layers):
            with_context = config.context_every > 0 and index > 0 and index % config.context_every == 0
            self.blocks.append(_Block(config, with_context))
        self.norm = LayerNorm(config.width)

    def _front_end(self, features: Tensor, lengths: Tensor) -> Tensor:
        stacked, lengths = stack_frames(features, lengths, self.subsampling)
        x = self.embed(stacked)
        if self.spectral is not None:
            x = self.spectral(x, frame_mask(lengths, x))
        return x

    def forward(
        self, features: Tensor, lengths: Tensor, chunks: Chunks | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return [batch, frames, width] and its lengths, for [batch, input frames, bins] and theirs."""
        parts, part_lengths = as_utterances(features, lengths, self.front_reach, chunks)
        x = join_chunks(
            self._front_end(parts, part_lengths), features, self.subsampling, self.front_reach, chunks
        )
        lengths = strided_lengths(lengths, self.subsampling)
        chunks = coarser(chunks, self.subsampling)
        mask = frame_mask(lengths, x)
        for block in self.blocks:
            x = block(x, mask, chunks)
        return self.norm(x), lengths
