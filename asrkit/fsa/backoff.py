"""Finding a bigram's back-off structure in its matrix, so that a step of the denominator need not read the matrix.

An estimated bigram is P(c|a) = weight(a) · unigram(c) + extra(a, c), where `extra` is zero for every pair that the
text did not have. The matrix alone shows this, whichever file or program it came from. Nothing is assumed: every entry
is checked, and one that the product does not give to within float32's rounding gets an extra of its own.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from asrkit.core.kernels import kernel
from asrkit.fsa.trellis import group_starts

ARC_BLOCK = 4
"""Each token's arcs are padded to a multiple of this, with arcs of probability zero."""
_FEWEST_CLASSES = 129
_MOST_DENSITY = 0.4
"""With fewer classes, or with a larger share of extras, the dense product is as fast."""
_ROUNDING = np.float32(4e-6)
"""Log weights this close are equal: it is four of float32's steps at a log weight of -10."""
_SAMPLED_COLUMNS = 128
_AGREEING_COLUMNS = 8
_LARGEST_FACTOR = 10.0


@dataclass(frozen=True, eq=False)
class Backoff:
    """A bigram without its diagonal, in float32 logarithms. Direction 0 is forward, and 1 is backward."""

    factors: np.ndarray
    """[2, classes]: each row's back-off weight, and each column's unigram."""
    first_arc: np.ndarray
    """[2, classes + 1]: where the extras start that enter each token, in each direction."""
    other: np.ndarray
    weight: np.ndarray
    """[arcs] each: the token at an extra's other end, and its weight."""


def _row_weights(bigram: np.ndarray) -> np.ndarray:
    """Return each row's back-off weight relative to one reference row, or -inf where it shows none.

    In the columns where both rows back off, they differ by a constant. A flat row backs off in most columns, but
    the very flattest may be special, such as the row of an unused token.
    """
    sample = bigram[:, np.linspace(0, len(bigram) - 1, min(len(bigram), _SAMPLED_COLUMNS), dtype=int)]
    reference = sample[sample.clip(min=-100).sum(1).argsort()[-len(sample) // 10]]
    gaps = np.sort(sample - reference, axis=1)
    agree = gaps[:, _AGREEING_COLUMNS - 1 :] - gaps[:, : 1 - _AGREEING_COLUMNS] <= _ROUNDING
    lowest = gaps[np.arange(len(gaps)), agree.argmax(1) + _AGREEING_COLUMNS // 2]
    return np.where(agree.any(1), lowest, np.float32(-np.inf))


@kernel
def _fit_columns(bigram: np.ndarray, rows: np.ndarray, is_extra: np.ndarray) -> np.ndarray:
    """Return each column's unigram, and mark the entries that need an extra.

    The unigram is the most that leaves no extra negative. Adding the mean of what is left takes out the rounding.
    """
    classes = len(bigram)
    columns = np.full(classes, np.inf, np.float32)
    for a in range(classes):
        row, weight, kept = bigram[a], rows[a], columns[a]
        for c in range(classes):
            excess = row[c] - weight
            columns[c] = excess if excess < columns[c] else columns[c]
        columns[a] = kept
    sums = np.zeros(classes, np.float32)
    counts = np.zeros(classes, np.float32)
    for a in range(classes):
        row, weight, marks = bigram[a], rows[a], is_extra[a]
        for c in range(classes):
            excess = row[c] - weight - columns[c]
            backs_off = abs(excess) <= _ROUNDING
            sums[c] += excess if backs_off else np.float32(0)
            counts[c] += np.float32(backs_off)
            marks[c] = (not backs_off) & (row[c] > np.float32(-np.inf))
        marks[a] = False
    for c in range(classes):
        columns[c] += sums[c] / max(1, counts[c])
    return columns


def _lay_out(factors: np.ndarray, before: np.ndarray, after: np.ndarray, weights: np.ndarray) -> Backoff:
    classes = factors.shape[1]
    entered = np.concatenate([after, classes + before])
    order = entered.argsort(kind="stable")
    starts = group_starts(entered, 2 * classes)
    padded = np.append(0, (-(-np.diff(starts) // ARC_BLOCK) * ARC_BLOCK).cumsum())
    places = np.arange(len(order)) + (padded - starts)[entered[order]]
    other = np.zeros(padded[-1], np.int32)
    other[places] = np.concatenate([before, after])[order]
    weight = np.full(padded[-1], -np.inf, np.float32)
    weight[places] = np.tile(weights, 2)[order]
    return Backoff(
        factors, np.stack([padded[: classes + 1], padded[classes:]]).astype(np.int32), other, weight
    )


@np.errstate(invalid="ignore")  # -inf − -inf
def find_backoff(matrix: Tensor) -> Backoff | None:
    """Return the structure of a matrix of log P(column | row), or None if using it would save no time.

    A matrix on a GPU is not searched, since the host would wait for it.
    """
    classes = len(matrix)
    if classes < _FEWEST_CLASSES or matrix.device.type != "cpu":
        return None
    bigram = matrix.detach().float().contiguous().numpy()
    rows = _row_weights(bigram)
    if np.isfinite(rows).mean() < 1 - _MOST_DENSITY:
        return None

    is_extra = np.empty(bigram.shape, bool)
    columns = _fit_columns(bigram, rows, is_extra)
    factors = np.stack([rows + columns.max(), columns - columns.max()])
    if np.count_nonzero(is_extra) > _MOST_DENSITY * bigram.size or not factors.max() <= _LARGEST_FACTOR:
        return None

    before, after = np.divmod(np.flatnonzero(is_extra), classes)
    whole = bigram[before, after].astype(np.float64)
    log_share = factors[0, before] - whole + factors[1, after]
    return _lay_out(factors, before, after, whole + np.log(-np.expm1(log_share.clip(max=-1e-30))))
