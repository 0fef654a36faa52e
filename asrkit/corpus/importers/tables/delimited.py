"""Tables in text files: CSV, TSV, LJSpeech's bars, and lines of an id and its words."""

from __future__ import annotations

import csv
import functools
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.corpus.importers.files import ENDINGS, has_audio_ending
from asrkit.corpus.importers.hints import AmbiguousError, NotAListingError
from asrkit.corpus.importers.job import ImportJob
from asrkit.corpus.importers.lines import Line, filled_lines
from asrkit.corpus.importers.paths import AudioFinder
from asrkit.corpus.importers.tables.headers import (
    HEAD_LINES,
    Grid,
    Header,
    count_audio_rows,
    header_by_content,
    header_by_names,
    without_empty_end,
)
from asrkit.corpus.importers.tables.names import role_of
from asrkit.corpus.importers.tables.published import Layout, published_layout
from asrkit.corpus.importers.tables.table import Row, Table

_DELIMITERS = "\t|;,"
_SPACE = " "
"""As a delimiter it parts only the first word from the rest."""
_AUDIO_NAME = re.compile(rf"({'|'.join(map(re.escape, ENDINGS))})\b", re.I)
_ID = re.compile(r"\s*[\w./-]*\d[\w./-]*\s*")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class _Dialect(NamedTuple):
    delimiter: str
    header: Header
    all_quoted: bool
    """The first line is in quotes, so every cell is."""

    @property
    def width(self) -> int:
        return len(self.header.columns)

    @property
    def ends_in_text(self) -> bool:
        """Return whether the last column is the text, as it is in a table of two without a header."""
        if self.header.has_names:
            return role_of(self.header.columns[-1]) == "text"
        return self.width == 2


def _csv_cells(line: str, delimiter: str) -> list[str] | None:
    """Return None if a quote is left open."""
    try:
        return next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        return None if "end of data" in str(error) else line.split(delimiter)


def _cells(line: str, delimiter: str, all_quoted: bool) -> list[str]:
    """Return the cells of one line, as if no cell ran on to the next.

    Between tabs and bars a quote is usually text, as in Common Voice. It quotes a cell only where all cells are
    quoted, or where doubled quotes show that a spreadsheet wrote it.
    """
    if delimiter == _SPACE:
        return line.split(maxsplit=1)
    if delimiter in ",;":
        return _csv_cells(line.strip(), delimiter) or line.split(delimiter)
    cells = []
    for cell in line.split(delimiter):
        quoted = _QUOTED.fullmatch(cell.strip())
        if quoted and (all_quoted or '""' in quoted[1]):
            cell = quoted[1].replace('""', '"')
        cells.append(cell)
    return cells


def _grid(head: Sequence[Line], delimiter: str) -> Grid:
    return [(line.number, _cells(line.text, delimiter, all_quoted=True)) for line in head]


def _only_prose_follows(line: str, delimiter: str, width: int) -> bool:
    """Return whether the line has `width` cells if each comma or semicolon before a space is punctuation."""
    return delimiter in ",;" and len(re.findall(rf"{delimiter}(?!\s|$)", line)) == width - 1


def _dialect(head: Sequence[Line], delimiter: str, header: Header) -> _Dialect:
    first_number = header.first_line - 1 if header.has_names else header.first_line
    first = next(line for line in head if line.number == first_number)
    rows = [line.text for line in head if line.number >= header.first_line]
    if not header.has_names and all(_only_prose_follows(row, delimiter, 2) for row in rows):
        header = header._replace(columns=header.columns[:2])
    return _Dialect(delimiter, header, first.text.lstrip().startswith('"'))


def _dialect_by_names(head: Sequence[Line], job: ImportJob, names_audio: bool) -> _Dialect | None:
    dialects = []
    for delimiter in _DELIMITERS:
        header = header_by_names(_grid(head, delimiter), job.hints, names_audio)
        if header:
            dialects.append(_dialect(head, delimiter, header))
    return min(dialects, key=lambda dialect: dialect.header.first_line, default=None)


