"""Subtitles, and what captions add to speech: rolling lines, and speakers' names before the text.

pysubs2 reads ASS, SSA and TTML. SRT and WebVTT are split into cues here, since pysubs2 gives a cue the name and the
notes of the next cue, and all of that cue if its times are damaged.
"""

from __future__ import annotations

import html
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pysubs2

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_text
from asrkit.corpus.importers.clips import Report, parse_seconds
from asrkit.corpus.importers.files import Line, all_lines, raise_if_machine_failure, require_access

_LIBRARY_FORMATS = {".ass": "ass", ".ssa": "ssa", ".ttml": "ttml", ".dfxp": "ttml"}
SUBTITLE_ENDINGS = (".vtt", ".srt", *_LIBRARY_FORMATS)

_CLOCK = r"\d+:\d\d[\d:.,]*"
_TIMES_LINE = re.compile(rf"\s*(-?\d[\w:.,]*\s*-->|\S*\s*-->\s*{_CLOCK}|{_CLOCK}\s*[-–—>→]+\s*{_CLOCK}\s*$)")
"""It matches a damaged line of times too, so that this is not read as text."""
_ARROW = re.compile(r"\s*[-–—]+\s*>\s*")
_MARKUP = re.compile(
    r"<rt>[^<]*|</?(?:[ibuscv]|font|span|lang|ruby|rt)(?:[\s.][^<>]*)?>|<\d[\d:.]*>|\{\\[^{}]*\}", re.I
)
"""Styles, word times and ruby annotations. Anything else in brackets, such as <unk>, is text."""
_LINE_BREAK = re.compile(r"<br\s*/?>|\\N", re.I)
_VOICE = re.compile(r"<v(?:\.[^\s>]*)?\s+([^<>]+)>")
_VTT_ASIDE = re.compile(r"(NOTE|STYLE|REGION)(\s|$)")
_ROLLING_GAP = 0.5
"""Seconds. After a longer gap between cues, repeated words were really said again."""
_FLASH = 0.05
"""Seconds. A shorter cue only keeps a line on the screen while the next one rolls in."""
_LABEL = re.compile(r"^[ \t>-]*(?P<label>[^\W\d][^:：\n!?;\"]{0,39}?)[ \t]*(?::(?=\s|$)|：)[ \t]*", re.M)
_MOST_LABEL_WORDS = 5
_ANONYMOUS = re.compile(
    r"(speaker|spk|spkr|channel|ch|s)?[\s_-]*\w?\d?|left|right|agent|caller|customer", re.I
)


class Cue(NamedTuple):
    place: str
    start: float
    end: float
    """In seconds."""
    text: str
    """It keeps its line breaks."""
    speaker: str = ""


@dataclass
class _Block:
    """A line of times, and the lines up to the next line of times."""

    times: Line
    paragraphs: list[list[Line]] = field(default_factory=lambda: [[]])
    """The last paragraph is empty if the block ends in a blank line."""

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


def _parse_times(times: str) -> tuple[float, float]:
    sides = _ARROW.split(times.strip(), maxsplit=1)
    if len(sides) != 2 or not sides[1]:
        raise ValueError("the times cannot be read. Write them as: 00:00:01,000 --> 00:00:04,000")
    end, *_settings = sides[1].split()
    return parse_seconds(sides[0]), parse_seconds(end)


def _strip_markup(marked_up: str) -> str:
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
            start, end = _parse_times(block.times.text)
        except ValueError as error:
            report("unreadable line", place, str(error))
            continue
        marked_up = "\n".join(line.text for line in lines)
        voice = _VOICE.search(marked_up)
        speaker = " ".join(voice[1].split()) if voice else ""
        yield Cue(place, start, end, _strip_markup(marked_up), speaker)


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
    """Return the cues as they are shown, without markup. A cue that cannot be read whole is reported."""
    format_name = _LIBRARY_FORMATS.get(path.suffix.lower())
    if format_name:
        return list(_library_cues(path, format_name))
    return list(_srt_or_vtt_cues(path, report))


