"""Augmentation of a batch of features: stretching in time and frequency, spectral drift, and SpecAugment.

`draw_augmentation` makes every random draw, on the host. `FeatureAugmentation.apply` is plain arithmetic, which runs
on a CPU or on a GPU, and never waits for the GPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.settings import bounded
from asrkit.data.features import FRAME_SHIFT

# Spectral drift is a coarse grid of Gaussian values, interpolated to every frame and bin.
_DRIFT_FRAMES = 300
"""The grid's spacing in time."""
_DRIFT_BANDS = 7
"""The number of grid cells across the bins."""


@dataclass(frozen=True)
class AugmentConfig:
    augment: bool = True
    """Augment the training data. Validation and test data are never augmented."""
    time_stretch: float = bounded(0.0, 0, 0.5)
    """Change the tempo by up to this fraction. It adds no padding to the batches."""
    frequency_stretch: float = bounded(0.0, 0, 0.5)
    """Stretch the mel axis by up to this fraction, like vocal tract length perturbation."""
    spectral_drift: float = bounded(0.0, 0)
    """Add a smooth random equalisation curve that changes over seconds, with this standard deviation in natural-log
    units. It imitates the error of mean normalisation on a short utterance."""
    time_warp_frames: int = bounded(0, 0)
    """SpecAugment's time warping: move one random frame by up to this many frames, and stretch both sides to match."""
    frequency_masks: int = bounded(2, 0)
    """SpecAugment: the number of frequency masks."""
    frequency_mask_bins: int = bounded(27, 0)
    """The greatest width of a frequency mask."""
    time_masks_per_second: float = bounded(0.4, 0)
    """SpecAugment: the mean number of time masks per second."""
    time_mask_frames: int = bounded(60, 0)
    """The greatest length of a time mask. A mask never covers more than a fifth of its utterance."""


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def interpolate_frames(values: Tensor, times: Tensor) -> Tensor:
    """Return [batch, n, bins]: `values`, [batch, frames, bins], read at the fractional frames `times`, [batch, n]."""
    batch, frames, bins = values.shape
    before = times.long()
    weight = times - before
    rows = torch.stack([before, (before + 1).clamp_(max=frames - 1)], 2)
    rows += torch.arange(0, batch * frames, frames, device=values.device)[:, None, None]
    weights = torch.stack([1 - weight, weight], 2)
    # An embedding bag is a weighted sum of rows, in one pass.
    sums = nn.functional.embedding_bag(
        rows.view(-1, 2), values.reshape(-1, bins), per_sample_weights=weights.view(-1, 2), mode="sum"
    )
    return sums.view(batch, -1, bins)


def interpolate_bins(values: Tensor, positions: Tensor) -> Tensor:
    """Return [batch, frames, n]: `values`, [batch, frames, bins], read at the fractional `positions`, [batch, n]."""
    positions = positions[:, None]
    below = positions.long()
    above = (below + 1).clamp_(max=values.shape[2] - 1)
    shape = (-1, values.shape[1], -1)
    return values.gather(2, below.expand(shape)).lerp_(
        values.gather(2, above.expand(shape)), positions - below
    )


class FeatureAugmentation(NamedTuple):
    """What was drawn for a batch. Values are packed into few arrays, since each is one copy to the GPU."""

    by_frame: np.ndarray
    """[4, batch, frames]. For each output frame: the input frame to read, its place in the drift grid, 1 if it is
    masked, and 1 unless it is padding."""
    by_bin: np.ndarray
    """[3, batch, bins]. For each output bin: the input bin to read, its place in the drift grid, and 1 if masked."""
    drift: np.ndarray | None
    """[batch, times, bands]: the drift grid."""
    stretches_bins: bool

    def apply(self, features: Tensor) -> Tensor:
        """Return the augmented [batch, frames, bins], padded with zeros. The padding of `features` must be finite.

        Masks are filled with each bin's mean over the utterance, which feature normalisation turns into 0.
        """
        device = features.device
        times, drift_times, time_mask, is_frame = to_device(self.by_frame, device)
        bins, drift_bands, frequency_mask = to_device(self.by_bin, device)
        is_frame = is_frame[:, :, None]

        features = interpolate_frames(features, times).mul_(is_frame)
        if self.stretches_bins:
            features = interpolate_bins(features, bins)
        mean = features.sum(1, keepdim=True) / is_frame.sum(1, keepdim=True)
        if self.drift is not None:
            features += interpolate_frames(
                interpolate_bins(to_device(self.drift, device), drift_bands), drift_times
            )
        return features.lerp_(mean, time_mask[:, :, None]).lerp_(mean, frequency_mask[:, None]).mul_(is_frame)


