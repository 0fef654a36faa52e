"""Augmentation of log-mel features: stretching in time and frequency, then SpecAugment's masks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from asrkit.core.compute.kernels import kernel
from asrkit.core.settings import bounded
from asrkit.data.features import FRAME_SHIFT

_DRIFT_FRAMES, _DRIFT_BANDS = 300, 7


@dataclass(frozen=True)
class AugmentConfig:
    augment: bool = True
    """Augment the training data. Validation and test data never are."""
    time_stretch: float = bounded(0.0, 0, 0.5)
    """Change the tempo by up to this fraction, alike for a whole batch so that padding does not grow."""
    frequency_stretch: float = bounded(0.0, 0, 0.5)
    """Stretch the mel axis by up to this fraction, as another vocal tract would."""
    spectral_drift: float = bounded(0.0, 0)
    """Add a smooth random colouring that changes over seconds, with this deviation in natural-log units.
    It imitates the error in a short utterance's mean."""
    time_warp_frames: int = bounded(0, 0)
    """SpecAugment: move one random frame by up to this many, and stretch the two sides to match."""
    frequency_masks: int = bounded(2, 0)
    """SpecAugment: the number of bands masked."""
    frequency_mask_bins: int = bounded(27, 0)
    """The widest band."""
    time_masks_per_second: float = bounded(0.4, 0)
    """SpecAugment: the mean number of spans masked in a second."""
    time_mask_frames: int = bounded(60, 0)
    """The longest span. None is longer than a fifth of its utterance."""


@kernel
def _stretched(features: Any, frames: int, factor: float, knot: float, moved: float) -> Any:
    """Interpolate to `frames` frames, reading bin b at b · `factor`. Also return each bin's mean.

    What lies `knot` of the way through the input comes to lie `moved` of the way through the output.
    """
    last_frame, bins = len(features) - 1, features.shape[1]
    positions = np.minimum(np.arange(bins) * factor, bins - 1)
    below = positions.astype(np.uint32)
    above, upward = np.minimum(below + 1, bins - 1).astype(np.uint32), (positions - below).astype(np.float32)
    out, row, total = np.empty((frames, bins), np.float32), np.empty(bins, np.float32), np.zeros(bins)
    for t in range(frames):
        at = t / max(1, frames - 1)
        time = last_frame * (at * knot / moved if at < moved else 1 - (1 - at) * (1 - knot) / (1 - moved))
        early, late, onward = (
            features[int(time)],
            features[min(int(time) + 1, last_frame)],
            np.float32(time % 1),
        )
        for b in range(bins):
            row[b] = early[b] + onward * (late[b] - early[b])
        for b in range(bins):
            out[t, b] = row[below[b]] + upward[b] * (row[above[b]] - row[below[b]])
        for b in range(bins):
            total[b] += out[t, b]
    return out, total / frames


@kernel
def _add_drift(features: Any, knots: Any, first_time: float, first_bin: float) -> None:
    """Add `knots`, interpolated: they lie `_DRIFT_FRAMES` apart in time, and `_DRIFT_BANDS` span the bins."""
    frames, bins = features.shape
    rows = np.empty((len(knots), bins), np.float32)
    for b in range(bins):
        at = first_bin + b * _DRIFT_BANDS / max(1, bins - 1)
        for k in range(len(knots)):
            rows[k, b] = knots[k, int(at)] + at % 1 * (knots[k, int(at) + 1] - knots[k, int(at)])
    for t in range(frames):
        at = first_time + t / _DRIFT_FRAMES
        out, early, late, onward = features[t], rows[int(at)], rows[int(at) + 1], np.float32(at % 1)
        for b in range(bins):
            out[b] += early[b] + onward * (late[b] - early[b])


def draw_tempo(config: AugmentConfig, rng: np.random.Generator) -> float:
    return 1 + rng.uniform(-config.time_stretch, config.time_stretch)


def augment(
    features: np.ndarray, config: AugmentConfig, tempo: float, rng: np.random.Generator
) -> np.ndarray:
    """Return an augmented copy of [frames, bins]. Masks hold each bin's mean, which the model subtracts."""
    frames, bins = max(1, round(len(features) / tempo)), features.shape[1]
    factor, knot, moved = 1 + rng.uniform(-config.frequency_stretch, config.frequency_stretch), 0.5, 0.5
    if 0 < (reach := config.time_warp_frames / frames) < 0.5:
        knot = rng.uniform(reach, 1 - reach)
        moved = knot + 0.99 * rng.uniform(-reach, reach)
    features, mean = _stretched(features, frames, factor, knot, moved)
    if config.spectral_drift:
        first_time, first_bin = rng.random(2)
        shape = (int(first_time + (frames - 1) / _DRIFT_FRAMES) + 2, _DRIFT_BANDS + 2)
        _add_drift(
            features, config.spectral_drift * rng.standard_normal(shape, np.float32), first_time, first_bin
        )
    for _ in range(config.frequency_masks):
        width = rng.integers(min(config.frequency_mask_bins, bins) + 1)
        start = rng.integers(bins - width + 1)
        features[:, start : start + width] = mean[start : start + width]
    for _ in range(int(config.time_masks_per_second * frames * FRAME_SHIFT + rng.random())):
        width = rng.integers(min(config.time_mask_frames, frames // 5) + 1)
        start = rng.integers(frames - width + 1)
        features[start : start + width] = mean
    return features
