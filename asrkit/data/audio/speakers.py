"""Detecting whether the channels carry one speaker each, as in a call or a meeting, or are ordinary stereo.

Two channels carry the same speech if their amplitudes rise and fall together in each frequency band. Unlike the
correlation of their samples, this survives differences in gain, polarity, short delays and reverberation.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from asrkit.data.audio.stream import AudioSource, AudioStream

_FRAME_SECONDS = 0.05
_BAND_EDGES = (100, 300, 600, 1000, 1600, 2400, 3400)
"""Hertz."""
_LONGEST_LAG = 2
_CROSSTALK_REACH = 6
"""Frames."""
_SAME_SPEECH = 0.35
"""Channels whose correlation is above this carry the same speech. Two speakers who talk at once have about 0.1, and
one speaker in two reverberant rooms has 0.55."""

_BACKGROUND_PERCENTILE = 5
_LEVEL_PERCENTILE = 90
_LEAK_PERCENTILE = 10

# Ratios of power.
_ABOVE_BACKGROUND = 4.0
"""A frame this far above the channel's background counts towards the channel's level."""
_LOUD = 0.1
"""A frame is loud within 10 dB of its channel's level."""
_ABOVE_LEAK = 4.0
"""A channel is muted where its power is below this multiple of the crosstalk expected from the others."""
_LARGEST_LEAK = 0.03
"""The most crosstalk that is assumed, as a share of the other channel's power."""


def split_speakers(source: AudioSource) -> dict[int, AudioStream]:
    """Return each speaker's audio under their first channel, counted from 1. Ordinary stereo gives an empty dict.

    Where a channel holds only the crosstalk of other speakers, it is muted.
    """
    if source.channels == 1:
        return {}
    bands = _band_powers(source)
    powers = {}
    groups: list[list[int]] = []
    for channel, own in enumerate(bands):
        power = _relative_power(own.sum(1))
        if power is None:
            continue
        powers[channel] = power
        same = next((group for group in groups if _correlation(own, bands[group[0]]) > _SAME_SPEECH), None)
        if same is None:
            groups.append([channel])
        else:
            same.append(channel)
    if len(groups) < 2:
        return {}
    speakers = {}
    for group in groups:
        others = [powers[other[0]] for other in groups if other is not group]
        speakers[group[0] + 1] = _speaker_stream(source, group, _is_crosstalk(powers[group[0]], others))
    return speakers


def _speaker_stream(source: AudioSource, channels: Sequence[int], is_muted: np.ndarray) -> AudioStream:
    """Return the mean of some channels, with zeros in the frames that are muted."""
    frame_size = round(_FRAME_SECONDS * source.rate)

    def blocks() -> Iterator[np.ndarray]:
        position = 0
        for block in source.blocks():
            frames = np.arange(position, position + len(block)) // frame_size
            position += len(block)
            yield block[:, channels] * ~is_muted.take(frames, mode="clip")[:, None]

    return AudioStream(AudioSource(blocks, source.rate, len(channels), source.name))


def _band_powers(source: AudioSource) -> np.ndarray:
    """Return [channels, frames, bands]."""
    frame_size = round(_FRAME_SECONDS * source.rate)
    band_of_bin = np.searchsorted(_BAND_EDGES, np.fft.rfftfreq(frame_size, 1 / source.rate), side="right")
    filters = band_of_bin[:, None] == np.arange(1, len(_BAND_EDGES))
    held = np.empty((source.channels, 0), np.float32)
    parts = [np.empty((source.channels, 0, filters.shape[1]))]
    for block in source.blocks():
        held = np.concatenate([held, block.T], axis=1)
        count = held.shape[1] // frame_size
        frames = held[:, : count * frame_size].reshape(source.channels, count, frame_size)
        parts.append(np.square(np.abs(np.fft.rfft(frames)), dtype=np.float64) @ filters)
        held = held[:, count * frame_size :]
    return np.concatenate(parts, axis=1)


def _relative_power(power: np.ndarray) -> np.ndarray | None:
    """Return a channel's power above its background, as a share of its level. A steady channel gives None."""
    if not len(power):
        return None
    background = np.percentile(power, _BACKGROUND_PERCENTILE)
    sound = power[power > _ABOVE_BACKGROUND * background]
    if not len(sound):
        return None
    # Subtracting twice the background removes its fluctuation too, which would look like crosstalk.
    return np.maximum(power - 2 * background, 0) / np.percentile(sound, _LEVEL_PERCENTILE)


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    """Return the correlation of two channels' changes in amplitude, at the best lag. Both are powers, [frames, bands].

    It is a weighted mean over the bands, in which weak bands count less.
    """
    changes, other_changes = np.diff(np.sqrt([one, other]), axis=1)
    norms = np.linalg.norm(changes, axis=0) * np.linalg.norm(other_changes, axis=0) + np.finfo(float).tiny
    lags = range(-_LONGEST_LAG, _LONGEST_LAG + 1)
    by_lag = [(changes * np.roll(other_changes, lag, axis=0)).sum(0) / norms for lag in lags]
    return float(np.average(by_lag, axis=1, weights=norms**0.25).max())


def _is_crosstalk(own: np.ndarray, others: Sequence[np.ndarray]) -> np.ndarray:
    """Return for each frame whether crosstalk from the `others` explains all the power around it, [frames].

    The share of crosstalk is estimated from the frames in which only the other channel is loud.
    """
    leaked = np.zeros_like(own)
    for other in others:
        loud = other > _LOUD
        leaked += other * min(np.percentile(own[loud] / other[loud], _LEAK_PERCENTILE), _LARGEST_LEAK)
    reach = _CROSSTALK_REACH
    return np.convolve(own - _ABOVE_LEAK * leaked, np.ones(2 * reach + 1))[reach:-reach] < 0
