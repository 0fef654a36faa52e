"""An inventory as lines for the terminal, and as a folder with the whole report."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path

from asrkit.core.atomic import write_lines
from asrkit.data.checking.histograms import draw_histograms, histogram_lines
from asrkit.data.checking.inventory import Inventory
from asrkit.data.checking.problems import LEFT_OUT, NOTED, REPAIRED
from asrkit.data.checking.splits import SPLITS

SHOWN_PROBLEMS = 10
"""Of each kind on the terminal, when a file has them all."""
_REPORT = "report.txt"
_HISTOGRAMS = "histograms.png"


def _summary_lines(inventory: Inventory) -> Iterator[str]:
    query = "SELECT COUNT(*), COUNT(DISTINCT NULLIF(speaker, '')), TOTAL(duration) FROM utterances WHERE set_name = ?"
    for name in (name for split in SPLITS for name in inventory.sets(split) or [split]):
        utterances, speakers, seconds = inventory.database.execute(query, (name,)).fetchone()
        parts = [f"{utterances:,} utterances"]
        if speakers:
            parts.append(f"{speakers:,} speakers")
        parts.append(f"{seconds / 3600:.2f} h")
        yield f"{name}: {', '.join(parts)}"

    problems = inventory.problems
    yield (
        f"kept {inventory.count():,} utterances; {problems.total(LEFT_OUT):,} left out, "
        f"{problems.total(REPAIRED):,} repaired, {problems.total(NOTED):,} notes"
    )


def report_lines(inventory: Inventory) -> Iterator[str]:
    """Yield the histograms, every problem and the totals."""
    yield from histogram_lines(inventory)
    yield from inventory.problems.lines()
    yield from _summary_lines(inventory)


def short_lines(inventory: Inventory) -> list[str]:
    """Return the first problems of each kind, and the totals."""
    return [*inventory.problems.lines(SHOWN_PROBLEMS), *_summary_lines(inventory)]


def write_report(inventory: Inventory, folder: Path) -> list[str]:
    """Write everything into `folder`, and return the short form."""
    write_lines(folder / _REPORT, itertools.chain(inventory.reading_lines, report_lines(inventory)))
    draw_histograms(inventory, folder / _HISTOGRAMS)
    return [*short_lines(inventory), f"the whole report is {folder / _REPORT}, with {_HISTOGRAMS} beside it"]
