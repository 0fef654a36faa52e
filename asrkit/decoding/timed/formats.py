"""Writing timed words. In every format a word stays text, whatever it holds."""

from __future__ import annotations

import itertools
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from praatio import textgrid

from asrkit.decoding.timed.subtitles import srt_lines, vtt_lines
from asrkit.decoding.timed.words import Match, Token, Transcription, Word


class Format(NamedTuple):
    ending: str
    lines: Callable[[str, Transcription], Iterable[str]]
    """From a recording's id and its words to the lines of the file."""


def _speaker(channel: int) -> str:
    return f"Speaker {channel}"


def _by_channel(transcription: Transcription) -> dict[int, list[Word]]:
    """Return each speaker's words, in the order of the channels. Mixed channels have the key 0."""
    channels = sorted({word.channel or 0 for word in transcription.words}) or [0]
    return {each: [word for word in transcription.words if (word.channel or 0) == each] for each in channels}


def _tokens(words: Sequence[Word]) -> list[Token]:
    return [token for word in words for token in word.tokens]


def _text_lines(key: str, transcription: Transcription) -> Iterator[str]:
    yield f"{key} {transcription.text}".strip()


def _json_lines(key: str, transcription: Transcription) -> Iterator[str]:
    def timed(part: Match | Word | Token) -> dict[str, Any]:
        return {"text": part.text, "start": part.start, "end": part.end}

    def heard(part: Match | Word, channel: int | None) -> dict[str, Any]:
        speaker = {"speaker": _speaker(channel), "channel": channel} if channel else {}
        return {**timed(part), "confidence": round(part.confidence, 4), **speaker}

    words = [
        {**heard(word, word.channel), "tokens": list(map(timed, word.tokens))} for word in transcription.words
    ]
    entry: dict[str, Any] = {
        "id": key,
        "duration": transcription.duration,
        "text": transcription.text,
        "confidence": round(transcription.confidence, 4),
        "words": words,
        "skipped": [{"start": start, "end": end} for start, end in transcription.skipped],
    }
    if transcription.matches is not None:
        entry["matches"] = [
            {**heard(match, match.words[0].channel), "rule": match.rule, "tags": match.tags}
            for match in transcription.matches
        ]
    yield json.dumps(entry, ensure_ascii=False)


def _ctm_lines(key: str, transcription: Transcription) -> Iterator[str]:
    for word in sorted(
        transcription.words, key=lambda word: word.channel or 1
    ):  # the order that sclite needs
        times = f"{word.start:.3f} {word.end - word.start:.3f}"
        yield f"{key} {word.channel or 1} {times} {word.text} {word.confidence:.3f}"


def _phone_ctm_lines(key: str, transcription: Transcription) -> Iterator[str]:
    for token in _tokens(transcription.words):
        yield f"{key} 1 {token.start:.3f} {token.end - token.start:.3f} {token.text}"


def _subtitle_lines(
    lines_of: Callable[[Sequence[Word]], list[str]], label: str, _: str, transcription: Transcription
) -> list[str]:
    """Return the subtitles of all speakers in order of time. Each begins with `label`, filled with their name."""
    speakers = _by_channel(transcription)
    if 0 in speakers:
        return lines_of(transcription.words)
    cues = []
    for channel, words in speakers.items():
        for block in "\n".join(lines_of(words)).split("\n\n"):
            if " --> " in block:
                _number, times, first, *rest = block.splitlines()
                cues.append([times, label.format(_speaker(channel)) + first, *rest, ""])
    numbered = [[str(number), *cue] for number, cue in enumerate(sorted(cues), 1)]
    return [*lines_of([]), *itertools.chain.from_iterable(numbered)]


def _textgrid_lines(_: str, transcription: Transcription) -> list[str]:
    tiers: dict[str, Sequence[Word | Token]] = {}
    for channel, words in _by_channel(transcription).items():
        prefix = f"{_speaker(channel)} - " if channel else ""
        tiers[f"{prefix}words"] = words
        tiers[f"{prefix}phones"] = _tokens(words)
    # Praat allows no interval without length, and so no empty recording.
    duration = max(transcription.duration, 0.001)
    grid = textgrid.Textgrid(0, duration)
    for name, parts in tiers.items():
        intervals = [(part.start, part.end, part.text) for part in parts if part.end > part.start]
        grid.addTier(textgrid.IntervalTier(name, intervals, 0, duration))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "words.TextGrid")
        grid.save(str(path), "long_textgrid", includeBlankSpaces=True)
        return path.read_text(encoding="utf-8").splitlines()


FORMATS = {
    "text": Format(".txt", _text_lines),
    "json": Format(".json", _json_lines),
    "ctm": Format(".ctm", _ctm_lines),
    "phone-ctm": Format(".phones.ctm", _phone_ctm_lines),
    "srt": Format(".srt", partial(_subtitle_lines, srt_lines, "{}: ")),
    "vtt": Format(".vtt", partial(_subtitle_lines, vtt_lines, "<v {}>")),
    "textgrid": Format(".TextGrid", _textgrid_lines),
}
ONE_RECORDING_A_FILE = ("srt", "vtt", "textgrid")
