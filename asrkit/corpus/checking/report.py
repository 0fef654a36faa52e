"""An inventory as lines for the terminal, and as a folder with the whole report."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from asrkit.core.atomic import atomic_path, write_lines
from asrkit.core.outputs import RECORD, OutputFolder
from asrkit.corpus.checking.inventory import Inventory
from asrkit.corpus.checking.problems import LEFT_OUT, NOTED, REPAIRED
from asrkit.corpus.checking.splits import SPLITS

SHOWN_PROBLEMS = 10
"""Of each kind on the terminal, when a file has them all."""
_REPORT = "report.txt"
_HISTOGRAMS = "histograms.png"
_TITLES = {"duration": "Duration, in seconds", "pace": "Speaking rate, in letters a second"}
_ROUND_WIDTHS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50)
_LONGEST_BAR = 40
"""Characters."""


class _Histogram(NamedTuple):
    title: str
    bin_width: float
    counts: list[int]
    """The first bin begins at 0."""


def _histogram(inventory: Inventory, column: str, most_bins: int) -> _Histogram:
    largest = inventory.value(f"SELECT MAX({column}) FROM utterances")
    wide_enough = [width for width in _ROUND_WIDTHS if largest < most_bins * width]
    bin_width = wide_enough[0] if wide_enough else largest / most_bins
    query = f"SELECT CAST({column} / ? AS INTEGER), COUNT(*) FROM utterances GROUP BY 1"
    count_of_bin = dict(inventory.database.execute(query, (bin_width,)).fetchall())
    counts = [count_of_bin.get(index, 0) for index in range(max(count_of_bin) + 1)]
    return _Histogram(_TITLES[column], bin_width, counts)


def _histogram_lines(inventory: Inventory) -> Iterator[str]:
    for column in _TITLES:
        histogram = _histogram(inventory, column, most_bins=15)
        yield histogram.title
        for index, count in enumerate(histogram.counts):
            low = index * histogram.bin_width
            high = low + histogram.bin_width
            bar = "#" * math.ceil(_LONGEST_BAR * count / max(histogram.counts))
            yield f"  {low:5g} to {high:<5g} {count:9,} {bar}".rstrip()


def draw_histograms(inventory: Inventory, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3), layout="constrained")
    for axes, column in zip(figure.subplots(1, len(_TITLES)), _TITLES):
        histogram = _histogram(inventory, column, most_bins=60)
        edges = [index * histogram.bin_width for index in range(len(histogram.counts))]
        axes.bar(edges, histogram.counts, histogram.bin_width, align="edge")
        axes.set(xlabel=histogram.title, ylabel="Utterances")
    with atomic_path(path) as partial:
        figure.savefig(partial, dpi=100)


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
    yield from _histogram_lines(inventory)
    yield from inventory.problems.lines()
    yield from _summary_lines(inventory)


def short_lines(inventory: Inventory) -> list[str]:
    """Return the first problems of each kind, and the totals."""
    return [*inventory.problems.lines(SHOWN_PROBLEMS), *_summary_lines(inventory)]


def report_folder(folder: Path, flag: str) -> OutputFolder:
    """Return the folder of a report, if one may be written there. An earlier release's ends in its totals."""
    files = [folder / _REPORT, folder / _HISTOGRAMS]
    is_earlier = all(map(Path.exists, files)) and not (folder / RECORD).exists()
    is_earlier = is_earlier and files[0].read_bytes().endswith(b" notes\n")
    output = OutputFolder(folder, flag, by_earlier_release=lambda _: is_earlier)
    output.check(*files)
    return output


def write_report(inventory: Inventory, output: OutputFolder) -> list[str]:
    """Write everything into a `report_folder`, and return the short form."""
    folder = output.folder
    with output.writing(folder / _REPORT, folder / _HISTOGRAMS):
        write_lines(folder / _REPORT, itertools.chain(inventory.reading_lines, report_lines(inventory)))
        draw_histograms(inventory, folder / _HISTOGRAMS)
    return [*short_lines(inventory), f"the whole report is {folder / _REPORT}, with {_HISTOGRAMS} beside it"]
