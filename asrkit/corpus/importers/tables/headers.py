"""Finding where a grid of cells begins, and what its columns are called."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from asrkit.corpus.importers.hints import Hints
from asrkit.corpus.importers.tables.names import plain_name, role_of
from asrkit.corpus.importers.tables.table import unnamed_column

HEAD_LINES = 30
"""A table begins within so many lines that are not blank."""
Grid = Sequence[tuple[int, Sequence[str]]]
"""The first rows, each with its line number."""


class Header(NamedTuple):
    columns: list[str]
    first_line: int
    """The rows begin here."""
    has_names: bool = True


def without_empty_end(cells: Sequence[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _distinct_names(cells: Sequence[str]) -> list[str]:
    names: list[str] = []
    for index, cell in enumerate(without_empty_end(cells)):
        name = cell or unnamed_column(index)
        names.append(f"{name}.{index + 1}" if name in names else name)
    return names


def header_by_names(grid: Grid, hints: Hints, names_audio: bool = True) -> Header | None:
    """Return the first row that names the text and the audio, or the text and its start if no audio is needed."""
    hinted = {plain_name(column): role for role, column in hints.columns.items() if not column.isdecimal()}
    partners = {"audio", "id"} if names_audio else {"start"}
    for number, cells in grid:
        roles = {hinted.get(plain_name(cell)) or role_of(cell) for cell in cells if cell.strip()}
        if "text" in roles and roles & partners:
            return Header(_distinct_names(cells), number + 1)
    return None


def count_audio_rows(grid: Grid, is_audio: Callable[[str], bool]) -> int:
    return sum(len(cells) > 1 and any(map(is_audio, cells)) for _, cells in grid)


def header_by_content(grid: Grid, is_audio: Callable[[str], bool]) -> Header | None:
    """Return the columns of the rows that name audio. The row above those is their header, if it can be one."""
    rows = [(number, without_empty_end(cells)) for number, cells in grid]
    rows = [(number, cells) for number, cells in rows if len(cells) > 1]
    audio_rows = [index for index, (_, cells) in enumerate(rows) if any(map(is_audio, cells))]
    if not audio_rows:
        return None
    first = audio_rows[0]
    audio_column = [is_audio(cell) for cell in rows[first][1]].index(True)
    width = max(len(rows[index][1]) for index in audio_rows)

    def names_missing_audio(cells: list[str]) -> bool:
        name = cells[audio_column] if audio_column < len(cells) else ""
        return " " not in name and any(map(str.isdigit, name))

    while first > 0 and names_missing_audio(rows[first - 1][1]):
        first -= 1
    if first > 0 and len(rows[first - 1][1]) >= len(rows[first][1]):
        number, cells = rows[first - 1]
        return Header(_distinct_names(cells), number + 1)
    return Header([unnamed_column(index) for index in range(width)], rows[first][0], has_names=False)
