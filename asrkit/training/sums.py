"""A `Loss` as a flat dictionary of sums, which one all-reduce adds up and a checkpoint can store.

A prefix on each key says which field of the `Loss` it came from. Tallies have no prefix.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from asrkit.training.task import Loss, Metric

_METRIC = "metric:"
_DIVISOR = "divisor:"
_SECONDS = "time: "
_LEFT_OUT = "left out: "
WAITING = f"{_SECONDS}waiting for data"


def add(sums: dict[str, Any], values: Mapping[str, Any], prefix: str = "") -> None:
    for name, value in values.items():
        if isinstance(value, Tensor):
            value = value.detach().double()
        key = prefix + name
        sums[key] = sums[key] + value if key in sums else value


def add_loss(sums: dict[str, Any], loss: Loss) -> None:
    metrics = {"loss": Metric(loss.total, loss.count), **loss.metrics}
    add(sums, {"count": loss.count, **loss.tallies})
    add(sums, loss.left_out, _LEFT_OUT)
    add(sums, loss.seconds, _SECONDS)
    add(sums, {name: metric.total for name, metric in metrics.items()}, _METRIC)
    add(sums, {name: metric.divisor for name, metric in metrics.items()}, _DIVISOR)


def _select(sums: Mapping[str, float], prefix: str) -> dict[str, float]:
    return {key.removeprefix(prefix): value for key, value in sums.items() if key.startswith(prefix)}


def means(sums: Mapping[str, float]) -> dict[str, float]:
    """Return the loss and the metrics. A metric whose divisor is zero is NaN."""
    divisors = _select(sums, _DIVISOR)
    return {
        name: sums[_METRIC + name] / divisor if divisor else math.nan for name, divisor in divisors.items()
    }


def left_out(sums: Mapping[str, float]) -> dict[str, float]:
    return _select(sums, _LEFT_OUT)


def seconds(sums: Mapping[str, float]) -> dict[str, float]:
    return _select(sums, _SECONDS)


def tallies(sums: Mapping[str, float]) -> dict[str, float]:
    prefixes = (_METRIC, _DIVISOR, _SECONDS, _LEFT_OUT)
    return {key: value for key, value in sums.items() if key != "count" and not key.startswith(prefixes)}
