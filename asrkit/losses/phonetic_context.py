"""Frame-wise cross-entropy on a token and its two neighbours, as a regulariser of LF-MMI.

LF-MMI in CTC's topology makes most frames blank, and so asks little of them. Here every frame must name the nearest
token of the alignment, the token before that and the token after it. The three outputs factor the context-dependent
states of Kaldi's cross-entropy output, so no decision tree is needed. Decoding does not use them.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def context_targets(alignment: Tensor) -> Tensor:
    """Return each frame's left, nearest and right token, [3, batch, frames]. Past the ends, the token is 0.

    `alignment`, [batch, frames], has each frame's class in CTC's topology, and blanks in the padding.

    >>> context_targets(torch.tensor([[0, 5, 5, 0, 0, 7, 0]]))[:, 0].tolist()
    [[0, 0, 0, 0, 5, 5, 5], [5, 5, 5, 5, 7, 7, 7], [7, 7, 7, 7, 0, 0, 0]]
    """
    batch, frames = alignment.shape
    time = torch.arange(frames, device=alignment.device).expand(batch, -1)
    is_start = (alignment != 0) & (alignment != F.pad(alignment, [1, -1]))
    begun = is_start.cumsum(1)

    # Each utterance's tokens and their first frames, from column 1. Other frames write to column 0, which is reset.
    column = begun * is_start
    tokens = alignment.new_zeros(batch, frames + 2).scatter_(1, column, alignment)
    starts = torch.full_like(tokens, 3 * frames).scatter_(1, column, time)
    tokens[:, 0] = 0
    starts[:, 0] = -frames

    next_is_nearer = starts.gather(1, begun + 1) - time < time - starts.gather(1, begun)
    nearest = begun + next_is_nearer
    return torch.stack([tokens.gather(1, (nearest + shift).clamp(min=0)) for shift in (-1, 0, 1)])


class ContextOutput(nn.Module):
    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        self.outputs = nn.ModuleList(nn.Linear(width, num_classes) for _ in ("left", "nearest", "right"))

    def forward(self, encoded: Tensor, lengths: Tensor, alignment: Tensor) -> Tensor:
        """Return the cross-entropy of `encoded`, [batch, frames, width], summed over frames and outputs: [batch]."""
        scores = torch.stack([output(encoded) for output in self.outputs]).float().log_softmax(3)
        chosen = scores.gather(3, context_targets(alignment)[..., None]).sum((0, 3))
        is_padding = torch.arange(encoded.shape[1]) >= lengths[:, None]
        return -chosen.masked_fill(is_padding.to(encoded.device, non_blocking=True), 0).sum(1)