def _is_audio_name(cell: str) -> bool:
    return has_audio_ending(cell.strip()) and not any(delimiter in cell for delimiter in _DELIMITERS)


def _dialect_by_content(head: Sequence[Line], finder: AudioFinder) -> _Dialect | None:
    """Return the dialect in which the most lines have a cell that names audio."""
    exists = functools.cache(finder.exists)
    # The first test touches no file.
    tests: list[tuple[Callable[[str], bool], str]] = [
        (_is_audio_name, _DELIMITERS),
        (exists, _DELIMITERS + _SPACE),
    ]
    for is_audio, delimiters in tests:
        counts = {delimiter: count_audio_rows(_grid(head, delimiter), is_audio) for delimiter in delimiters}
        delimiter = max(counts, key=counts.__getitem__)
        header = header_by_content(_grid(head, delimiter), is_audio)
        if header:
            return _dialect(head, delimiter, header)
    return None


def _refuse_unnamed_cells(path: Path, head: Sequence[Line], dialect: _Dialect) -> None:
    """Raise if every row has more cells than the header, which no stray comma explains."""
    rows = [line.text for line in head if line.number >= dialect.header.first_line]
    widths = {len(without_empty_end(_cells(row, dialect.delimiter, dialect.all_quoted))) for row in rows}
    is_prose = any(_only_prose_follows(row, dialect.delimiter, dialect.width) for row in rows)
    if len(widths) == 1 and min(widths) > dialect.width and not is_prose and '"' not in "".join(rows):
        raise AmbiguousError(
            f"{path}:{dialect.header.first_line}: the rows have {min(widths)} cells, and the header names "
            f"{dialect.width}. Name every column, or put a cell that holds {dialect.delimiter!r} in quotes."
        )


def _begins_a_row(line: str, dialect: _Dialect) -> bool:
    if _AUDIO_NAME.search(line):
        return True
    cells = line.split(dialect.delimiter)
    if dialect.delimiter in ",;":
        return len(cells) > 1 and _ID.fullmatch(cells[0]) is not None
    return len(cells) >= dialect.width and bool(cells[0].strip())


def _quoted_row(first: Line, ahead: Sequence[Line], dialect: _Dialect) -> tuple[list[str], int] | None:
    """Return a row whose quotes hold delimiters or line breaks, and how many lines of `ahead` it takes.

    Return None if the quotes give no whole row, or would swallow another.
    """
    text = first.text
    cells = _csv_cells(text, dialect.delimiter)
    taken = 0
    while cells is None and taken < len(ahead):
        line = ahead[taken]
        if _begins_a_row(first.text, dialect) and _begins_a_row(line.text, dialect):
            return None
        taken += 1
        if line.fault:
            return [], taken
        text = f"{text}\n{line.text}"
        cells = _csv_cells(text, dialect.delimiter)
    if cells is None or len(without_empty_end(cells)) > dialect.width:
        return None
    return (cells, taken) if taken or len(cells) >= dialect.width else None


def _next_cells(first: Line, ahead: Sequence[Line], dialect: _Dialect) -> tuple[list[str], int]:
    """Return the cells of the row that begins at `first`, and how many lines of `ahead` belong to it."""
    cells = _cells(first.text, dialect.delimiter, dialect.all_quoted)
    if '"' in first.text and dialect.delimiter != _SPACE:
        is_open = _csv_cells(first.text, dialect.delimiter) is None
        if is_open or len(cells) != dialect.width:
            quoted = _quoted_row(first, ahead, dialect)
            if quoted:
                return quoted
    return cells, 0


def _ends_within_quotes(line: str, cells: Sequence[str], dialect: _Dialect) -> bool:
    """Return whether a line is only the first part of a row."""
    if len(cells) >= dialect.width or dialect.delimiter == _SPACE:
        return False
    return _csv_cells(line, dialect.delimiter) is None


