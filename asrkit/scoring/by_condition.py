"""One system's word error rates under several conditions, as a table and as a picture."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

from asrkit.core.atomic import atomic_path
from asrkit.scoring.report import Report


def table_lines(reports: Mapping[str, Report]) -> Iterator[str]:
    """Yield a table in Markdown. The first report is of clean speech."""
    clean, *_ = (report.total().rate for report in reports.values())
    width = max(map(len, ["Condition", *reports]))
    yield f"| {'Condition':{width}} |    WER |     95% interval | × clean |"
    yield f"|-{'-' * width}-|-------:|-----------------:|--------:|"
    for name, report in reports.items():
        rate = report.total().rate
        low, high = report.interval()
        bounds = f"{low:.2f} to {high:.2f}"
        ratio = f"{rate / clean:.2f}" if clean else ""
        yield f"| {name:{width}} | {rate:6.2f} | {bounds:>16} | {ratio:>7} |"


def draw_bars(path: Path, title: str, reports: Mapping[str, Report]) -> None:
    """Draw a bar for each condition with its 95% interval, and a line at the first, which is clean speech."""
    from matplotlib.figure import Figure

    figure = Figure((7, 1.2 + 0.38 * len(reports)), layout="constrained")
    axes = figure.add_subplot(xlabel="word error rate, %")
    axes.set_title(title, parse_math=False)
    for row, report in enumerate(reports.values()):
        rate = report.total().rate
        low, high = report.interval()
        axes.barh(row, rate, color="C0" if row else "0.6")
        axes.hlines(row, low, high, color="black")
        axes.annotate(f"{rate:.1f}", (high, row), (4, 0), textcoords="offset points", va="center")
        if row == 0:
            axes.axvline(rate, color="0.3", linestyle=":", linewidth=1)
    axes.set_yticks(range(len(reports)), list(reports), parse_math=False)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    with atomic_path(path) as partial:
        figure.savefig(partial, dpi=100)
