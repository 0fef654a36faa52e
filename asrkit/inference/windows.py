"""Recordings of any length, taken a window at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from asrkit.data.audio.silence import first_sound
from asrkit.data.audio.stream import AudioStream
from asrkit.decoding.timed.words import Word, placed

_WHOLE, _WINDOW = 36.0, 20.0
"""Seconds. What is no longer than a corpus's utterances is taken whole."""
_EARLIEST_CUT, _LATEST_CUT = 10.0, 18.5
_CONTEXT = 2.0


def _cut(words: Sequence[Word]) -> float:
    """Return the middle of the longest gap between words in the later part of a window."""
    gaps = zip([0.0, *(word.end for word in words)], [*(word.start for word in words), _WINDOW])
    spans = [(max(start, _EARLIEST_CUT), min(end, _LATEST_CUT)) for start, end in gaps]
    start, end = max(reversed(spans), key=lambda span: round(span[1] - span[0], 3))
    return (start + end) / 2 if start <= end else _LATEST_CUT


def words_by_window(stream: AudioStream, recognize: Callable[[np.ndarray], list[Word]]) -> Iterator[Word]:
    """Recognise a window, keep its words up to a pause, and begin the next window in that pause.

    So each stretch of audio gives its words once, and no word that is kept was cut.
    """
    while len(samples := stream.peek(_WHOLE)):
        more = len(samples) == round(_WHOLE * stream.rate)
        start, stop = first_sound(samples, stream.rate)
        if start:
            stream.drop(min(start, len(samples) - stream.rate * more))
            if more or start == stop:
                continue
            samples, stop = samples[start:], stop - start
        if more and stop == len(samples):
            words = recognize(samples[: round(_WINDOW * stream.rate)])
            cut = _cut(words)
            words, stop = [word for word in words if word.start < cut], round(cut * stream.rate)
        else:
            words = recognize(samples[:stop])
        offset = stream.time
        stream.drop(stop)
        yield from (placed(word, offset, math.floor(1000 * stream.time) / 1000) for word in words)


def outputs_by_window(
    stream: AudioStream, network: Callable[[np.ndarray], np.ndarray], frame_seconds: float
) -> np.ndarray:
    """Return the network's output for a whole recording, each frame computed with context on both sides."""
    context, step = (round(seconds / frame_seconds) for seconds in (_CONTEXT, _WINDOW - 2 * _CONTEXT))
    parts: list[np.ndarray] = []
    while len(samples := stream.peek(_WHOLE)) == round(_WHOLE * stream.rate):
        first = context * bool(parts)
        x = network(samples[: round((first + step + context) * frame_seconds * stream.rate)])
        parts.append(x[first : first + step])
        stream.drop(round((len(parts) * step - context) * frame_seconds * stream.rate) - stream.position)
    parts.append(network(samples)[context * bool(parts) :])
    stream.drop(len(samples))
    return np.concatenate(parts)
