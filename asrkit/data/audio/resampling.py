"""Changing the sampling rate: by soxr, or by lhotse's filter for the features and models that name it."""

from __future__ import annotations

import functools
import math
from typing import Literal

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

Resampler = Literal["soxr", "lhotse"]

# lhotse's filter is a sinc under a Hann window.
_ZERO_CROSSINGS = 6
_ROLLOFF = 0.99
_MOST_PHASE_PAIRS = 10**6
"""The filter has a weight for each pair of input and output phases. At a rate such as 44,101 Hz that would take
gigabytes, so scipy's polyphase filter stands in."""


def resample(samples: np.ndarray, rate: int, wanted: int, resampler: Resampler = "soxr") -> np.ndarray:
    """Return float32 [samples] converted from `rate` to `wanted` Hz. soxr also takes [samples, channels].

    n samples become ⌈n · wanted / rate⌉.
    """
    if rate == wanted or not len(samples):
        return samples
    length = -(-len(samples) * wanted // rate)
    if resampler == "soxr":
        # soxr rounds the length to the nearest, so it gets enough zeros for one more sample.
        zeros = np.zeros((rate // wanted + 1, *samples.shape[1:]), np.float32)
        return soxr.resample(np.concatenate([samples, zeros]), rate, wanted)[:length]

    down = rate // math.gcd(rate, wanted)
    up = wanted // math.gcd(rate, wanted)
    if down * up > _MOST_PHASE_PAIRS:
        from scipy.signal import resample_poly

        return resample_poly(samples, up, down).astype(np.float32)
    filters = _lhotse_filters(down, up)
    reach = (len(filters) - down) // 2
    windows = sliding_window_view(np.pad(samples, (reach, reach + down)), len(filters))[::down]
    return (windows @ filters).ravel()[:length]


def _windowed_sinc(crossings: np.ndarray) -> np.ndarray:
    crossings = np.clip(crossings, -_ZERO_CROSSINGS, _ZERO_CROSSINGS)
    return np.sinc(crossings) * np.cos(np.pi * crossings / (2 * _ZERO_CROSSINGS)) ** 2


@functools.cache
def _lhotse_filters(down: int, up: int) -> np.ndarray:
    """Return the filter of each of the `up` output phases, [taps, up]."""
    cutoff = _ROLLOFF * min(down, up)
    reach = math.ceil(_ZERO_CROSSINGS * down / cutoff)
    distances = np.arange(-reach, reach + down)[:, None] / down - np.arange(up) / up
    return (_windowed_sinc(distances * cutoff) * cutoff / down).astype(np.float32)


def lhotse_power_response(frequencies: np.ndarray, nyquist: float) -> np.ndarray:
    """Return the share of the power that lhotse's filter passes at each frequency, [frequencies]."""
    crossings = np.linspace(-_ZERO_CROSSINGS, _ZERO_CROSSINGS, 241)
    taps = _windowed_sinc(crossings)
    waves = np.cos(np.pi * np.outer(frequencies / (_ROLLOFF * nyquist), crossings))
    return ((waves * taps).sum(1) / taps.sum()) ** 2
