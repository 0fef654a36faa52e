"""Splitting a recording into pieces that a network can take: first by speaker channel, then into windows."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from asrkit.data.audio.levels import Span, normalize_level
from asrkit.data.audio.speakers import split_speakers
from asrkit.data.audio.stream import AudioSource, AudioStream
from asrkit.decoding.timed.words import Match, Transcription, Word
from asrkit.inference.vad import SpeechSamples, SpeechSegmenter

# All in seconds.
_WHOLE = 36.0
"""Audio up to this long, like a corpus's utterances, is recognised in one piece."""
_WINDOW = 20.0
_EARLIEST_CUT = 10.0
_LATEST_CUT = 18.5
_SHORTEST_PAUSE = 0.2
"""A shorter gap in the detected speech may lie within a word."""
_CONTEXT = 2.0
"""For alignment, windows overlap by this much on each side."""
_TURN_PAUSE = 0.7
"""A pause this long ends a speaker's turn, and another speaker's words may be listed next."""

_Found = TypeVar("_Found", Word, Match)
_Read = TypeVar("_Read")
Pending = Callable[[], Transcription]
"""A recording that has been read. Calling it recognises any windows that still wait, and returns its words."""


def elapsed(stream: AudioStream) -> float:
    """Return the seconds of a stream that have been consumed, rounded down to the millisecond."""
    return math.floor(1000 * stream.position / stream.rate) / 1000


class Window(NamedTuple):
    """Mono audio that is recognised in one piece."""

    samples: np.ndarray
    rate: int
    recording: str
    start: float
    """In seconds into the recording."""


class WindowQueue(Generic[_Found]):
    """Collects the windows of any recordings, and recognises them together when they last `batch_seconds`."""

    def __init__(
        self, recognize: Callable[[Sequence[Window]], list[list[_Found]]], batch_seconds: float = 0
    ) -> None:
        self._recognize: Callable[[Sequence[Window]], list[list[_Found]]] = recognize
        self._batch_seconds = batch_seconds
        self._waiting: list[tuple[Window, list[_Found]]] = []

    def add(self, samples: np.ndarray, stream: AudioStream) -> list[_Found]:
        """Queue a window that begins at the stream's position. The returned list has its words after `flush`."""
        found: list[_Found] = []
        self._waiting.append((Window(samples.copy(), stream.rate, stream.name, stream.time), found))
        if sum(len(window.samples) / window.rate for window, _ in self._waiting) >= self._batch_seconds:
            self.flush()
        return found

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting:
            for (_, found), words in zip(waiting, self._recognize([window for window, _ in waiting])):
                found += words


def recognize_by_window(
    stream: AudioStream,
    queue: WindowQueue[_Found],
    shift: Callable[[_Found, float, float], _Found],
    segmenter: SpeechSegmenter | None,
) -> tuple[Callable[[], tuple[_Found, ...]], tuple[Span, ...]]:
    """Queue a whole recording. Return a function that gives its words, and the spans that `segmenter` skipped.

    The queue times the words or sentences from the start of each window, and `shift` moves them to the recording's
    clock. Long speech is cut in pauses, so no audio is recognised twice and no word is cut.
    """
    parts: list[tuple[list[_Found], float, float]] = []
    skipped: list[Span] = []
    while len(window := stream.peek(_WHOLE)):
        is_last = len(window) < round(_WHOLE * stream.rate)
        if segmenter:
            audible = normalize_level(window, stream.rate).clip(-1, 1)
            segment = segmenter.next_utterance(audible, stream.position, is_last)
        else:
            segment = SpeechSamples(0, len(window) if is_last else None)
        _skip(stream, segment.start, skipped)
        if segment.stop == segment.start:
            continue

        if segment.stop is None:
            found, used = _recognize_up_to_a_pause(window, stream, segment.pauses, queue)
        else:
            found = queue.add(window[segment.start : segment.stop], stream)
            used = segment.stop - segment.start
        offset = stream.time
        stream.drop(used)
        parts.append((found, offset, elapsed(stream)))

    def finish() -> tuple[_Found, ...]:
        queue.flush()
        return tuple(shift(word, offset, end) for found, offset, end in parts for word in found)

    return finish, tuple(skipped)


def _skip(stream: AudioStream, samples: int, skipped: list[Span]) -> None:
    """Drop samples, and add their span to `skipped`."""
    start = elapsed(stream)
    stream.drop(samples)
    end = elapsed(stream)
    if skipped and skipped[-1][1] == start:
        skipped[-1] = (skipped[-1][0], end)
    elif end > start:
        skipped.append((start, end))


