"""Joined into asrkit.decoding.ngram_rescoring."""

from asrkit.decoding.ngram_rescoring import EXPORTED_FOLDER, NgramScorer, store_lm

__all__ = ["EXPORTED_FOLDER", "NgramScorer", "store_lm"]
