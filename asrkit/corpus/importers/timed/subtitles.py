"""Subtitles. pysubs2 reads ASS, SSA and TTML.

SRT and WebVTT are divided into cues here, since pysubs2 gives a cue the name and the notes of the next one, and
all of the next one if its times are damaged.
"""

from __future__ import annotations

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pysubs2

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_text
from asrkit.corpus.importers.clips import Report, seconds
from asrkit.corpus.importers.lines import Line, all_lines, raise_if_machine_failure, require_access
from asrkit.corpus.importers.timed.cues import Cue

_LIBRARY_FORMATS = {".ass": "ass", ".ssa": "ssa", ".ttml": "ttml", ".dfxp": "ttml"}
SUBTITLE_ENDINGS = (".vtt", ".srt", *_LIBRARY_FORMATS)

_CLOCK = r"\d+:\d\d[\d:.,]*"
_TIMES_LINE = re.compile(rf"\s*(-?\d[\w:.,]*\s*-->|\S*\s*-->\s*{_CLOCK}|{_CLOCK}\s*[-–—>→]+\s*{_CLOCK}\s*$)")
"""Also a damaged one, which must not pass for text."""
_ARROW = re.compile(r"\s*[-–—]+\s*>\s*")
_MARKUP = re.compile(
    r"<rt>[^<]*|</?(?:[ibuscv]|font|span|lang|ruby|rt)(?:[\s.][^<>]*)?>|<\d[\d:.]*>|\{\\[^{}]*\}", re.I
)
"""Styles, word times and the readings of ruby. Anything else in brackets, such as <unk>, is text."""
_LINE_BREAK = re.compile(r"<br\s*/?>|\\N", re.I)
_VOICE = re.compile(r"<v(?:\.[^\s>]*)?\s+([^<>]+)>")
_VTT_ASIDE = re.compile(r"(NOTE|STYLE|REGION)(\s|$)")


@dataclass
class _Block:
    """A line of times, and everything up to the next."""

    times: Line
    paragraphs: list[list[Line]] = field(default_factory=lambda: [[]])
    """The last is empty if a blank line came last."""

    def add(self, line: Line) -> None:
        if line.fault or line.text.strip():
            self.paragraphs[-1].append(line)
        elif self.paragraphs[-1]:
            self.paragraphs.append([])

    def text_lines(self, is_vtt: bool, is_last: bool) -> list[Line]:
        """Return the lines without WebVTT's notes, and without the number or the name of the next cue."""
        paragraphs = [lines for lines in self.paragraphs if lines]
        if is_vtt:
            paragraphs = [lines for lines in paragraphs if not _VTT_ASIDE.match(lines[0].text)]
        lines = [line for paragraph in paragraphs for line in paragraph]
        if is_last or not lines:
            return lines

        last = lines[-1].text.strip()
        if is_vtt:
            touches_next = bool(self.paragraphs[-1])
            stands_apart = len(paragraphs) > 1 and len(paragraphs[-1]) == 1
            follows_blank = len(paragraphs[-1]) == 1 and lines[-1].number > self.times.number + 1
            is_name = stands_apart and (touches_next or len(last.split()) == 1)
            names_next = is_name or (follows_blank and touches_next)
        else:
            names_next = last.isdecimal()
        return lines[:-1] if names_next else lines


def _blocks(path: Path) -> list[_Block]:
    blocks: list[_Block] = []
    for line in all_lines(path):
        if _TIMES_LINE.match(line.text):
            blocks.append(_Block(line))
        elif blocks:
            blocks[-1].add(line)
    return blocks


def _span(times: str) -> tuple[float, float]:
    sides = _ARROW.split(times.strip(), maxsplit=1)
    if len(sides) != 2 or not sides[1]:
        raise ValueError("the times cannot be read. Write them as: 00:00:01,000 --> 00:00:04,000")
    end, *_settings = sides[1].split()
    return seconds(sides[0]), seconds(end)


def _plain(marked_up: str) -> str:
    text = html.unescape(_MARKUP.sub("", _LINE_BREAK.sub("\n", marked_up)))
    lines = [" ".join(line.split()) for line in text.splitlines()]
    return "\n".join(filter(None, lines))


def _srt_or_vtt_cues(path: Path, report: Report) -> Iterator[Cue]:
    blocks = _blocks(path)
    is_vtt = path.suffix.lower() == ".vtt"
    for block in blocks:
        lines = block.text_lines(is_vtt, is_last=block is blocks[-1])
        place = f"{path}:{block.times.number}"
        faulty = [line for line in lines if line.fault]
        if faulty:
            report("unreadable line", f"{path}:{faulty[0].number}", f"{faulty[0].fault} Its cue is left out.")
            continue
        try:
            start, end = _span(block.times.text)
        except ValueError as error:
            report("unreadable line", place, str(error))
            continue
        marked_up = "\n".join(line.text for line in lines)
        voice = _VOICE.search(marked_up)
        speaker = " ".join(voice[1].split()) if voice else ""
        yield Cue(place, start, end, _plain(marked_up), speaker)


def _library_cues(path: Path, format_name: str) -> Iterator[Cue]:
    require_access(path)
    text = read_text(path)
    try:
        events = pysubs2.SSAFile.from_string(text, format_name).get_text_events()
    except Exception as error:  # pysubs2 passes on whatever its parsers raise
        raise_if_machine_failure(error)
        raise AsrkitError(f"{path}: these subtitles cannot be read ({error}). Convert them to SRT.") from None
    for number, event in enumerate(events, 1):
        place = f"{path}, cue {number}"
        yield Cue(place, event.start / 1000, event.end / 1000, event.plaintext.strip(), event.name)


def read_subtitles(path: Path, report: Report) -> list[Cue]:
    """Return the cues as they are shown, without markup. One that cannot be read whole is reported."""
    format_name = _LIBRARY_FORMATS.get(path.suffix.lower())
    if format_name:
        return list(_library_cues(path, format_name))
    return list(_srt_or_vtt_cues(path, report))
