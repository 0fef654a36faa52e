"""Moved."""

from asrkit.corpus.importers.subtitles import SUBTITLE_ENDINGS, read_subtitles

__all__ = ["SUBTITLE_ENDINGS", "read_subtitles"]
