"""SRT and WebVTT."""

from __future__ import annotations

import html
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from asrkit.core.textfile import read_lines
from asrkit.data.importers.clips import Report, seconds

_ARROW = "-->"
_STYLE = re.compile(r"</?(?:[ibucv]|font|lang|ruby|rt)(?:[\s.][^<>]*)?>|<\d[\d:.]*>|\{\\[^{}]*\}", re.I)
_VOICE = re.compile(r"<v[^\s>]*\s+([^<>]+)>")
_WORD_TIME = re.compile(r"<\d[\d:.]*>")
_ASIDE = re.compile(r"(NOTE|STYLE|REGION)(\s|$)")


class Cue(NamedTuple):
    line: int
    start: float
    end: float
    text: str
    speaker: str = ""


def _blocks(path: Path, report: Report) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each cue's line number, its times and the lines of its text."""
    lines = read_lines(path, lambda number, cause: report("unreadable line", f"{path}:{number}", cause))
    number, times, is_vtt = 0, "", path.suffix.lower() == ".vtt"
    paragraphs: list[list[str]] = [[]]
    for at, line in (*lines, (0, _ARROW)):
        if _ARROW not in line:
            paragraphs[-1] += [line.strip()] if line.strip() else []
            paragraphs += [[]] if paragraphs[-1] and not line.strip() else []
            continue
        said = [each for each in paragraphs if each and not (is_vtt and _ASIDE.match(each[0]))]
        # The line before the next times is that cue's number or name, and no part of this one's text.
        named = is_vtt and len(said) > 1 and len(said[-1]) == 1 and (paragraphs[-1] or " " not in said[-1][0])
        numbered = said and said[-1][-1].isdecimal() and (not is_vtt or len(said) > 1)
        if at and (named or numbered):
            said[-1].pop()
        if times:
            yield number, times, [text for paragraph in said for text in paragraph]
        number, times, paragraphs = at, line, [[]]


def read_subtitles(path: Path, report: Report) -> Iterator[Cue]:
    blocks = list(_blocks(path, report))
    # Rolling captions repeat the line before. Only the new line has word times.
    rolling = sum(any(map(_WORD_TIME.search, lines)) for _, _, lines in blocks) > len(blocks) / 4
    shown: list[str] = []
    for number, times, lines in blocks:
        plain = [" ".join(html.unescape(_STYLE.sub("", line)).split()) for line in lines]
        fresh, shown = plain[1:] if rolling and plain[:1] == shown[-1:] else plain, plain
        try:
            start, end = (seconds((side.split() or [""])[0]) for side in times.split(_ARROW, 1))
        except ValueError as error:
            report("unreadable line", f"{path}:{number}", str(error))
            continue
        voice = _VOICE.search(" ".join(lines))
        if fresh or not rolling:
            yield Cue(number, start, end, " ".join(fresh), " ".join(voice[1].split()) if voice else "")
