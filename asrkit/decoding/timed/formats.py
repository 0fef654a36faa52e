"""Writing timed words as text, JSON, CTM, subtitles or a TextGrid. No format lets a word be read as markup."""

from __future__ import annotations

import functools
import html
import itertools
import json
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pysubs2
import regex
from praatio import textgrid

from asrkit.decoding.timed.words import Match, Token, Transcription, Word
from asrkit.lang.text.scripts import is_unspaced

_LONGEST_PAUSE = 0.7
_CLEAR_PAUSE = 0.3
_SHORTEST_CUE = 0.8
_LONGEST_CUE = 6.0
"""In seconds. A cue is one subtitle."""
_COLUMNS = 42
_CUE_COST = 0.15
"""Each cue's cost, added to `_break_cost`. It is higher for a very short cue, and for one that spans sentences."""
_SENTENCE_ENDS = tuple(".!?…。！？؟।")
_CLAUSE_ENDS = tuple(",;:—–，、；：،")
_CLOSING = "\"'”’»)」』"
_ABBREVIATION = regex.compile(r"\W*(\p{L}|[B-DF-HJ-NP-TV-Zb-df-hj-np-tv-z][b-df-hj-np-tv-xz]+)\.")
"""An initial, or letters without a vowel: J., Mrs., Sr."""
_PERHAPS_ABBREVIATION = regex.compile(r"\W*(\p{Lu}\p{Ll}{1,4}|\p{L}{1,2}(\.\p{L}{1,2})+)\.")
"""Capt., Sra. and e.g. look like Rome. and U.S. at the end of a sentence. Only a pause tells them apart."""
_ABBREVIATION_COST = 1.5

_SRT_LOOK_ALIKES = str.maketrans("<>{}\\", "‹›｛｝＼")
"""SubRip has no escapes, so what players would read as markup becomes a look-alike."""
_VTT_ENTITIES = str.maketrans({"{": "&#123;", "}": "&#125;", "\\": "&#92;"})
"""WebVTT would show these as they are, but pysubs2 takes them for markup of its own."""


def srt_lines(words: Sequence[Word]) -> list[str]:
    return _subtitle_lines(words, "srt", "{}: ", lambda line: line.translate(_SRT_LOOK_ALIKES))


def vtt_lines(words: Sequence[Word]) -> list[str]:
    return _subtitle_lines(
        words, "vtt", "<v {}>", lambda line: html.escape(line, False).translate(_VTT_ENTITIES)
    )


def _subtitle_lines(
    words: Sequence[Word], format: str, label: str, escape: Callable[[str], str]
) -> list[str]:
    """Return the cues in order of time. If there are several speakers, each begins with `label` around the name."""
    subtitles = pysubs2.SSAFile()
    for channel, own in _by_channel(words).items():
        name = label.format(_speaker(channel)) if channel else ""
        for cue in _cues([part for word in own for part in _split_unspaced(word)]):
            event = pysubs2.SSAEvent(start=round(1000 * cue[0].start), end=round(1000 * cue[-1].end))
            event.plaintext = name + "\n".join(escape(line) for line in _wrap_lines(cue))
            subtitles.append(event)
    subtitles.events.sort(key=lambda event: event.start)
    return subtitles.to_string(format).splitlines()


def _split_unspaced(word: Word) -> list[Word]:
    """Split a word of an unspaced script into its tokens, since a model may output a whole sentence as one word."""
    if "".join(token.text for token in word.tokens) != word.text or not any(map(is_unspaced, word.text)):
        return [word]
    parts: list[Word] = []
    for token in word.tokens:
        begins = (
            token.text[:1].isalnum() and parts and (is_unspaced(token.text) or is_unspaced(parts[-1].text))
        )
        if begins or not parts:
            parts.append(Word(token.text, token.start, token.end, word.confidence, after=""))
        else:
            parts[-1] = replace(parts[-1], text=parts[-1].text + token.text, end=token.end)
    parts[0] = replace(parts[0], start=word.start, before=word.before)
    parts[-1] = replace(parts[-1], end=word.end, after=word.after)
    return parts


def _break_cost(word: Word, following: Word) -> float:
    """Return the cost of a break between two words: 0 after a sentence, and up to 1 within a phrase.

    A break after an abbreviation costs more, since it would separate a title from its name.
    """
    written = (word.text + (word.after or "")).rstrip()
    pause = min(1.0, (following.start - word.end) / _CLEAR_PAUSE)
    if _ABBREVIATION.fullmatch(written) or (pause < 1 and _PERHAPS_ABBREVIATION.fullmatch(written)):
        return _ABBREVIATION_COST
    written = written.rstrip(_CLOSING)
    if written.endswith(_SENTENCE_ENDS) and not following.text[0].islower():
        return 0.0
    within_phrase = 0.5 if written.endswith(_CLAUSE_ENDS) else 1.0
    return within_phrase * (1 - 0.8 * pause)


