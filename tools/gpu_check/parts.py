"""What a part of the check is given, and what it gives back.

A part is a function that takes a `Setting` and yields `Figure`s. It fails by raising. Figures that it has
yielded by then are kept.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
AN4_RECIPE = ROOT / "egs" / "an4"


class Setting(NamedTuple):
    corpus_dir: Path
    """AN4, as it was published."""
    work_dir: Path
    """For prepared data and checkpoints. All parts share it, and it is deleted at the end."""
    cpu: bool
    """Run small, on the CPU. That shows that the check works, and its figures mean nothing."""

    @property
    def device(self) -> str:
        return "cpu" if self.cpu else "cuda"


class Figure(NamedTuple):
    name: str
    value: str
    bar: str = ""
    """What the value should be on a GPU, in words."""
    met: bool | None = None
    """Whether it is; None if there is no bar."""


class Part(NamedTuple):
    name: str
    function: str
    """As `module:name`. Only the part's own process imports it, so a missing package fails that part alone."""
    needs: str = ""
    """The part that prepares its data."""


class Outcome(NamedTuple):
    part: str
    figures: list[Figure]
    failure: str
    """Empty if the part ran to its end."""
    seconds: float
