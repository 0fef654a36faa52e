"""Figures as sums, which can be added up over batches, ranks and steps, and divided at the end."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from asrkit.training.task import Loss

_METRIC, _DIVISOR = "metric:", "divisor:"
TIME = "time: "
WAITING = f"{TIME}waiting for data"


def add(sums: dict[str, Any], values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        sums[name] = sums.get(name, 0.0) + (value.detach() if isinstance(value, Tensor) else value)


def add_loss(sums: dict[str, Any], loss: Loss) -> None:
    add(sums, {"count": loss.count, **loss.tallies})
    for name, (total, divisor) in {"loss": (loss.total, loss.count), **loss.metrics}.items():
        add(sums, {_METRIC + name: total, _DIVISOR + name: divisor})


def means(sums: Mapping[str, float]) -> dict[str, float]:
    """Return the loss and the metrics."""
    divisors = {key.removeprefix(_DIVISOR): value for key, value in sums.items() if key.startswith(_DIVISOR)}
    return {name: sums[_METRIC + name] / value if value else math.nan for name, value in divisors.items()}


def tallies(sums: Mapping[str, float]) -> dict[str, float]:
    return {
        key: value
        for key, value in sums.items()
        if key != "count" and not key.startswith((_METRIC, _DIVISOR))
    }
