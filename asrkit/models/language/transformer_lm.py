"""A causal Transformer over word pieces, whose input and output share one embedding."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.models.layers.attention import apply_rotary, attention_weights, by_head, key_bias, rotations

_HEAD_DIM = 64
_INITIAL_GAIN = 0.25
"""The final norm's initial gain. New blocks are the identity, so with a gain of 1 each piece would predict itself."""


@dataclass(frozen=True)
class TransformerLmConfig:
    width: int = bounded(256, _HEAD_DIM)
    """A multiple of 64, which is the size of an attention head."""
    num_layers: int = bounded(4, 1)
    dropout: float = bounded(0.0, 0, 0.9)
    """On each block's output. It helps only with several epochs."""

    def __post_init__(self) -> None:
        if self.width % _HEAD_DIM:
            raise AsrkitError(f"width must be a multiple of {_HEAD_DIM}, not {self.width}.")


class _Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.heads = width // _HEAD_DIM
        self.attention_norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.feedforward_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 4 * width, bias=False)
        self.contract = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)
        # The block starts as the identity.
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.contract.weight)

    def forward(self, x: Tensor, rotary: Tensor, mask: Tensor | None) -> Tensor:
        normed = self.attention_norm(x)
        query = apply_rotary(self.query(normed), rotary, _HEAD_DIM)
        key = apply_rotary(self.key(normed), rotary, _HEAD_DIM)
        value = by_head(self.value(normed), self.heads)
        if self.training and x.is_cpu and mask is None:
            causal = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
            attended = attention_weights(query, key, key_bias(causal, query)) @ value
        else:
            attended = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        x = x + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        hidden = F.relu(self.expand(self.feedforward_norm(x))).square()
        return x + self.dropout(self.contract(hidden))


class TransformerLm(nn.Module):
    def __init__(self, config: TransformerLmConfig, num_pieces: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(num_pieces, config.width)
        nn.init.normal_(self.embed.weight, std=0.5 * config.width**-0.5)
        self.bias = nn.Parameter(torch.zeros(num_pieces))
        self.embed_norm = nn.LayerNorm(config.width)
        self.blocks = nn.ModuleList(_Block(config.width, config.dropout) for _ in range(config.num_layers))
        self.norm = nn.LayerNorm(config.width)

    @torch.no_grad()
    def start_as_unigram(self, counts: Tensor) -> None:
        """Make a new model predict about the frequencies of `counts`, [pieces]."""
        self.bias.copy_(((counts + 1) / (counts + 1).sum()).log())
        self.norm.weight.fill_(_INITIAL_GAIN)

    def forward(self, pieces: Tensor, positions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """Return the logits of the piece after each of `pieces`, [batch, length, pieces].

        Args:
            pieces: [batch, length].
            positions: [length], each piece's position in its sentence. By default 0, 1, 2 and so on.
            mask: [length, length], True where a row's piece attends to a column's. By default it is causal.
        """
        x = self.embed_norm(self.embed(pieces))
        rotary = rotations(pieces.shape[1], _HEAD_DIM, x)
        if positions is not None:
            rotary = rotary[:, positions]
        for block in self.blocks:
            x = block(x, rotary, mask)
        return F.linear(self.norm(x), self.embed.weight, self.bias)
