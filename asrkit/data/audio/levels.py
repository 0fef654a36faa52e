"""Measuring a recording's level: normalising it, finding the edges of speech, and handling digital silence.

Feature normalisation removes the level, so without these a model would take faint noise or zeros for loud sound.
"""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Span = tuple[float, float]
"""A start and an end, in seconds."""

_COARSE_SECONDS = 0.1
_FINE_SECONDS = 0.01
"""The two frame lengths over which levels are measured."""

_STEADY_FRAMES = 20
_STEADY_DECIBELS = 4.0
"""Sound is steady where its level varies by less than these decibels over this many coarse frames."""

# Refining the edges of speech that the VAD found.
_MAX_EDGE_SHIFT = 0.3
"""The seconds by which an edge may move."""
_NOISY_EDGE_MARGIN = 0.15
"""Where noise hides the edge, it moves outwards by these seconds, since the VAD may have been late."""
_CLEAR_EDGE_DECIBELS = 25.0
"""The level shows an edge only if the peak is this far above the background."""
_ONSET_ABOVE_BACKGROUND = 8.0
_ONSET_BELOW_PEAK = 40.0
"""Speech begins with the first frame that is this many decibels above the background, and at most so many below the
peak."""

_SURROUNDING_SECONDS = 1.0
_STANDING_OUT_RATIO = 4.0
"""A span stands out if it has this many times the power (6 dB) of the surrounding seconds on both sides."""

USUAL_LEVEL = 0.05
ORDINARY_LEVELS = (0.003, 1.0)
"""The level of speech is the root mean square of its louder frames. Outside this range it is set to the usual one."""
_MIN_SOUND_FRAMES = 40
_SOUND_RATIO = 30.0
"""A frame counts towards the level if it has this many times the power (15 dB) of the background."""

_DIGITAL_SILENCE_POWER = 1e-13
_DIGITAL_SILENCE_AMPLITUDE = 1.5 / 2**15
"""Dither on 16-bit silence stays below this."""
_MIN_PADDING_SECONDS = 0.05


def find_true_runs(mask: np.ndarray) -> list[tuple[int, int]]:
    """Return the first index of each run of true values, and the index after its last.

    >>> find_true_runs(np.array([True, False, True, True]))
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
    return 10 * np.log10(_frame_powers(samples, frame_size) + _DIGITAL_SILENCE_POWER)


def normalize_level(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return the samples scaled to the usual level of speech if they are very quiet or beyond full scale.

    Log mel features have a floor, and the VAD works only over a range of levels. The level is a percentile of the
    frames that stand out from the background, so long pauses, clicks and beeps do not affect it.
    """
    frame_size = round(_FINE_SECONDS * rate)
    frames = samples[: len(samples) // frame_size * frame_size].reshape(-1, frame_size)
    powers = np.sort(frames.var(1, dtype=np.float64))
    powers = powers[powers > _DIGITAL_SILENCE_POWER * powers.max(initial=0)]
    if not len(powers):
        return samples
    num_sounding = int(np.count_nonzero(powers > _SOUND_RATIO * np.percentile(powers, 10)))
    level = np.sqrt(np.percentile(powers[-max(num_sounding, _MIN_SOUND_FRAMES) :], 70))
    if ORDINARY_LEVELS[0] <= level <= ORDINARY_LEVELS[1]:
        return samples
    return ((samples - samples.mean(dtype=np.float64)) * (USUAL_LEVEL / level)).astype(np.float32)


def find_changing_spans(samples: np.ndarray, rate: int) -> list[Span]:
    """Return the spans in which the level is not steady. A recording too short to tell counts as changing."""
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
    # If steady spans at different levels follow each other directly, no frame lies between them: return everything.
    return [(first * seconds, last * seconds) for first, last in find_true_runs(in_no_steady_window)] or whole


def sharpen_edges(samples: np.ndarray, rate: int, speech: Span) -> Span:
    """Return a span of detected speech with its edges moved to where the level rises and falls."""
    duration = len(samples) / rate
    start = _find_onset(samples, rate, max(speech[0], 0.0))
    end = duration - _find_onset(samples[::-1], rate, max(duration - speech[1], 0.0))
    return (start, end) if start < end else (max(speech[0], 0.0), min(speech[1], duration))


def _speech_threshold(levels: np.ndarray) -> float | None:
    """Return the level above which a frame is speech, or None if none stands out from the background."""
    if not len(levels):
        return None
    background = np.percentile(levels, 10)
    if levels.max() - background < _CLEAR_EDGE_DECIBELS:
        return None
    return max(background + _ONSET_ABOVE_BACKGROUND, levels.max() - _ONSET_BELOW_PEAK)


def _find_onset(samples: np.ndarray, rate: int, detected: float) -> float:
    """Return the time near `detected` at which the level rises out of the background."""
    earliest = max(detected - _MAX_EDGE_SHIFT, 0.0)
    nearby = samples[round(earliest * rate) : round((detected + 1) * rate)]
    levels = _frame_levels(nearby, round(_FINE_SECONDS * rate))
    fallback = max(detected - _NOISY_EDGE_MARGIN, 0.0)
    threshold = _speech_threshold(levels)
    if threshold is None:
        return fallback
    rise = earliest + int(np.argmax(levels > threshold)) * _FINE_SECONDS
    return min(rise, detected + _MAX_EDGE_SHIFT)


def find_loud_span(samples: np.ndarray, rate: int) -> Span:
    """Return the span from the first to the last frame above the background, or the whole if no frame stands out."""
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
    return not len(inside) or not len(around) or bool(inside.var() > _STANDING_OUT_RATIO * around.var())


def find_signal_range(samples: np.ndarray, rate: int) -> tuple[int, int]:
    """Return the range of samples that is left without the digital silence at both ends."""
    amplitudes = np.abs(samples)
    has_signal = amplitudes > min(_DIGITAL_SILENCE_AMPLITUDE, 1e-3 * amplitudes.max(initial=0))
    if not has_signal.any():
        return len(samples), len(samples)
    before = int(np.argmax(has_signal))
    after = int(np.argmax(has_signal[::-1]))
    shortest = _MIN_PADDING_SECONDS * rate
    return (before if before >= shortest else 0), len(samples) - (after if after >= shortest else 0)


def fill_digital_silence(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return the samples with digital silence replaced by frames of the recording's own quietest sound.

    The log features of digital silence are so low that they would dominate feature normalisation.
    """
    frame_size = round(_FINE_SECONDS * rate)
    powers = _frame_powers(samples, frame_size)
    silent = powers < _DIGITAL_SILENCE_POWER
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
