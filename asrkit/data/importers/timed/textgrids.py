"""Praat's TextGrids, in the long and the short text form, through praatio."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from praatio.utilities.errors import PraatioException
from praatio.utilities.textgrid_io import parseTextgridStr

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_text
from asrkit.data.importers.clips import seconds
from asrkit.data.importers.lines import require_access
from asrkit.data.importers.timed.cues import Cue

_SILENCE = ("", "sil", "sp", "<sil>", "<eps>", "<p:>", "#", "_")
_TIME = re.compile(r"^(xmin|xmax|number|time) ?= ?(-?\d[\d.,]*(?:[eE][-+]?\d+)?)$", re.M)
_NUM_TIERS = re.compile(r"<exists>\n(?:size ?= ?)?(\d+)$", re.M)
_NUM_ENTRIES = re.compile(r'"(?:Interval|Text)Tier"\n.*\n.*\n.*\n(?:\w+: ?size ?= ?)?(\d+)$', re.M)
_FREE_LAYOUT = re.compile(r"<exists>[ \t]+\S")
_VALUE_OR_COMMENT = re.compile(r'"(?:[^"]|"")*"|(?<!\S)[-\d<]\S*|!.*')


class Tier(NamedTuple):
    name: str
    cues: list[Cue]
    """The intervals that are not silence. A tier of points has none."""


def _plain_time(match: re.Match[str]) -> str:
    name = "number" if match[1] == "time" else match[1]
    return f"{name} = {max(0.0, seconds(match[2])):.9f}"


def _as_praatio_needs(text: str) -> str:
    """Return the file laid out as Praat writes it, with plain numbers.

    praatio finds the header's values by their line numbers, drops a minus sign and fails on an exponent.
    """
    if _FREE_LAYOUT.search(text):  # Praat also takes several values on a line, and comments
        values = [value for value in _VALUE_OR_COMMENT.findall(text) if not value.startswith("!")]
        text = "\n".join(values)
    lines = [" ".join(line.split()) for line in text.splitlines() if line.strip()]
    lines.insert(2, "")
    return _TIME.sub(_plain_time, "\n".join(lines)) + "\n"


def _is_complete(text: str, tiers: list[dict]) -> bool:
    """Return whether there is as much as the file announces. praatio stops in silence where a file breaks off."""
    num_tiers = _NUM_TIERS.search(text)
    num_entries = [int(number) for number in _NUM_ENTRIES.findall(text)]
    if num_tiers is None or int(num_tiers[1]) > len(tiers) or len(num_entries) != len(tiers):
        return False
    return all(len(tier["entries"]) >= count for tier, count in zip(tiers, num_entries))


def _tier(path: Path, parsed: dict) -> Tier:
    name = parsed["name"]
    cues = []
    if parsed["class"] == "IntervalTier":
        for number, (start, end, label) in enumerate(parsed["entries"], 1):
            if label.lower() not in _SILENCE:
                place = f'{path}, tier "{name}", interval {number}'
                cues.append(Cue(place, seconds(start), seconds(end), label))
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
    try:
        text = _as_praatio_needs(text)
        tiers = parseTextgridStr(text, includeEmptyIntervals=True)["tiers"]
        if _is_complete(text, tiers):
            return [_tier(path, tier) for tier in tiers]
    except (PraatioException, ValueError, IndexError):
        pass
    raise AsrkitError(f"{path}: the TextGrid is cut short or damaged. Save it again from Praat.")
