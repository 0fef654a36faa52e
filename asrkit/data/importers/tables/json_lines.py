"""JSON Lines with an audio file and its text on each line: NeMo's manifests and Hugging Face's metadata.jsonl."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asrkit.core.textfile import read_text
from asrkit.data.importers.clips import Clip, Report, readable_lines
from asrkit.data.importers.paths import PathFinder
from asrkit.data.importers.tables.names import clip_of, meanings

_meanings = functools.lru_cache(maxsize=64)(meanings)


def _elements(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each object of an array with its line, and last whatever cannot be read. It is all held in memory."""
    text, decoder, at, line = (
        read_text(path).replace("\N{NO-BREAK SPACE}", " "),
        json.JSONDecoder(strict=False),
        0,
        1,
    )
    while (start := text.find("{", at)) >= 0:
        line += text.count("\n", at, start)
        try:
            at = decoder.raw_decode(text, start)[1]
        except (ValueError, RecursionError):
            at = start + 1
        yield line, text[start:at]
        line += text.count("\n", start, at)


def entries(path: Path, report: Report) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each line's object and its place. One array of objects is read too."""
    is_array = next(readable_lines(path, lambda *_: None), (0, ""))[1].lstrip().startswith("[")
    for number, line in _elements(path) if is_array else readable_lines(path, report):
        text = line.replace("\N{NO-BREAK SPACE}", " ").strip().rstrip(",")
        try:
            entry = json.loads(text, strict=False)
            if not isinstance(entry, dict):
                raise ValueError
        except (ValueError, RecursionError):
            report("unreadable line", f"{path}:{number}", "this is not one whole JSON object.")
        else:
            yield entry, f"{path}:{number}"


def first_keys(path: Path) -> set[str]:
    """Return the keys of the first few objects, by which a file's kind is known."""
    head = itertools.islice(entries(path, lambda *_: None), 5)
    return {key for entry, _ in head for key in entry}


def read_json_lines(path: Path, split: str, report: Report) -> Iterator[Clip]:
    find = PathFinder(path)
    for entry, place in entries(path, report):
        try:
            yield clip_of(entry, _meanings(tuple(entry)), find, place, split)
        except ValueError as error:
            report("unreadable line", place, str(error))
