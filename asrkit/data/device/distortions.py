"""`data.augmentation`'s distortions, applied to a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asrkit.data.batches.augmentation import DRIFT_BANDS, DRIFT_FRAMES, Distortion
from asrkit.data.device.waveforms import send


class Distortions(NamedTuple):
    numbers: np.ndarray
    """[7, utterances]: the input's frames, then the numbers of a `Distortion` in their order."""
    drift: np.ndarray | None
    """[utterances, times, DRIFT_BANDS + 2]."""
    masked_bins: np.ndarray
    """[utterances, bins]."""
    masked_frames: np.ndarray
    """[utterances, frames]."""


def _flags(masks: Sequence[Sequence[slice]], size: int) -> np.ndarray:
    flags = np.zeros((len(masks), size), bool)
    for row, own_masks in zip(flags, masks):
        for mask in own_masks:
            row[mask] = True
    return flags


def pack_distortions(drawn: Sequence[Distortion], input_frames: np.ndarray, bins: int) -> Distortions:
    numbers = [
        (frames, each.frames, each.bin_factor, each.knot, each.moved_knot, each.drift_time, each.drift_band)
        for frames, each in zip(input_frames, drawn)
    ]
    drifts = [each.drift for each in drawn if each.drift is not None]
    drift = None
    if drifts:
        drift = np.zeros((len(drawn), max(map(len, drifts)), DRIFT_BANDS + 2), np.float32)
        for padded, knots in zip(drift, drifts, strict=True):
            padded[: len(knots)] = knots
    return Distortions(
        np.array(numbers, np.float64).T.copy(),
        drift,
        _flags([each.masked_bins for each in drawn], bins),
        _flags([each.masked_frames for each in drawn], max(each.frames for each in drawn)),
    )


def _interpolated(values: Tensor, positions: Tensor, dim: int) -> Tensor:
    """Return [utterances, a, b] `values`, read along `dim` at each utterance's `positions`, [utterances, n]."""
    last = values.shape[dim] - 1
    positions = positions.clamp(0, last).unsqueeze(3 - dim)
    below = positions.long()
    above = (below + 1).clamp(max=last)
    shape = list(values.shape)
    shape[dim] = positions.shape[dim]
    lower = values.gather(dim, below.expand(shape))
    upper = values.gather(dim, above.expand(shape))
    return lower.lerp(upper, (positions - below).float())


def distort(features: Tensor, distortions: Distortions) -> Tensor:
    """Return [utterances, frames, bins], distorted. What lies past an utterance's frames means nothing."""
    device = features.device
    numbers = send(distortions.numbers, device)[:, :, None]
    input_frames, frames, bin_factor, knot, moved_knot, drift_time, drift_band = numbers
    bins = features.shape[2]
    t = torch.arange(distortions.masked_frames.shape[1], dtype=torch.float64, device=device)
    b = torch.arange(bins, dtype=torch.float64, device=device)

    at = t / (frames - 1).clamp(min=1)
    warped = torch.where(
        at < moved_knot, at * knot / moved_knot, 1 - (1 - at) * (1 - knot) / (1 - moved_knot)
    )
    features = _interpolated(features, (input_frames - 1) * warped, dim=1)
    features = _interpolated(features, b * bin_factor, dim=2)
    within = (t < frames)[:, :, None]
    mean = (features * within).sum(1, keepdim=True) / frames[:, :, None].float()

    if distortions.drift is not None:
        bands = drift_band + b * DRIFT_BANDS / max(1, bins - 1)
        by_bin = _interpolated(send(distortions.drift, device), bands, dim=2)
        features = features + _interpolated(by_bin, drift_time + t / DRIFT_FRAMES, dim=1)

    masked_bins = send(distortions.masked_bins, device)
    masked_frames = send(distortions.masked_frames, device)
    return torch.where(masked_bins[:, None, :] | masked_frames[:, :, None], mean, features)
