"""Joined into asrkit.lang.grammars.grammar."""

from asrkit.lang.grammars.grammar import _MOST_CHARACTERS, Listed, ListSource, read_listing

__all__ = ["_MOST_CHARACTERS", "ListSource", "Listed", "read_listing"]
