"""Praat's TextGrids, in the long and the short text form.

As Praat does, this reads only the numbers and the quoted texts, in order. praatio needs the lines that Praat writes
around them, which scripts often leave out, and stops in silence where a file breaks off.
"""

from __future__ import annotations

import re
from collections import deque
from pathlib import Path
from typing import NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_text
from asrkit.corpus.importers.clips import seconds
from asrkit.corpus.importers.lines import require_access
from asrkit.corpus.importers.timed.cues import Cue

_SILENCE = ("", "sil", "sp", "<sil>", "<eps>", "<p:>", "#", "_")
_VALUE = re.compile(
    r"""
    text\s*=\s*"(?P<line>[^=\n]*)(?<!")"[ \t]*$  # a script may not have doubled the quotes within it
    | "(?P<quoted>[^"]*(?:""[^"]*)*)"
    | (?P<number>[-+]?\.?\d[\d.,]*(?:[eE][-+]?\d+)?)
    | !.* | \[[ \d]*\]  # a comment, or the number of an item
    """,
    re.MULTILINE | re.VERBOSE,
)


class Tier(NamedTuple):
    name: str
    cues: list[Cue]
    """The intervals that are not silence. A tier of points has none."""


class _Values:
    """A file's numbers and texts. Taking one raises ValueError if the next is of the other kind, or is missing."""

    def __init__(self, text: str) -> None:
        self._matches = deque(match for match in _VALUE.finditer(text) if match.lastgroup)

    def __bool__(self) -> bool:
        return bool(self._matches)

    def has_number(self) -> bool:
        return bool(self) and self._matches[0].lastgroup == "number"

    def number(self) -> float:
        if not self.has_number():
            raise ValueError
        return seconds(self._matches.popleft()["number"])

    def text(self) -> str:
        if not self or self.has_number():
            raise ValueError
        match = self._matches.popleft()
        return match[match.lastindex or 0].replace('""', '"').strip()


def _read_tier(path: Path, values: _Values) -> Tier:
    kind, name = values.text(), values.text()
    _start, _end, size = values.number(), values.number(), values.number()
    cues = []
    count = 0
    while values.has_number():
        count += 1
        times = [max(0.0, values.number()) for _ in range(2 if kind == "IntervalTier" else 1)]
        label = values.text()
        if kind == "IntervalTier" and label.lower() not in _SILENCE:
            cues.append(Cue(f'{path}, tier "{name}", interval {count}', times[0], times[1], label))
    if count < size:
        raise ValueError
    return Tier(name, cues)


def read_textgrid(path: Path) -> list[Tier]:
    """Return all of the tiers, or raise if the file is not whole."""
    require_access(path)
    with path.open("rb") as stream:
        if stream.read(12) == b"ooBinaryFile":
            raise AsrkitError(f"{path}: binary TextGrids are not read. Save it from Praat as a text file.")
    text = read_text(path)
    if text.startswith('"Praat chronological'):
        raise AsrkitError(f"{path}: chronological TextGrids are not read. Save it from Praat as a text file.")
    values = _Values(text)
    tiers: list[Tier] = []
    try:
        _file_type, _object_class = values.text(), values.text()
        _start, _end, size = values.number(), values.number(), values.number()
        while values or len(tiers) < size:
            tiers.append(_read_tier(path, values))
    except ValueError:
        raise AsrkitError(
            f"{path}: the TextGrid is cut short or damaged, at tier {len(tiers) + 1}. Save it again from Praat."
        ) from None
    return tiers
