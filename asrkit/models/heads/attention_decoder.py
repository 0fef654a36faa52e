"""The attention decoder: a Transformer that predicts each token from earlier tokens and the encoder's output."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.losses.head import HeadContext
from asrkit.models.encoders.transformer import with_positions
from asrkit.models.layers.attention import Attention
from asrkit.models.layers.dropout import Dropout
from asrkit.models.layers.feed_forward import FeedForward
from asrkit.models.layers.masking import valid_frames

_PADDING = -1


@dataclass(frozen=True)
class DecoderConfig:
    att_rate: float = bounded(0.0, 0, 0.99)
    """The attention decoder's share of the loss; CTC or LF-MMI has the rest. With 0 no decoder is built."""
    num_decoder_layers: int = bounded(6, 1)
    """The number of layers in the attention decoder, which is as wide as the encoder's output."""
    decoder_nhead: int = bounded(4, 1)
    """The attention decoder's number of heads. It must divide the width of the encoder's output."""
    decoder_feedforward_dim: int = bounded(2048, 1)
    """The inner width of the attention decoder's feed-forward modules."""
    decoder_dropout: float = bounded(0.1, 0, 0.9)
    """The dropout on the output of each of the attention decoder's modules."""
    label_smoothing: float = bounded(0.1, 0, 0.9)
    """The share of each target's probability that is spread over all tokens."""

    def build(self, context: HeadContext) -> "AttentionDecoder | None":
        return AttentionDecoder(self, context.width, context.num_classes) if self.att_rate else None


class _Block(nn.Module):
    def __init__(self, config: DecoderConfig, width: int) -> None:
        super().__init__()
        self.self_norm = nn.LayerNorm(width)
        self.source_norm = nn.LayerNorm(width)
        self.self_attention = Attention(width, config.decoder_nhead)
        self.source_attention = Attention(width, config.decoder_nhead)
        self.feed_forward = FeedForward(
            width, config.decoder_feedforward_dim, nn.ReLU(), config.decoder_dropout
        )
        self.dropout = Dropout(config.decoder_dropout)

    def forward(self, x: Tensor, encoded: Tensor, valid: Tensor) -> Tensor:
        normed = self.self_norm(x)
        x = x + self.dropout(self.self_attention(normed, normed, None))
        x = x + self.dropout(self.source_attention(self.source_norm(x), encoded, valid))
        return x + self.dropout(self.feed_forward(x))


class AttentionDecoder(nn.Module):
    """Class 0, the blank of the other heads, is the start and end symbol."""

    def __init__(self, config: DecoderConfig, width: int, num_classes: int) -> None:
        super().__init__()
        if width % config.decoder_nhead:
            raise AsrkitError(
                f"decoder_nhead {config.decoder_nhead} does not divide the encoder's width {width}. Change either."
            )
        self.att_rate = config.att_rate
        self.label_smoothing = config.label_smoothing
        self.embed = nn.Embedding(num_classes, width)
        nn.init.normal_(self.embed.weight, std=width**-0.5)
        self.blocks = nn.ModuleList(_Block(config, width) for _ in range(config.num_decoder_layers))
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, num_classes)

    def forward(self, encoded: Tensor, lengths: Tensor, previous: Tensor) -> Tensor:
        """Return [batch, positions, classes]: the logits of the token that follows each of `previous`."""
        x = with_positions(self.embed(previous))
        valid = valid_frames(lengths, encoded)
        for block in self.blocks:
            x = block(x, encoded, valid)
        return self.output(self.norm(x)).float()

    def loss(
        self, encoded: Tensor, lengths: Tensor, targets: Sequence[np.ndarray], smoothed: bool = True
    ) -> Tensor:
        """Return each target's cross-entropy, [targets], summed over its tokens and the end symbol.

        `encoded` is [targets, frames, width], or [1, frames, width] if all targets are for one utterance.
        """
        longest = max(len(target) for target in targets)
        rows = np.full((len(targets), longest + 2), _PADDING)
        for row, target in zip(rows, targets):
            row[: len(target) + 2] = [0, *target, 0]
        tokens = torch.from_numpy(rows).to(encoded.device, non_blocking=True)
        previous = tokens[:, :-1].clamp(min=0)
        following = tokens[:, 1:]
        logits = self(encoded, lengths, previous)
        losses = F.cross_entropy(
            logits.transpose(1, 2),
            following,
            ignore_index=_PADDING,
            reduction="none",
            label_smoothing=self.label_smoothing if smoothed else 0.0,
        )
        return losses.sum(1)