def _breaks_off(first: Line, ahead: Sequence[Line], dialect: _Dialect) -> bool:
    """Return whether the next line can only be more of this row's text, which a line break has parted from it."""
    if not ahead or not dialect.ends_in_text or dialect.delimiter == _SPACE:
        return False
    following = ahead[0]
    if following.fault or following.number != first.number + 1 or following.text.startswith("#"):
        return False
    names_audio = _AUDIO_NAME.search(following.text) or _ID.fullmatch(following.text)
    return dialect.delimiter not in following.text and not names_audio


def _row(place: str, line: str, cells: list[str], dialect: _Dialect) -> Row:
    width = dialect.width
    if len(cells) > width:
        # With times before it, a decimal comma could have made the extra cell.
        has_times = any(role_of(name) in ("start", "end", "duration") for name in dialect.header.columns)
        is_prose = _only_prose_follows(line, dialect.delimiter, width)
        if not dialect.ends_in_text or (has_times and not is_prose):
            fault = (
                f"it has {len(cells)} cells, and the table {width} columns. "
                f"Put a cell that holds {dialect.delimiter!r} in quotes."
            )
            return Row(place, {}, fault)
        joint = f"{dialect.delimiter} " if is_prose else dialect.delimiter
        cells = [*cells[: width - 1], joint.join(cells[width - 1 :])]
    return Row(place, dict(zip(dialect.header.columns, cells)))


def _rows(path: Path, dialect: _Dialect) -> Iterator[Row]:
    lines = (line for line in filled_lines(path) if line.number >= dialect.header.first_line)
    ahead = deque(itertools.islice(lines, HEAD_LINES))
    while ahead:
        first = ahead.popleft()
        place = f"{path}:{first.number}"
        cells, taken = _next_cells(first, ahead, dialect)
        fault = first.fault
        if not taken and _ends_within_quotes(first.text, cells, dialect):
            fault = "a quote is left open, and cells are lacking after it. Close the quote."
        cells = without_empty_end(cells)
        if not taken and cells and _breaks_off(first, ahead, dialect):
            taken = 1
            fault = "its text seems to go on in the next line. Join the two, or put the cell in quotes."
        for _ in range(taken):
            fault = ahead.popleft().fault or fault
        ahead.extend(itertools.islice(lines, taken + 1))

        is_header_again = cells == dialect.header.columns  # of tables joined end to end
        if fault:
            yield Row(place, {}, fault)
        elif cells and not is_header_again:
            yield _row(place, first.text, cells, dialect)


def _published_rows(path: Path, layout: Layout) -> Iterator[Row]:
    columns = layout.columns
    for line in filled_lines(path):
        place = f"{path}:{line.number}"
        cells = None if line.fault else layout.cells(line.text)
        if cells is None:
            yield Row(place, {}, line.fault or f"it does not have the form of a line of {layout.form}.")
        else:
            yield Row(place, dict(zip(columns, cells)))


def open_delimited(path: Path, job: ImportJob, names_audio: bool = True) -> Table:
    """Return the table in a text file. Without `names_audio` it holds the times and texts of one recording."""
    all_head = list(itertools.islice(filled_lines(path), HEAD_LINES))
    head = [line for line in all_head if not line.fault]
    dialect = _dialect_by_names(head, job, names_audio)
    if dialect is None and names_audio:
        layout = published_layout(path.name, [line.text for line in head])
        if layout:
            rows = functools.partial(_published_rows, path, layout)
            return Table(path, layout.form, layout.columns, rows, speaker_pattern=layout.speaker_pattern)
        dialect = _dialect_by_content(head, AudioFinder(path, job))

    if all_head and all_head[0].fault and not (dialect and dialect.header.has_names):
        raise AsrkitError(f"{path}:{all_head[0].number}: {all_head[0].fault}")
    if dialect is None and not names_audio:
        raise NotAListingError(f"{path}: it has no header that names a start and a text.")
    if dialect is None:
        raise NotAListingError(
            f"{path}: no column of it names audio that is there. A table needs a header, such as: path,text"
        )
    _refuse_unnamed_cells(path, head, dialect)
    header = dialect.header
    return Table(path, "a table", header.columns, functools.partial(_rows, path, dialect), header.has_names)
