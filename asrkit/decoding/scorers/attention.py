"""Joined into asrkit.decoding.rescoring."""

from asrkit.decoding.rescoring import AttentionScorer

__all__ = ["AttentionScorer"]
