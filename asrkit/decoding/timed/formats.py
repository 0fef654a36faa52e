"""Writing timed words. In every format a word stays text, whatever it holds."""

from __future__ import annotations

import html
import json
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from asrkit.decoding.timed.words import Token, Transcription, Word

_CUE_GAP, _CUE_SECONDS, _CUE_COLUMNS = 0.7, 6.0, 42
_SRT_MARKUP = str.maketrans("<>{}\\", "‹›｛｝＼")
"""SubRip has no escapes, so what players would read as markup becomes a look-alike."""


def _text(key: str, said: Transcription) -> Iterator[str]:
    yield f"{key} {said.text}".strip()


def _json(key: str, said: Transcription) -> Iterator[str]:
    def described(part: Word | Token) -> dict[str, Any]:
        return {"text": part.text, "start": part.start, "end": part.end}

    words = [
        described(word)
        | {"confidence": round(word.confidence, 4), "tokens": list(map(described, word.tokens))}
        for word in said.words
    ]
    yield json.dumps(
        {"id": key, "duration": said.duration, "text": said.text, "words": words}, ensure_ascii=False
    )


def _ctm(key: str, said: Transcription) -> Iterator[str]:
    for word in said.words:
        yield f"{key} 1 {word.start:.3f} {word.end - word.start:.3f} {word.text} {word.confidence:.3f}"


def _phone_ctm(key: str, said: Transcription) -> Iterator[str]:
    for token in (token for word in said.words for token in word.tokens):
        yield f"{key} 1 {token.start:.3f} {token.end - token.start:.3f} {token.text}"


def _cues(words: Sequence[Word], decimal_mark: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the times and the one or two lines of each subtitle."""

    def lines(cue: Sequence[Word]) -> list[str]:
        text = " ".join(word.text for word in cue)
        return textwrap.wrap(text, _CUE_COLUMNS, break_long_words=False, break_on_hyphens=False)

    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(1000 * seconds), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{thousandths:03}"

    first = 0
    for last in range(1, len(words) + 1):
        if (
            last == len(words)
            or words[last].start - words[last - 1].end > _CUE_GAP
            or words[last].end - words[first].start > _CUE_SECONDS
            or len(lines(words[first : last + 1])) > 2
        ):
            yield f"{clock(words[first].start)} --> {clock(words[last - 1].end)}", lines(words[first:last])
            first = last


def _srt(_: str, said: Transcription) -> Iterator[str]:
    for number, (times, lines) in enumerate(_cues(said.words, ","), 1):
        yield from (str(number), times, *(line.translate(_SRT_MARKUP) for line in lines), "")


def _vtt(_: str, said: Transcription) -> Iterator[str]:
    yield from ("WEBVTT", "")
    for times, lines in _cues(said.words, "."):
        yield from (times, *(html.escape(line, quote=False) for line in lines), "")


def _textgrid(_: str, said: Transcription) -> Iterator[str]:
    tiers: dict[str, Sequence[Word | Token]] = {
        "words": said.words,
        "phones": [token for word in said.words for token in word.tokens],
    }
    span = ["xmin = 0", f"xmax = {said.duration}"]
    yield from ('File type = "ooTextFile"', 'Object class = "TextGrid"', "", *span)
    yield from ("tiers? <exists>", f"size = {len(tiers)}", "item []:")
    for number, (name, parts) in enumerate(tiers.items(), 1):
        # A tier's intervals must cover it, and none may be empty.
        texts = {part.start: part.text for part in parts if part.end > part.start}
        bounds = sorted({0.0, said.duration, *texts, *(part.end for part in parts)})
        yield f"    item [{number}]:"
        for line in (
            'class = "IntervalTier"',
            f'name = "{name}"',
            *span,
            f"intervals: size = {len(bounds) - 1}",
        ):
            yield f"        {line}"
        for index, (start, end) in enumerate(zip(bounds, bounds[1:]), 1):
            text = texts.get(start, "").replace('"', '""')
            yield f"        intervals [{index}]:"
            yield from (
                f"            {line}" for line in (f"xmin = {start}", f"xmax = {end}", f'text = "{text}"')
            )


FORMATS: dict[str, tuple[str, Callable[[str, Transcription], Iterator[str]]]] = {
    "text": (".txt", _text),
    "json": (".json", _json),
    "ctm": (".ctm", _ctm),
    "phone-ctm": (".phones.ctm", _phone_ctm),
    "srt": (".srt", _srt),
    "vtt": (".vtt", _vtt),
    "textgrid": (".TextGrid", _textgrid),
}
"""Each format's file ending, and its lines for a recording's id and words."""
ONE_RECORDING_A_FILE = ("srt", "vtt", "textgrid")
