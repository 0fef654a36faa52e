"""Joined into asrkit.decoding.biasing.phrases."""

from asrkit.decoding.biasing.phrases import LivePhraseSpotter, PhraseSpotter, as_match

__all__ = ["LivePhraseSpotter", "PhraseSpotter", "as_match"]
