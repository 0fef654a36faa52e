"""Joined into asrkit.lang.lm.lm_files."""

from asrkit.lang.lm.lm_files import warn_of_words

__all__ = ["warn_of_words"]
