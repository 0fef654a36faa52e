"""LF-MMI for plain token targets and a bigram."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from asrkit.fsa.backoff import find_backoff
from asrkit.fsa.checks import check_lengths, check_log_weights, check_targets
from asrkit.fsa.path_sum import path_sum
from asrkit.fsa.terms import BigramTerm, TokenGraphTerm
from asrkit.fsa.token_graphs import TokenGraphs
from asrkit.fsa.weighing import bigram_weights


def lfmmi_loss(
    log_probs: Tensor,
    lengths: Tensor | Sequence[int],
    targets: Sequence[Sequence[int]],
    bigram: Tensor,
    den_scale: float = 1.0,
) -> Tensor:
    """Return `den_scale` · log Z(H∘P) − log Z(H∘P∘target) for each utterance, exactly.

    Args:
        log_probs: [batch, frames, classes], class 0 being blank. It need not be normalised.
        lengths: [batch]. What lies past a length is never read.
        targets: the token ids of each utterance, from 1 to classes − 1.
        bigram: [classes, classes], log P(column | row). Row 0 is the start and column 0 the end.
            It may hold -inf.

    The result is differentiable in `log_probs` and `bigram`. It is float32, or float64 if `log_probs`
    is. A target that cannot fit its frames gets inf, and an utterance with NaN or +inf among its frames
    gets NaN; both have a zero gradient.

    >>> log_probs = torch.full((1, 2, 2), 0.5).log()
    >>> lfmmi_loss(log_probs, [2], [[1]], torch.zeros(2, 2)).neg().exp()  # three paths of four
    tensor([0.7500])
    """
    frames = check_lengths(log_probs, lengths)
    classes = log_probs.shape[2]
    if not isinstance(bigram, Tensor) or not bigram.is_floating_point():
        raise ValueError("bigram must be a floating-point tensor")
    if bigram.shape != (classes, classes):
        raise ValueError(f"bigram has shape {list(bigram.shape)}, but log_probs has {classes} classes")
    check_log_weights("bigram", bigram)
    if not math.isfinite(den_scale):
        raise ValueError(f"den_scale must be finite, not {den_scale}")
    graphs = TokenGraphs.linear(*check_targets(targets, len(frames), classes))
    denominator = BigramTerm(bigram, float(den_scale), find_backoff(bigram))
    numerator = TokenGraphTerm(graphs, bigram_weights(graphs, bigram), -1.0)
    losses, _ = path_sum([denominator, numerator], log_probs, frames, no_path=torch.inf)
    return losses
