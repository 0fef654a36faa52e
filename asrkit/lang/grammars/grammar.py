"""`Grammar`, the acceptor of words that a phrase list or a JSGF file becomes, and reading the text of either."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_lines
from asrkit.lang.lexicon.entries import Spelling

START = 0
END = 1
"""No arc enters START, and none leaves END, which is the only final state."""

_MOST_CHARACTERS = 2_000_000
_QUALIFIED_RULE = re.compile(r"<(?:\w[\w-]*\.)*?(\w[\w-]*)\.[^<>.\s]+>")
"""A reference to another JSGF grammar's rule. The captured name has no slash or dot, so it cannot leave a folder."""
_GRAMMAR_ENDINGS = (".gram", ".jsgf")


class GrammarWord(NamedTuple):
    text: str
    """Normalised, unless the user has given a pronunciation."""
    spellings: tuple[Spelling, ...]
    written: str
    """As the user wrote it. It is empty for a word that continues the one before, such as the LUC of Jean-Luc."""


class Arc(NamedTuple):
    word: GrammarWord
    target: int
    cost: float = 0.0
    """In natural-log units."""
    boost: float = 1.0
    """The phrase's weight, which multiplies its bonus."""
    rule: str = ""
    tags: tuple[str, ...] = ()


class PrefixMatch(NamedTuple):
    arcs: tuple[Arc, ...]
    """The arcs of the longest sentence that is a prefix of the words. Empty if there is none."""
    is_open: bool
    """Whether more words could make a longer sentence."""


@dataclass(frozen=True, eq=False)
class Grammar:
    arcs: Sequence[Sequence[Arc]]
    """The arcs that leave each state. Every arc reads a word."""

    @cached_property
    def _arcs_reading(self) -> dict[tuple[int, str], list[Arc]]:
        index: dict[tuple[int, str], list[Arc]] = {}
        for state, arcs in enumerate(self.arcs):
            for arc in arcs:
                index.setdefault((state, arc.word.text), []).append(arc)
        return index

    def read(self, words: Sequence[str], first: int = 0, stop: int | None = None) -> PrefixMatch:
        """Return the cheapest path of the longest sentence that is a prefix of `words[first:stop]`."""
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


class ListSource(NamedTuple):
    """The text of a phrase list or a grammar."""

    name: str
    """The name that messages use."""
    lines: tuple[str, ...]
    imported: tuple[tuple[str, ListSource], ...] = ()
    """The grammars that it imports, directly or not, by name."""


ListInput = ListSource | str | os.PathLike[str] | Iterable[str]
"""A file's path, or its lines. A string that begins with #JSGF is the text of a grammar."""


def _make_source(name: str, given: Iterable[str]) -> ListSource:
    lines = []
    size = 0
    for line in given:
        size += len(line) + 1
        if size > _MOST_CHARACTERS:
            raise AsrkitError(
                f"{name} has over {_MOST_CHARACTERS:,} characters. Give that much text as an LM, with --lm."
            )
        lines.append(unicodedata.normalize("NFC", line))
    return ListSource(name, tuple(lines))


def _read_file(name: str) -> ListSource:
    return _make_source(name, (line for _, line in read_lines(Path(name).expanduser())))


def _read_imports(source: ListSource) -> ListSource:
    """Return `source` with the files that it imports. Reading them now lets a cache see that one has changed."""
    own_path = Path(source.name).expanduser()
    imported: dict[str, ListSource] = {}
    pending = [source]
    while pending:
        for name in dict.fromkeys(_QUALIFIED_RULE.findall("\n".join(pending.pop().lines))):
            paths = (own_path.with_name(name + ending) for ending in _GRAMMAR_ENDINGS)
            path = next(filter(os.path.isfile, paths), own_path)
            if path != own_path and name not in imported:
                imported[name] = _read_file(str(path))
                pending.append(imported[name])
    return source._replace(imported=tuple(imported.items()))


def read_list_source(given: ListInput, name: str) -> ListSource:
    """Return the text of `given`. `name` is used in messages if `given` is not a file."""
    if isinstance(given, ListSource):
        return given
    if isinstance(given, str) and given.lstrip().startswith("#JSGF"):
        return _make_source(name, given.splitlines())
    if isinstance(given, str | os.PathLike):
        return _read_imports(_read_file(os.fspath(given)))
    return _make_source(name, given)
