"""Choosing the chunks of a stream that the model hears: those of speech, with a short margin.

A real microphone is mostly quiet. A model that heard it all would find words in the hiss, and its running mean of the
features would drift to that of the silence.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from asrkit.inference.voice.speech_finder import grouped_bursts
from asrkit.inference.voice.voice_activity import VoiceDetector

_MARGIN_SECONDS = 0.2
"""A chunk is heard if it comes this near to speech."""
_PAUSE_SECONDS = 1.0
"""A pause of this length ends an utterance. A shorter one is heard whole, once the speech goes on."""
_HELD_SECONDS = 3.0
"""A chunk waits this long for the detector to become sure of it."""


class Chunk(NamedTuple):
    features: np.ndarray
    """[frames, size]"""
    start: float
    end: float
    """Seconds into the stream."""


class SpeechGate:
    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._detector = VoiceDetector(rate)
        self._position = 0
        self._unread = np.empty(0, np.float32)
        """The samples from `_position` on."""
        self._held: deque[Chunk] = deque()
        self._is_in_utterance = False

    def accept(self, samples: np.ndarray) -> None:
        self._unread = np.concatenate([self._unread, samples])

    def admit(self, chunk: Chunk) -> Iterator[Chunk | None]:
        """Yield the chunks that are now to be heard, this one or earlier ones, and None where an utterance ends."""
        self._held.append(chunk)
        while self._held[0].end < chunk.end - _HELD_SECONDS:
            self._held.popleft()
        start, end = self._latest_speech(chunk.end)
        while self._held and self._held[0].start < end + _MARGIN_SECONDS:
            held = self._held.popleft()
            if self._is_in_utterance or held.end > start - _MARGIN_SECONDS:
                self._is_in_utterance = True
                yield held
        if self._is_in_utterance and self._held and chunk.end - end >= _PAUSE_SECONDS:
            self._is_in_utterance = False
            yield None

    def _latest_speech(self, now: float) -> tuple[float, float]:
        """Return the start and the end of the last speech before `now`, or −inf twice if there is none of late.

        The detector gets the samples up to `now` and no others, so that how they were handed in changes nothing.
        """
        window, self._unread = np.split(self._unread, [round(now * self._rate) - self._position])
        groups = grouped_bursts(self._detector.bursts(window, self._position, is_last=False), _PAUSE_SECONDS)
        offset = self._position / self._rate
        self._position += len(window)
        if not groups:
            return -np.inf, -np.inf
        return offset + groups[-1][0].start, offset + groups[-1][-1].end
