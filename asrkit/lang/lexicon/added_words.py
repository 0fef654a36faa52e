"""Joined into asrkit.lang.directory."""

from asrkit.lang.directory import check_added_words, read_added_words, with_added_words

__all__ = ["check_added_words", "read_added_words", "with_added_words"]
