"""Choosing the chunks of a stream that the model hears: those of speech, with a short margin.

A real microphone is mostly quiet. A model that heard it all would find words in the hiss, and its running mean of the
features would drift to that of the silence.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from asrkit.data.audio.silence import ORDINARY_LEVELS, USUAL_LEVEL
from asrkit.data.live_features import LiveChunk
from asrkit.inference.vad.segmenter import group_segments
from asrkit.inference.vad.silero import VoiceDetector

_MARGIN_SECONDS = 0.2
"""A chunk is heard if it comes this near to speech."""
_PAUSE_SECONDS = 1.0
"""A pause of this length ends an utterance. A shorter one is heard whole, once the speech goes on."""
_HEADROOM = 3.0
"""Amplified speech may reach this many times the usual level."""
_HELD_SECONDS = 3.0
"""A chunk waits this long for the detector to become sure of it."""


class Chunk(NamedTuple):
    features: np.ndarray
    """[frames, size]"""
    start: float
    end: float
    """Seconds into the stream."""


class _Held(NamedTuple):
    live: LiveChunk
    start: float
    end: float
    level: float
    """The root mean square of its samples."""


def _without_clicks(samples: np.ndarray) -> np.ndarray:
    """Return the samples clipped far above their loudest hundredth, so that a click cannot set the level."""
    limit = np.float32(4 * np.percentile(np.abs(samples), 99)) if len(samples) else 0
    return samples.clip(-limit, limit)


def _gain(level: float, gain_so_far: float | None) -> float:
    """Return an utterance's gain: 1, unless it began very faint. It falls if the speech then grows louder."""
    to_usual = USUAL_LEVEL / max(level, 1e-9)
    if gain_so_far is None:
        return to_usual if level < ORDINARY_LEVELS[0] else 1.0
    return min(gain_so_far, max(1.0, _HEADROOM * to_usual))


class SpeechGate:
    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._detector = VoiceDetector(rate)
        self._position = 0
        self._unread = np.empty(0, np.float32)
        """The samples from `_position` on."""
        self._held: deque[_Held] = deque()
        self._gain: float | None = None
        """Of the utterance under way. None between utterances."""

    def accept(self, samples: np.ndarray) -> None:
        self._unread = np.concatenate([self._unread, samples])

    def admit(self, live: LiveChunk, start: float, end: float) -> Iterator[Chunk | None]:
        """Yield the chunks that are now to be heard, this one or earlier ones, and None where an utterance ends."""
        # The detector gets the samples up to `end` and no others, so that how they were handed in changes nothing.
        window, self._unread = np.split(self._unread, [round(end * self._rate) - self._position])
        window = _without_clicks(window)
        speech_start, speech_end = self._latest_speech(window)
        self._held.append(_Held(live, start, end, float(window.std()) if len(window) else 0.0))
        while self._held[0].end < end - _HELD_SECONDS:
            self._held.popleft()

        heard = []
        while self._held and self._held[0].start < speech_end + _MARGIN_SECONDS:
            held = self._held.popleft()
            if self._gain is not None or held.end > speech_start - _MARGIN_SECONDS:
                heard.append(held)
        if heard:
            self._gain = gain = _gain(max(each.level for each in heard), self._gain)
            for each in heard:
                yield Chunk(
                    each.live.features if gain == 1 else each.live.amplified(gain), each.start, each.end
                )
        if self._gain is not None and self._held and end - speech_end >= _PAUSE_SECONDS:
            self._gain = None
            yield None

    def _latest_speech(self, window: np.ndarray) -> tuple[float, float]:
        """Return the start and the end of the last speech up to these samples; without any, −inf twice."""
        groups = group_segments(self._detector.bursts(window, self._position, is_last=False), _PAUSE_SECONDS)
        offset = self._position / self._rate
        self._position += len(window)
        if not groups:
            return -np.inf, -np.inf
        return offset + groups[-1][0].start, offset + groups[-1][-1].end
