"""Joined into asrkit.lang.lm.pruning."""

from asrkit.lang.lm.pruning import best_weight, interpolate

__all__ = ["best_weight", "interpolate"]
