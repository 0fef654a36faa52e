"""Timed words as subtitles of one or two lines."""

from __future__ import annotations

import functools
import html
import itertools
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace

import pysubs2
import regex

from asrkit.decoding.timed.words import Word
from asrkit.lang.text.scripts import is_unspaced

_LONGEST_PAUSE = 0.7
_CLEAR_PAUSE = 0.3
_SHORTEST_CUE = 0.8
_LONGEST_CUE = 6.0
"""Seconds."""
_COLUMNS = 42
_CUE_COST = 0.15
"""Beside that of a break. It is higher for a subtitle that flashes by, or in which a sentence ends."""
_SENTENCE_ENDS = tuple(".!?…。！？؟।")
_CLAUSE_ENDS = tuple(",;:—–，、；：،")
_CLOSING = "\"'”’»)」』"
_ABBREVIATION = regex.compile(r"\W*(\p{L}|[B-DF-HJ-NP-TV-Zb-df-hj-np-tv-z][b-df-hj-np-tv-xz]+)\.")
"""An initial, or letters without a vowel: J., Mrs., Sr."""
_PERHAPS_ABBREVIATION = regex.compile(r"\W*(\p{Lu}\p{Ll}{1,4}|\p{L}{1,2}(\.\p{L}{1,2})+)\.")
"""Capt., Sra. and e.g. look like Rome. and U.S. at the end of a sentence, which only a pause shows."""
_ABBREVIATION_COST = 1.5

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
    for cue in _cues([part for word in words for part in _split_unspaced(word)]):
        event = pysubs2.SSAEvent(start=round(1000 * cue[0].start), end=round(1000 * cue[-1].end))
        event.plaintext = "\n".join(escape(line) for line in _wrapped(cue))
        subtitles.append(event)
    return subtitles.to_string(format).splitlines()


def _split_unspaced(word: Word) -> list[Word]:
    """Return a word as its tokens if they are of an unspaced script, where a model's word may be a whole speech."""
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
    """Return how much a break between two words disturbs reading: 0 after a sentence, up to 1 within a phrase.

    It costs more to part a title from its name.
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
    """Return the words of each subtitle, so that all the breaks together disturb least."""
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
    """Return whether a subtitle that fitted without its first word does with it."""
    if cue[1].start - cue[0].end > _LONGEST_PAUSE or cue[-1].end - cue[0].start > _LONGEST_CUE:
        return False
    return bool(_line_breaks(cue))


def _shown(words: Sequence[Word]) -> list[str]:
    followers = [*words[1:], None]
    return [
        word.before + word.text + _separator(word, following) for word, following in zip(words, followers)
    ]


def _line_breaks(words: Sequence[Word]) -> list[tuple[float, int]]:
    """Return the cost and the first line's number of words, for each way to fit them into one line or two."""
    shown = _shown(words)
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


def _wrapped(words: Sequence[Word]) -> list[str]:
    """Return one line, or two of about the same length. A line breaks only between words."""
    _, count = min(_line_breaks(words), default=(0.0, len(words)))
    shown = _shown(words)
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
