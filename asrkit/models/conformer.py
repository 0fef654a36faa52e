"""The Conformer encoder (Gulati et al. 2020), with layer norm in place of its batch norm."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.settings import bounded
from asrkit.models.attention import RelativeSelfAttention, sinusoids
from asrkit.models.depthwise import DepthwiseConv, check_odd
from asrkit.models.dropout import Dropout
from asrkit.models.feed_forward import FeedForward
from asrkit.models.masking import valid_frames
from asrkit.models.transformer import TransformerConfig


@dataclass(frozen=True)
class ConformerConfig(TransformerConfig):
    kernel_size: int = bounded(31, 1)
    """Frames that each block's convolution sees; odd."""
    is_espnet_structure: bool = False
    """As in ESPnet: scale the attention scores in place of the query, and end with a layer norm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_odd(self.kernel_size)

    def build(self, num_features: int) -> nn.Module:
        return Conformer(self, num_features)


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
        self.first_feed_forward, self.second_feed_forward = (
            FeedForward(width, config.feedforward_dim, nn.SiLU(), config.dropout) for _ in range(2)
        )
        self.attention_norm, self.norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = RelativeSelfAttention(width, config.nhead, config.is_espnet_structure)
        self.convolution = _Convolution(width, config.kernel_size)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, distances: Tensor, valid: Tensor) -> Tensor:
        x = x.add(self.dropout(self.first_feed_forward(x)), alpha=0.5)
        x = x + self.dropout(self.attention(self.attention_norm(x), distances, valid))
        x = x + self.dropout(self.convolution(x, valid))
        return self.norm(x.add(self.dropout(self.second_feed_forward(x)), alpha=0.5))


class Conformer(nn.Module):
    def __init__(self, config: ConformerConfig, num_features: int) -> None:
        super().__init__()
        self.output_dim, self.subsampling = config.attention_dim, 4
        self.embed = config.frontend(num_features)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(_Block(config) for _ in range(config.num_encoder_layers))
        self.norm = nn.LayerNorm(config.attention_dim) if config.is_espnet_structure else nn.Identity()

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x, lengths = self.embed(features, lengths)
        x = self.dropout(x * self.output_dim**0.5)
        frames, valid = x.shape[1], valid_frames(lengths, x)
        distances = sinusoids(torch.arange(frames - 1, -frames - 1, -1, device=x.device), self.output_dim).to(
            x.dtype
        )
        for block in self.blocks:
            x = block(x, distances, valid)
        return self.norm(x), lengths
