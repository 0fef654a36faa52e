"""Room responses, simulated or recorded, and speech as it sounds through them."""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np
import soundfile
from scipy import fft

from asrkit.core.errors import AsrkitError
from asrkit.data.features import resample

_REVERBERATION_SECONDS = (0.15, 1.5)
"""The time in which a simulated room's sound falls by 60 dB: from a furnished office to a hall."""
_DIRECT_DECIBELS = (-12.0, 10.0)
"""The direct sound's energy over that of the reflections: from the far side of the room to half a metre."""
_BAND_EDGES = (500, 1500, 4000)
"""In Hz. Each band dies away at its own rate."""
_LONGEST_SECONDS = 3.0
"""Of a recorded response, only this much after the direct sound is used."""
_ONSET = 0.1
"""A recorded response begins where it first reaches this share of its peak."""


def simulate_room(rate: int, rng: np.random.Generator) -> np.ndarray:
    """Return a random room's response, [samples], with the direct sound first.

    It is Polack's model: after a gap, reflections of random strength arrive ever more densely and decay
    exponentially, the faster the higher their frequency.
    """
    seconds = np.exp(rng.uniform(*np.log(_REVERBERATION_SECONDS)))
    size = fft.next_fast_len(int(seconds * rate), real=True)
    time = np.arange(size, dtype=np.float32) / rate
    gap = rng.uniform(0.002, 0.02)
    mixing_time = rng.uniform(0.02, 0.08)
    density = np.clip((time / mixing_time) ** 2, 1e-3, 1)
    arrives = rng.random(size, np.float32) < density
    spectrum = fft.rfft(rng.standard_normal(size, np.float32) * arrives / np.sqrt(density))

    band = np.searchsorted(_BAND_EDGES, fft.rfftfreq(size, 1 / rate))
    band_seconds = seconds * np.cumprod(rng.uniform(0.7, 1.0, len(_BAND_EDGES) + 1))
    response = np.zeros(size, np.float32)
    for index, own_seconds in enumerate(band_seconds.tolist()):
        decay = np.exp(np.float32(-np.log(1000) / own_seconds) * time)
        response += fft.irfft(spectrum * (band == index), size) * decay

    response[time < gap] = 0
    response[0] = np.linalg.norm(response) * 10 ** (rng.uniform(*_DIRECT_DECIBELS) / 20)
    return response


@functools.lru_cache(maxsize=256)
def read_room(path: Path, rate: int) -> np.ndarray:
    """Return the response in a file's first channel, [samples] at `rate`, from the direct sound on."""
    try:
        channels, its_rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.SoundFileError:
        raise AsrkitError(
            f"{path}: the room response is missing or undecodable. Replace or remove it."
        ) from None
    level = np.abs(channels[:, 0])
    if not 0 < level.max() < np.inf:
        raise AsrkitError(f"{path}: the room response is silent or not finite. Replace or remove it.")
    response = resample(channels[:, 0].copy(), its_rate, rate)
    onset = int(np.argmax(np.abs(response) >= _ONSET * np.abs(response).max()))
    return response[onset : onset + round(_LONGEST_SECONDS * rate)]


def reverberate(samples: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Return `samples` convolved with `response`, at the length and the power that they had."""
    response = response[: len(samples)]
    size = fft.next_fast_len(len(samples) + len(response), real=True)
    heard = fft.irfft(fft.rfft(samples, size) * fft.rfft(response, size), size)[: len(samples)]
    norm = np.linalg.norm(heard)
    return heard * (np.linalg.norm(samples) / norm) if norm else samples
