"""Searches, lattices, rescoring, forced alignment, and words with times."""

from asrkit.decoding.ctc_decoder import CtcDecoder
from asrkit.decoding.timed.words import Match, Token, Transcription, Word

__all__ = ["CtcDecoder", "Match", "Token", "Transcription", "Word"]
