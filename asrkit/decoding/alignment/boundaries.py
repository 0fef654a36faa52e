"""From the frames on which a network marks a word's tokens to where the word begins and ends.

A network marks a token near the middle of its sound, so a boundary lies before the mark, by a share of the distance
from the mark before. Beside a pause that distance says nothing, and the sound's level decides.

Nothing in training fixes how late the marks come, and two runs of one recipe differ by a frame. So the marks are first
moved by the lag at which the boundaries inside words best meet the changes of the spectrum.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from asrkit.decoding.timed.words import Token, Word, shift_word

CUE_SECONDS = 0.01
_LEVEL, _CHANGE = CUES = range(2)

# The values were chosen on one speaker, with small.yaml for phones and facebook/wav2vec2-base-960h for letters.
_SHARE_OF_PHONES = 0.4
_SHARE_OF_PIECES = 0.45
_QUIET = 0.15
"""How far a quiet frame's level may lie from the background's towards that of speech."""
_LAGS = np.arange(-5, 6)
"""In frames of the cues."""
_USUAL_LAG = 2.0
"""The lag's standard deviation over models, which holds it near zero where there are few words."""
_EVIDENCE = 0.1
"""The log odds that a lag gains from one boundary, for each standard deviation of the change there."""

# In seconds.
_LONGEST_STEP = 0.2
"""Marks that are further apart count as this far."""
_SHORTEST_PAUSE = 0.05
_LONGEST_LEAD = 0.1
"""How far from its first mark a word may begin."""
_LONGEST_TAIL = 0.05
"""How long it may go on after the end that the aligner gave it."""
_SURROUNDINGS = 2.0
"""The levels of background and speech are taken from this much on each side."""


def boundary_cues(fbank: np.ndarray) -> np.ndarray:
    """Return [frames, 2] for [frames, bins]: each frame's level, and how much the spectrum changes at its start."""
    change = np.zeros(len(fbank))
    pairs = fbank[:-1] + fbank[1:]
    change[2:-1] = np.abs(pairs[2:] - pairs[:-2]).mean(1)
    level = fbank.mean(1) + fbank.max(1)  # the mean alone misses a sound that has few bands
    return np.stack([level, change], 1)


def _frame(time: float) -> int:
    return max(0, round(time / CUE_SECONDS))


def _before_mark(mark: float, previous_mark: float, share: float) -> float:
    return mark - share * min(mark - previous_mark, _LONGEST_STEP)


def _inner_boundaries(word: Word, share: float) -> list[float]:
    marks = [token.start for token in word.tokens]
    return [_before_mark(mark, previous, share) for previous, mark in itertools.pairwise(marks)]


def _lag(words: Sequence[Word], change: np.ndarray, share: float) -> float:
    """Return the expected seconds by which the words come after their sound."""
    frames = np.array([_frame(time) for word in words for time in _inner_boundaries(word, share)])
    if not len(frames) or not change.any():
        return 0.0
    standard = (change - change.mean()) / change.std()
    met = standard.take(frames[:, None] - _LAGS, mode="clip").sum(0)
    log_odds = _EVIDENCE * met - (_LAGS / _USUAL_LAG) ** 2 / 2
    return CUE_SECONDS * float(np.average(_LAGS, weights=np.exp(log_odds - log_odds.max())))


def _quiet_span(levels: np.ndarray, start: float, end: float) -> tuple[float, float] | None:
    """Return from where the first pause between two times begins to where the last ends, which may be later."""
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


def _last_mark(word: Word) -> float:
    return word.tokens[-1].start if word.tokens else word.start


def _between(
    before: Word | None, after: Word | None, levels: np.ndarray, share: float
) -> tuple[float, float]:
    """Return the end of one word and the start of the next. None stands for an end of the recording."""
    last_mark = _last_mark(before) if before else 0.0
    end = before.end if before else 0.0
    mark = after.start if after else max(end, len(levels) * CUE_SECONDS)
    start = _before_mark(mark, last_mark, share)
    if before and after and end >= mark:
        return start, start
    pause = _quiet_span(levels, last_mark + CUE_SECONDS, mark)
    if pause is None:
        return (start if after and start - end < _LONGEST_TAIL else min(end, start)), start
    start = max(pause[1], mark - _LONGEST_LEAD)
    return min(pause[0], end + _LONGEST_TAIL), start


def _moved(word: Word, start: float, end: float, share: float) -> Word:
    inner = _inner_boundaries(word, share)
    times = [start, *(min(max(time, start), end) for time in inner), end]
    names = [token.text for token in word.tokens]
    return dataclasses.replace(word, start=start, end=end, tokens=tuple(map(Token, names, times, times[1:])))


def refine_boundaries(words: Sequence[Word], cues: np.ndarray, by_pieces: bool) -> list[Word]:
    """Return aligned words with better times. `cues` are the `boundary_cues` of the same audio."""
    share = _SHARE_OF_PIECES if by_pieces else _SHARE_OF_PHONES
    lag = _lag(words, cues[:, _CHANGE], share)
    words = [shift_word(word, -lag, math.inf) for word in words]
    bounds = [
        _between(before, after, cues[:, _LEVEL], share)
        for before, after in itertools.pairwise([None, *words, None])
    ]
    return [
        _moved(word, start, max(start, end), share)
        for word, (_, start), (end, _) in zip(words, bounds, bounds[1:])
    ]