def draw_tempo(config: AugmentConfig, rng: np.random.Generator) -> float:
    return 1 + rng.uniform(-config.time_stretch, config.time_stretch)


def _draw_times(
    input_frames: int, frames: int, config: AugmentConfig, rng: np.random.Generator
) -> np.ndarray:
    """Return the fractional input frame that each output frame is read from, [frames]."""
    shares = np.arange(frames) / max(1, frames - 1)
    reach = config.time_warp_frames / frames
    if 0 < reach < 0.5:
        centre = rng.uniform(reach, 1 - reach)
        moved_centre = centre + 0.99 * rng.uniform(-reach, reach)
        shares = np.interp(shares, [0, moved_centre, 1], [0, centre, 1])
    return shares * (input_frames - 1)


def _draw_masks(flags: np.ndarray, count: int, widest: int, rng: np.random.Generator) -> None:
    """Set `count` random spans of `flags` to 1."""
    for _ in range(count):
        width = rng.integers(widest + 1)
        start = rng.integers(len(flags) - width + 1)
        flags[start : start + width] = 1


def draw_augmentation(
    config: AugmentConfig,
    input_lengths: Sequence[int],
    output_lengths: Sequence[int],
    shape: tuple[int, int],
    rngs: Sequence[np.random.Generator],
) -> FeatureAugmentation:
    """Return an augmentation that stretches each utterance to its output length, and pads to `shape`, (frames, bins).

    Each utterance has its own generator, so its result does not depend on the rest of the batch.
    """
    most_frames, bins = shape
    by_frame = np.zeros((4, len(rngs), most_frames), np.float32)
    by_bin = np.zeros((3, len(rngs), bins), np.float32)
    times, drift_times, time_mask, is_frame = by_frame
    source_bins, drift_bands, frequency_mask = by_bin
    drift = np.zeros((len(rngs), most_frames // _DRIFT_FRAMES + 3, _DRIFT_BANDS + 2), np.float32)
    bin_numbers = np.arange(bins)

    for row, (input_frames, frames, rng) in enumerate(zip(input_lengths, output_lengths, rngs)):
        is_frame[row, :frames] = 1
        bin_factor = 1 + rng.uniform(-config.frequency_stretch, config.frequency_stretch)
        source_bins[row] = np.minimum(bin_numbers * bin_factor, bins - 1)
        times[row, :frames] = _draw_times(input_frames, frames, config, rng)

        if config.spectral_drift:
            first_time, first_band = rng.random(2)
            drift_times[row, :frames] = first_time + np.arange(frames) / _DRIFT_FRAMES
            drift_bands[row] = first_band + bin_numbers * (_DRIFT_BANDS / max(1, bins - 1))
            grid = drift[row, : int(first_time + (frames - 1) / _DRIFT_FRAMES) + 2]
            grid[:] = config.spectral_drift * rng.standard_normal(grid.shape, np.float32)

        _draw_masks(frequency_mask[row], config.frequency_masks, min(config.frequency_mask_bins, bins), rng)
        count = int(config.time_masks_per_second * frames * FRAME_SHIFT + rng.random())
        _draw_masks(time_mask[row, :frames], count, min(config.time_mask_frames, frames // 5), rng)

    return FeatureAugmentation(
        by_frame, by_bin, drift if config.spectral_drift else None, config.frequency_stretch > 0
    )
