"""An acceptor of word sequences, which a list of phrases and a JSGF file both become."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from asrkit.lang.lexicon.entries import Spelling

START = 0
END = 1
"""No arc enters the one state, and none leaves the other, which is the only final one."""


class GrammarWord(NamedTuple):
    text: str
    """Normalised, unless the user has said how it sounds."""
    spellings: tuple[Spelling, ...]
    written: str
    """As the user wrote it. It is empty for a word that continues the one before, such as the LUC of Jean-Luc."""


class Arc(NamedTuple):
    word: GrammarWord
    target: int
    cost: float = 0.0
    """In natural-log units."""
    boost: float = 1.0
    """The factor on a phrase's bonus."""
    rule: str = ""
    tags: tuple[str, ...] = ()


class PrefixMatch(NamedTuple):
    arcs: tuple[Arc, ...]
    """Those of the longest sentence with which the words begin; none if there is none."""
    is_open: bool
    """Whether more words could make a longer one."""


@dataclass(frozen=True, eq=False)
class Grammar:
    arcs: Sequence[Sequence[Arc]]
    """Those that leave each state. Each reads a word."""

    @cached_property
    def _arcs_reading(self) -> dict[tuple[int, str], list[Arc]]:
        index: dict[tuple[int, str], list[Arc]] = {}
        for state, arcs in enumerate(self.arcs):
            for arc in arcs:
                index.setdefault((state, arc.word.text), []).append(arc)
        return index

    def read(self, words: Sequence[str], first: int = 0, stop: int | None = None) -> PrefixMatch:
        """Return the longest sentence with which `words[first:stop]` begins, by its cheapest path."""
        paths: dict[int, tuple[float, tuple[Arc, ...]]] = {START: (0.0, ())}
        longest: tuple[Arc, ...] = ()
        position = first
        while paths and position < (len(words) if stop is None else stop):
            extended: dict[int, tuple[float, tuple[Arc, ...]]] = {}
            for state, (cost, path) in paths.items():
                for arc in self._arcs_reading.get((state, words[position]), ()):
                    if arc.target not in extended or cost + arc.cost < extended[arc.target][0]:
                        extended[arc.target] = (cost + arc.cost, (*path, arc))
            if END in extended:
                _, longest = extended.pop(END)
            paths = extended
            position += 1
        return PrefixMatch(longest, is_open=bool(paths))
