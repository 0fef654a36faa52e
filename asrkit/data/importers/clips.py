"""What every importer yields, and how it reports what it cannot read."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.core.textfile import read_lines

_CHANNELS = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test", "eval": "test"}
_SPLITS |= dict.fromkeys(("dev", "devel", "val", "valid", "validation", "tuning"), "tuning")


class Audio(NamedTuple):
    """A file, or what gives one."""

    path: str = ""
    offset: int = 0
    size: int = 0
    member: str = ""
    """These three are the bytes and the name of one member of a tar file."""
    command: str = ""
    """It writes audio to standard output, and runs in the folder `path`."""
    cut: str = ""
    """The JSON of a cut that only lhotse can render, such as a mixture."""

    def __str__(self) -> str:
        if self.command or self.cut:
            return f'the output of "{self.command}"' if self.command else "the cut's audio"
        return self.path + f"/{self.member}" * bool(self.size)


class Clip(NamedTuple):
    """A stretch of audio and what is said in it, not yet checked."""

    audio: Audio
    text: str
    place: str
    """The file and line that the text came from."""
    id: str = ""
    """Without one it is named after its audio."""
    speaker: str = ""
    start: float = 0.0
    end: float = -1.0
    """In seconds; -1 is the recording's end."""
    channel: int = -1
    """-1 is the one on which the speaker is loudest."""
    split: str = ""
    """train, tuning or test, if the corpus says."""


Report = Callable[[str, str, str], None]
"""Takes a problem's kind, which is a key of `checking.problems.KINDS`, its place and its cause."""


def readable_lines(path: Path, report: Report) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, and report those that are not text."""
    lines = read_lines(path, lambda number, cause: report("unreadable line", f"{path}:{number}", cause))
    return ((number, line) for number, line in lines if line.strip())


def split_named(*names: str) -> str:
    """Return the split that the first telling name stands for.

    >>> split_named("metadata", "cuts_dev-clean"), split_named("latest")
    ('tuning', '')
    """
    for name in names:
        if found := {_SPLITS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLITS}:
            return "train" if "train" in found and len(found) > 1 else min(found)
    return ""


def seconds(value: Any) -> float:
    """Read a number with a decimal point or comma, or a clock's time.

    >>> seconds("1,5"), seconds("01:02:03,250")
    (1.5, 3723.25)
    """
    try:
        parts = [float(part.replace(",", ".")) for part in str(value).split(":")]
    except ValueError:
        parts = [math.nan]
    total = sum(part * 60**power for power, part in enumerate(reversed(parts)))
    if not abs(total) < 1e9 or len(parts) > 3:
        raise ValueError(f'"{value}" is no time. Give seconds, such as 12.5.')
    return total


def channel_named(name: Any) -> int:
    """Channels count from 0, or are A and B, or left and right."""
    text = str(name).strip().lower()
    if text.isdecimal() and len(text) < 4:
        return int(text)
    if text not in _CHANNELS:
        raise ValueError(f'"{name}" is no channel. Give a number from 0, A or B, or left or right.')
    return _CHANNELS[text]
