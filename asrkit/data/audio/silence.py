"""What a recording's level shows: where it is steady, where sound begins, and where there is no signal at all.

A model normalises its input, so it would hear silence as loud as speech.
"""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Span = tuple[float, float]
"""A start and an end, in seconds."""

_COARSE_SECONDS = 0.1
_FINE_SECONDS = 0.01
"""The two lengths of frame over which levels are measured."""

_STEADY_FRAMES = 20
_STEADY_DECIBELS = 4.0
"""Sound is steady where its level stays within so little for so many coarse frames."""

_EDGE_REACH = 0.3
"""Seconds by which the level may move an edge that the voice detector found."""
_EDGE_DOUBT = 0.15
"""Seconds by which the detector may be late, where noise hides the edge."""
_CLEAR_DECIBELS = 25.0
"""Speech that stands out less from its background has no edge that the level shows."""
_ABOVE_BACKGROUND = 8.0
_BELOW_PEAK = 40.0
"""Decibels. Speech begins with the first frame that is within both."""

_SURROUNDING_SECONDS = 1.0
_STANDING_OUT = 4.0
"""The ratio of powers, 6 dB, by which a sound stands out from so much on either side."""

USUAL_LEVEL = 0.05
ORDINARY_LEVELS = (0.003, 1.0)
"""Of speech, as the root mean square of its louder frames."""
_LEAST_SOUND_FRAMES = 40
_SOUND_RATIO = 30.0
"""A frame is sound if it has so many times the power of the background, 15 dB."""

_DIGITAL_POWER = 1e-13
_DIGITAL_AMPLITUDE = 1.5 / 2**15
"""Dither on 16-bit silence stays below this."""
_SHORTEST_PADDING = 0.05
"""Seconds."""


def true_runs(mask: np.ndarray) -> list[tuple[int, int]]:
    """Return the first index of each run of true values, and the index after its last.

    >>> true_runs(np.array([True, False, True, True]))
    [(0, 1), (2, 4)]
    """
    changes = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(changes[::2], changes[1::2]))


