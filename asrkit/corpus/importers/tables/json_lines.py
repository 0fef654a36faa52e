"""Records in JSON: one a line, as NeMo's and lhotse's; an array of them; or by id, as SpeechBrain's."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asrkit.core.textfile import read_text
from asrkit.corpus.importers.clips import Report
from asrkit.corpus.importers.hints import NotAListingError
from asrkit.corpus.importers.lines import filled_lines
from asrkit.corpus.importers.tables.names import role_of
from asrkit.corpus.importers.tables.table import Row, Table, flattened, unnamed_column

JSON_ENDINGS = (".jsonl", ".json", ".ndjson", ".manifest")
_LARGEST_DOCUMENT = 2**29
"""Bytes. JSON that is not one record a line is held in memory."""
_MOST_FIELDS = 500
_NOT_AN_OBJECT = "this is not one whole JSON object."


class _Object(dict):
    """A JSON object that remembers the values of a key that it has twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs if len(pairs) > len(self) else self.items()


def _parse_object(text: str) -> dict[str, Any] | None:
    try:
        record = json.loads(text.replace("\N{NO-BREAK SPACE}", " ").strip().rstrip(","), strict=False)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _line_rows(path: Path) -> Iterator[Row]:
    for line in filled_lines(path):
        place = f"{path}:{line.number}"
        record = _parse_object(line.text)
        if record is None:
            yield Row(place, {}, line.fault or _NOT_AN_OBJECT)
        else:
            yield Row(place, record)


def _sequence_rows(path: Path, text: str, position: int = 0) -> Iterator[Row]:
    """Yield each object that follows `position`, in an array or not."""
    decoder = json.JSONDecoder(strict=False)
    line = 1
    counted = 0
    while (start := text.find("{", position)) >= 0:
        line += text.count("\n", counted, start)
        counted = start
        try:
            record, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            position = start + 1
            yield Row(f"{path}:{line}", {}, _NOT_AN_OBJECT)
        else:
            yield Row(f"{path}:{line}", record)


def _is_list_of_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _holds_records(document: dict[str, Any]) -> bool:
    """Return whether an object is a whole corpus, and not one of its records."""
    return bool(document) and not any(role_of(key) for key in document)


def _document_rows(path: Path, document: _Object) -> Iterator[Row]:
    lists = {key: value for key, value in document.items() if _is_list_of_records(value)}
    for key, records in lists.items():
        for number, record in enumerate(records, 1):
            yield Row(f'{path}, "{key}" {number}', {"split": key} | record if len(lists) > 1 else record)
    if lists:
        return
    for key, value in document.pairs:
        place = f'{path}, "{key}"'
        if isinstance(value, dict):
            yield Row(place, {"id": key} | value)
        else:
            yield Row(place, {unnamed_column(0): key, unnamed_column(1): value})


def _is_one_record_a_line(path: Path) -> bool:
    head = list(itertools.islice(filled_lines(path), 5))
    if not head or head[0].text.lstrip().startswith("["):
        return False
    records = [_parse_object(line.text) for line in head]
    if len(head) == 1:
        return records[0] is None or not _holds_records(records[0])
    is_spread = head[0].text.rstrip().endswith(("{", "["))
    return any(records) and not is_spread


def json_rows(path: Path) -> Iterator[Row]:
    if _is_one_record_a_line(path):
        return _line_rows(path)
    if path.stat().st_size > _LARGEST_DOCUMENT:
        raise NotAListingError(f"{path}: JSON of over 512 MB is read only as one record a line. Write it so.")
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")
    if text.lstrip().startswith("{"):
        try:
            document = json.loads(text, strict=False, object_pairs_hook=_Object)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":  # which is one spread-out object after another
                raise NotAListingError(f"{path}:{error.lineno}: this is not JSON: {error.msg}.") from None
        except RecursionError:
            raise NotAListingError(f"{path}: the JSON is nested too deeply to be a corpus.") from None
        else:
            if _holds_records(document):
                return _document_rows(path, document)
    return _sequence_rows(path, text)


def json_records(path: Path, report: Report) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each record with its place, and report what is no record."""
    for row in json_rows(path):
        if row.fault:
            report("unreadable line", row.place, row.fault)
        else:
            yield dict(row.values), row.place


def first_keys(path: Path) -> set[str]:
    """Return the keys of the first few records, by which a file's kind is known."""
    return {key for row in itertools.islice(json_rows(path), 5) for key in row.values}


def open_json(path: Path) -> Table:
    """Return the records as a table. It has every field that any record has, so the file is read for them."""

    def rows() -> Iterator[Row]:
        for row in json_rows(path):
            yield row._replace(values=flattened(row.values))

    columns: dict[str, None] = {}
    unusual_rows = []
    for row in rows():
        if row.values.keys() - columns.keys():
            columns.update(dict.fromkeys(row.values))
            unusual_rows.append(row)
        if len(columns) > _MOST_FIELDS:
            raise NotAListingError(f"{path}: its records have over {_MOST_FIELDS} different fields.")
    has_names = unnamed_column(0) not in columns
    return Table(path, "JSON", list(columns), rows, has_names, unusual_rows=unusual_rows[1:])
