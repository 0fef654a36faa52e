"""Cutting a recording's timed words into utterances, at pauses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from asrkit.decoding.timed.words import Word

# All in seconds.
LONGEST = 20.0
_SHORTEST_PAUSE = 0.08
_GOOD_PAUSE = 0.4
"""A cut in a longer pause adds to the score, and a cut in a shorter pause subtracts from it."""
_LONGEST_INNER_PAUSE = 2.0
_MARGIN = 0.25
"""An utterance includes at most this much of the pause on each side."""
_CUT_WEIGHT = 0.1
"""The weight of that term. The rest of the score is the seconds of speech that are kept."""


class WordRange(NamedTuple):
    """An utterance: `words[first:stop]`, from `start` to `end` seconds."""

    first: int
    stop: int
    start: float
    end: float


class _Cut(NamedTuple):
    """A possible cut before a word: the pause there, where the previous utterance would end, and the next start."""

    word: int
    pause: float
    end_before: float
    start_after: float


def _cut_before(words: Sequence[Word], index: int, duration: float) -> _Cut:
    if index == 0:
        return _Cut(index, _GOOD_PAUSE, 0, max(0, words[0].start - _MARGIN))
    if index == len(words):
        return _Cut(index, _GOOD_PAUSE, min(duration, words[-1].end + _MARGIN), duration)
    pause = words[index].start - words[index - 1].end
    margin = min(_MARGIN, pause / 2)
    return _Cut(index, pause, words[index - 1].end + margin, words[index].start - margin)


def cut_in_pauses(
    words: Sequence[Word], bounds: Sequence[int], duration: float, shortest: float
) -> list[WordRange]:
    """Return utterances of `shortest` to `LONGEST` seconds that keep the most speech and are cut in the longest pauses.

    They are found by dynamic programming. One may begin and end only at `bounds`, increasing indices into `words`.
    """
    cuts = [_cut_before(words, index, duration) for index in bounds]
    cuts = [cut for cut in cuts if cut.pause >= _SHORTEST_PAUSE]
    best_score = [0.0] * len(cuts)
    opened_at: list[int | None] = [None] * len(cuts)
    for last in range(1, len(cuts)):
        closing = cuts[last]
        best_score[last] = best_score[last - 1]
        speech = 0.0
        for first in range(last - 1, -1, -1):
            opening = cuts[first]
            seconds = closing.end_before - opening.start_after
            if seconds > LONGEST:
                break
            speech += words[cuts[first + 1].word - 1].end - words[opening.word].start
            total = best_score[first] + speech + _CUT_WEIGHT * (min(closing.pause, 1.0) - _GOOD_PAUSE)
            if seconds >= shortest and total > best_score[last]:
                best_score[last] = total
                opened_at[last] = first
            if opening.pause > _LONGEST_INNER_PAUSE:
                break

    pieces = []
    last = len(cuts) - 1
    while last > 0:
        opened = opened_at[last]
        if opened is None:
            last -= 1
            continue
        start = round(cuts[opened].start_after, 3)
        pieces.append(WordRange(cuts[opened].word, cuts[last].word, start, round(cuts[last].end_before, 3)))
        last = opened
    return pieces[::-1]
