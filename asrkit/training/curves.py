"""The picture of a run's course."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from asrkit.core.atomic import atomic_path


def draw_curves(path: Path, epochs: Sequence[Mapping[str, float]]) -> None:
    """Draw a panel for each figure of the `epoch-N-info` files, with training and validation together."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    keys = dict.fromkeys(key for info in epochs for key in info if key not in ("epoch", "step", "seconds"))
    panels = list(dict.fromkeys(key.removeprefix("train_").removeprefix("valid_") for key in keys))
    columns = min(4, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure((3.4 * columns, 2.7 * rows), layout="constrained")
    for number, name in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number, xlabel="epoch")
        axes.set_title(name.replace("_", " "), parse_math=False)
        for key, label, colour in (
            (name, None, "C0"),
            (f"train_{name}", "training", "C0"),
            (f"valid_{name}", "validation", "C1"),
        ):
            if points := [(info["epoch"], info[key]) for info in epochs if key in info]:
                axes.plot(*zip(*points), ".-", label=label, color=colour)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        if number == 1:
            axes.legend()
    with atomic_path(path) as partial:
        figure.savefig(partial, dpi=100)
