"""The distributions of duration and of speaking rate, as text and as a picture."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from asrkit.core.atomic import atomic_path
from asrkit.data.checking.inventory import Inventory

_TITLES = {"duration": "Duration, in seconds", "pace": "Speaking rate, in letters a second"}
_WIDTHS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50)
_BAR = 40


class Histogram(NamedTuple):
    title: str
    width: float
    counts: list[int]


def _histograms(inventory: Inventory, most_bins: int) -> Iterator[Histogram]:
    for column, title in _TITLES.items():
        top = inventory.value(f"SELECT MAX({column}) FROM utterances")
        width = next((width for width in _WIDTHS if top < most_bins * width), top / most_bins)
        query = f"SELECT CAST({column} / ? AS INTEGER), COUNT(*) FROM utterances GROUP BY 1"
        counts = dict(inventory.database.execute(query, (width,)).fetchall())
        yield Histogram(title, width, [counts.get(index, 0) for index in range(max(counts) + 1)])


def histogram_lines(inventory: Inventory) -> Iterator[str]:
    for title, width, counts in _histograms(inventory, 15):
        yield title
        for index, count in enumerate(counts):
            bar = "#" * -(-_BAR * count // max(counts))
            yield f"  {index * width:5g} to {(index + 1) * width:<5g} {count:9,} {bar}".rstrip()


def draw_histograms(inventory: Inventory, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3), layout="constrained")
    for axes, (title, width, counts) in zip(figure.subplots(1, 2), _histograms(inventory, 60)):
        axes.bar([index * width for index in range(len(counts))], counts, width, align="edge")
        axes.set(xlabel=title, ylabel="Utterances")
    with atomic_path(path) as partial:
        figure.savefig(partial, dpi=100)
