"""The Zipformer encoder (Yao et al. 2023): stacks of blocks, each stack at a frame rate and a width of its own.

Positions are rotary. The paper's Balancer, Whitener and limits on the bypasses are left out: they serve its optimiser.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.models.layers.attention import key_bias, repeat_frames, rotations
from asrkit.models.layers.chunks import Chunks, as_utterances, coarser, join_chunks, visible_keys
from asrkit.models.layers.depthwise import check_odd
from asrkit.models.layers.image_conv import ImageConv
from asrkit.models.layers.masking import frame_mask, strided_lengths, valid_frames
from asrkit.models.layers.spectral import REACH, SpectralLayers, SpectralSubsampling
from asrkit.models.layers.zipformer_block import BiasNorm, Bypass, ZipformerBlock, swoosh_l, swoosh_r

_BY_STACK = ("stack_layers", "stack_dims", "stack_feedforward_dims", "stack_heads", "stack_kernel_sizes")
_PAPER_REACH = 10
"""Input frames that the paper's front end sees to each side."""


@dataclass(frozen=True)
class ZipformerConfig:
    stack_strides: tuple[int, ...] = bounded((1, 2, 4, 8, 4, 2), 1)
    """Each stack's downsampling factor, relative to the front end's output."""
    stack_layers: tuple[int, ...] = bounded((2, 2, 3, 4, 3, 2), 1)
    """The blocks in each stack."""
    stack_dims: tuple[int, ...] = bounded((192, 256, 384, 512, 384, 256), 1)
    """Each stack's width. The output has the largest."""
    stack_feedforward_dims: tuple[int, ...] = bounded((512, 768, 1024, 1536, 1024, 768), 1)
    """The width inside a block's second feed-forward module. The others have 3/4 and 5/4 of it."""
    stack_heads: tuple[int, ...] = bounded((4, 4, 4, 8, 4, 4), 1)
    """Attention heads."""
    stack_kernel_sizes: tuple[int, ...] = bounded((31, 31, 15, 15, 15, 31), 1)
    """The kernel size of each stack's convolutions, in frames; odd."""
    query_head_dim: int = bounded(32, 2)
    """The size of a head's queries and keys."""
    value_head_dim: int = bounded(12, 1)
    """The size of a head's values."""
    dropout: float = bounded(0.1, 0, 0.9)
    """Inside the feed-forward modules."""
    spectral_channels: int = bounded(0, 0)
    """Take the convnet's spectral front end, which is far cheaper, with this many channels. 0 takes the paper's."""
    subsampling: int = bounded(4, 1)
    """Input frames for each output frame. The paper's form has 4: it halves the frame rate in the front end and
    again at the output. The spectral front end allows any number."""

    def __post_init__(self) -> None:
        if not self.stack_strides:
            raise AsrkitError("stack_strides needs a number for each stack, such as 1,2,4,2.")
        for name in _BY_STACK:
            if len(getattr(self, name)) != len(self.stack_strides):
                raise AsrkitError(
                    f"{name} has {len(getattr(self, name))} numbers, and stack_strides {len(self.stack_strides)}. "
                    "Give one number for each stack."
                )
        for kernel_size in self.stack_kernel_sizes:
            check_odd(kernel_size)
        if self.subsampling != 4 and not self.spectral_channels:
            raise AsrkitError(
                f"the paper's Zipformer subsamples by 4, not by {self.subsampling}. "
                "Set subsampling to 4, or set spectral_channels."
            )

    def build(self, num_features: int) -> nn.Module:
        return Zipformer(self, num_features)


