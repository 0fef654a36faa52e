"""Recordings of any length, taken a window at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from asrkit.data.audio.silence import Span, normalize_level
from asrkit.data.audio.stream import AudioStream
from asrkit.decoding.timed.words import Match, Word
from asrkit.inference.vad.segmenter import SpeechSamples, SpeechSegmenter

# All in seconds.
_WHOLE = 36.0
"""What is no longer than a corpus's utterances is taken whole."""
_WINDOW = 20.0
_EARLIEST_CUT = 10.0
_LATEST_CUT = 18.5
_SHORTEST_PAUSE = 0.2
"""A shorter gap in the detected speech may lie within a word."""
_CONTEXT = 2.0

_Found = TypeVar("_Found", Word, Match)


def elapsed(stream: AudioStream) -> float:
    """Return the seconds that a stream has dropped, rounded down to the millisecond."""
    return math.floor(1000 * stream.position / stream.rate) / 1000


def recognize_by_window(
    stream: AudioStream,
    recognize: Callable[[np.ndarray], list[_Found]],
    place: Callable[[_Found, float, float], _Found],
    finder: SpeechSegmenter | None,
) -> tuple[tuple[_Found, ...], tuple[Span, ...]]:
    """Return the words or sentences of a whole recording, and what was skipped. Without a `finder`, all is heard.

    `recognize` times them from its first sample, and `place` moves them. Long speech is cut in pauses, so each
    stretch of audio gives its words once, and no word is cut.
    """
    words: list[_Found] = []
    skipped: list[Span] = []
    while len(window := stream.peek(_WHOLE)):
        is_last = len(window) < round(_WHOLE * stream.rate)
        if finder:
            audible = normalize_level(window, stream.rate).clip(-1, 1)
            stretch = finder.next_stretch(audible, stream.position, is_last)
        else:
            stretch = SpeechSamples(0, len(window) if is_last else None)
        _skip(stream, stretch.start, skipped)
        if stretch.stop == stretch.start:
            continue

        if stretch.stop is None:
            found, used = _recognize_up_to_a_pause(window, stream.rate, stretch.pauses, recognize)
        else:
            found = recognize(window[stretch.start : stretch.stop])
            used = stretch.stop - stretch.start
        offset = stream.time
        stream.drop(used)
        words += [place(word, offset, elapsed(stream)) for word in found]
    return tuple(words), tuple(skipped)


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
    window: np.ndarray, rate: int, pauses: Sequence[Span], recognize: Callable[[np.ndarray], list[_Found]]
) -> tuple[list[_Found], int]:
    """Return the words of the first part of a window, and the number of samples in that part."""
    start, end = _longest_gap(pauses)
    if end - start >= _SHORTEST_PAUSE:
        used = round((start + end) / 2 * rate)
        return recognize(window[:used]), used

    # Where the detector shows no pause, the model's own words show a gap.
    words: list[_Found] = recognize(window[: round(_WINDOW * rate)])
    gap_starts = [0.0, *(word.end for word in words)]
    gap_ends = [*(word.start for word in words), _WINDOW]
    start, end = _longest_gap(zip(gap_starts, gap_ends))
    cut = (start + end) / 2
    return [word for word in words if word.start < cut], round(cut * rate)


def _longest_gap(gaps: Iterable[Span]) -> Span:
    """Return the longest part of a gap in which a cut is allowed, and the latest of equally long ones."""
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
