"""Joined into asrkit.decoding.alignment.text_alignment."""

from asrkit.decoding.alignment.text_alignment import WrittenWord, spell_text, written_words

__all__ = ["WrittenWord", "spell_text", "written_words"]
