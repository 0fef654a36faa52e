"""Packing a recording's speech into full windows, for a network whose every call costs a whole window.

The speech is cut into pieces at its pauses, and what lies between utterances is left out. Consecutive pieces fill a
window. A word that is timed in the window is then put back into its piece, and so onto the recording's clock.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from asrkit.data.audio.levels import Span, normalize_level
from asrkit.data.audio.stream import AudioStream
from asrkit.decoding.timed.words import Word
from asrkit.inference.vad import SpeechSamples, SpeechSegment, SpeechSegmenter, may_be_music

# All in seconds.
_SHORTEST_PAUSE = 0.2
"""A shorter gap in the detected speech may lie within a word."""
_SENTENCE_PAUSE = 0.6
"""Any pause of this length is as good a place to end a window as a longer one."""
_LOOKAHEAD = 6.0
_SHORTEST_WORD = 0.02


class Piece(NamedTuple):
    """Speech with its margins. Times are in seconds into the recording."""

    samples: np.ndarray
    rate: int
    start: float
    speech: Span
    is_doubtful: bool
    """Whether it may be music or noise."""

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    @property
    def end(self) -> float:
        return self.start + self.seconds

    def split(self, earliest: float, latest: float) -> tuple[Piece, Piece]:
        """Return the two parts on either side of the quietest moment between two times from the piece's start."""
        first, width = round(earliest * self.rate), round(_SHORTEST_PAUSE * self.rate)
        energy = np.square(self.samples[first : round(latest * self.rate)], dtype=np.float64).cumsum()
        cut = first + int((energy[width:] - energy[:-width]).argmin()) + width // 2
        time = self.start + cut / self.rate
        start, end = self.speech
        return (
            self._replace(samples=self.samples[:cut], speech=(min(start, time), min(end, time))),
            self._replace(samples=self.samples[cut:], start=time, speech=(max(start, time), max(end, time))),
        )


def speech_pieces(stream: AudioStream, segmenter: SpeechSegmenter | None, longest: float) -> Iterator[Piece]:
    """Yield a recording's speech in pieces of at most `longest` seconds. Without a segmenter, all of it is speech."""
    rate = stream.rate
    while len(window := stream.peek(longest + _LOOKAHEAD)):
        is_last = len(window) < round((longest + _LOOKAHEAD) * rate)
        whole = SpeechSegment(0, len(window) / rate, len(window) / rate)
        found = SpeechSamples(0, len(window) if is_last else None, [whole])
        if segmenter:
            found = segmenter.next_utterance(
                normalize_level(window, rate).clip(-1, 1), stream.position, is_last
            )
        used = len(window) if found.stop is None else found.stop
        pieces = []
        if used > found.start:
            for piece in _cut_in_pauses(window[:used], rate, found, stream.time):
                while piece.seconds > longest:
                    head, piece = piece.split(2 / 3 * longest, longest)
                    pieces.append(head)
                pieces.append(piece)
        if found.stop is None:  # the last piece goes on in the next window
            used -= len(pieces.pop().samples)
        yield from pieces
        stream.drop(used)


def _cut_in_pauses(window: np.ndarray, rate: int, found: SpeechSamples, time: float) -> Iterator[Piece]:
    """Yield the pieces of the utterance in a window that begins at `time`."""
    groups = [[found.speech[0]]]
    cuts = [found.start]
    for (start, end), segment in zip(found.pauses, found.speech[1:]):
        if end - start >= _SHORTEST_PAUSE and found.start < start * rate and end * rate < len(window):
            groups.append([])
            cuts.append(round((start + end) / 2 * rate))
        groups[-1].append(segment)
    for first, stop, segments in zip(cuts, [*cuts[1:], len(window)], groups):
        speech = np.clip([segments[0].start, segments[-1].end], first / rate, stop / rate) + time
        samples = window[first:stop].copy()  # a view would keep the whole window in memory
        yield Piece(samples, rate, time + first / rate, tuple(speech.tolist()), may_be_music(segments))


def pack(pieces: Iterable[Piece], seconds: float) -> Iterator[list[Piece]]:
    """Yield the pieces of each window. A window ends in the longest pause of its last third, if there is one."""
    waiting: list[Piece] = []
    for piece in pieces:
        waiting.append(piece)
        while len(waiting) > 1 and sum(each.seconds for each in waiting) > seconds:
            filled = itertools.accumulate(each.seconds for each in waiting)
            _, count = max(
                (
                    min(other.speech[0] - one.speech[1], _SENTENCE_PAUSE) if used > 2 / 3 * seconds else 0,
                    count,
                )
                for count, (used, one, other) in enumerate(zip(filled, waiting, waiting[1:]), 1)
            )
            yield waiting[:count]
            waiting = waiting[count:]
    if waiting:
        yield waiting


def unpack(words: Iterable[Word], pieces: Sequence[Piece]) -> list[list[Word]]:
    """Return each piece's words on the recording's clock, given words that are timed in the joined pieces.

    A word belongs to the piece whose speech it overlaps most, and is cut to that speech.
    """
    starts = np.cumsum([0, *(piece.seconds for piece in pieces[:-1])])
    offsets = np.array([piece.start for piece in pieces]) - starts
    first, last = np.array([piece.speech for piece in pieces]).T - offsets
    placed: list[list[Word]] = [[] for _ in pieces]
    for word in words:
        index = int((np.minimum(word.end, last) - np.maximum(word.start, first)).argmax())
        start, end = (np.clip([word.start, word.end], first[index], last[index]) + offsets[index]).tolist()
        if placed[index]:
            start = max(start, placed[index][-1].end)
        placed[index].append(dataclasses.replace(word, start=start, end=max(end, start + _SHORTEST_WORD)))
    return placed
