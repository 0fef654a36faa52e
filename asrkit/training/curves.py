"""Plotting a run's training and validation metrics."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from asrkit.core.atomic import atomic_path

_NOT_DRAWN = ("epoch", "epochs_done", "step", "seconds")
_FIRST = ("wer", "disagreement", "loss", "mmi", "ctc", "attention", "pruned", "simple", "cer")
_LINES = (("", None, "C0"), ("train_", "training", "C0"), ("valid_", "validation", "C1"))
"""Each line of a panel: the prefix of its key, its label and its colour."""


def _epochs_done(info: Mapping[str, float]) -> float:
    return info.get("epochs_done", info["epoch"])


def _panels(infos: Sequence[Mapping[str, float]]) -> list[str]:
    """Return the metrics' names without their prefixes, the most important first."""
    names = []
    for info in infos:
        for key in info:
            name = key.removeprefix("train_").removeprefix("valid_")
            if key not in _NOT_DRAWN and name not in names:
                names.append(name)
    return [name for name in _FIRST if name in names] + [name for name in names if name not in _FIRST]


def draw_curves(path: Path, infos: Sequence[Mapping[str, float]], best: Mapping[str, float] | None) -> None:
    """Draw a panel for each metric in the `*-info` files, with training and validation together."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    panels = _panels(infos)
    columns = min(4, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure((3.4 * columns, 2.7 * rows), layout="constrained")
    for number, name in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number, xlabel="epoch")
        axes.set_title(name.replace("_", " "), parse_math=False)
        for prefix, label, colour in _LINES:
            drawn = [info for info in infos if prefix + name in info]
            if drawn:
                numbers = [_epochs_done(info) for info in drawn]
                values = [info[prefix + name] for info in drawn]
                axes.plot(numbers, values, ".-", label=label, color=colour)
        if best:
            axes.axvline(_epochs_done(best), color="C2", linestyle="--", linewidth=1, label="best model")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        if name == "loss":
            axes.legend()
    with atomic_path(path) as partial:
        figure.savefig(partial, dpi=100)
