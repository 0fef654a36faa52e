"""The outcomes as one Markdown table."""

from __future__ import annotations

from collections.abc import Sequence

from tools.gpu_check.parts import Figure, Outcome


def _row(*cells: str) -> str:
    escaped = [cell.replace("|", "\\|").replace("<", "\\<") for cell in cells]
    return f"| {' | '.join(escaped)} |"


def _verdict(figure: Figure, cpu: bool) -> str:
    if figure.met is None or cpu:
        return ""
    return "met" if figure.met else "**missed**"


def format_report(outcomes: Sequence[Outcome], seconds: float, cpu: bool) -> str:
    """Return the report. The bars are for a GPU, so with `cpu` they are stated but not judged."""
    failed = [outcome.part for outcome in outcomes if outcome.failure]
    summary = f"{len(outcomes) - len(failed)} of {len(outcomes)} parts ran to their end, in {seconds:.0f} s."
    if failed:
        summary += f" Failed: {', '.join(failed)}."
    if cpu:
        summary += " This was a small run on the CPU: its figures say nothing about a GPU."
    lines = [summary, "", _row("Part", "Figure", "Value", "Bar", "Verdict"), "|---|---|---|---|---|"]
    for outcome in outcomes:
        title = f"{outcome.part} ({outcome.seconds:.0f} s)"
        for figure in outcome.figures:
            lines.append(_row(title, figure.name, figure.value, figure.bar, _verdict(figure, cpu)))
            title = ""
        if outcome.failure:
            lines.append(_row(title, f"see {outcome.part}.log", outcome.failure, "", "**failed**"))
    return "\n".join(lines) + "\n"
