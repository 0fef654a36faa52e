"""The exact transducer loss (Graves 2012)."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asrkit.fsa.checks import check_room, check_targets, lengths_within
from asrkit.fsa.transducer.sums import UNUSED, arc_scores, lattice_total


def next_tokens(tokens: np.ndarray, counts: np.ndarray, width: int, blank: int = 0) -> Tensor:
    """Return [batch, width]: each target's tokens, then `blank`, then `UNUSED`. `tokens` is all targets in a row."""
    places = np.arange(width)
    padded = np.where(places > counts[:, None], UNUSED, blank)
    padded[places < counts[:, None]] = tokens
    return torch.from_numpy(padded)


def total_by_diagonals(scores: Tensor, frames: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Do `lattice_total` where a token's arc advances one frame less than the blank's arc of its pair.

    The first pair leads to (t + 1, u) and to (t, u + 1). Both lie on the next diagonal, so with each cell (t, u) moved
    to (t + u, u) the arcs are those of `lattice_total`.
    """
    batch, span, width, arcs = scores.shape
    padded = F.pad(scores.transpose(1, 2), [0, 0, 0, width], value=-torch.inf)
    # Reshaping with rows one element shorter shifts row u to the right by u.
    skewed = padded.flatten(1, 2)[:, :-width].reshape(batch, width, span + width - 1, arcs).transpose(1, 2)
    totals, posteriors = lattice_total(skewed, frames + counts, counts)
    by_row, by_frame, by_token, by_arc = posteriors.stride()
    return totals, posteriors.as_strided(scores.shape, (by_row, by_frame, by_frame + by_token, by_arc))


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
    check_room(counts, width, "logits")

    def on_device(values: np.ndarray | Tensor) -> Tensor:
        return torch.as_tensor(values).to(logits.device, non_blocking=True)

    is_padding = on_device(np.arange(span) >= frames[:, None])
    cell_tokens = torch.where(
        is_padding[:, :, None], UNUSED, on_device(next_tokens(tokens, counts, width))[:, None]
    )
    totals, _ = total_by_diagonals(arc_scores(logits, cell_tokens), on_device(frames), on_device(counts))
    return -totals