def _frame_powers(samples: np.ndarray, frame_size: int) -> np.ndarray:
    """Return the mean power of each whole frame, [frames].

    The samples are differenced first, which takes out hum and rumble.
    """
    changes = np.diff(samples, prepend=samples[:1])[: len(samples) // frame_size * frame_size]
    return np.square(changes, dtype=np.float64).reshape(-1, frame_size).mean(1)


def _frame_levels(samples: np.ndarray, frame_size: int) -> np.ndarray:
    """Return the level of each whole frame in decibels, [frames]."""
    return 10 * np.log10(_frame_powers(samples, frame_size) + _DIGITAL_POWER)


def normalize_level(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return very faint samples, and those past full scale, at the usual level of speech. Others stay as they are.

    Log mel features have a floor, and the voice detector has a range. The level is a percentile of the frames that
    stand out from the background, so neither long pauses nor a click or a beep decide it.
    """
    frame_size = round(_FINE_SECONDS * rate)
    frames = samples[: len(samples) // frame_size * frame_size].reshape(-1, frame_size)
    powers = np.sort(frames.var(1, dtype=np.float64))
    powers = powers[powers > _DIGITAL_POWER * powers.max(initial=0)]
    if not len(powers):
        return samples
    num_sounding = int(np.count_nonzero(powers > _SOUND_RATIO * np.percentile(powers, 10)))
    level = np.sqrt(np.percentile(powers[-max(num_sounding, _LEAST_SOUND_FRAMES) :], 70))
    if ORDINARY_LEVELS[0] <= level <= ORDINARY_LEVELS[1]:
        return samples
    return ((samples - samples.mean(dtype=np.float64)) * (USUAL_LEVEL / level)).astype(np.float32)


def changing_sound(samples: np.ndarray, rate: int) -> list[Span]:
    """Return the spans in which the level is not steady. What is too short to tell counts as changing."""
    frame_size = round(_COARSE_SECONDS * rate)
    levels = _frame_levels(samples, frame_size)
    whole = [(0.0, len(samples) / rate)]
    if len(levels) < 3:
        return whole if len(samples) > frame_size // 2 and np.ptp(samples) else []
    width = min(len(levels), _STEADY_FRAMES)
    steady_windows = np.ptp(sliding_window_view(levels, width), axis=1) < _STEADY_DECIBELS
    if steady_windows.all():
        return []
    in_no_steady_window = np.convolve(steady_windows, np.ones(width)) == 0
    seconds = frame_size / rate
    # Steady stretches that follow each other at different levels leave no frame between them.
    return [(first * seconds, last * seconds) for first, last in true_runs(in_no_steady_window)] or whole


def sharpen_edges(samples: np.ndarray, rate: int, speech: Span) -> Span:
    """Return a span of detected speech with its edges moved to where the level rises and falls."""
    duration = len(samples) / rate
    start = _onset(samples, rate, max(speech[0], 0.0))
    end = duration - _onset(samples[::-1], rate, max(duration - speech[1], 0.0))
    return (start, end) if start < end else (max(speech[0], 0.0), min(speech[1], duration))


def _speech_threshold(levels: np.ndarray) -> float | None:
    """Return the level above which a frame is speech, or None if none stands out from the background."""
    if not len(levels):
        return None
    background = np.percentile(levels, 10)
    if levels.max() - background < _CLEAR_DECIBELS:
        return None
    return max(background + _ABOVE_BACKGROUND, levels.max() - _BELOW_PEAK)


def _onset(samples: np.ndarray, rate: int, detected: float) -> float:
    """Return the time near `detected` at which the level rises out of the background."""
    earliest = max(detected - _EDGE_REACH, 0.0)
    nearby = samples[round(earliest * rate) : round((detected + 1) * rate)]
    levels = _frame_levels(nearby, round(_FINE_SECONDS * rate))
    unsure = max(detected - _EDGE_DOUBT, 0.0)
    threshold = _speech_threshold(levels)
    if threshold is None:
        return unsure
    rise = earliest + int(np.argmax(levels > threshold)) * _FINE_SECONDS
    return min(rise, detected + _EDGE_REACH)


def loud_span(samples: np.ndarray, rate: int) -> Span:
    """Return the span from the first to the last frame above the background; all of it if there is no clear one."""
    levels = _frame_levels(samples, round(_FINE_SECONDS * rate))
    threshold = _speech_threshold(levels)
    if threshold is None:
        return 0.0, len(samples) / rate
    loud = np.flatnonzero(levels > threshold)
    return int(loud[0]) * _FINE_SECONDS, int(loud[-1] + 1) * _FINE_SECONDS


def stands_out(samples: np.ndarray, rate: int, span: Span) -> bool:
    """Return whether a span is clearly louder than what surrounds it, or has nothing around it."""
    first = max(0, round(span[0] * rate))
    last = max(0, round(span[1] * rate))
    reach = round(_SURROUNDING_SECONDS * rate)
    inside = samples[first:last]
    around = np.concatenate([samples[max(0, first - reach) : first], samples[last : last + reach]])
    return not len(inside) or not len(around) or bool(inside.var() > _STANDING_OUT * around.var())


def signal_range(samples: np.ndarray, rate: int) -> tuple[int, int]:
    """Return the first sample and the one after the last, without the digital silence that pads the two ends."""
    amplitudes = np.abs(samples)
    has_signal = amplitudes > min(_DIGITAL_AMPLITUDE, 1e-3 * amplitudes.max(initial=0))
    if not has_signal.any():
        return len(samples), len(samples)
    before = int(np.argmax(has_signal))
    after = int(np.argmax(has_signal[::-1]))
    shortest = _SHORTEST_PADDING * rate
    return (before if before >= shortest else 0), len(samples) - (after if after >= shortest else 0)


def without_digital_silence(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return the samples with runs of equal ones replaced by the recording's own quietest sound.

    The logarithms of such runs would dwarf all else when the features are normalised.
    """
    frame_size = round(_FINE_SECONDS * rate)
    powers = _frame_powers(samples, frame_size)
    silent = powers < _DIGITAL_POWER
    if not silent.any():
        return samples
    # A frame next to a silent one may be partly silent.
    sounding = np.flatnonzero(np.convolve(silent, np.ones(3))[1:-1] == 0)
    if not len(sounding):
        return samples
    quietest = sounding[np.argsort(powers[sounding])[: max(1, len(sounding) // 20)]]
    filled = samples.copy()
    frames = filled[: len(powers) * frame_size].reshape(-1, frame_size)
    drawn = frames[np.random.default_rng(0).choice(quietest, int(silent.sum()))]
    frames[silent] = drawn - drawn.mean(1, keepdims=True)
    return filled
