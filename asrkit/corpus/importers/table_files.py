"""Opening CSV and its kin, Excel workbooks and JSON as `Table`s."""

from __future__ import annotations

import csv
import functools
import itertools
import json
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_text
from asrkit.corpus.importers.clips import Clip, split_named
from asrkit.corpus.importers.columns import TIME_ROLES, Table, TableRow, plain_name, role_of, unnamed_column
from asrkit.corpus.importers.context import AmbiguousError, ImportContext, NotAManifestError
from asrkit.corpus.importers.files import (
    Line,
    has_audio_ending,
    nonblank_lines,
    raise_if_machine_failure,
    split_error,
)
from asrkit.corpus.importers.tables import read_table

JSON_NAMES = r".*\.(jsonl|json|ndjson|manifest)(\.gz)?"
_HEAD_LINES = 30
"""A table begins within this many lines that are not blank. A quoted cell has at most as many."""
_DELIMITERS = "\t|;,"
_NO_TABLE = "it does not list audio files with their text. A table needs a header, such as: path,text"
_LARGEST_DOCUMENT = 2**29
"""Bytes. JSON that is not one record a line is held in memory."""
_MOST_FIELDS = 500

_Grid = Sequence[tuple[int, list[str]]]
"""The first rows of a file, each as its line number and its cells."""


class _Header(NamedTuple):
    columns: list[str]
    line: int
    """The number of the header's line. Without a header, that of the line before the first row."""
    exists: bool = True


def _trim(cells: Iterable[str]) -> list[str]:
    """Return the cells stripped, and without the empty ones at the end."""
    trimmed = [cell.strip() for cell in cells]
    while trimmed and not trimmed[-1]:
        trimmed.pop()
    return trimmed


def _header_at(line: int, cells: Sequence[str]) -> _Header:
    names: list[str] = []
    for index, cell in enumerate(cells):
        name = cell or unnamed_column(index)
        names.append(f"{name}.{index + 1}" if name in names else name)
    return _Header(names, line)


def _known_header(grid: _Grid, flag: Mapping[str, str]) -> _Header | None:
    """Return the first row that names a text column and an audio or id column."""
    given = {plain_name(column): role for role, column in flag.items() if not column.isdecimal()}
    for line, cells in grid:
        roles = {given.get(plain_name(cell)) or role_of(cell) for cell in cells if cell}
        if "text" in roles and roles & {"audio", "id"}:
            return _header_at(line, cells)
    return None


def _header_above_audio(grid: _Grid, is_audio: Callable[[str], bool]) -> _Header | None:
    """Return the row above the first that lists audio, or numbered columns if there is none."""
    rows = [(line, cells) for line, cells in grid if len(cells) > 1]
    first = next((index for index, (_, cells) in enumerate(rows) if any(map(is_audio, cells))), None)
    if first is None:
        return None
    width = max(len(cells) for _, cells in rows[first:] if any(map(is_audio, cells)))
    column = list(map(is_audio, rows[first][1])).index(True)
    # A row such as utt07 is no header: its audio is missing.
    while first and re.fullmatch(r"\S*\d\S*", "".join(rows[first - 1][1][column : column + 1])):
        first -= 1
    if first and len(rows[first - 1][1]) >= len(rows[first][1]):
        return _header_at(*rows[first - 1])
    return _Header([unnamed_column(index) for index in range(width)], rows[first][0] - 1, exists=False)


