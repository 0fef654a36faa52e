"""The course of the learning rate over a run."""

from __future__ import annotations

import math

from asrkit.training.optim.config import OptimizerConfig


def _cosine(start: float, end: float, fraction: float) -> float:
    """Return the point `fraction` of the way along half a cosine from `start` to `end`."""
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def learning_rate(config: OptimizerConfig, width: int, step: int, fraction: float) -> float:
    """Return the rate for the update that follows `step` others, `fraction` of the way through the run.

    >>> learning_rate(OptimizerConfig(lr_factor=2, warm_step=100), 256, 399, 0.5)
    0.00625
    """
    assert config.learning_rate is not None and config.warm_step is not None, "make_plan settles both"
    schedule = config.course
    if schedule == "one_cycle":
        peak = config.learning_rate if config.max_lr is None else config.max_lr
        first = peak / config.div_factor
        rising = config.pct_start
        if fraction < rising:
            return _cosine(first, peak, fraction / rising)
        return _cosine(peak, first / config.final_div_factor, (fraction - rising) / (1 - rising))
    warmed = (step + 1) / max(1, config.warm_step)
    if schedule == "noam":
        return config.lr_factor * (width * (step + 1)) ** -0.5 * min(1.0, warmed**1.5)
    decay = {"constant": 1.0, "linear": 1 - fraction, "cosine": _cosine(1, 0, fraction)}[schedule]
    return config.learning_rate * min(1.0, warmed) * decay
