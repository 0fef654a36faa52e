"""What every format of table is opened as: named columns, and rows that know their places."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.corpus.importers.clips import Audio
from asrkit.corpus.importers.tables.names import role_of


class EmbeddedAudio(NamedTuple):
    """A cell whose audio file lies within the table's own file, or within a shard."""

    name: str
    audio: Audio

    def __str__(self) -> str:
        return self.name


class Row(NamedTuple):
    place: str
    values: Mapping[str, Any]
    fault: str = ""
    """Why the row cannot be read whole. It then has no values."""

    def text(self, column: str) -> str:
        """Return a cell as text, or "" if it is empty."""
        value = self.values.get(column)
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        return str(value).strip()

    def first_filled(self, columns: Sequence[str]) -> str | None:
        """Return the first of these columns that has a value in this row."""
        return next((column for column in columns if self.text(column)), None)


@dataclass(frozen=True)
class Table:
    path: Path
    form: str
    """Such as "a table" or "JSON"."""
    columns: Sequence[str]
    rows: Callable[[], Iterator[Row]]
    """Each call starts again."""
    has_names: bool = True
    """If not, the columns are called column_1, column_2 and so on."""
    sheet: str = ""
    unusual_rows: Sequence[Row] = ()
    """Late rows that are the first to have some column."""
    speaker_pattern: str = ""
    """In a published corpus, this matches the speaker at the start of an audio file's name."""

    @property
    def source(self) -> str:
        return f'{self.path}, sheet "{self.sheet}"' if self.sheet else str(self.path)

    def label(self, column: str) -> str:
        """Return how a message names a column."""
        return f'"{column}"' if self.has_names else f"column {self.flag_value(column)}"

    def flag_value(self, column: str) -> str:
        """Return how --columns names a column."""
        if self.has_names and column.replace("_", "").isalnum():
            return column
        return str(self.columns.index(column) + 1)


def unnamed_column(index: int) -> str:
    return f"column_{index + 1}"


def flattened(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return a record whose audio is a path, if it was an object with a path and perhaps times.

    >>> flattened({"wav": {"file": "a.wav", "start": 0, "stop": 8000}, "words": "yes"})
    {'wav': 'a.wav', 'start': 0, 'stop': 8000, 'words': 'yes'}
    """
    flat: dict[str, Any] = {}
    for name, value in record.items():
        inner_audio = None
        if isinstance(value, dict) and role_of(name) == "audio":
            inner_audio = next((key for key in value if role_of(key) == "audio"), None)
        if inner_audio is None:
            flat[name] = value
            continue
        flat[name] = value[inner_audio]
        for key, inner in value.items():
            if role_of(key) in ("start", "end", "duration", "channel"):
                flat.setdefault(key, inner)
    return flat
