"""Figures as sums, which can be added up over batches, ranks and steps, and divided at the end."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from asrkit.training.task import Loss

_METRIC = "metric:"
_DIVISOR = "divisor:"
TIME = "time: "
LEFT_OUT = "left out"
WAITING = f"{TIME}waiting for data"


def add(sums: dict[str, Any], values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if isinstance(value, Tensor):
            value = value.detach().double()
        sums[name] = sums[name] + value if name in sums else value


def add_loss(sums: dict[str, Any], loss: Loss) -> None:
    add(sums, {"count": loss.count, **loss.tallies})
    add(sums, {f"{name} {LEFT_OUT}": count for name, count in loss.left_out.items()})
    add(sums, {TIME + name: seconds for name, seconds in loss.seconds.items()})
    metrics = {"loss": (loss.total, loss.count), **loss.metrics}
    for name, (total, divisor, *_) in metrics.items():
        add(sums, {_METRIC + name: total, _DIVISOR + name: divisor})


def means(sums: Mapping[str, float]) -> dict[str, float]:
    """Return the loss and the metrics. One that was summed over nothing is NaN."""
    figures = {}
    for key, divisor in sums.items():
        if key.startswith(_DIVISOR):
            name = key.removeprefix(_DIVISOR)
            figures[name] = sums[_METRIC + name] / divisor if divisor else math.nan
    return figures


def tallies(sums: Mapping[str, float]) -> dict[str, float]:
    """Return the sums that are reported as they are."""
    return {
        key: value
        for key, value in sums.items()
        if key != "count" and not key.startswith((_METRIC, _DIVISOR))
    }
