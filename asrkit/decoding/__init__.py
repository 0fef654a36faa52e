"""Search, lattices, rescoring, alignment and scoring."""

from asrkit.decoding.foreign import CtcDecoder
from asrkit.decoding.timed.words import Token, Transcription, Word

__all__ = ["CtcDecoder", "Token", "Transcription", "Word"]
