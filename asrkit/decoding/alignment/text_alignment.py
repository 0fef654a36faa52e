"""Aligning a written text of any length, which may lack some of the speech or hold words that were not said."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from asrkit.core.errors import AsrkitError, some
from asrkit.decoding.alignment.forced import Alignment, SpeltWord, align_with_gaps, quiet_tokens
from asrkit.decoding.alignment.written_text import WrittenWord
from asrkit.decoding.timed.words import Token, Word, shift_time, shift_word
from asrkit.lang import symbols
from asrkit.lang.graphs.transcript_graphs import Spellings, fewest_frames
from asrkit.lang.lexicon.speller import Speller

_PIECE_SECONDS = 30.0
"""A long recording is cut at anchors that are at least this far apart."""
_ANCHOR_TOKENS = 6
"""An anchor is a word boundary with this many tokens on each side that the model hears just as they are spelt."""

_SHORTEST_GAP = 1.0
"""Seconds of speech that the text must lack before that is reported."""
_POOR_FIT = 0.06
_JUDGED_WORDS = 9
"""The text fits poorly where the median confidence of so many words in a row is below `_POOR_FIT`."""
_log = logging.getLogger(__name__)


class _Anchor(NamedTuple):
    """The words before `word` are spoken before `frame`, and the rest from there on."""

    word: int
    frame: int


def align_text(
    x: np.ndarray, words: Sequence[WrittenWord], speller: Speller, frame_seconds: float, place: str
) -> Alignment:
    """Return the written words with their times in `x`, [frames, tokens], and warn where they fit poorly."""
    parts = [part for word in words for part in word.parts]
    # Nothing tells where one unspelt word ends and the next begins, so a run of them is aligned as one.
    runs: list[list[SpeltWord]] = []
    for part in parts:
        if runs and not part.spellings and not runs[-1][0].spellings:
            runs[-1].append(part)
        else:
            runs.append([part])
    units = [run[0] for run in runs]

    alignment = None
    needed_frames = _fewest_frames(units, speller)
    if needed_frames <= len(x):
        alignment = _align_in_pieces(x, units, speller, frame_seconds)
    if alignment is None:
        raise AsrkitError(
            f"{place}: {len(words):,} words need at least {needed_frames * frame_seconds:.2f} s, and the audio has "
            f"{len(x) * frame_seconds:.2f} s. Check that the text belongs to it."
        )

    timed_parts = (part for run, timed in zip(runs, alignment.words) for part in _divided(timed, run))
    timed = [_joined(word, list(itertools.islice(timed_parts, len(word.parts)))) for word in words]
    gaps = [(start, end) for start, end in alignment.gaps if end - start >= _SHORTEST_GAP]
    if gaps:
        spans = some(f"{start:.1f} to {end:.1f} s" for start, end in gaps)
        _log.warning(f"{place}: the text has no words for the speech from {spans}")
    spelt = [each for each, word in zip(timed, words) if all(part.spellings for part in word.parts)]
    _report_poor_fit(spelt, place)
    return Alignment(timed, gaps)


def _fewest_frames(words: Sequence[SpeltWord], speller: Speller) -> int:
    wildcard = [[len(speller.tokens)]]
    spellings = Spellings.build([speller.encode(word.spellings) or wildcard for word in words], 0)
    return int(fewest_frames(spellings.graphs([np.arange(len(words))]))[0])


def _align_in_pieces(
    x: np.ndarray, words: Sequence[SpeltWord], speller: Speller, frame_seconds: float
) -> Alignment | None:
    """Return the alignment of each piece between two anchors, joined.

    One search of a long recording must be pruned, and loses its way for good where the text lacks some minutes.
    """
    anchors = [_Anchor(0, 0), *_anchors(x, words, speller, frame_seconds), _Anchor(len(words), len(x))]
    pieces: list[Alignment] = []
    while len(pieces) + 1 < len(anchors):
        first, last = anchors[len(pieces) : len(pieces) + 2]
        own_words = words[first.word : last.word]
        piece = None
        if _fewest_frames(own_words, speller) <= last.frame - first.frame:
            piece = align_with_gaps(x[first.frame : last.frame], own_words, speller, frame_seconds)
        if piece is not None:
            pieces.append(_shifted(piece, first.frame * frame_seconds))
        elif len(anchors) == 2:
            return None
        # A piece with more text than time is joined to a neighbour.
        elif last != anchors[-1]:
            anchors.remove(last)
        else:
            anchors.remove(first)
            pieces.pop()
    timed = [word for piece in pieces for word in piece.words]
    return Alignment(timed, [gap for piece in pieces for gap in piece.gaps])


def _shifted(piece: Alignment, offset: float) -> Alignment:
    words = [shift_word(word, offset, math.inf) for word in piece.words]
    gaps = [
        (shift_time(start, offset, math.inf), shift_time(end, offset, math.inf)) for start, end in piece.gaps
    ]
    return Alignment(words, gaps)


def _anchors(
    x: np.ndarray, words: Sequence[SpeltWord], speller: Speller, frame_seconds: float
) -> list[_Anchor]:
    """Return places where the text surely lies, found by comparing its tokens with the greedy reading."""
    spacing = round(_PIECE_SECONDS / frame_seconds)
    if len(x) < 2 * spacing:
        return []
    unheard = quiet_tokens(speller)
    best = x.argmax(1)
    hyp_frames = np.flatnonzero((np.diff(best, prepend=0) != 0) & ~np.isin(best, unheard))
    hyp = best[hyp_frames].tolist()

    ref: list[int] = []
    word_at = {}
    for index, word in enumerate(words):
        word_at[len(ref)] = index
        spellings = speller.encode(word.spellings) or [[len(speller.tokens)]]
        ref += [token for token in spellings[0] if token not in unheard]

    anchors: list[_Anchor] = []
    last_frame = 0
    for match in Levenshtein.editops(ref, hyp).as_matching_blocks():
        for step in range(_ANCHOR_TOKENS, match.size - _ANCHOR_TOKENS + 1):
            previous, following = hyp_frames[match.b + step - 1 : match.b + step + 1].tolist()
            if match.a + step in word_at and last_frame + spacing <= following <= len(x) - spacing:
                # The mark that begins a word, if the model has one, must lie in the same piece as the word.
                marks = np.flatnonzero(np.isin(best[previous:following], unheard[1:]))
                last_frame = previous + int(marks[0]) if len(marks) else following
                anchors.append(_Anchor(word_at[match.a + step], last_frame))
    return anchors


def _divided(timed: Word, run: Sequence[SpeltWord]) -> list[Word]:
    """Return a timed word for each word of a run, which share its time by their lengths."""
    if len(run) == 1:
        return [timed]
    lengths = np.cumsum([0, *(len(word.text) for word in run)])
    times = (timed.start + (timed.end - timed.start) * lengths / lengths[-1]).tolist()
    return [
        Word(word.text, start, end, 0.0, (Token(symbols.SPOKEN_NOISE, start, end),))
        for word, start, end in zip(run, times, times[1:])
    ]


def _joined(word: WrittenWord, parts: Sequence[Word]) -> Word:
    """Return a written word with the times of its parts."""
    tokens = tuple(token for part in parts for token in part.tokens)
    confidence = min(part.confidence for part in parts)
    return Word(word.text, parts[0].start, parts[-1].end, confidence, tokens, word.before, word.after)


def _report_poor_fit(words: Sequence[Word], place: str) -> None:
    confidences = np.array([word.confidence for word in words])
    if not len(words):
        return
    if np.median(confidences) < _POOR_FIT:
        _log.warning(
            f"{place}: the text fits the audio poorly, so the times may be wrong. Check that it belongs to it."
        )
        return
    is_poor = np.zeros(len(words), bool)
    for first in range(len(words) - _JUDGED_WORDS + 1):
        judged = slice(first, first + _JUDGED_WORDS)
        is_poor[judged] |= np.median(confidences[judged]) < _POOR_FIT
    places = []
    for poor, indices in itertools.groupby(range(len(words)), is_poor.__getitem__):
        if poor:
            worst = [words[index] for index in indices if confidences[index] < _POOR_FIT]
            places.append(
                f'{worst[0].start:.1f} to {worst[-1].end:.1f} s ("{worst[0].text} … {worst[-1].text}")'
            )
    if places:
        _log.warning(
            f"{place}: the text fits the audio poorly from {some(places)}, so those times may be wrong"
        )
