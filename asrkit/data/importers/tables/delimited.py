"""CSV, TSV and the like: Common Voice's, LJSpeech's, Hugging Face's metadata.csv and a spreadsheet's."""

from __future__ import annotations

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.data.importers.clips import Clip, Report, readable_lines
from asrkit.data.importers.paths import ENDINGS, PathFinder
from asrkit.data.importers.tables.names import clip_of, meanings

_DELIMITERS = "\t|;,"
_HEAD = 30
"""Lines in which the header is sought, and over which a quoted cell may run."""
_AUDIO_NAME = re.compile(rf"({'|'.join(map(re.escape, ENDINGS))})\b", re.I)
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class Layout(NamedTuple):
    delimiter: str
    columns: list[str]
    header_line: int
    """Or, without a header, the line before the first row."""
    quoted: bool = False
    """The header is in quotes, so every cell is."""


def _cells(line: str, delimiter: str, quoted: bool) -> list[str] | None:
    """Return None if a quote is left open.

    Between tabs and bars a quote is usually text, as in Common Voice. It quotes a cell only where the header
    is quoted too, or where doubled quotes show that a spreadsheet wrote it.
    """
    if delimiter in "\t|":
        cells = [cell.strip() for cell in line.split(delimiter)]
        wholes = (_QUOTED.fullmatch(cell) for cell in cells)
        return [
            w[1].replace('""', '"') if w and (quoted or '""' in w[1]) else c for c, w in zip(cells, wholes)
        ]
    return _csv_cells(line, delimiter)


def _csv_cells(line: str, delimiter: str) -> list[str] | None:
    try:
        return next(csv.reader([line.strip()], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        return None if "end of data" in str(error) else line.split(delimiter)


def find_layout(path: Path) -> Layout | None:
    """Return None if this is no table of audio and text."""
    head = list(itertools.islice(readable_lines(path, lambda *_: None), _HEAD))
    find = PathFinder(path)
    for (number, line), delimiter in itertools.product(head, _DELIMITERS):
        cells = [cell.strip() for cell in _cells(line, delimiter, quoted=True) or ()]
        if {"audio", "text"} <= (names := meanings(cells)).keys():
            return Layout(delimiter, cells, number, line.lstrip().startswith('"'))
        if {"id", "text"} <= names.keys():
            return Layout(delimiter, ["audio" if c == names["id"] else c for c in cells], number)
    for (_, line), delimiter in itertools.product(head, _DELIMITERS):
        cells = _cells(line, delimiter, quoted=True) or []
        if len(cells) > 1 and "audio" in meanings(cells[:1]):  # a header, but of something other than text
            return None
        if len(cells) > 1 and (found := find.find(cells[0])) and found.lower().endswith(ENDINGS):
            first = next(n for n, text in head if delimiter in text)
            if len(cells) == 2 or (delimiter == "|" and len(cells) == 3):  # LJSpeech's third is spelt out
                columns = ["audio", *["as printed"] * (len(cells) - 2), "text"]
                return Layout(delimiter, columns, first - 1, line.lstrip().startswith('"'))
            raise AsrkitError(
                f"{path}:{first}: the table has {len(cells)} columns and no header that says which is the text. "
                "Name them on the first line, such as: path, text, speaker"
            )
    return None


def _quoted_row(line: str, following: list[str], layout: Layout) -> tuple[list[str], int] | None:
    """Read a row whose quotes hold delimiters or line breaks, unless they would swallow another row.

    Also return how many of the `following` lines it takes.
    """
    for taken, more in enumerate([*following, ""]):
        if (cells := _csv_cells(line, layout.delimiter)) is not None:
            return (cells, taken) if len(cells) == len(layout.columns) else None
        if _AUDIO_NAME.search(line) and _AUDIO_NAME.search(more):
            break
        line = f"{line} {more}"
    return None


def _rows(path: Path, layout: Layout, report: Report) -> Iterator[tuple[int, list[str]]]:
    lines = (pair for pair in readable_lines(path, report) if pair[0] > layout.header_line)
    ahead = deque(itertools.islice(lines, _HEAD))
    while ahead:
        number, line = ahead.popleft()
        cells = _cells(line, layout.delimiter, layout.quoted)
        taken = 0
        if cells is None or (len(cells) != len(layout.columns) and '"' in line):
            cells, taken = _quoted_row(line, [text for _, text in ahead], layout) or (
                cells or line.split(layout.delimiter),
                0,
            )
        for _ in range(taken):
            ahead.popleft()
        ahead.extend(itertools.islice(lines, taken + 1))
        yield number, cells


def read_table(path: Path, split: str, report: Report) -> Iterator[Clip]:
    layout, find = find_layout(path), PathFinder(path)
    assert layout is not None
    columns, names = list(layout.columns), meanings(layout.columns)
    while not columns[-1]:
        columns.pop()
    text_at = columns.index(names["text"])
    for number, cells in _rows(path, layout, report):
        while cells and not cells[-1].strip():
            cells.pop()
        if not cells or [cell.strip() for cell in cells] == columns:  # tables joined end to end
            continue
        if (
            len(cells) > len(columns)
            and text_at == len(columns) - 1
            and not {"start", "duration"} & names.keys()
        ):
            cells[text_at:] = [layout.delimiter.join(cells[text_at:])]
        elif len(cells) == 2 and columns[1] == "as printed":
            cells.append(cells[1])
        try:
            if len(cells) > len(columns):
                raise ValueError(
                    f"it has {len(cells)} cells, and the header {len(columns)}. Put a cell that holds "
                    f"{layout.delimiter!r} in quotes."
                )
            row = dict(reversed(list(zip(columns, cells))))
            yield clip_of(row, names, find, f"{path}:{number}", split)
        except ValueError as error:
            report("unreadable line", f"{path}:{number}", str(error))
