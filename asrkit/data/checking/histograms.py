"""The distributions of duration and of speaking rate, as text and as a picture."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from asrkit.core.atomic import atomic_path
from asrkit.data.checking.inventory import Inventory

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


def histogram_lines(inventory: Inventory) -> Iterator[str]:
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
