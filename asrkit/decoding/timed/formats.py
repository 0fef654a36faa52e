"""Writing timed words. In every format a word stays text, whatever it holds."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from praatio import textgrid

from asrkit.decoding.timed.subtitles import srt_lines, vtt_lines
from asrkit.decoding.timed.words import Match, Token, Transcription, Word


class Format(NamedTuple):
    ending: str
    lines: Callable[[str, Transcription], Iterable[str]]
    """From a recording's id and its words to the lines of the file."""


def _tokens(transcription: Transcription) -> list[Token]:
    return [token for word in transcription.words for token in word.tokens]


def _text_lines(key: str, transcription: Transcription) -> Iterator[str]:
    yield f"{key} {transcription.text}".strip()


def _json_lines(key: str, transcription: Transcription) -> Iterator[str]:
    def timed(part: Match | Word | Token) -> dict[str, Any]:
        return {"text": part.text, "start": part.start, "end": part.end}

    words = [
        {**timed(word), "confidence": round(word.confidence, 4), "tokens": list(map(timed, word.tokens))}
        for word in transcription.words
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
            {**timed(match), "confidence": round(match.confidence, 4), "rule": match.rule, "tags": match.tags}
            for match in transcription.matches
        ]
    yield json.dumps(entry, ensure_ascii=False)


def _ctm_lines(key: str, transcription: Transcription) -> Iterator[str]:
    for word in transcription.words:
        yield f"{key} 1 {word.start:.3f} {word.end - word.start:.3f} {word.text} {word.confidence:.3f}"


def _phone_ctm_lines(key: str, transcription: Transcription) -> Iterator[str]:
    for token in _tokens(transcription):
        yield f"{key} 1 {token.start:.3f} {token.end - token.start:.3f} {token.text}"


def _textgrid_lines(_: str, transcription: Transcription) -> list[str]:
    tiers: dict[str, Sequence[Word | Token]] = {
        "words": transcription.words,
        "phones": _tokens(transcription),
    }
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
    "srt": Format(".srt", lambda _, transcription: srt_lines(transcription.words)),
    "vtt": Format(".vtt", lambda _, transcription: vtt_lines(transcription.words)),
    "textgrid": Format(".TextGrid", _textgrid_lines),
}
ONE_RECORDING_A_FILE = ("srt", "vtt", "textgrid")
