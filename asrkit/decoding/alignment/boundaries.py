"""Refining word boundaries, from the CTC spikes of a word's tokens to where its sound begins and ends.

A network's spike is near the middle of its token, so the token begins before the spike, by a share of the distance
from the previous spike. Next to a pause that distance means nothing, and the energy decides.

Training does not fix how late the spikes come: two runs of one recipe can differ by a frame. So all spikes are first
shifted by the lag at which the token boundaries inside words best match the changes of the spectrum.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from asrkit.decoding.timed.words import Token, Word, shift_word

CUE_SECONDS = 0.01
CUES = range(6)
_LEVEL, _CHANGE, BANDS = 0, 1, slice(2, 6)
_BAND_EDGES = (3 / 24, 10 / 24, 18 / 24)
"""As shares of the mel bins: about 350 Hz, 1.5 kHz and 4 kHz."""

# The values were chosen on one speaker, with small.yaml for phones and facebook/wav2vec2-base-960h for letters.
_SHARE_OF_PHONES = 0.4
_SHARE_OF_PIECES = 0.45
_QUIET = 0.15
"""A frame is quiet if its level is below this share of the way from the background's level to that of speech."""
_LAGS = np.arange(-5, 6)
"""The lags that are tried, in frames of `CUE_SECONDS`."""
_LAG_DEVIATION = 2.0
"""The standard deviation of the lag's Gaussian prior, which keeps the lag near zero where there are few words."""
_EVIDENCE = 0.1
"""The log odds that a lag gains from one boundary, for each standard deviation of the change there."""

# In seconds.
_LONGEST_STEP = 0.2
"""Spikes that are further apart count as this far apart."""
_SHORTEST_PAUSE = 0.05
_LONGEST_LEAD = 0.1
"""A word begins at most this long before its first spike."""
_LONGEST_TAIL = 0.05
"""A word ends at most this long after the end that the aligner gave it."""
_SURROUNDINGS = 2.0
"""The levels of background and speech are measured over this long on each side of a pause."""


def boundary_cues(fbank: np.ndarray) -> np.ndarray:
    """Return [frames, 6] for [frames, bins]: each frame's level, the change at its start, and its four bands."""
    change = np.zeros(len(fbank))
    pairs = fbank[:-1] + fbank[1:]
    change[2:-1] = np.abs(pairs[2:] - pairs[:-2]).mean(1)
    level = fbank.mean(1) + fbank.max(1)  # the mean alone misses a sound that has few bands
    bands = np.split(fbank, [round(share * fbank.shape[1]) for share in _BAND_EDGES], 1)
    return np.stack([level, change, *(band.mean(1) for band in bands)], 1)


def _frame(time: float) -> int:
    return max(0, round(time / CUE_SECONDS))


def _start_before_spike(spike: float, previous_spike: float, share: float) -> float:
    return spike - share * min(spike - previous_spike, _LONGEST_STEP)


def _inner_boundaries(word: Word, share: float) -> list[float]:
    spikes = [token.start for token in word.tokens]
    return [_start_before_spike(spike, previous, share) for previous, spike in itertools.pairwise(spikes)]


def _estimate_lag(words: Sequence[Word], change: np.ndarray, share: float) -> float:
    """Return the posterior mean of the lag, in seconds, by which the aligned words come after their sound."""
    frames = np.array([_frame(time) for word in words for time in _inner_boundaries(word, share)])
    if not len(frames) or not change.any():
        return 0.0
    standard = (change - change.mean()) / change.std()
    matched_change = standard.take(frames[:, None] - _LAGS, mode="clip").sum(0)
    log_odds = _EVIDENCE * matched_change - (_LAGS / _LAG_DEVIATION) ** 2 / 2
    return CUE_SECONDS * float(np.average(_LAGS, weights=np.exp(log_odds - log_odds.max())))


def _find_pause(levels: np.ndarray, start: float, end: float) -> tuple[float, float] | None:
    """Return the start of the first pause between two times and the end of the last, which may be after `end`."""
    around = levels[_frame(start - _SURROUNDINGS) : _frame(end + _SURROUNDINGS)]
    if not len(around):
        return None
    background, speech = np.percentile(around, (2, 90))
    is_quiet = levels[_frame(start) : _frame(end + _LONGEST_LEAD)] < background + _QUIET * (
        speech - background
    )
    edges = np.flatnonzero(np.diff(is_quiet, prepend=False, append=False)).reshape(-1, 2)
    lengths = np.minimum(edges[:, 1], _frame(end) - _frame(start)) - edges[:, 0]
    pauses = edges[lengths >= _frame(_SHORTEST_PAUSE)]
    if not len(pauses):
        return None
    first, last = (_frame(start) + pauses.ravel()[[0, -1]]) * CUE_SECONDS
    return float(first), float(last)


def _last_spike(word: Word) -> float:
    return word.tokens[-1].start if word.tokens else word.start


def _boundaries_between(
    before: Word | None, after: Word | None, levels: np.ndarray, share: float
) -> tuple[float, float]:
    """Return the end of one word and the start of the next. None stands for an end of the recording."""
    last_spike = _last_spike(before) if before else 0.0
    end = before.end if before else 0.0
    spike = after.start if after else max(end, len(levels) * CUE_SECONDS)
    start = _start_before_spike(spike, last_spike, share)
    if before and after and end >= spike:
        return start, start
    pause = _find_pause(levels, last_spike + CUE_SECONDS, spike)
    if pause is None:
        return (start if after and start - end < _LONGEST_TAIL else min(end, start)), start
    start = max(pause[1], spike - _LONGEST_LEAD)
    return min(pause[0], end + _LONGEST_TAIL), start


def _retime_word(word: Word, start: float, end: float, share: float) -> Word:
    inner = _inner_boundaries(word, share)
    times = [start, *(min(max(time, start), end) for time in inner), end]
    names = [token.text for token in word.tokens]
    return dataclasses.replace(word, start=start, end=end, tokens=tuple(map(Token, names, times, times[1:])))


def refine_boundaries(words: Sequence[Word], cues: np.ndarray, by_pieces: bool) -> list[Word]:
    """Return aligned words with better times. `cues` are the `boundary_cues` of the same audio."""
    share = _SHARE_OF_PIECES if by_pieces else _SHARE_OF_PHONES
    lag = _estimate_lag(words, cues[:, _CHANGE], share)
    words = [shift_word(word, -lag, math.inf) for word in words]
    bounds = [
        _boundaries_between(before, after, cues[:, _LEVEL], share)
        for before, after in itertools.pairwise([None, *words, None])
    ]
    return [
        _retime_word(word, start, max(start, end), share)
        for word, (_, start), (end, _) in zip(words, bounds, bounds[1:])
    ]
