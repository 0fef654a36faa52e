"""Declaring a setting that takes only some values."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any


def bounded(default: Any, low: float, high: float = math.inf, *, above: bool = False) -> Any:
    """Return a field for a number, or a tuple of numbers, from `low` (exclusive with `above`) to `high`."""
    return dataclasses.field(default=default, metadata={"bounds": (low, high, above)})


def named(default: str, registry: Collection[str]) -> Any:
    """Return a field for a word that must be in `registry`, to which plugins may add."""
    return dataclasses.field(default=default, metadata={"registry": registry})


def variant(selector: str, choices: Mapping[str, type]) -> Any:
    """Return a field whose dataclass is the one of `choices` that the earlier field `selector` names."""
    return dataclasses.field(default=None, metadata={"variant": (selector, choices)})