def _parse_csv(lines: Iterable[str], delimiter: str) -> tuple[list[str], int] | None:
    """Return the first row's cells and its number of lines, or None if its quotes are not valid CSV."""
    padding = " " if delimiter == "\t" else " \t"
    stripped = (line.strip(padding) + "\n" for line in lines)
    reader = csv.reader(stripped, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return _trim(next(reader)), reader.line_num
    except csv.Error:
        return None


def _split_line(line: str, delimiter: str) -> list[str]:
    """A space as the delimiter splits off only the first word, as in Kaldi's `text`."""
    if delimiter == " ":
        return line.split(maxsplit=1)
    parsed = _parse_csv([line], delimiter) if '"' in line else None
    return parsed[0] if parsed else _trim(line.split(delimiter))


def _split_prose(line: str, delimiter: str) -> list[str]:
    """Return the cells if a comma or semicolon before a space is punctuation, and no delimiter."""
    return _trim(re.split(rf"{delimiter}(?!\s)", line)) if delimiter in ",;" else []


class _DelimitedFile:
    """The delimiter is the one that gives a known header, or else the one that gives names of audio files."""

    def __init__(self, path: Path, context: ImportContext) -> None:
        self._path = path
        self._audio_exists = context.audio_finder(path).exists
        head = list(itertools.islice(nonblank_lines(path), _HEAD_LINES))
        grids = {
            delimiter: [(line.number, _split_line(line.text, delimiter)) for line in head]
            for delimiter in _DELIMITERS + " "
        }
        known = {
            each: header for each in _DELIMITERS if (header := _known_header(grids[each], context.columns))
        }
        if known:
            self._delimiter, header = min(known.items(), key=lambda item: item[1].line)
        elif head and head[0].fault:
            raise AsrkitError(f"{path}:{head[0].number}: {head[0].fault}")
        else:
            is_audio = functools.cache(self._is_audio)
            counts = {}
            for delimiter, grid in grids.items():
                rows = [cells[:1] if delimiter == " " else cells for _, cells in grid if len(cells) > 1]
                counts[delimiter] = sum(any(map(is_audio, cells)) for cells in rows)
            self._delimiter = max(counts, key=counts.__getitem__)
            header = _header_above_audio(grids[self._delimiter], is_audio)
        if header is None:
            raise NotAManifestError(f"{path}: {_NO_TABLE}")

        lines = [line.text for line in head if line.number >= header.line + (not header.exists)]
        if not header.exists and all(len(_split_prose(line, self._delimiter)) == 2 for line in lines):
            header = header._replace(columns=header.columns[:2])
        self.header = header
        self._width = len(header.columns)
        self._is_all_quoted = lines[0].lstrip().startswith('"')
        self._ends_in_text = self._width == 2 or role_of(header.columns[-1]) == "text"

    def _is_audio(self, cell: str) -> bool:
        is_file_name = has_audio_ending(cell) and not any(delimiter in cell for delimiter in _DELIMITERS)
        return is_file_name or self._audio_exists(cell)

    def _lists_audio(self, line: str) -> bool:
        return any(self._is_audio(cell.strip(' "')) for cell in line.split(self._delimiter))

    def _next_row(self, ahead: Sequence[Line]) -> tuple[list[str], int]:
        """Return the cells of the row that begins at `ahead[0]`, and its number of lines.

        Quotes that are not valid CSV are text, as in Common Voice, and so are those that would join two rows.
        """
        line = ahead[0].text
        if self._delimiter == " ":
            return _trim(line.split(maxsplit=1)), 1
        cells = _trim(line.split(self._delimiter))
        # Between tabs or bars, a spreadsheet quotes a cell only if it holds a quote, a delimiter or a line break.
        needs_quotes = '""' in line or line.count('"') % 2 or len(cells) > self._width
        if '"' not in line or not (self._delimiter in ",;" or self._is_all_quoted or needs_quotes):
            return cells, 1

        def continues(following: str) -> bool:
            return not (self._lists_audio(line) and self._lists_audio(following))

        later = itertools.takewhile(continues, (each.text for each in itertools.islice(ahead, 1, None)))
        return _parse_csv(itertools.chain([line], later), self._delimiter) or (cells, 1)

    def _is_broken_off(self, line: Line, following: Line) -> bool:
        """Return whether `following` can only be the rest of the text in `line`, after an unquoted line break."""
        if self._delimiter in following.text or self._delimiter == " " or not self._ends_in_text:
            return False
        is_text = following.text and not re.fullmatch(r"#.*|\s*\S*\d\S*\s*", following.text)
        return bool(is_text) and following.number == line.number + 1 and not self._lists_audio(following.text)

    def rows(self) -> Iterator[TableRow]:
        lines = (line for line in nonblank_lines(self._path) if line.number > self.header.line)
        ahead = deque(itertools.islice(lines, _HEAD_LINES))
        while ahead:
            first = ahead[0]
            cells, num_lines = self._next_row(ahead)
            fault = ""
            if num_lines == 1 and len(cells) > self._width:
                prose = _split_prose(first.text, self._delimiter)
                cells = prose if len(prose) == self._width else cells
            if len(cells) > self._width:
                fault = (
                    f"it has {len(cells)} cells, and the table {self._width} columns. "
                    f"Put a cell that holds {self._delimiter!r} in quotes."
                )
            elif num_lines == 1 and len(cells) < self._width and first.text.count('"') % 2:
                fault = "a quote is left open, and the cells after it are lacking. Close the quote."
            elif num_lines == 1 and cells and len(ahead) > 1 and self._is_broken_off(first, ahead[1]):
                fault = "its text seems to go on in the next line. Join the two, or put the cell in quotes."
                num_lines = 2
            for _ in range(num_lines):
                fault = ahead.popleft().fault or fault
            ahead.extend(itertools.islice(lines, num_lines))

            place = f"{self._path}:{first.number}"
            if fault:
                yield TableRow(place, {}, fault)
            elif cells and cells != self.header.columns:  # tables joined end to end repeat their header
                yield TableRow(place, dict(zip(self.header.columns, cells)))


def read_delimited(path: Path, context: ImportContext) -> Iterator[Clip]:
    file = _DelimitedFile(path, context)
    return read_table(Table(path, "a table", file.rows, file.header.columns, file.header.exists), context)


@contextmanager
def _open_workbook(path: Path) -> Iterator[Any]:
    """A formula's cell holds the value that Excel last computed."""
    import openpyxl

    try:
        with path.open("rb") as stream:
            with warnings.catch_warnings():  # they are about styles and extensions
                warnings.simplefilter("ignore")
                workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            yield workbook
    except Exception as error:  # openpyxl passes on whatever zipfile and its XML parser raise
        raise_if_machine_failure(error)
        raise AsrkitError(
            f"{path}: the workbook is damaged or has a password ({error}). Save it again, or as CSV."
        ) from None


def _open_sheet(path: Path, name: str, context: ImportContext) -> Table:
    def nonblank_rows() -> Iterator[tuple[int, tuple[Any, ...]]]:
        with _open_workbook(path) as workbook:
            workbook[name].reset_dimensions()  # some programs state too small a size
            for number, cells in enumerate(workbook[name].iter_rows(values_only=True), 1):
                if any(cell is not None and str(cell).strip() for cell in cells):
                    yield number, cells

    head = itertools.islice(nonblank_rows(), _HEAD_LINES)
    grid = [(number, _trim("" if cell is None else str(cell) for cell in cells)) for number, cells in head]
    header = _known_header(grid, context.columns) or _header_above_audio(
        grid, context.audio_finder(path).exists
    )
    if header is None:
        raise NotAManifestError(f'{path}, sheet "{name}": {_NO_TABLE}')

    def rows() -> Iterator[TableRow]:
        for number, cells in nonblank_rows():
            if number > header.line:
                columns = [*header.columns, *map(unnamed_column, range(len(header.columns), len(cells)))]
                yield TableRow(f'{path}, sheet "{name}", row {number}', dict(zip(columns, cells)))

    return Table(path, "a spreadsheet", rows, header.columns, header.exists, name)


def read_workbook(path: Path, context: ImportContext) -> Iterator[Clip]:
    """Each sheet that lists audio is a table. Beside a training sheet, one that names no split is not read."""
    with _open_workbook(path) as workbook:
        names = [sheet.title for sheet in workbook.worksheets]
    tables, errors = {}, {}
    for name in names:
        try:
            tables[name] = read_table(_open_sheet(path, name, context), context)
        except (AmbiguousError, NotAManifestError) as error:
            errors[name] = error
    for name, refusal in errors.items():
        if isinstance(refusal, AmbiguousError) and (split_named(name) or not tables):
            raise refusal
    if not tables:
        raise next(iter(errors.values()), NotAManifestError(f"{path}: {_NO_TABLE}"))
    for refusal in errors.values():
        context.summary.skip(*split_error(path, refusal))
    if "train" in map(split_named, tables):
        for name in [name for name in tables if not split_named(name)]:
            context.summary.skip(
                f'{path}, sheet "{name}"', "it names no split. To read it, put train in its name"
            )
            del tables[name]
    return itertools.chain(*tables.values())


def _parse_object(text: str) -> dict[str, Any] | None:
    try:
        record = json.loads(text.replace("\N{NO-BREAK SPACE}", " ").strip().rstrip(","), strict=False)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _is_record(value: Mapping[str, Any]) -> bool:
    """Return whether a JSON object is one record, and not a whole corpus that is keyed by id or by split."""
    return not value or any(map(role_of, value))


def _scan_objects(path: Path, text: str) -> Iterator[TableRow]:
    """Yield each top-level object with its line, whether the objects are in an array or just follow each other."""
    decoder = json.JSONDecoder(strict=False)
    line, counted, position = 1, 0, 0
    while (start := text.find("{", position)) >= 0:
        line += text.count("\n", counted, start)
        counted = start
        try:
            record, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise AsrkitError(f"{path}:{error.lineno}: this is not JSON: {error.msg}.") from None
        except RecursionError:
            raise NotAManifestError(f"{path}:{line}: the JSON is nested too deeply.") from None
        yield TableRow(f"{path}:{line}", record)


def _keyed_rows(path: Path, text: str, document: Mapping[str, Any]) -> Iterator[TableRow]:
    """Yield the records of {NAME: [RECORD, ...]}, of SpeechBrain's {ID: RECORD}, or of {AUDIO: TEXT}."""
    lists = {key: value for key, value in document.items() if value and isinstance(value, list)}
    lists = {key: value for key, value in lists.items() if all(isinstance(item, dict) for item in value)}
    for key, records in lists.items():
        for number, record in enumerate(records, 1):
            yield TableRow(f'{path}, "{key}" {number}', {"split": key} | record if len(lists) > 1 else record)
    if lists:
        return
    pairs: list[tuple[str, Any]] = []

    def keep_pairs(object_pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        pairs[:] = object_pairs  # the outermost object comes last. Its dict would lose a repeated id.
        return dict(object_pairs)

    json.JSONDecoder(strict=False, object_pairs_hook=keep_pairs).raw_decode(text)
    for key, value in pairs:
        record = {"id": key} | (value if isinstance(value, dict) else {"text": value})
        yield TableRow(f'{path}, "{key}"', record)


def json_rows(path: Path) -> Iterator[TableRow]:
    """Yield the records of JSON Lines, or of one JSON document."""
    head = [line.text.strip() for line in itertools.islice(nonblank_lines(path), 5)]
    records = [record for line in head if (record := _parse_object(line)) is not None]
    is_document = not records or head[0].startswith("[") or head[0].endswith(("{", "["))
    if not is_document and (len(head) > 1 or _is_record(records[0])):
        for line in nonblank_lines(path):
            record = _parse_object(line.text)
            fault = line.fault or "this is not one whole JSON object."
            yield TableRow(f"{path}:{line.number}", record or {}, fault if record is None else "")
        return
    if path.stat().st_size > _LARGEST_DOCUMENT:
        raise NotAManifestError(f"{path}: JSON of over 512 MB must have one record a line. Convert it.")
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")
    rows = _scan_objects(path, text)
    first_two = list(itertools.islice(rows, 2))
    if len(first_two) == 1 and text.lstrip().startswith("{") and not _is_record(first_two[0].values):
        yield from _keyed_rows(path, text.lstrip(), first_two[0].values)
    else:
        yield from itertools.chain(first_two, rows)


def flatten_audio(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the record with a nested audio object replaced by its path and its times.

    >>> flatten_audio({"wav": {"file": "a.wav", "start": 0, "stop": 8000}, "words": "yes"})
    {'wav': 'a.wav', 'start_sample': 0, 'stop_sample': 8000, 'words': 'yes'}
    """
    flat: dict[str, Any] = {}
    for name, value in record.items():
        is_nested = isinstance(value, dict) and role_of(name) == "audio"
        path_key = next((key for key in value if role_of(key) == "audio"), None) if is_nested else None
        flat[name] = value[path_key] if path_key else value
        for key in value if path_key else ():
            is_speechbrain = path_key == "file" and key in ("start", "stop") and isinstance(value[key], int)
            if role_of(key) in (*TIME_ROLES, "channel"):
                flat.setdefault(f"{key}_sample" if is_speechbrain else key, value[key])
    return flat


def open_json(path: Path) -> Table:
    """Return the records as a table. The whole file is read once, since any record may add a column."""

    def rows() -> Iterator[TableRow]:
        return (row._replace(values=flatten_audio(row.values)) for row in json_rows(path))

    columns: dict[str, Any] = {}
    for row in rows():
        columns |= row.values
        if len(columns) > _MOST_FIELDS:
            raise NotAManifestError(f"{path}: its records have over {_MOST_FIELDS} different fields.")
    return Table(path, "JSON", rows, list(columns))
