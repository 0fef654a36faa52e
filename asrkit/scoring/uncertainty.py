"""How far an error rate, or the difference of two, can be trusted.

Each count is of one independent unit: a speaker or an utterance.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_DRAWS = 10_000
_DRAWS_AT_ONCE = 500


def interval(errors: Sequence[int] | np.ndarray, sizes: Sequence[int]) -> tuple[float, float]:
    """Return the bootstrap 95% interval of 100 · Σ errors / Σ sizes (Bisani and Ney 2004).

    >>> interval([1, 1], [10, 10])
    (10.0, 10.0)
    """
    kinds, counts = np.unique(np.stack([errors, sizes], axis=1), axis=0, return_counts=True)
    rng = np.random.default_rng(0)
    # Units with the same errors and size are one kind, and a draw says only how often it takes each kind.
    rates = []
    for _ in range(_DRAWS // _DRAWS_AT_ONCE):
        times_drawn = rng.multinomial(len(sizes), counts / len(sizes), _DRAWS_AT_ONCE)  # [draws, kinds]
        total_errors, total_sizes = (times_drawn @ kinds).T
        rates.append(100 * total_errors / np.maximum(total_sizes, 1))
    low, high = np.percentile(np.concatenate(rates), [2.5, 97.5])
    return float(low), float(high)


class Comparison(NamedTuple):
    difference: float
    """The second system's rate less the first's, in points."""
    interval: tuple[float, float]
    p_value: float


def compare(first: Sequence[int], second: Sequence[int], sizes: Sequence[int]) -> Comparison:
    """Return how two systems' errors on the same units compare, by a two-sided paired permutation test."""
    differences = np.subtract(second, first)
    gaps, counts = np.unique(np.abs(differences), return_counts=True)
    kept_signs = np.random.default_rng(0).binomial(counts, 0.5, (_DRAWS, len(gaps)))
    as_large = np.abs((2 * kept_signs - counts) @ gaps) >= abs(differences.sum())
    return Comparison(
        100 * int(differences.sum()) / max(1, sum(sizes)),
        interval(differences, sizes),
        (int(as_large.sum()) + 1) / (_DRAWS + 1),
    )