def _cues(words: Sequence[Word]) -> list[Sequence[Word]]:
    """Return the words of each cue. Dynamic programming finds the breaks with the lowest total cost."""
    breaks = [*map(_break_cost, words, words[1:]), 0.0]
    costs = [0.0]
    firsts = [0]
    for stop in range(1, len(words) + 1):
        options = []
        inner_sentences = 0
        for first in range(stop - 1, -1, -1):
            if first < stop - 1:
                if not _fits(words[first:stop]):
                    break
                inner_sentences += breaks[first] == 0
            is_brief = words[stop - 1].end - words[first].start < _SHORTEST_CUE
            options.append((costs[first] + _CUE_COST * (1 + 2 * is_brief + 2 * inner_sentences), first))
        cost, first = min(options)
        costs.append(cost + breaks[stop - 1])
        firsts.append(first)

    cues = []
    stop = len(words)
    while stop:
        cues.append(words[firsts[stop] : stop])
        stop = firsts[stop]
    return cues[::-1]


def _fits(cue: Sequence[Word]) -> bool:
    """Return whether the words fit in one cue, given that they do without the first word."""
    if cue[1].start - cue[0].end > _LONGEST_PAUSE or cue[-1].end - cue[0].start > _LONGEST_CUE:
        return False
    return bool(_line_breaks(cue))


def _display_texts(words: Sequence[Word]) -> list[str]:
    followers = [*words[1:], None]
    return [
        word.before + word.text + _separator(word, following) for word, following in zip(words, followers)
    ]


def _line_breaks(words: Sequence[Word]) -> list[tuple[float, int]]:
    """Return each way to fit the words into one or two lines, as its cost and the number of words in the first line."""
    shown = _display_texts(words)
    ends = list(itertools.accumulate(map(_width, shown)))
    widths = [end - (len(text) - len(text.rstrip())) for end, text in zip(ends, shown)]
    if widths[-1] <= _COLUMNS:
        return [(0.0, len(words))]
    ways = []
    for count in range(1, len(words)):
        upper = widths[count - 1]
        lower = widths[-1] - ends[count - 1]
        if max(upper, lower) <= _COLUMNS:
            ways.append((abs(upper - lower) / _COLUMNS + _break_cost(words[count - 1], words[count]), count))
    return ways


def _wrap_lines(words: Sequence[Word]) -> list[str]:
    """Return one line, or two of about the same length. A line breaks only between words."""
    _, count = min(_line_breaks(words), default=(0.0, len(words)))
    shown = _display_texts(words)
    return ["".join(line).strip() for line in (shown[:count], shown[count:]) if line]


def _separator(word: Word, following: Word | None) -> str:
    """Return what was written after a word. Between recognised words it is a space, if their script has spaces."""
    if word.after is not None:
        return word.after
    return "" if following and is_unspaced(word.text) and is_unspaced(following.text) else " "


@functools.lru_cache(4096)
def _width(text: str) -> int:
    """Return the columns that a text takes: two for a Chinese character, and none for a combining mark."""
    visible = [character for character in text if unicodedata.category(character) != "Mn"]
    return len(visible) + sum(unicodedata.east_asian_width(character) in "WF" for character in visible)


class Format(NamedTuple):
    ending: str
    lines: Callable[[str, Transcription], Iterable[str]]
    """From a recording's id and its words to the lines of the file."""


def _speaker(channel: int) -> str:
    return f"Speaker {channel}"


def _by_channel(words: Sequence[Word]) -> dict[int, list[Word]]:
    """Return each speaker's words, in the order of the channels. Mixed channels have the key 0."""
    channels = sorted({word.channel or 0 for word in words}) or [0]
    return {each: [word for word in words if (word.channel or 0) == each] for each in channels}


def _tokens(words: Sequence[Word]) -> list[Token]:
    return [token for word in words for token in word.tokens]


def _text_lines(key: str, transcription: Transcription) -> Iterator[str]:
    yield f"{key} {transcription.text}".strip()


def _json_lines(key: str, transcription: Transcription) -> Iterator[str]:
    def describe(part: Match | Word | Token) -> dict[str, Any]:
        return {"text": part.text, "start": part.start, "end": part.end}

    def describe_scored(part: Match | Word, channel: int | None) -> dict[str, Any]:
        speaker = {"speaker": _speaker(channel), "channel": channel} if channel else {}
        return {**describe(part), "confidence": round(part.confidence, 4), **speaker}

    words = [
        {**describe_scored(word, word.channel), "tokens": list(map(describe, word.tokens))}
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
            {**describe_scored(match, match.words[0].channel), "rule": match.rule, "tags": match.tags}
            for match in transcription.matches
        ]
    yield json.dumps(entry, ensure_ascii=False)


def _ctm_lines(key: str, transcription: Transcription) -> Iterator[str]:
    # sclite needs the words sorted by channel.
    for word in sorted(transcription.words, key=lambda word: word.channel or 1):
        times = f"{word.start:.3f} {word.end - word.start:.3f}"
        yield f"{key} {word.channel or 1} {times} {word.text} {word.confidence:.3f}"


def _phone_ctm_lines(key: str, transcription: Transcription) -> Iterator[str]:
    for token in _tokens(transcription.words):
        yield f"{key} 1 {token.start:.3f} {token.end - token.start:.3f} {token.text}"


def _textgrid_lines(_: str, transcription: Transcription) -> list[str]:
    tiers: dict[str, Sequence[Word | Token]] = {}
    for channel, words in _by_channel(transcription.words).items():
        prefix = f"{_speaker(channel)} - " if channel else ""
        tiers[f"{prefix}words"] = words
        tiers[f"{prefix}phones"] = _tokens(words)
    # Praat rejects an interval of length zero, so an empty recording gets a millisecond.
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
