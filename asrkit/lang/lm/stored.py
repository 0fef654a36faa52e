"""Joined into asrkit.lang.lm.ngram."""

from asrkit.lang.lm.ngram import load_lm, save_lm

__all__ = ["load_lm", "save_lm"]
