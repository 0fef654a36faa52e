"""Joined into asrkit.decoding.rescoring."""

from asrkit.decoding.rescoring import Scorer

__all__ = ["Scorer"]