class _ConvEmbed(nn.Module):
    """The paper's front end: three convolutions, of which one halves the frames, and a ConvNeXt layer."""

    def __init__(self, num_features: int, width: int) -> None:
        super().__init__()
        self.first = ImageConv(1, 8, 3, padding=1)
        self.second = ImageConv(8, 32, 3, stride=2, padding=1)
        self.third = ImageConv(32, 128, 3, stride=(1, 2), padding=1)
        self.depthwise = ImageConv(128, 128, 7, padding=3, groups=128)
        self.expand = nn.Linear(128, 384)
        self.contract = nn.Linear(384, 128)
        self.project = nn.Linear(128 * ((num_features + 3) // 4), width)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return [batch, frames / 2, width] and its lengths."""
        image = swoosh_r(self.first(features[:, None]))  # [batch, channels, frames, bins]
        image = swoosh_r(self.second(image * frame_mask(lengths, features).to(image.dtype)[:, None]))
        lengths = strided_lengths(lengths, 2)
        mask = frame_mask(lengths, image.transpose(1, 2))[:, None]
        image = swoosh_r(self.third(image * mask)) * mask
        mixed = self.depthwise(image).permute(0, 2, 3, 1)
        x = image.permute(0, 2, 3, 1) + self.contract(swoosh_l(self.expand(mixed)))
        return self.project(x.flatten(2)), lengths


class _Downsample(nn.Module):
    """A learnt weighted mean of every `stride` frames, with padding as zero."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.logits = nn.Parameter(torch.zeros(stride))

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        groups = (x.shape[1] - 1) // self.stride + 1
        padded = F.pad(x * valid[:, :, None], [0, 0, 0, groups * self.stride - x.shape[1]])
        grouped = padded.reshape(x.shape[0], groups, self.stride, x.shape[2])
        return (grouped * self.logits.softmax(0).to(x.dtype)[:, None]).sum(2, dtype=x.dtype)


class _Stack(nn.Module):
    def __init__(self, config: ZipformerConfig, index: int) -> None:
        super().__init__()
        self.width = config.stack_dims[index]
        self.stride = config.stack_strides[index]
        self.head_dim = config.query_head_dim
        self.downsample = _Downsample(self.stride) if self.stride > 1 else None
        self.bypass = Bypass(self.width) if self.stride > 1 else None
        self.blocks = nn.ModuleList(
            ZipformerBlock(
                self.width,
                config.stack_feedforward_dims[index],
                config.stack_heads[index],
                config.query_head_dim,
                config.value_head_dim,
                config.stack_kernel_sizes[index],
                config.dropout,
            )
            for _ in range(config.stack_layers[index])
        )

    def forward(self, before: Tensor, valid: Tensor, chunks: Chunks | None) -> Tensor:
        x = before
        if self.downsample is not None:
            x = self.downsample(x, valid)
        valid = valid[:, :: self.stride]
        chunks = coarser(chunks, self.stride)
        bias = key_bias(visible_keys(valid, chunks), x)
        rotation = rotations(bias.shape[3], self.head_dim, x)
        for block in self.blocks:
            x = block(x, rotation, valid, bias, chunks)
        if self.bypass is not None:
            x = self.bypass(before, repeat_frames(x, self.stride, before.shape[1]))
        return x


class Zipformer(nn.Module):
    def __init__(self, config: ZipformerConfig, num_features: int) -> None:
        super().__init__()
        self.output_dim = max(config.stack_dims)
        self.subsampling = config.subsampling
        first_width = config.stack_dims[0]
        self.embed: nn.Module
        self.spectral = None
        self.downsample = None
        if config.spectral_channels:
            self.front_stride = config.subsampling
            self.front_reach = REACH * config.subsampling
            self.embed = SpectralSubsampling(config.subsampling, num_features, config.spectral_channels)
            self.spectral = SpectralLayers(num_features, config.spectral_channels, first_width)
        else:
            self.front_stride = 2
            self.front_reach = _PAPER_REACH
            self.embed = _ConvEmbed(num_features, first_width)
            self.downsample = _Downsample(2)
        self.chunk_multiple = math.lcm(self.front_stride * math.lcm(*config.stack_strides), self.subsampling)
        self.norm = BiasNorm(first_width)
        self.stacks = nn.ModuleList(_Stack(config, index) for index in range(len(config.stack_strides)))

    def _front_end(self, features: Tensor, lengths: Tensor) -> Tensor:
        x, lengths = self.embed(features, lengths)
        if self.spectral is not None:
            x = self.spectral(x, frame_mask(lengths, x))
        return self.norm(x)

    def forward(
        self, features: Tensor, lengths: Tensor, chunks: Chunks | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return [batch, frames, width] and its lengths. Each channel comes from the last stack that is so wide."""
        parts, part_lengths = as_utterances(features, lengths, self.front_reach, chunks)
        x = join_chunks(
            self._front_end(parts, part_lengths), features, self.front_stride, self.front_reach, chunks
        )
        valid = valid_frames(strided_lengths(lengths, self.front_stride), x)
        chunks = coarser(chunks, self.front_stride)
        x = F.pad(x, [0, self.output_dim - x.shape[2]])
        for stack in self.stacks:
            x = torch.cat([stack(x[:, :, : stack.width], valid, chunks), x[:, :, stack.width :]], 2)
        if self.downsample is not None:
            x = self.downsample(x, valid)
        return x, strided_lengths(lengths, self.subsampling)
