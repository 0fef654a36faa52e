"""Joined into asrkit.decoding.rescoring."""

from asrkit.decoding.rescoring import NeuralLmScorer

__all__ = ["NeuralLmScorer"]
