"""Joined into asrkit.lang.text.normalization."""

from asrkit.lang.text.normalization import MARK

__all__ = ["MARK"]