def _count_repeated_words(previous: Cue, cue: Cue) -> int:
    """Return how many of a cue's first words are the last whole lines of the cue before."""
    if cue.start - previous.end > _ROLLING_GAP:
        return 0
    words = cue.text.split()
    lines = previous.text.splitlines()
    for first in range(len(lines)):
        repeated = " ".join(lines[first:]).split()
        if words[: len(repeated)] == repeated:
            return len(repeated)
    return 0


def is_rolling(cues: list[Cue]) -> bool:
    """Return whether many cues repeat the previous cue's last lines, as live captions do."""
    rolled = 0
    for previous, cue in zip(cues, cues[1:]):
        repeated = _count_repeated_words(previous, cue)
        adds_words = repeated < len(cue.text.split())
        adds_a_line = adds_words and "\n" in cue.text
        is_flash = cue.end - cue.start < _FLASH
        # "No" and then "No way" is speech, so one repeated word alone proves nothing.
        if repeated and (is_flash or adds_a_line or (adds_words and repeated > 1)):
            rolled += 1
    return rolled >= max(1, min(2, len(cues) - 1), len(cues) / 4)


def unroll_captions(cues: list[Cue]) -> list[Cue]:
    """Return rolling captions with each word only in the cue that first shows it."""
    fresh_cues = cues[:1]
    for previous, cue in zip(cues, cues[1:]):
        repeated = _count_repeated_words(previous, cue)
        fresh = cue.text.split(maxsplit=repeated)[repeated:]
        if fresh:
            fresh_cues.append(cue._replace(text=fresh[0]))
    return fresh_cues


def find_labels(text: str) -> list[str]:
    """Return what stands before a colon at the start of each line.

    >>> find_labels(">> Anna Smith: hello\\nat 10:30")
    ['Anna Smith']
    """
    labels = (match["label"] for match in _LABEL.finditer(text))
    return [label for label in labels if len(label.split()) <= _MOST_LABEL_WORDS]


def is_like_a_name(label: str) -> bool:
    return not any(word[0].islower() for word in label.split())


def regular_labels(counts: Counter[str], num_texts: int) -> set[str]:
    """Return the labels that name speakers if half of the texts or more have a label, and otherwise none."""
    if num_texts < 2 or 2 * counts.total() < num_texts:
        return set()
    every_text = counts.total() >= num_texts
    return {label for label, count in counts.items() if every_text or count > 1 or is_like_a_name(label)}


def remove_labels(text: str, labels: Collection[str]) -> tuple[str, str]:
    """Return the text without these labels, and the first one removed, or "".

    >>> remove_labels("Anna: he said: go", {"Anna"})
    ('he said: go', 'Anna')
    """
    found = [label for label in find_labels(text) if label in labels]
    if not found:
        return text, ""
    return _LABEL.sub(lambda match: "" if match["label"] in labels else match[0], text), found[0]


def qualify_speaker(recording: str, name: str) -> str:
    """Return a speaker's name for the whole corpus. "Speaker 1" is another person in each recording.

    >>> qualify_speaker("talk", "Speaker 1"), qualify_speaker("talk", "Anna"), qualify_speaker("talk", "")
    ('talk/Speaker 1', 'Anna', 'talk')
    """
    if not name:
        return recording
    if _ANONYMOUS.fullmatch(name):
        return f"{recording}/{name}"
    return name


def extract_speakers(cues: list[Cue]) -> tuple[list[Cue], set[str]]:
    """Return the cues with speakers' names moved from the text to `speaker`, and those names.

    A label is a name if most cues have a label, or if it looks like a name and is in capitals or recurs.
    """
    counts = Counter(label for cue in cues for label in find_labels(cue.text))
    labels = regular_labels(counts, len(cues))
    for label, count in counts.items():
        if is_like_a_name(label) and (label.isupper() or count >= 3 or len(cues) == 1):
            labels.add(label)
    changed = []
    for cue in cues:
        text, label = remove_labels(cue.text, labels)
        changed.append(cue._replace(text=text, speaker=cue.speaker or label))
    return changed, labels
