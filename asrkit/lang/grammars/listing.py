"""The lines of a phrase list or a grammar, from a file or from a program."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_lines

_MOST_CHARACTERS = 2_000_000


class Listing(NamedTuple):
    name: str
    """What messages call it."""
    lines: tuple[str, ...]


Listed = Listing | str | os.PathLike[str] | Iterable[str]
"""A file's path, or its lines. A string that begins with #JSGF is the text of a grammar."""


def read_listing(given: Listed, name: str) -> Listing:
    """Return the lines of `given`. `name` is used if it is no file."""
    if isinstance(given, Listing):
        return given
    source: Iterable[str]
    if isinstance(given, str) and given.lstrip().startswith("#JSGF"):
        source = given.splitlines()
    elif isinstance(given, str | os.PathLike):
        name = os.fspath(given)
        source = (line for _, line in read_lines(Path(given).expanduser()))
    else:
        source = given

    lines = []
    size = 0
    for line in source:
        size += len(line) + 1
        if size > _MOST_CHARACTERS:
            raise AsrkitError(
                f"{name} has over {_MOST_CHARACTERS:,} characters. So much text belongs in --lm."
            )
        lines.append(unicodedata.normalize("NFC", line))
    return Listing(name, tuple(lines))
