"""Joined into asrkit.scoring.report."""

from asrkit.scoring.report import draw_bars, table_lines

__all__ = ["draw_bars", "table_lines"]
