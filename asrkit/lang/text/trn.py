"""NIST's trn files, which sclite and Sphinx use: each line is `WORD WORD ... (ID)`."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_lines

_LINE = re.compile(r"(?P<text>.*)\(\s*(?P<id>[^\s()]+)(?:\s+-?\d+)?\s*\)\s*")
"""Sphinx's decoders write a score after the id."""
_SENTENCE_MARKS = ("<s>", "</s>")
_SAMPLE_LINES = 50


def split_trn_line(line: str) -> tuple[str, str] | None:
    """Return the id and the text, or None if the line does not end in an id.

    >>> split_trn_line("<s> open (the) door </s> (a-1)")
    ('a-1', 'open (the) door')
    """
    match = _LINE.fullmatch(line)
    if match is None:
        return None
    words = [word for word in match["text"].split() if word not in _SENTENCE_MARKS]
    return match["id"], " ".join(words)


def _transcript_lines(path: Path) -> Iterator[tuple[int, str]]:
    for number, line in read_lines(path):
        if line.strip() and not line.startswith(";;"):
            yield number, line


def is_trn(path: Path) -> bool:
    """Return whether the name ends in .trn, or the first lines each end in an id of their own."""
    if path.name.lower().removesuffix(".gz").endswith(".trn"):
        return True
    ids = []
    for _, line in itertools.islice(_transcript_lines(path), _SAMPLE_LINES):
        parts = split_trn_line(line)
        if parts is None:
            return False
        ids.append(parts[0])
    return len(ids) > 1 and len(set(ids)) == len(ids)


def read_trn(path: Path) -> Iterator[tuple[int, str, str]]:
    """Yield each line's number, id and text."""
    for number, line in _transcript_lines(path):
        parts = split_trn_line(line)
        if parts is None:
            raise AsrkitError(f"{path}:{number}: the line ends in no id. Write each as: WORD WORD ... (ID)")
        yield number, *parts
