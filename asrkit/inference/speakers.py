"""Transcribing each speaker of a recording alone, where its channels carry different speech."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from asrkit.data.audio.silence import Span
from asrkit.data.audio.source import AudioSource
from asrkit.data.audio.speakers import split_speakers
from asrkit.data.audio.stream import AudioStream
from asrkit.decoding.timed.words import Match, Transcription, Word

_TURN_PAUSE = 0.7
"""Seconds. After such a pause, another speaker's words may come between."""

_Timed = TypeVar("_Timed", Word, Match)


def transcribe_speakers(
    source: AudioSource, transcribe: Callable[[AudioStream], Transcription]
) -> Transcription:
    """Return what `transcribe` finds in the mixed channels, or else in each speaker's, a turn at a time."""
    speakers = split_speakers(source)
    if not speakers:
        return transcribe(AudioStream(source))
    parts = [transcribe(stream) for stream in speakers.values()]
    if sum(bool(part.words) for part in parts) > 1:  # another channel may hold only music or noise
        parts = list(map(_on_channel, parts, speakers))
    words = _by_turns([part.words for part in parts])
    matches = None if parts[0].matches is None else _by_turns([part.matches or () for part in parts])
    skipped = functools.reduce(_intersect, [part.skipped for part in parts])
    return Transcription(words, parts[0].duration, skipped, matches)


def _on_channel(heard: Transcription, channel: int) -> Transcription:
    def marked(words: Sequence[Word]) -> tuple[Word, ...]:
        return tuple(dataclasses.replace(word, channel=channel) for word in words)

    matches = heard.matches and tuple(
        dataclasses.replace(each, words=marked(each.words)) for each in heard.matches
    )
    return dataclasses.replace(heard, words=marked(heard.words), matches=matches)


def _by_turns(speakers: Sequence[Sequence[_Timed]]) -> tuple[_Timed, ...]:
    """Return all in the order in which their turns begin, so that overlapping sentences stay whole."""
    turns: list[list[_Timed]] = []
    for found in speakers:
        for index, each in enumerate(found):
            if not index or each.start - found[index - 1].end >= _TURN_PAUSE:
                turns.append([])
            turns[-1].append(each)
    return tuple(each for turn in sorted(turns, key=lambda turn: turn[0].start) for each in turn)


def _intersect(one: tuple[Span, ...], other: tuple[Span, ...]) -> tuple[Span, ...]:
    """Return the spans that lie within both. Each is in order, without overlaps."""
    common = []
    reached = 0.0
    for start, end in sorted(one + other):
        if start < reached:
            common.append((start, min(end, reached)))
        reached = max(reached, end)
    return tuple(common)
