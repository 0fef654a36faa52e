"""Augmentation of log-mel features: stretching in time and frequency, then SpecAugment's masks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from asrkit.core.settings import bounded
from asrkit.data.features import FRAME_SHIFT


@dataclass(frozen=True)
class AugmentConfig:
    augment: bool = True
    """Augment the training data. Validation and test data never are."""
    time_stretch: float = bounded(0.0, 0, 0.5)
    """Change the tempo by up to this fraction, alike for a whole batch so that padding does not grow."""
    frequency_stretch: float = bounded(0.0, 0, 0.5)
    """Stretch the mel axis by up to this fraction, as another vocal tract would."""
    frequency_masks: int = bounded(2, 0)
    """SpecAugment: the number of bands masked."""
    frequency_mask_bins: int = bounded(27, 0)
    """The widest band."""
    time_masks_per_second: float = bounded(0.4, 0)
    """SpecAugment: the mean number of spans masked in a second."""
    time_mask_frames: int = bounded(60, 0)
    """The longest span. None is longer than a fifth of its utterance."""


def _interpolated(rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
    below = positions.astype(np.int64)
    low = rows[below]
    step = rows[np.minimum(below + 1, len(rows) - 1)]
    step -= low
    step *= (positions - below).astype(np.float32)[:, None]
    step += low
    return step


def draw_tempo(config: AugmentConfig, rng: np.random.Generator) -> float:
    return 1 + rng.uniform(-config.time_stretch, config.time_stretch)


def augment(features: np.ndarray, config: AugmentConfig, tempo: float, rng: np.random.Generator) -> np.ndarray:
    """Return an augmented copy of [frames, bins]. Masks hold each bin's mean, which the model subtracts."""
    frames, bins = features.shape
    if config.frequency_stretch:
        factor = 1 + rng.uniform(-config.frequency_stretch, config.frequency_stretch)
        features = _interpolated(features.T.copy(), np.minimum(np.arange(bins) * factor, bins - 1)).T
    features = features.copy()
    if tempo != 1:
        features = _interpolated(features, np.linspace(0, frames - 1, max(1, round(frames / tempo))))
        frames = len(features)
    mean = features.mean(0)
    for _ in range(config.frequency_masks):
        width = rng.integers(min(config.frequency_mask_bins, bins) + 1)
        start = rng.integers(bins - width + 1)
        features[:, start : start + width] = mean[start : start + width]
    for _ in range(int(config.time_masks_per_second * frames * FRAME_SHIFT + rng.random())):
        width = rng.integers(min(config.time_mask_frames, frames // 5) + 1)
        start = rng.integers(frames - width + 1)
        features[start : start + width] = mean
    return features
