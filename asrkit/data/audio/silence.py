"""Keeping silence from a model. It normalises its input, so it would hear silence as loud as speech."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_STEP = 0.1
"""Seconds over which the level is measured."""
_STEADY_STEPS, _STEADY_DECIBELS, _MARGIN_STEPS = 20, 4.0, 3
"""No speech keeps its level within so little for so long. The margin of such a stretch stays with the speech."""
_DIGITAL_STEP, _DIGITAL_POWER = 0.01, 1e-13


def _powers(samples: np.ndarray, size: int) -> np.ndarray:
    """Differencing takes out hum and rumble."""
    changes = np.diff(samples, prepend=samples[:1])[: len(samples) // size * size]
    return np.square(changes, dtype=np.float64).reshape(-1, size).mean(1)


def first_sound(samples: np.ndarray, rate: int) -> tuple[int, int]:
    """Return where the first stretch begins and ends that may be speech. Both are the length if none may."""
    size = round(_STEP * rate)
    levels = 10 * np.log10(_powers(samples, size) + _DIGITAL_POWER)
    if len(levels) < 3:
        return (0 if len(samples) > size // 2 and np.ptp(samples) else len(samples)), len(samples)
    width = min(len(levels), _STEADY_STEPS)
    steady = np.ptp(sliding_window_view(levels, width), axis=1) < _STEADY_DECIBELS
    sounding = np.convolve(steady, np.ones(width)) == 0
    if not sounding.any():
        # Steady stretches that differ are no pause, and a tone that starts or stops is harmless.
        return (len(samples) if steady.all() else 0), len(samples)
    start = int(np.argmax(sounding))
    pauses = np.flatnonzero(~sounding[start:])
    stop = (start + int(pauses[0]) + _MARGIN_STEPS) * size if len(pauses) else len(samples)
    return max(0, start - _MARGIN_STEPS) * size, stop


def without_digital_silence(samples: np.ndarray, rate: int) -> np.ndarray:
    """Replace runs of equal samples, whose logarithms dwarf all else, with the recording's own quietest sound."""
    size = round(_DIGITAL_STEP * rate)
    powers = _powers(samples, size)
    silent = powers < _DIGITAL_POWER
    if not silent.any() or not len(clear := np.flatnonzero(np.convolve(silent, np.ones(3))[1:-1] == 0)):
        return samples
    quietest = clear[np.argsort(powers[clear])[: max(1, len(clear) // 20)]]
    filled = samples.copy()
    steps = filled[: len(powers) * size].reshape(-1, size)
    drawn = steps[np.random.default_rng(0).choice(quietest, int(silent.sum()))]
    steps[silent] = drawn - drawn.mean(1, keepdims=True)
    return filled
