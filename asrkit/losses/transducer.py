"""The exact transducer loss (Graves 2012)."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asrkit.fsa.checks import check_targets, lengths_within
from asrkit.fsa.transducer.sums import UNUSED, arc_scores, lattice_total


def next_tokens(tokens: np.ndarray, counts: np.ndarray, width: int) -> Tensor:
    """Return [batch, width]: each target's tokens, then 0, then `UNUSED`. `tokens` is all targets concatenated."""
    places = np.arange(width)
    padded = np.where(places > counts[:, None], UNUSED, 0)
    padded[places < counts[:, None]] = tokens
    return torch.from_numpy(padded)


def _skew_diagonals(scores: Tensor) -> Tensor:
    """Return [batch, frames + tokens, tokens + 1, 2], in which cell (t, u) has moved to (t + u, u).

    A token's arc goes to (t, u + 1), and blank's to (t + 1, u). Both lead to the next diagonal, so in this
    layout every arc takes one step.
    """
    batch, frames, width, _ = scores.shape
    padded = F.pad(scores.transpose(1, 2), [0, 0, 0, width], value=-torch.inf)
    # Reshaping with rows one element shorter shifts row u to the right by u.
    shifted = padded.flatten(1, 2)[:, :-width].reshape(batch, width, frames + width - 1, 2)
    return shifted.transpose(1, 2)


def transducer_loss(
    logits: Tensor, lengths: Tensor | Sequence[int], targets: Sequence[Sequence[int]]
) -> Tensor:
    """Return −log P(target) for each utterance, summed over all alignments. A frame may emit any number of tokens.

    Args:
        logits: [batch, frames, tokens + 1, classes], the joiner's unnormalised output. Class 0 is blank.
        lengths: [batch]. What lies past a length, or past a target's end, is never read.
        targets: the token ids of each utterance, from 1 to classes − 1.

    The result is float32, or float64 if `logits` is. A target without a path gets inf, and an utterance with
    NaN or +inf among its logits gets NaN; both have a zero gradient.

    >>> transducer_loss(torch.zeros(1, 2, 2, 2), [2], [[1]]).neg().exp()  # two paths of three arcs
    tensor([0.2500])
    """
    if not isinstance(logits, Tensor) or not logits.is_floating_point():
        raise ValueError("logits must be a floating-point tensor")
    if logits.dim() != 4 or 0 in logits.shape[2:]:
        raise ValueError(
            f"logits must have shape [batch, frames, tokens + 1, classes], not {list(logits.shape)}"
        )
    if logits.device.type == "mps":  # it has no float64
        return transducer_loss(logits.cpu(), lengths, targets).to(logits.device)
    batch, span, width, classes = logits.shape
    frames = lengths_within(lengths, logits, "logits")
    tokens, counts = check_targets(targets, batch, classes, "logits")
    if batch == 0:
        return logits.sum((1, 2, 3))
    if counts.max() >= width:
        row = int(counts.argmax())
        raise ValueError(f"targets[{row}] has {counts[row]} tokens, but logits has room for {width - 1}")

    def on_device(values: np.ndarray | Tensor) -> Tensor:
        return torch.as_tensor(values).to(logits.device, non_blocking=True)

    is_padding = on_device(np.arange(span) >= frames[:, None])
    cell_tokens = torch.where(
        is_padding[:, :, None], UNUSED, on_device(next_tokens(tokens, counts, width))[:, None]
    )
    scores = _skew_diagonals(arc_scores(logits, cell_tokens))
    totals, _ = lattice_total(scores, on_device(frames + counts), on_device(counts))
    return -totals