def _recognize_up_to_a_pause(
    window: np.ndarray, stream: AudioStream, pauses: Sequence[Span], queue: WindowQueue[_Found]
) -> tuple[list[_Found], int]:
    """Return the words of the first part of a window, and the number of samples in that part."""
    rate = stream.rate
    start, end = _longest_gap(pauses)
    if end - start >= _SHORTEST_PAUSE:
        used = round((start + end) / 2 * rate)
        return queue.add(window[:used], stream), used

    # The voice activity detector found no pause, so cut in the longest gap between the recognised words.
    words: list[_Found] = queue.add(window[: round(_WINDOW * rate)], stream)
    queue.flush()
    gap_starts = [0.0, *(word.end for word in words)]
    gap_ends = [*(word.start for word in words), _WINDOW]
    start, end = _longest_gap(zip(gap_starts, gap_ends))
    cut = (start + end) / 2
    return [word for word in words if word.start < cut], round(cut * rate)


def _longest_gap(gaps: Iterable[Span]) -> Span:
    """Return the longest gap within the times at which a cut is allowed. Of equally long gaps, return the last."""
    allowed = [(max(start, _EARLIEST_CUT), min(end, _LATEST_CUT)) for start, end in gaps]
    allowed = [(start, end) for start, end in allowed if start <= end]
    return max(
        reversed(allowed), key=lambda gap: round(gap[1] - gap[0], 3), default=(_LATEST_CUT, _LATEST_CUT)
    )


def outputs_by_window(
    stream: AudioStream, network: Callable[[np.ndarray], np.ndarray], frame_seconds: float
) -> np.ndarray:
    """Return the network's output for a whole recording, [frames, tokens], each frame computed with context."""
    context_frames = round(_CONTEXT / frame_seconds)
    kept_frames = round((_WINDOW - 2 * _CONTEXT) / frame_seconds)
    frame_samples = frame_seconds * stream.rate
    parts: list[np.ndarray] = []
    first = 0  # the frames of context with which the window begins
    while len(window := stream.peek(_WHOLE)) == round(_WHOLE * stream.rate):
        outputs = network(window[: round((first + kept_frames + context_frames) * frame_samples)])
        parts.append(outputs[first : first + kept_frames])
        first = context_frames
        next_start = round((len(parts) * kept_frames - context_frames) * frame_samples)
        stream.drop(next_start - stream.position)
    parts.append(network(window)[first:])
    stream.drop(len(window))
    return np.concatenate(parts)


def read_ahead(
    keys: Iterable[str],
    read: Callable[[str, Callable[[AudioStream], Pending]], _Read],
    submit: Callable[[AudioStream], Pending],
    seconds: float,
) -> Iterator[tuple[str, _Read]]:
    """Yield each key with `read(key, submit)`, in order. They are held back until `seconds` of audio are submitted."""
    submitted = 0.0

    def submit_and_count(stream: AudioStream) -> Pending:
        nonlocal submitted
        pending = submit(stream)
        submitted += stream.time
        return pending

    held = []
    for key in keys:
        held.append((key, read(key, submit_and_count)))
        if submitted >= seconds:
            yield from held
            held, submitted = [], 0.0
    yield from held


def submit_speakers(source: AudioSource, submit: Callable[[AudioStream], Pending]) -> Pending:
    """Submit the mixed channels. If each channel has its own speaker, submit them one by one."""
    speakers = split_speakers(source)
    if not speakers:
        return submit(AudioStream(source))
    pending = [submit(stream) for stream in speakers.values()]
    return lambda: _join_speakers([each() for each in pending], list(speakers))


def _join_speakers(parts: list[Transcription], channels: Sequence[int]) -> Transcription:
    if sum(bool(part.words) for part in parts) > 1:  # another channel may hold only music or noise
        parts = list(map(_mark_channel, parts, channels))
    words = _merge_turns([part.words for part in parts])
    matches = None if parts[0].matches is None else _merge_turns([part.matches or () for part in parts])
    skipped = functools.reduce(_intersect, [part.skipped for part in parts])
    return Transcription(words, parts[0].duration, skipped, matches)


def _mark_channel(transcription: Transcription, channel: int) -> Transcription:
    def mark(words: Sequence[Word]) -> tuple[Word, ...]:
        return tuple(dataclasses.replace(word, channel=channel) for word in words)

    matches = transcription.matches and tuple(
        dataclasses.replace(each, words=mark(each.words)) for each in transcription.matches
    )
    return dataclasses.replace(transcription, words=mark(transcription.words), matches=matches)


def _merge_turns(speakers: Sequence[Sequence[_Found]]) -> tuple[_Found, ...]:
    """Return all speakers' words, ordered by the start of their turns so that overlapping sentences stay whole."""
    turns: list[list[_Found]] = []
    for found in speakers:
        for index, each in enumerate(found):
            if not index or each.start - found[index - 1].end >= _TURN_PAUSE:
                turns.append([])
            turns[-1].append(each)
    return tuple(each for turn in sorted(turns, key=lambda turn: turn[0].start) for each in turn)


def _intersect(one: tuple[Span, ...], other: tuple[Span, ...]) -> tuple[Span, ...]:
    """Return the intersection of two lists of spans, each of which is sorted and has no overlaps."""
    common = []
    reached = 0.0
    for start, end in sorted(one + other):
        if start < reached:
            common.append((start, min(end, reached)))
        reached = max(reached, end)
    return tuple(common)
