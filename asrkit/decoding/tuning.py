"""Coordinate descent on decoding scales, to minimise the number of errors."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

from asrkit.decoding.search.graph_search import SearchConfig

_MOST_STEPS = 12
_LOWEST_LM_SCALE = 0.001


def narrow_search(config: SearchConfig) -> SearchConfig:
    """Return a search that is several times as quick, and still wide enough to rank scales."""
    return dataclasses.replace(config, beam=0.75 * config.beam, max_active=math.ceil(config.max_active / 4))


def _first_step(name: str) -> float:
    """Return the first step to try: downwards for a scale, and upwards for a penalty."""
    return -0.2 if name.endswith("_scale") else 1.0


def _lowest(name: str) -> float:
    if name == "lm_scale":
        return _LOWEST_LM_SCALE
    return 0.0 if name.endswith("_scale") else -math.inf


def tune_scales(
    errors_with: Callable[[Mapping[str, float]], int], start: Mapping[str, float], free: Sequence[str]
) -> tuple[dict[str, float], int]:
    """Return the best values found for the `free` scales, and the errors with them.

    Each scale in turn moves while the errors fall, and then each again in half steps. A tie keeps the earlier
    value, so a small tuning set leaves the scales near `start`.

    >>> tune_scales(lambda s: int(10 * abs(s["blank_penalty"] - 2.5)), {"blank_penalty": 0}, ["blank_penalty"])
    ({'blank_penalty': 2.5}, 0)
    """
    counted: dict[tuple[float, ...], int] = {}

    def errors(scales: Mapping[str, float]) -> int:
        key = tuple(scales.values())
        if key not in counted:
            counted[key] = errors_with(scales)
        return counted[key]

    def descend(scales: dict[str, float], name: str, step: float) -> dict[str, float]:
        for _ in range(_MOST_STEPS):
            moved = scales | {name: round(scales[name] + step, 3)}
            if moved[name] < _lowest(name) or errors(moved) >= errors(scales):
                break
            scales = moved
        return scales

    best = {name: start[name] for name in free}
    for size in (1.0, 0.5):
        for name in free:
            step = size * _first_step(name)
            moved = descend(best, name, step)
            best = moved if moved != best else descend(best, name, -step)
    return best, errors(best)
