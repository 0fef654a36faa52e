"""The lines of a phrase list or a grammar, from a file or from a program."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_lines

_MOST_CHARACTERS = 2_000_000
_QUALIFIED_RULE = re.compile(r"<(?:\w[\w-]*\.)*?(\w[\w-]*)\.[^<>.\s]+>")
"""A rule of another JSGF grammar. The name of that grammar has no slash or dot, so its file is in one folder."""
_GRAMMAR_ENDINGS = (".gram", ".jsgf")


class ListSource(NamedTuple):
    name: str
    """What messages call it."""
    lines: tuple[str, ...]
    imported: tuple[tuple[str, ListSource], ...] = ()
    """By their names, the grammars beside a file that it refers to, and those that they refer to."""


Listed = ListSource | str | os.PathLike[str] | Iterable[str]
"""A file's path, or its lines. A string that begins with #JSGF is the text of a grammar."""


def _listing(name: str, source: Iterable[str]) -> ListSource:
    lines = []
    size = 0
    for line in source:
        size += len(line) + 1
        if size > _MOST_CHARACTERS:
            raise AsrkitError(
                f"{name} has over {_MOST_CHARACTERS:,} characters. So much text belongs in --lm."
            )
        lines.append(unicodedata.normalize("NFC", line))
    return ListSource(name, tuple(lines))


def _read_file(name: str) -> ListSource:
    return _listing(name, (line for _, line in read_lines(Path(name).expanduser())))


def _with_imports(listing: ListSource) -> ListSource:
    """Return the listing of a file with its imports. They are read now, so that a changed one is compiled again."""
    own_path = Path(listing.name).expanduser()
    imported: dict[str, ListSource] = {}
    waiting = [listing]
    while waiting:
        for name in dict.fromkeys(_QUALIFIED_RULE.findall("\n".join(waiting.pop().lines))):
            paths = (own_path.with_name(name + ending) for ending in _GRAMMAR_ENDINGS)
            path = next(filter(os.path.isfile, paths), own_path)
            if path != own_path and name not in imported:
                imported[name] = _read_file(str(path))
                waiting.append(imported[name])
    return listing._replace(imported=tuple(imported.items()))


def read_listing(given: Listed, name: str) -> ListSource:
    """Return the lines of `given`. `name` is used if it is no file."""
    if isinstance(given, ListSource):
        return given
    if isinstance(given, str) and given.lstrip().startswith("#JSGF"):
        return _listing(name, given.splitlines())
    if isinstance(given, str | os.PathLike):
        return _with_imports(_read_file(os.fspath(given)))
    return _listing(name, given)
