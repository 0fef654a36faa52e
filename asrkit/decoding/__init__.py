"""Searches, lattices, rescoring, forced alignment, and words with times."""

from asrkit.decoding.ctc_decoder import CtcDecoder
from asrkit.decoding.pipeline import register_search
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.search.head_search import HeadSearch
from asrkit.decoding.timed.words import Match, Token, Transcription, Word

__all__ = [
    "CtcDecoder",
    "HeadSearch",
    "Match",
    "NetworkOutput",
    "Token",
    "Transcription",
    "Word",
    "register_search",
]
