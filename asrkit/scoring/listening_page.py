"""Joined into asrkit.scoring.pages."""

from asrkit.scoring.pages import AudioExcerpt, PageEntry, listening_page, plain_words, table

__all__ = ["AudioExcerpt", "PageEntry", "listening_page", "plain_words", "table"]
