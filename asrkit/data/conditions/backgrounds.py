"""Noise and music that are made up as they are needed, so that training needs no recordings of either."""

from __future__ import annotations

import numpy as np
from scipy import fft

_LONGEST_SECONDS = 6
"""Longer speech hears the same stretch again."""
_SLOPES = (-0.5, 2.0)
"""A noise's power falls as frequency to this power: 0 is white, 1 pink and 2 brown."""
_LOWEST_HERTZ = 100
"""Below this the slope ends, or brown noise would be all rumble that no filterbank hears."""
_BUMPS = 8
_BUMP_DECIBELS = 4.0
_SCALE = np.array([0, 2, 4, 5, 7, 9, 11])
"""Semitones."""
_TABLE_SIZE = 2048


def coloured_noise(length: int, rate: int, rng: np.random.Generator) -> np.ndarray:
    """Return up to `length` samples of noise with a random slope and bumps, whose level may wander."""
    size = fft.next_fast_len(min(length, _LONGEST_SECONDS * rate) + 1, real=True)
    octaves = np.log2(np.maximum(fft.rfftfreq(size, 1 / rate), _LOWEST_HERTZ) / _LOWEST_HERTZ)
    bumps = rng.normal(0, _BUMP_DECIBELS * rng.random(), _BUMPS)
    decibels = np.interp(octaves, np.linspace(0, octaves[-1], _BUMPS), bumps)
    decibels -= 3 * rng.uniform(*_SLOPES) * octaves
    spectrum = rng.standard_normal(2 * len(octaves), np.float32).view(np.complex64)
    spectrum *= np.exp(decibels.astype(np.float32) * (np.log(10) / 20))
    spectrum[0] = 0
    noise = fft.irfft(spectrum, size)[:length]
    if rng.random() < 0.5:
        return noise
    levels = rng.uniform(0.3, 1, 2 + 2 * len(noise) // rate)
    return noise * np.interp(np.linspace(0, 1, len(noise)), np.linspace(0, 1, len(levels)), levels).astype(
        np.float32
    )


def _add_instrument(music: np.ndarray, rate: int, beat: int, key: int, rng: np.random.Generator) -> None:
    """Add a melody in the major scale on the MIDI note `key`, with notes of whole and half `beat`s of samples."""
    lowest = key + 12 * int(rng.integers(-2, 3))
    highest_hertz = 440 * 2 ** ((lowest + 12 - 69) / 12)
    harmonics = np.arange(1, max(2, min(30, int(rate / 2 / highest_hertz))))
    strengths = rng.random(len(harmonics)) / harmonics ** rng.uniform(0.5, 2)
    period = fft.irfft(np.append(0, strengths / np.linalg.norm(strengths)), _TABLE_SIZE).astype(np.float32)

    # Plucked or struck notes begin at once and fade. Bowed or blown ones swell and hold.
    time = np.arange(2 * beat, dtype=np.float32) / rate
    attack, fading = (0.005, rng.uniform(2, 10)) if rng.random() < 0.5 else (0.06, 0.3)
    envelope = np.minimum(time / attack, 1) * np.exp(-fading * time) * rng.uniform(0.3, 1)
    vibrato = rng.uniform(0, 0.0002) * np.sin(2 * np.pi * 5.5 * time)
    start = 0
    while start < len(music):
        size = min(beat * int(rng.choice([1, 2, 4])) // 2, len(music) - start)
        hertz = 440 * 2 ** ((lowest + int(rng.choice(_SCALE)) - 69) / 12)
        phase = ((time[:size] + vibrato[:size]) * (hertz * _TABLE_SIZE)).astype(np.int32)
        release = np.minimum(time[:size][::-1] / 0.02, 1)
        music[start : start + size] += period[phase % _TABLE_SIZE] * envelope[:size] * release
        start += size


def _add_drums(music: np.ndarray, rate: int, beat: int, rng: np.random.Generator) -> None:
    level = music.std() * rng.uniform(0.5, 3)
    time = np.arange(beat // 2, dtype=np.float32) / rate
    drums = [coloured_noise(len(time), rate, rng) * np.exp(-rng.uniform(15, 60) * time) for _ in range(3)]
    drums = [drum * (level / drum.std()) for drum in drums]
    for start in range(0, len(music) - len(time), len(time)):
        if rng.random() < 0.7:
            music[start : start + len(time)] += drums[rng.integers(len(drums))]


def made_up_music(length: int, rate: int, rng: np.random.Generator) -> np.ndarray:
    """Return up to `length` samples of a few instruments that play in one key, half of the time with drums."""
    music = np.zeros(min(length, _LONGEST_SECONDS * rate), np.float32)
    beat = round(rate * 60 / rng.uniform(60, 170))
    key = int(rng.integers(54, 66))
    for _ in range(rng.integers(2, 6)):
        _add_instrument(music, rate, beat, key, rng)
    if rng.random() < 0.5:
        _add_drums(music, rate, beat, rng)
    return music
