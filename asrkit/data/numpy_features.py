"""The features of `features.py`, computed without torch and lhotse. They agree to within rounding."""

from __future__ import annotations

import functools
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from asrkit.data.features import (
    FRAME_SHIFT,
    WINDOW,
    FeatureConfig,
    count_frames,
    is_odd_ratio,
    mel_fft_size,
    resample,
)

_ZERO_CROSSINGS = 6
_ROLLOFF = 0.99
_PREEMPHASIS = 0.97
_LOWEST_HZ = 20.0
_HZ_BELOW_NYQUIST = 400.0
_LIFTER = 22


@functools.cache
def _sinc_filters(down: int, up: int) -> np.ndarray:
    """Return a Hann-windowed sinc for each of `up` output phases, [taps, up]. They reach equally far either way."""
    cutoff = _ROLLOFF * min(down, up)
    reach = math.ceil(_ZERO_CROSSINGS * down / cutoff)
    distances = np.arange(-reach, reach + down)[:, None] / down - np.arange(up) / up
    crossings = np.clip(distances * cutoff, -_ZERO_CROSSINGS, _ZERO_CROSSINGS)
    window = np.cos(np.pi * crossings / (2 * _ZERO_CROSSINGS)) ** 2
    return (np.sinc(crossings) * window * cutoff / down).astype(np.float32)


def _resample(samples: np.ndarray, rate: int, wanted: int) -> np.ndarray:
    if rate == wanted or not len(samples) or is_odd_ratio(rate, wanted):
        return resample(samples, rate, wanted)
    down = rate // math.gcd(rate, wanted)
    up = wanted // math.gcd(rate, wanted)
    filters = _sinc_filters(down, up)
    reach = (len(filters) - down) // 2
    windows = sliding_window_view(np.pad(samples, (reach, reach + down)), len(filters))[::down]
    return (windows @ filters).ravel()[: math.ceil(len(samples) * up / down)]


def _mels(hertz: np.ndarray | float) -> np.ndarray:
    return 1127 * np.log1p(np.divide(hertz, 700))


def _triangles(positions: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Return each filter's weight at each position, [positions, filters], for [filters + 2] corners."""
    rising = (positions[:, None] - corners[:-2]) / np.diff(corners)[:-1]
    falling = (corners[2:] - positions[:, None]) / np.diff(corners)[1:]
    return np.maximum(np.minimum(rising, falling), 0)


def _kaldi_fbank(samples: np.ndarray, rate: int, num_bins: int) -> np.ndarray:
    size = math.floor(WINDOW * rate)
    shift = math.floor(FRAME_SHIFT * rate)
    mirrored = np.pad(samples, ((size - shift) // 2, size), "symmetric")
    frames = sliding_window_view(mirrored, size)[::shift]
    frames = frames - frames.mean(1, keepdims=True)
    frames = frames - _PREEMPHASIS * np.column_stack([frames[:, 0], frames[:, :-1]])
    fft_size = 1 << (size - 1).bit_length()
    powers = np.abs(np.fft.rfft(frames * np.hanning(size) ** 0.85, fft_size)) ** 2

    corners = np.linspace(_mels(_LOWEST_HZ), _mels(rate / 2 - _HZ_BELOW_NYQUIST), num_bins + 2)
    filters = _triangles(_mels(np.fft.rfftfreq(fft_size, 1 / rate)), corners)
    return np.log(np.maximum(powers @ filters, np.finfo(np.float32).eps))


def _cepstra(fbank: np.ndarray, num_ceps: int) -> np.ndarray:
    num_bins = fbank.shape[1]
    orders = np.arange(num_ceps)
    cosines = np.cos(np.pi / num_bins * np.outer(np.arange(num_bins) + 0.5, orders))
    norms = np.sqrt(np.where(orders == 0, 1, 2) / num_bins)
    lifter = 1 + _LIFTER / 2 * np.sin(np.pi * orders / _LIFTER)
    return fbank @ (cosines * norms * lifter)


def _log_mel(samples: np.ndarray, rate: int, num_bins: int) -> np.ndarray:
    size = round(WINDOW * rate)
    fft_size = mel_fft_size(rate)
    lead = fft_size // 2 - (fft_size - size) // 2
    frames = sliding_window_view(np.pad(samples, (lead, size)), size)[:: round(FRAME_SHIFT * rate)]
    powers = np.abs(np.fft.rfft(frames * np.hanning(size + 1)[:-1], fft_size)) ** 2
    corners = 700 * np.expm1(np.linspace(0, _mels(rate // 2), num_bins + 2) / 1127)
    return np.log(powers @ _triangles(np.linspace(0, rate // 2, fft_size // 2 + 1), corners) + 1e-7)


def numpy_features(samples: np.ndarray, rate: int, config: FeatureConfig) -> np.ndarray:
    """Return [frames, size] for one channel of float32 samples at `rate`. The type must not be waveform."""
    samples = _resample(samples, rate, config.sampling_rate)
    rate = config.sampling_rate
    num_frames = count_frames(len(samples), rate)
    samples = np.pad(samples, (0, max(0, 3 * round(FRAME_SHIFT * rate) - len(samples))))
    if config.feature_type == "mel":
        features = _log_mel(samples, rate, config.num_mel_bins)
    else:
        features = _kaldi_fbank(samples, rate, config.num_mel_bins)
    if config.feature_type == "mfcc":
        features = _cepstra(features, config.num_ceps)
    return features[:num_frames].astype(np.float32)
