"""Speed perturbation without stored copies: a copy's features are derived from the original's when they are read.

Playing x(t) at speed s gives x(s·t). What was at time t is then at t / s, and what was at frequency f is at
s·f. So the copy's log filterbank at (t, f) is the original's at (s·t, f / s), interpolated, plus a constant
for each mel bin: the filters at f and f / s differ in their width and in their pre-emphasis.
"""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from asrkit.data.audio.cuts import count_samples
from asrkit.data.audio.resampling import lhotse_power_response
from asrkit.data.features import FeatureConfig, count_frames, filters_for, frames_in, hz_to_mel

SPEEDS = (0.9, 1.1)
SPEED_AFFIX = re.compile(r"(?:^|(?<=[-_/]))sp\d\.\d+[-_]|[-_](?:sp|speed_?)\d\.\d+")
"""What Kaldi and lhotse add to the id and the speaker of a speed copy."""
_OTHER_AFFIX = re.compile(r"_[tv]p\d\.\d+|_rvb$|^rev\d+-")
"""The same for tempo, volume and reverberation."""


def passes_per_epoch(has_copies: bool) -> float:
    """Return the hours of an epoch for each hour of speech, with or without speed-perturbed copies."""
    return sum(1 / speed for speed in (1.0, *SPEEDS)) if has_copies else 1.0


def copy_id(original_id: str, speed: float) -> str:
    """Return the id that lhotse gives a copy.

    >>> copy_id("19-198-0000", 0.9)
    '19-198-0000_sp0.9'
    """
    return f"{original_id}_sp{speed}"


def original_id(utterance_id: str) -> str:
    """Return the id of the utterance that this one is, or is a copy of.

    >>> original_id("19-198-0000_sp0.9"), original_id("take_sp2")
    ('19-198-0000', 'take_sp2')
    """
    for speed in SPEEDS:
        utterance_id = utterance_id.removesuffix(copy_id("", speed))
    return utterance_id


def origin_name(name: str) -> str:
    """Return an id or a speaker without the affixes of a copy that another toolkit has perturbed.

    >>> origin_name("sp0.9-fash"), origin_name("19-198_sp1.1_vp0.5"), origin_name("wasp2.5-a")
    ('fash', '19-198', 'wasp2.5-a')
    """
    return _OTHER_AFFIX.sub("", SPEED_AFFIX.sub("", name))


def _samples_at_speed(seconds: float, rate: int, speed: float) -> int:
    """Return how many samples `seconds` of audio have at `speed`. Halves are rounded as lhotse does."""
    samples = round(count_samples(seconds, rate) / speed, 8)
    return math.floor(samples + 0.5) if speed >= 1 else math.ceil(samples - 0.5)


def copy_frames(cut: dict[str, Any], speed: float) -> int:
    """Return the frames that a cut would have if its features were computed at `speed`."""
    audio_rate = cut["recording"]["sampling_rate"]
    samples = _samples_at_speed(cut["duration"], audio_rate, speed)
    if not cut.get("features"):
        return frames_in(samples / audio_rate)
    feature_rate = cut["features"]["sampling_rate"]
    return count_frames(math.ceil(samples * feature_rate / audio_rate), feature_rate)


def audio_at_speed(cut: dict[str, Any], speed: float) -> dict[str, Any]:
    """Return what lhotse's `perturb_speed` makes of a cut without supervisions, without building its objects."""
    recording = cut["recording"]
    rate = recording["sampling_rate"]
    samples = _samples_at_speed(recording["num_samples"] / rate, rate, speed)
    changed_recording = recording | {
        "id": copy_id(recording["id"], speed),
        "num_samples": samples,
        "duration": samples / rate,
        "transforms": [*recording.get("transforms", ()), {"name": "Speed", "kwargs": {"factor": speed}}],
    }
    return cut | {
        "id": copy_id(cut["id"], speed),
        "start": _samples_at_speed(cut["start"], rate, speed) / rate,
        "duration": _samples_at_speed(cut["duration"], rate, speed) / rate,
        "recording": changed_recording,
    }


class _BinMap(NamedTuple):
    """How the copy's mel bins follow from the original's. It covers only the bins that are `used`."""

    used: np.ndarray
    """[mel bins]. A filter can be so narrow that it holds no Fourier bin. Its value is constant, and is copied."""
    positions: np.ndarray
    """[used bins]: the fractional bin to read, counted among the used bins."""
    offsets: np.ndarray
    """[used bins]: what to add, in natural-log units."""


@functools.cache
def _bin_map(config: FeatureConfig, speed: float) -> _BinMap:
    filters = filters_for(config)
    used = filters.mel.sum(0) > 0
    centres = filters.centres[used]
    response = filters.power_response()[:, used]
    numbers = np.arange(len(centres))
    positions = np.interp(hz_to_mel(centres / speed), hz_to_mel(centres), numbers)

    # The offsets make the level right for white noise, and so for any smooth spectrum.
    frequencies = np.fft.rfftfreq(filters.fft_size, 1 / config.sampling_rate)
    copy_power = lhotse_power_response(frequencies, min(1, speed) * config.sampling_rate / 2) / speed
    offsets = np.log(copy_power @ response) - np.interp(positions, numbers, np.log(response.sum(0)))
    return _BinMap(used, positions.astype(np.float32), offsets.astype(np.float32))


@dataclass(frozen=True)
class SpeedChange:
    """Derives a speed copy's features from the original's. It does not apply to the feature type waveform."""

    speed: float
    config: FeatureConfig

    def __call__(self, original: np.ndarray, frames: int) -> np.ndarray:
        """Return the copy's [frames, size]."""
        dct = filters_for(self.config).dct
        if dct is not None:
            inverse_dct = (dct / np.square(dct).sum(0)).T  # the columns are orthogonal
            return self._warp_filterbank(original @ inverse_dct, frames) @ dct
        return self._warp_filterbank(original, frames)

    def _warp_filterbank(self, filterbank: np.ndarray, frames: int) -> np.ndarray:
        bin_map = _bin_map(self.config, self.speed)
        if bin_map.used.all():
            return self._interpolate(filterbank, frames, bin_map)
        copy = np.tile(filterbank[0], (frames, 1))
        copy[:, bin_map.used] = self._interpolate(filterbank[:, bin_map.used], frames, bin_map)
        return copy

    def _interpolate(self, filterbank: np.ndarray, frames: int, bin_map: _BinMap) -> np.ndarray:
        import torch

        from asrkit.data.augmentation.spec_augment import interpolate_bins, interpolate_frames

        # Kaldi's frame t is centred at t + 1/2 frame shifts, and torchaudio's at t.
        centre = 0.5 if filters_for(self.config).is_kaldi else 0.0
        times = ((np.arange(frames) + centre) * self.speed - centre).clip(0, len(filterbank) - 1)
        values = torch.from_numpy(np.ascontiguousarray(filterbank[None], np.float32))
        values = interpolate_frames(values, torch.from_numpy(times[None].astype(np.float32)))
        values = interpolate_bins(values, torch.from_numpy(bin_map.positions[None]))
        return values.add_(torch.from_numpy(bin_map.offsets)).numpy()[0]
