"""Timed words as subtitles of one or two lines."""

from __future__ import annotations

import html
import unicodedata
from collections.abc import Callable, Iterator, Sequence

import pysubs2

from asrkit.decoding.timed.words import Word
from asrkit.lang.text.scripts import is_unspaced

_LONGEST_PAUSE = 0.7
_LONGEST_CUE = 6.0
"""Seconds."""
_COLUMNS = 42
_MOST_LINES = 2

_SRT_LOOK_ALIKES = str.maketrans("<>{}\\", "‹›｛｝＼")
"""SubRip has no escapes, so what players would read as markup becomes a look-alike."""
_VTT_ENTITIES = str.maketrans({"{": "&#123;", "}": "&#125;", "\\": "&#92;"})
"""WebVTT would show these as they are, but pysubs2 takes them for markup of its own."""


def srt_lines(words: Sequence[Word]) -> list[str]:
    return _file_lines(words, "srt", lambda line: line.translate(_SRT_LOOK_ALIKES))


def vtt_lines(words: Sequence[Word]) -> list[str]:
    return _file_lines(words, "vtt", lambda line: html.escape(line, quote=False).translate(_VTT_ENTITIES))


def _file_lines(words: Sequence[Word], format: str, escape: Callable[[str], str]) -> list[str]:
    subtitles = pysubs2.SSAFile()
    for cue in _cues(words):
        event = pysubs2.SSAEvent(start=round(1000 * cue[0].start), end=round(1000 * cue[-1].end))
        event.plaintext = "\n".join(escape(line) for line in _wrapped(cue))
        subtitles.append(event)
    return subtitles.to_string(format).splitlines()


def _cues(words: Sequence[Word]) -> Iterator[list[Word]]:
    """Yield the words of each subtitle."""
    cue: list[Word] = []
    for word in words:
        if cue and not _has_room(cue, word):
            yield cue
            cue = []
        cue.append(word)
    if cue:
        yield cue


def _has_room(cue: Sequence[Word], word: Word) -> bool:
    if word.start - cue[-1].end > _LONGEST_PAUSE or word.end - cue[0].start > _LONGEST_CUE:
        return False
    return len(_wrapped([*cue, word])) <= _MOST_LINES


def _wrapped(words: Sequence[Word]) -> list[str]:
    """Return the lines that the words fill. A line breaks only between words."""
    lines = [""]
    for word, following in zip(words, [*words[1:], None]):
        shown = word.before + word.text + _separator(word, following)
        if lines[-1] and _width(lines[-1] + shown.rstrip()) > _COLUMNS:
            lines.append("")
        lines[-1] += shown
    return [line.strip() for line in lines]


def _separator(word: Word, following: Word | None) -> str:
    """Return what was written after a word. Between recognised words it is a space, if their script has spaces."""
    if word.after is not None:
        return word.after
    return "" if following and is_unspaced(word.text) and is_unspaced(following.text) else " "


def _width(text: str) -> int:
    """Return the columns that a text takes: two for a Chinese character, and none for a combining mark."""
    visible = [character for character in text if unicodedata.category(character) != "Mn"]
    return len(visible) + sum(unicodedata.east_asian_width(character) in "WF" for character in visible)
