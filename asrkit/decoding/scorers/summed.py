"""Joined into asrkit.decoding.rescoring."""

from asrkit.decoding.rescoring import SummedScorer, summed_scores

__all__ = ["SummedScorer", "summed_scores"]
