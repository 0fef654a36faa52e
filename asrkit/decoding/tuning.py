"""Choosing scales on held-out data."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import TypeVar

from asrkit.decoding.lattice.word_lattice import Weights
from asrkit.decoding.search.graph_search import Scales, SearchConfig

T = TypeVar("T", Scales, Weights)
_FURTHEST = 12


def narrowed(config: SearchConfig) -> SearchConfig:
    """Return a search that is several times as quick, and still wide enough to rank scales."""
    return dataclasses.replace(config, beam=0.75 * config.beam, max_active=-(-config.max_active // 4))


def _step(name: str) -> float:
    """Scales are first tried lower, and penalties higher."""
    return -0.2 if name.endswith("_scale") else 1.0


def tune_scales(errors_with: Callable[[T], int], start: T, free: Collection[str]) -> T:
    """Move each of the `free` scales in turn while the errors fall, then again in half steps.

    A tie keeps the earlier value, so a small tuning set leaves the scales near `start`.

    >>> tune_scales(lambda s: abs(s.blank_penalty - 2.5), Scales(), ["blank_penalty"]).blank_penalty
    2.5
    """
    errors, best = functools.cache(errors_with), start
    for size in (1.0, 0.5):
        for name in (name for name in start._fields if name in free):
            before = best
            for step in (size * _step(name), -size * _step(name)):
                for _ in range(_FURTHEST):
                    value = round(getattr(best, name) + step, 3)
                    moved = best._replace(**{name: value})
                    lowest = {"lm_scale": 0.001}.get(name, 0 if name.endswith("_scale") else value)
                    if value < lowest or errors(moved) >= errors(best):
                        break
                    best = moved
                if best != before:
                    break
    return best
