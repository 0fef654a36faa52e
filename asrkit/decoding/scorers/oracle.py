"""Joined into asrkit.decoding.rescoring."""

from asrkit.decoding.rescoring import OracleScorer

__all__ = ["OracleScorer"]
