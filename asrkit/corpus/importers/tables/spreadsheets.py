"""Excel's workbooks, through openpyxl. Each sheet is a table, and a formula is the value that Excel last gave it."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from asrkit.core.errors import AsrkitError
from asrkit.corpus.importers.hints import NotAListingError
from asrkit.corpus.importers.job import ImportJob
from asrkit.corpus.importers.lines import raise_if_machine_failure
from asrkit.corpus.importers.paths import AudioFinder
from asrkit.corpus.importers.tables.headers import HEAD_LINES, Header, header_by_content, header_by_names
from asrkit.corpus.importers.tables.table import Row, Table, unnamed_column

SPREADSHEET_ENDINGS = (".xlsx", ".xlsm")


@contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    import openpyxl

    try:
        with path.open("rb") as stream:
            with warnings.catch_warnings():  # about styles and extensions, which are not wanted
                warnings.simplefilter("ignore")
                workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            yield workbook
    except Exception as error:  # openpyxl passes on whatever zipfile and its XML parser raise
        raise_if_machine_failure(error)
        raise AsrkitError(
            f"{path}: the workbook is damaged or has a password ({error}). Save it again, or as CSV."
        ) from None


def sheet_names(path: Path) -> list[str]:
    with _workbook(path) as workbook:
        return [sheet.title for sheet in workbook.worksheets]


def _filled_rows(path: Path, sheet_name: str) -> Iterator[tuple[int, tuple[Any, ...]]]:
    with _workbook(path) as workbook:
        sheet = workbook[sheet_name]
        sheet.reset_dimensions()  # some programs state a size that is too small
        for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
            if any(_as_text(cell) for cell in cells):
                yield number, cells


def _as_text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


def _rows(path: Path, sheet_name: str, header: Header) -> Iterator[Row]:
    for number, cells in _filled_rows(path, sheet_name):
        if number >= header.first_line:
            names = [*header.columns, *map(unnamed_column, range(len(header.columns), len(cells)))]
            yield Row(f'{path}, sheet "{sheet_name}", row {number}', dict(zip(names, cells)))


def open_sheet(path: Path, sheet_name: str, job: ImportJob) -> Table:
    head = itertools.islice(_filled_rows(path, sheet_name), HEAD_LINES)
    grid = [(number, [_as_text(cell) for cell in cells]) for number, cells in head]
    header = header_by_names(grid, job.hints) or header_by_content(grid, AudioFinder(path, job).exists)
    if header is None:
        raise NotAListingError(
            f'{path}, sheet "{sheet_name}": no column of it names audio that is there. '
            "A table needs a header, such as: path, text"
        )
    rows = functools.partial(_rows, path, sheet_name, header)
    return Table(path, "a spreadsheet", header.columns, rows, header.has_names, sheet_name)
