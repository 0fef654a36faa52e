"""Parakeet's encoder: the FastConformer of Rekesh et al. 2023, with Transformer-XL's relative positions.

Its parameters have the names and shapes that they have in transformers, so a `state_dict` passes either way. It is
plain torch, which trains and exports to ONNX. `models.precision` converts it for quick inference.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.models.layers.dropout import Dropout
from asrkit.models.layers.masking import strided_lengths, valid_frames


@dataclass(frozen=True)
class FastConformerConfig:
    """The fields of `encoder_config` in a config.json, with transformers' defaults."""

    num_mel_bins: int = 80
    hidden_size: int = 1024
    intermediate_size: int = 4096
    num_hidden_layers: int = 24
    num_attention_heads: int = 8
    conv_kernel_size: int = 9
    subsampling_factor: int = 8
    subsampling_conv_channels: int = 256
    attention_bias: bool = True
    convolution_bias: bool = True
    scale_input: bool = True
    dropout: float = 0.1

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> FastConformerConfig:
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: settings[name] for name in names if name in settings})


class Pointwise(nn.Conv1d):
    """A convolution over one frame, computed as a linear layer on [batch, frames, channels]."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__(in_channels, out_channels, 1, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight[:, :, 0], self.bias)


class Subsampling(nn.Module):
    """A strided convolution, and then strided separable ones. Each halves the frames and the bins."""

    def __init__(self, config: FastConformerConfig) -> None:
        super().__init__()
        channels = config.subsampling_conv_channels
        self.layers = nn.ModuleList([nn.Conv2d(1, channels, 3, 2, 1), nn.ReLU(inplace=True)])
        for _ in range(round(math.log2(config.subsampling_factor)) - 1):
            depthwise = nn.Conv2d(channels, channels, 3, 2, 1, groups=channels)
            self.layers.extend([depthwise, nn.Conv2d(channels, channels, 1), nn.ReLU(inplace=True)])
        bins = config.num_mel_bins // config.subsampling_factor
        self.linear = nn.Linear(channels * bins, config.hidden_size)

    def forward(self, features: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
        x = features[..., None].permute(0, 3, 1, 2)  # [batch, 1, frames, bins], with channels last in memory
        for layer in self.layers:
            if lengths is not None and getattr(layer, "stride", None) == (2, 2):
                x = x * valid_frames(lengths, x[:, 0])[:, None, :, None].to(x.dtype)
                lengths = strided_lengths(lengths, 2)
            x = layer(x)
        return self.linear(x.transpose(1, 2).flatten(2)), lengths


class FeedForward(nn.Module):
    def __init__(self, config: FastConformerConfig) -> None:
        super().__init__()
        self.linear1 = nn.Linear(config.hidden_size, config.intermediate_size, config.attention_bias)
        self.linear2 = nn.Linear(config.intermediate_size, config.hidden_size, config.attention_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear2(F.silu(self.linear1(x), inplace=True))


class RelativeAttention(nn.Module):
    """Frame i scores frame j as ((qᵢ + u) · kⱼ + (qᵢ + v) · rᵢ₋ⱼ) / √size, where r is a projected sinusoid."""

    def __init__(self, config: FastConformerConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads = config.num_attention_heads
        self.size = width // self.heads
        self.q_proj = nn.Linear(width, width, config.attention_bias)
        self.k_proj = nn.Linear(width, width, config.attention_bias)
        self.v_proj = nn.Linear(width, width, config.attention_bias)
        self.o_proj = nn.Linear(width, width, config.attention_bias)
        self.relative_k_proj: nn.Module = nn.Linear(width, width, bias=False)
        self.bias_u = nn.Parameter(torch.zeros(self.heads, self.size))
        self.bias_v = nn.Parameter(torch.zeros(self.heads, self.size))

    def _split_heads(self, x: Tensor) -> Tensor:
        """Return [batch, heads, frames, size] for [batch, frames, width]."""
        return x.reshape(x.shape[0], x.shape[1], self.heads, self.size).transpose(1, 2)

    def forward(self, x: Tensor, positions: Tensor, valid: Tensor | None) -> Tensor:
        batch, frames, _ = x.shape
        query, key, value = (self._split_heads(layer(x)) for layer in (self.q_proj, self.k_proj, self.v_proj))
        relative = self._split_heads(self.relative_k_proj(positions))
        by_distance = ((query + self.bias_v[:, None]) * self.size**-0.5) @ relative.transpose(2, 3)
        # Row i needs the columns from `frames` − i on. Rows that are one shorter shift each by one more, with no copy.
        bias = by_distance.flatten(2)[:, :, frames:].reshape(batch, self.heads, frames, -1)[..., :frames]
        scores = ((query + self.bias_u[:, None]) * self.size**-0.5) @ key.transpose(2, 3) + bias
        if valid is not None:
            scores = scores.masked_fill(~valid[:, None, None], -math.inf)
        # On a CPU, torch's fused attention is slower with a bias.
        attended = scores.softmax(3).to(value.dtype) @ value
        return self.o_proj(attended.transpose(1, 2).flatten(2))


class Convolution(nn.Module):
    """The batch norm always uses its stored statistics, so padding and the rest of a batch never affect a frame."""

    def __init__(self, config: FastConformerConfig) -> None:
        super().__init__()
        width = config.hidden_size
        bias = config.convolution_bias
        self.pointwise_conv1 = Pointwise(width, 2 * width, bias)
        self.depthwise_conv = nn.Conv1d(width, width, config.conv_kernel_size, groups=width, bias=bias)
        self.norm = nn.BatchNorm1d(width)
        self.pointwise_conv2 = Pointwise(width, width, bias)

    def forward(self, x: Tensor, valid: Tensor | None) -> Tensor:
        x = F.glu(self.pointwise_conv1(x))
        if valid is not None:
            x = x * valid[:, :, None].to(x.dtype)
        conv, norm = self.depthwise_conv, self.norm
        # An image of one row with channels last, so nothing is transposed in memory.
        image = x[:, None].permute(0, 3, 1, 2)
        padding = (0, conv.kernel_size[0] // 2)
        image = F.conv2d(image, conv.weight[:, :, None], conv.bias, padding=padding, groups=conv.groups)
        image = F.batch_norm(image, norm.running_mean, norm.running_var, norm.weight, norm.bias)
        return self.pointwise_conv2(F.silu(image[:, :, 0].transpose(1, 2)))


class Block(nn.Module):
    def __init__(self, config: FastConformerConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.norm_feed_forward1 = nn.LayerNorm(width)
        self.feed_forward1 = FeedForward(config)
        self.norm_self_att = nn.LayerNorm(width)
        self.self_attn = RelativeAttention(config)
        self.norm_conv = nn.LayerNorm(width)
        self.conv = Convolution(config)
        self.norm_feed_forward2 = nn.LayerNorm(width)
        self.feed_forward2 = FeedForward(config)
        self.norm_out = nn.LayerNorm(width)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, positions: Tensor, valid: Tensor | None) -> Tensor:
        x = x.add(self.dropout(self.feed_forward1(self.norm_feed_forward1(x))), alpha=0.5)
        x = x + self.dropout(self.self_attn(self.norm_self_att(x), positions, valid))
        x = x + self.dropout(self.conv(self.norm_conv(x), valid))
        x = x.add(self.dropout(self.feed_forward2(self.norm_feed_forward2(x))), alpha=0.5)
        return self.norm_out(x)


def _sinusoids(x: Tensor) -> Tensor:
    """Return [1, 2 · frames + 1, width] for the distances from `frames` down to −`frames`."""
    _, frames, width = x.shape
    distances = frames - torch.arange(2 * frames + 1, device=x.device)
    angles = distances[:, None] / 10000 ** (torch.arange(0, width, 2, device=x.device) / width)
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)[None]


def run_blocks(blocks: Iterable[nn.Module], x: Tensor, valid: Tensor | None) -> Tensor:
    positions = _sinusoids(x)
    for block in blocks:
        x = block(x, positions, valid)
    return x


class FastConformer(nn.Module):
    def __init__(self, config: FastConformerConfig) -> None:
        super().__init__()
        self.input_scale = math.sqrt(config.hidden_size) if config.scale_input else 1.0
        self.subsampling = Subsampling(config)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))

    def embed(self, features: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
        x, lengths = self.subsampling(features, lengths)
        return x.float() * self.input_scale, lengths  # under autocast the residual stream stays in float32

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Return [batch, ⌈frames / subsampling_factor⌉, width] and its lengths, for [batch, frames, bins].

        Without `lengths`, no frame is padding.
        """
        x, lengths = self.embed(features, lengths)
        return run_blocks(self.layers, x, None if lengths is None else valid_frames(lengths, x)), lengths


class ProjectedFastConformer(nn.Module):
    """All of Parakeet that runs once for each frame: the encoder, and a CTC layer or the joint's first projection."""

    def __init__(self, config: FastConformerConfig, outputs: int, is_ctc: bool) -> None:
        super().__init__()
        self.is_ctc = is_ctc
        self.encoder = FastConformer(config)
        if is_ctc:
            self.ctc_head = Pointwise(config.hidden_size, outputs)
        else:
            self.encoder_projector = nn.Linear(config.hidden_size, outputs)

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Return [batch, frames, outputs] and its lengths. A CTC layer gives logits, in the model's own order."""
        x, lengths = self.encoder(features, lengths)
        with torch.autocast(x.device.type, enabled=False):
            return (self.ctc_head if self.is_ctc else self.encoder_projector)(x), lengths
