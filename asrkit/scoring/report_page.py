"""Joined into asrkit.scoring.pages."""

from asrkit.scoring.pages import page_lines

__all__ = ["page_lines"]
