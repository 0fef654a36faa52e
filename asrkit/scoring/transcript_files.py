"""Reading the files that are scored: lines of `ID WORD WORD ...`, and NIST's trn, STM and CTM."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_lines
from asrkit.lang.text.nist import NOT_SCORED, Network, parse_alternatives, split_stm_line, split_trn_line

_SECONDS = re.compile(r"-?(\d{1,9}[.,]?\d*|\.\d+)([eE]-\d+)?")
_TIMED_LINES = {
    "ctm": re.compile(r"\s*\S+\s+\S+\s+\d+\.\d+\s+\d+\.\d+\s+\S+(\s+\S+){0,3}\s*"),
    "stm": re.compile(r"\s*\S+\s+\S+\s+\S+\s+\d+\.\d+\s+\d+\.\d+(\s.*)?"),
}
_CHANNELS = {"A": "1", "B": "2"}
_SAMPLE_LINES = 50


class TranscriptLine(NamedTuple):
    """One line of a file."""

    id: str
    """The utterance's id, or in STM and CTM the recording's."""
    words: Network
    channel: str = ""
    start: float = 0.0
    end: float = 0.0
    """In seconds."""
    speaker: str = ""
    is_scored: bool = True


class TranscriptFile(NamedTuple):
    path: Path
    format: str
    """text, trn, stm or ctm."""
    segments: list[TranscriptLine]

    @property
    def is_timed(self) -> bool:
        return self.format in _TIMED_LINES


def _seconds(field: str) -> float:
    if not _SECONDS.fullmatch(field):
        raise ValueError(f'"{field}" is not a time. Give seconds, such as 12.5.')
    return float(field.replace(",", "."))


def _channel(field: str) -> str:
    return _CHANNELS.get(field.upper(), field)


def _text_segment(line: str) -> TranscriptLine:
    key, *words = line.split()
    return TranscriptLine(key, [*words])


def _trn_segment(line: str) -> TranscriptLine:
    parts = split_trn_line(line)
    if parts is None:
        raise ValueError("the line does not end in an id. Write each as: WORD WORD ... (ID)")
    return TranscriptLine(parts[0], parse_alternatives(parts[1]))


def _stm_segment(line: str) -> TranscriptLine:
    fields = split_stm_line(line)
    start, end = _seconds(fields.start), _seconds(fields.end)
    if end < start:
        raise ValueError("the segment ends before it starts. Give its start and its end, not its duration.")
    words = parse_alternatives(fields.text)
    is_scored = NOT_SCORED not in fields.text.lower()
    return TranscriptLine(
        fields.recording, words, _channel(fields.channel), start, end, fields.speaker, is_scored
    )


def _ctm_segment(line: str) -> TranscriptLine:
    fields = line.split()
    if len(fields) < 5 or (len(fields) > 5 and fields[5] != "NA" and not _SECONDS.fullmatch(fields[5])):
        raise ValueError("write each line as: RECORDING CHANNEL START DURATION WORD [CONFIDENCE]")
    recording, channel, start, duration, word, *_ = fields
    return TranscriptLine(
        recording, [word], _channel(channel), _seconds(start), _seconds(start) + _seconds(duration)
    )


_PARSERS = {"text": _text_segment, "trn": _trn_segment, "stm": _stm_segment, "ctm": _ctm_segment}


def _format_of(path: Path, lines: Sequence[str]) -> str:
    """Return the format by the file name's ending, or else by the form of the first lines."""
    ending = path.name.lower().removesuffix(".gz").rpartition(".")[2]
    if ending in _PARSERS:
        return ending
    for name, pattern in _TIMED_LINES.items():
        if lines and all(map(pattern.fullmatch, lines)):
            return name
    trn_ids = {parts[0] for parts in map(split_trn_line, lines) if parts}
    return "trn" if len(trn_ids) == len(lines) > 1 else "text"


def read_transcript_file(path: Path) -> TranscriptFile:
    """Return a file's lines, without blank ones and NIST's `;;` comments."""
    lines = {number: line for number, line in read_lines(path) if line.strip()[:2] not in ("", ";;")}
    file = TranscriptFile(path, _format_of(path, list(lines.values())[:_SAMPLE_LINES]), [])
    line_of: dict[str, int] = {}
    for number, line in lines.items():
        try:
            segment = _PARSERS[file.format](line)
        except ValueError as error:
            raise AsrkitError(f"{path}:{number}: {error}") from None
        if line_of.setdefault(segment.id, number) != number and not file.is_timed:
            raise AsrkitError(
                f"{path}:{number}: the id {segment.id} is also on line {line_of[segment.id]}. Keep one line for "
                "each id, or if this is STM or CTM, end the file's name in .stm or .ctm."
            )
        file.segments.append(segment)
    return file
