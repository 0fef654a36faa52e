"""The Conformer encoder (Gulati et al. 2020), with layer norm in place of its batch norm."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.settings import bounded
from asrkit.models.encoders.transformer import AttendingConfig
from asrkit.models.layers.attention import (
    RelativeSelfAttention,
    RotarySelfAttention,
    key_bias,
    pool_frames,
    repeat_frames,
    residual_stream,
    rotations,
    sinusoids,
)
from asrkit.models.layers.chunks import Chunks, as_utterances, coarser, join_chunks, visible_keys
from asrkit.models.layers.depthwise import DepthwiseConv, check_odd
from asrkit.models.layers.dropout import Dropout
from asrkit.models.layers.feed_forward import FeedForward
from asrkit.models.layers.layer_norm import LayerNorm
from asrkit.models.layers.masking import frame_mask, strided_lengths, valid_frames
from asrkit.models.layers.spectral import REACH


@dataclass(frozen=True)
class ConformerConfig(AttendingConfig):
    ONLY_WITH: ClassVar[dict[str, tuple[str, ...]]] = {
        "--is-espnet-structure false": ("rotary_positions", "norm_each_block")
    }

    kernel_size: int = bounded(31, 1)
    """The kernel size of each block's depthwise convolution, in frames; odd."""
    norm_each_block: bool = False
    """End each block with a layer norm, as the paper does. With false, only the last block is followed by one."""
    is_espnet_structure: bool = False
    """ESPnet's form: the paper's positional encoding and layer norms, one more layer norm at the end, and scaled
    attention scores in place of a scaled query."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_odd(self.kernel_size)
        if self.is_espnet_structure:
            object.__setattr__(self, "rotary_positions", False)
            object.__setattr__(self, "norm_each_block", True)

    def build(self, num_features: int) -> nn.Module:
        return Conformer(self, num_features)


class _Convolution(nn.Module):
    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.input_norm = LayerNorm(width)
        self.norm = LayerNorm(width)
        self.expand = nn.Linear(width, 2 * width)
        self.project = nn.Linear(width, width)
        self.conv = DepthwiseConv(width, kernel_size)

    def forward(self, x: Tensor, valid: Tensor, chunks: Chunks | None) -> Tensor:
        x = F.glu(self.expand(self.input_norm(x))) * valid[:, :, None]
        return self.project(F.silu(self.norm(self.conv(x, chunks))))


def _self_attention(config: ConformerConfig) -> RotarySelfAttention | RelativeSelfAttention:
    if config.rotary_positions:
        return RotarySelfAttention(config.attention_dim, config.nhead)
    return RelativeSelfAttention(config.attention_dim, config.nhead, config.is_espnet_structure)


class _Block(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        width = config.attention_dim
        self.stride = config.attention_stride
        self.first_feed_forward = FeedForward(width, config.feedforward_dim, nn.SiLU(), config.dropout)
        self.second_feed_forward = FeedForward(width, config.feedforward_dim, nn.SiLU(), config.dropout)
        self.attention_norm = LayerNorm(width)
        self.norm = LayerNorm(width) if config.norm_each_block else nn.Identity()
        self.attention = _self_attention(config)
        self.convolution = _Convolution(width, config.kernel_size)
        self.dropout = Dropout(config.dropout)
        config.shrink(
            self.first_feed_forward[-1],
            self.attention.out,
            self.convolution.project,
            self.second_feed_forward[-1],
        )

    def forward(
        self, x: Tensor, positions: Tensor, valid: Tensor, bias: Tensor, chunks: Chunks | None
    ) -> Tensor:
        x = x.add(self.dropout(self.first_feed_forward(x)), alpha=0.5)
        attending = pool_frames(self.attention_norm(x), valid, self.stride)
        attended = self.attention(attending, positions, bias, coarser(chunks, self.stride))
        x = x + self.dropout(repeat_frames(attended, self.stride, x.shape[1]))
        x = x + self.dropout(self.convolution(x, valid, chunks))
        x = x.add(self.dropout(self.second_feed_forward(x)), alpha=0.5)
        return self.norm(x)


class Conformer(nn.Module):
    def __init__(self, config: ConformerConfig, num_features: int) -> None:
        super().__init__()
        self.output_dim = config.attention_dim
        self.subsampling = config.subsampling
        self.rotary = config.rotary_positions
        self.head_dim = config.head_dim
        self.stride = config.attention_stride
        self.chunk_multiple = config.subsampling * config.attention_stride if config.rotary_positions else 0
        self.front_reach = REACH * config.subsampling  # an upper bound for the papers' front ends
        self.embed = config.frontend(num_features)
        self.spectral = config.spectral_layers(num_features)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(_Block(config) for _ in range(config.num_encoder_layers))
        ends_with_norm = config.is_espnet_structure or not config.norm_each_block
        self.norm = LayerNorm(config.attention_dim) if ends_with_norm else nn.Identity()

    def _positions(self, frames: int, x: Tensor) -> Tensor:
        """Return the rotary embedding, or the sinusoids of the relative positions, for so many frames."""
        if self.rotary:
            return rotations(frames, self.head_dim, x)
        distances = torch.arange(frames - 1, -frames - 1, -1, device=x.device)
        return sinusoids(distances, self.output_dim).to(x.dtype)

    def _front_end(self, features: Tensor, lengths: Tensor) -> Tensor:
        x, lengths = self.embed(features, lengths)
        if self.spectral is not None:
            x = self.spectral(x, frame_mask(lengths, x))
        else:
            x = x * self.output_dim**0.5
        return self.dropout(x)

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
        valid = valid_frames(lengths, x)
        bias = key_bias(visible_keys(valid[:, :: self.stride], coarser(chunks, self.stride)), x)
        positions = self._positions(bias.shape[3], x)
        x = residual_stream(x)
        for block in self.blocks:
            x = block(x, positions, valid, bias, chunks)
        return self.norm(x), lengths
