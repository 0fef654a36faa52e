"""Augmentation of log-mel features: stretching in time and frequency, then SpecAugment's masks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from asrkit.core.compute.kernels import kernel
from asrkit.core.settings import bounded
from asrkit.data.features import FRAME_SHIFT

DRIFT_FRAMES = 300
"""The distance between the drift's knots in time."""
DRIFT_BANDS = 7
"""That many of the distances between its knots span the bins."""


@dataclass(frozen=True)
class AugmentConfig:
    augment: bool = True
    """Augment the training data. Validation and test data never are."""
    time_stretch: float = bounded(0.0, 0, 0.5)
    """Change the tempo by up to this fraction, in such a way that padding does not grow."""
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


class Distortion(NamedTuple):
    """All that was drawn for one utterance. It can be applied here, or to a whole batch on a device."""

    frames: int
    """The length afterwards."""
    bin_factor: float
    """Bin b is read at b · `bin_factor`."""
    knot: float
    moved_knot: float
    """What lies `knot` of the way through the input comes to lie this far through the output."""
    drift: np.ndarray | None
    """[times, DRIFT_BANDS + 2]: values to interpolate and add."""
    drift_time: float
    drift_band: float
    """Where among those values the first frame and the first bin lie."""
    masked_bins: list[slice]
    masked_frames: list[slice]


@kernel
def _stretched(features: Any, frames: int, bin_factor: float, knot: float, moved_knot: float) -> Any:
    """Return `features` interpolated to [frames, bins], and each bin's mean. `Distortion` has the arguments."""
    last_frame = len(features) - 1
    bins = features.shape[1]
    positions = np.minimum(np.arange(bins) * bin_factor, bins - 1)
    below = positions.astype(np.uint32)
    above = np.minimum(below + 1, bins - 1).astype(np.uint32)
    upward = (positions - below).astype(np.float32)
    out = np.empty((frames, bins), np.float32)
    row = np.empty(bins, np.float32)
    total = np.zeros(bins)
    for t in range(frames):
        at = t / max(1, frames - 1)
        time = last_frame * (
            at * knot / moved_knot if at < moved_knot else 1 - (1 - at) * (1 - knot) / (1 - moved_knot)
        )
        early = features[int(time)]
        late = features[min(int(time) + 1, last_frame)]
        onward = np.float32(time % 1)
        for b in range(bins):
            row[b] = early[b] + onward * (late[b] - early[b])
        for b in range(bins):
            out[t, b] = row[below[b]] + upward[b] * (row[above[b]] - row[below[b]])
        for b in range(bins):
            total[b] += out[t, b]
    return out, total / frames


@kernel
def _add_drift(features: Any, knots: Any, first_time: float, first_band: float) -> None:
    """Add `knots`, interpolated: they lie `DRIFT_FRAMES` apart in time, and `DRIFT_BANDS` span the bins."""
    frames, bins = features.shape
    rows = np.empty((len(knots), bins), np.float32)
    for b in range(bins):
        at = first_band + b * DRIFT_BANDS / max(1, bins - 1)
        for k in range(len(knots)):
            rows[k, b] = knots[k, int(at)] + at % 1 * (knots[k, int(at) + 1] - knots[k, int(at)])
    for t in range(frames):
        at = first_time + t / DRIFT_FRAMES
        out = features[t]
        early = rows[int(at)]
        late = rows[int(at) + 1]
        onward = np.float32(at % 1)
        for b in range(bins):
            out[b] += early[b] + onward * (late[b] - early[b])


def draw_tempo(config: AugmentConfig, rng: np.random.Generator) -> float:
    return 1 + rng.uniform(-config.time_stretch, config.time_stretch)


def _draw_mask(size: int, widest: int, rng: np.random.Generator) -> slice:
    width = rng.integers(widest + 1)
    start = rng.integers(size - width + 1)
    return slice(start, start + width)


def draw_distortion(
    input_frames: int, bins: int, config: AugmentConfig, tempo: float, rng: np.random.Generator
) -> Distortion:
    """Return a distortion for features of [input_frames, bins].

    The order of the draws is part of a run: another order would change the batches of one that is resumed.
    """
    frames = max(1, round(input_frames / tempo))
    bin_factor = 1 + rng.uniform(-config.frequency_stretch, config.frequency_stretch)

    knot = moved_knot = 0.5
    reach = config.time_warp_frames / frames
    if 0 < reach < 0.5:
        knot = rng.uniform(reach, 1 - reach)
        moved_knot = knot + 0.99 * rng.uniform(-reach, reach)

    drift = None
    drift_time = drift_band = 0.0
    if config.spectral_drift:
        drift_time, drift_band = rng.random(2)
        times = int(drift_time + (frames - 1) / DRIFT_FRAMES) + 2
        drift = config.spectral_drift * rng.standard_normal((times, DRIFT_BANDS + 2), np.float32)

    widest = min(config.frequency_mask_bins, bins)
    masked_bins = [_draw_mask(bins, widest, rng) for _ in range(config.frequency_masks)]
    spans = int(config.time_masks_per_second * frames * FRAME_SHIFT + rng.random())
    longest = min(config.time_mask_frames, frames // 5)
    masked_frames = [_draw_mask(frames, longest, rng) for _ in range(spans)]
    return Distortion(
        frames, bin_factor, knot, moved_knot, drift, drift_time, drift_band, masked_bins, masked_frames
    )


def augment(
    features: np.ndarray, config: AugmentConfig, tempo: float, rng: np.random.Generator
) -> np.ndarray:
    """Return an augmented copy of [frames, bins]. Masks hold each bin's mean, which the model subtracts."""
    drawn = draw_distortion(len(features), features.shape[1], config, tempo, rng)
    features, mean = _stretched(features, drawn.frames, drawn.bin_factor, drawn.knot, drawn.moved_knot)
    if drawn.drift is not None:
        _add_drift(features, drawn.drift, drawn.drift_time, drawn.drift_band)
    for band in drawn.masked_bins:
        features[:, band] = mean[band]
    for span in drawn.masked_frames:
        features[span] = mean
    return features
