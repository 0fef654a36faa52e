"""Joined into asrkit.decoding.biasing.phrases."""

from asrkit.decoding.biasing.phrases import DEFAULT_PHRASE_SCALE, with_phrases

__all__ = ["DEFAULT_PHRASE_SCALE", "with_phrases"]
