"""Choosing the search's scales on held-out data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection

from asrkit.decoding.search import Scales

_STEPS = {"lm_scale": 0.2, "blank_penalty": 1.0, "word_penalty": 1.0}
_FURTHEST = 12


def tune_scales(errors_with: Callable[[Scales], int], start: Scales, free: Collection[str]) -> Scales:
    """Move each of the `free` scales in turn while the errors fall, then again in half steps.

    A tie keeps the earlier value, so a small tuning set leaves the scales near `start`.

    >>> tune_scales(lambda s: abs(s.blank_penalty - 2.5), Scales(), ["blank_penalty"]).blank_penalty
    2.5
    """
    errors, best = functools.cache(errors_with), start
    for size in (1.0, 0.5):
        for name in (name for name in _STEPS if name in free):
            before = best
            for direction in (-1, 1) if name == "lm_scale" else (1, -1):
                for _ in range(_FURTHEST):
                    moved = best._replace(
                        **{name: round(getattr(best, name) + direction * size * _STEPS[name], 3)}
                    )
                    if moved.lm_scale <= 0 or errors(moved) >= errors(best):
                        break
                    best = moved
                if best != before:
                    break
    return best
