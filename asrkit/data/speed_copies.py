"""Copies of an utterance at another speed, which are not stored but made from the original as they are read.

Playing x(t) at speed s gives x(s·t). What was at time t is then at t / s, and what was at frequency f is at
s·f. So the copy's log filterbank at (t, f) is the original's at (s·t, f / s), interpolated, plus a constant
for each filter: filters at f and f / s differ in their width and in their pre-emphasis.
"""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from asrkit.core.compute.kernels import kernel
from asrkit.data.features import WINDOW, FeatureConfig, count_frames, frames_in, mel_fft_size

SPEEDS = (0.9, 1.1)
SPEED_AFFIX = re.compile(r"(?:^|(?<=[-_/]))sp\d\.\d+[-_]|[-_](?:sp|speed_?)\d\.\d+")
"""What Kaldi and lhotse add to the id and the speaker of a speed copy."""
_OTHER_AFFIX = re.compile(r"_[tv]p\d\.\d+|_rvb$|^rev\d+-")
"""The same for tempo, volume and reverberation."""

# Kaldi's features, as lhotse computes them by default.
_LOWEST_HZ = 20.0
_HZ_BELOW_NYQUIST = 400.0
_PREEMPHASIS = 0.97
_LIFTER = 22
# lhotse's resampler: a sinc under a Hann window.
_ZERO_CROSSINGS = 6
_ROLLOFF = 0.99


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
    """Return how many samples a stretch of audio has at `speed`. Halves are rounded as lhotse does."""
    samples = round(math.floor(round(seconds * rate, 8) + 0.5) / speed, 8)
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


def _mel(hertz: Any) -> Any:
    return 1127 * np.log1p(hertz / 700)


class _Filterbank(NamedTuple):
    centres: np.ndarray
    """[filters], in Hz."""
    frequencies: np.ndarray
    """[Fourier bins], in Hz."""
    weights: np.ndarray
    """[filters, Fourier bins], for power, with the pre-emphasis."""


def _filterbank(config: FeatureConfig) -> _Filterbank:
    rate = config.sampling_rate
    is_kaldi = config.feature_type != "mel"
    if is_kaldi:
        fft_size = 1 << (int(WINDOW * rate) - 1).bit_length()
        corners = np.linspace(_mel(_LOWEST_HZ), _mel(rate / 2 - _HZ_BELOW_NYQUIST), config.num_mel_bins + 2)
    else:
        fft_size = mel_fft_size(rate)
        corners = np.linspace(0, _mel(rate / 2), config.num_mel_bins + 2)
    centres = corners[1:-1]
    frequencies = np.fft.rfftfreq(fft_size, 1 / rate)
    distances = np.abs(_mel(frequencies) - centres[:, None]) / (corners[1] - corners[0])
    weights = np.maximum(0, 1 - distances)
    if is_kaldi:
        weights *= np.abs(1 - _PREEMPHASIS * np.exp(2j * np.pi * frequencies / rate)) ** 2
    return _Filterbank(700 * np.expm1(centres / 1127), frequencies, weights)


def _resampler_gain(frequencies: np.ndarray, nyquist: float) -> np.ndarray:
    """Return the share of the power at each frequency that resampling passes, [frequencies]."""
    times = np.linspace(-_ZERO_CROSSINGS, _ZERO_CROSSINGS, 241)
    taps = np.sinc(times) * np.cos(np.pi * times / (2 * _ZERO_CROSSINGS)) ** 2
    waves = np.cos(np.pi * np.outer(frequencies / (_ROLLOFF * nyquist), times))
    return ((waves * taps).sum(1) / taps.sum()) ** 2


class _BinMap(NamedTuple):
    """The copy's filter b lies `upward[b]` of the way from the original's `below[b]` to its `above[b]`."""

    below: np.ndarray
    above: np.ndarray
    upward: np.ndarray
    offset: np.ndarray
    """Added to each filter, in natural-log units."""


@functools.cache
def _bin_map(config: FeatureConfig, speed: float) -> _BinMap:
    centres, frequencies, weights = _filterbank(config)
    # A filter can be so narrow that it holds no Fourier bin. Its value is a constant, and stays in its place.
    filled = np.flatnonzero(weights.any(1))
    centres = centres[filled]
    weights = weights[filled]
    positions = np.interp(_mel(centres / speed), _mel(centres), np.arange(len(filled)))
    lower = np.minimum(positions.astype(int), len(filled) - 2)

    # The offset makes the level right for white noise, and so for any spectrum that is smooth.
    copy_power = _resampler_gain(frequencies, min(1, speed) * config.sampling_rate / 2) / speed
    wanted_level = np.log((weights * copy_power).sum(1))
    level_read = np.interp(positions, np.arange(len(filled)), np.log(weights.sum(1)))

    unmoved = np.arange(config.num_mel_bins, dtype=np.uint32)
    zeros = np.zeros(config.num_mel_bins, np.float32)
    bin_map = _BinMap(unmoved, unmoved.copy(), zeros, zeros.copy())
    bin_map.below[filled] = filled[lower]
    bin_map.above[filled] = filled[lower + 1]
    bin_map.upward[filled] = positions - lower
    bin_map.offset[filled] = wanted_level - level_read
    return bin_map


@functools.cache
def _cepstral_transforms(config: FeatureConfig) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrices from a log filterbank to MFCCs, [filters, ceps], and back, [ceps, filters]."""
    ceps = np.arange(config.num_ceps)
    cosines = np.cos(np.pi * np.outer(np.arange(config.num_mel_bins) + 0.5, ceps) / config.num_mel_bins)
    dct = cosines / np.linalg.norm(cosines, axis=0)
    lifter = 1 + _LIFTER / 2 * np.sin(np.pi * ceps / _LIFTER)
    return (dct * lifter).astype(np.float32), (dct / lifter).T.astype(np.float32)


@kernel
def _interpolate(original: Any, frames: int, first_time: float, speed: float, bin_map: Any) -> Any:
    """Return [frames, filters], whose frame t is read from `original` at `first_time` + t · `speed`."""
    below, above, upward, offset = bin_map
    last_frame = len(original) - 1
    filters = original.shape[1]
    copy = np.empty((frames, filters), np.float32)
    row = np.empty(filters, np.float32)
    for t in range(frames):
        time = min(max(first_time + t * speed, 0), last_frame)
        early = original[int(time)]
        late = original[min(int(time) + 1, last_frame)]
        onward = np.float32(time - int(time))
        for b in range(filters):
            row[b] = early[b] + onward * (late[b] - early[b])
        for b in range(filters):
            lower = row[below[b]]
            upper = row[above[b]]
            copy[t, b] = lower + upward[b] * (upper - lower) + offset[b]
    return copy


@dataclass(frozen=True)
class SpeedChange:
    """Turns an original's features into its copy's. Waveforms have no frequency axis, and cannot be turned."""

    speed: float
    config: FeatureConfig

    def __call__(self, original: np.ndarray, frames: int) -> np.ndarray:
        """Return the copy's [frames, size], from the original's features."""
        if self.config.feature_type != "mfcc":
            return self._warp(original, frames)
        to_ceps, to_filterbank = _cepstral_transforms(self.config)
        return self._warp(original @ to_filterbank, frames) @ to_ceps

    def _warp(self, filterbank: np.ndarray, frames: int) -> np.ndarray:
        # Kaldi's frame t is centred at t + 1/2 frame shifts, and torchaudio's at t.
        centre = 0.0 if self.config.feature_type == "mel" else 0.5
        first_time = centre * (self.speed - 1)
        bin_map = tuple(_bin_map(self.config, self.speed))
        return _interpolate(
            np.ascontiguousarray(filterbank, np.float32), frames, first_time, self.speed, bin_map
        )
