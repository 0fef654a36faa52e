"""Which column of a table holds the audio, the text, the times and the speaker.

--columns decides first, then the column's name. The audio column may have any name, since the files that it
lists can be looked up. In every other doubt the table is refused, with the flag to paste.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from asrkit.core.errors import suggestion
from asrkit.corpus.importers.clips import Audio, parse_channel, parse_seconds
from asrkit.corpus.importers.context import ROLES, AmbiguousError, NotAManifestError
from asrkit.corpus.importers.files import AudioFinder, has_audio_ending, stem_of

SAMPLE_ROWS = 40
"""Columns are chosen on this many rows."""
TIME_ROLES = ("start", "end", "duration")
_PLAIN_TEXT_NAMES = "text sentence transcript transcription"
_NAMES = {
    "audio": (
        "audiofilepath audiopath audiofile audiofilename wavfilename wavpath wavfile filepath filename path "
        "audio wav file clip recording"
    ),
    "text": (
        "normalizedtext normalizedtranscription normalizedtranscript normedtext textnormalized "
        f"{_PLAIN_TEXT_NAMES} wrd words caption rawtext rawtranscription originaltext textoriginal"
    ),
    "speaker": "speaker speakerid speakername spkid spk clientid",
    "id": "id uttid utteranceid utt key",
    "channel": "channel channelselector",
    "split": "split set subset partition",
    "language": "language lang locale",
    "start": "start begin beginning onset offset tmin xmin stime from",
    "end": "end stop finish tmax xmax etime to",
    "duration": "duration dur length",
}
"""The names of each role's column, without case, spaces and punctuation. The earliest is preferred."""
_ROLE_AND_RANK = {name: (role, rank) for role in _NAMES for rank, name in enumerate(_NAMES[role].split())}
_UNIT_NAMES = {
    "s": "s sec secs second seconds",
    "ms": "ms msec msecs milli millis millisecond milliseconds",
    "cs": "cs",
    "min": "min mins minutes",
    "samples": "sample samples",
    "frames": "frame frames",
}
_UNIT_OF_NAME = {name: unit for unit, names in _UNIT_NAMES.items() for name in names.split()}
_TIME_NAME = re.compile(
    rf"(?:seg|segment|utt|utterance|clip|audio|time|t|(?P<unit_before>{'|'.join(_UNIT_OF_NAME)}))??"
    rf"(?P<name>{'|'.join(name for role in TIME_ROLES for name in _NAMES[role].split())})"
    rf"(?:time|timestamp|offset|ts|at|pos|index|idx)?(?:in)?(?P<unit_after>{'|'.join(_UNIT_OF_NAME)})?"
)
_VALUE_PARSERS = {
    "from": parse_seconds,
    "to": parse_seconds,
    "length": parse_seconds,
    "channel": parse_channel,
}
"""These names have other uses, such as a YouTube channel. They count only if a value can be parsed."""


class EmbeddedAudio(NamedTuple):
    """A cell whose audio file lies inside the table's own file, or inside a shard."""

    name: str
    audio: Audio

    def __str__(self) -> str:
        return self.name


class TableRow(NamedTuple):
    place: str
    values: Mapping[str, Any]
    fault: str = ""
    """Why the row cannot be read whole. It then has no values."""

    def text(self, column: str | None) -> str:
        """Return a cell as text, or "" if it is empty or there is no such column."""
        value = self.values.get(column or "")
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        return str(value).strip()


@dataclass(frozen=True)
class Table:
    """CSV, JSON, a sheet, Parquet or a tar shard, as named columns and rows."""

    path: Path
    format: str
    rows: Callable[[], Iterator[TableRow]]
    """Each call starts from the first row."""
    columns: Sequence[str] = ()
    """If empty, the columns are those that the first rows have."""
    has_header: bool = True
    """If not, the columns are called column_1, column_2 and so on."""
    sheet: str = ""


class _ColumnName(NamedTuple):
    role: str = ""
    rank: int = 0
    unit: str = ""


def plain_name(name: str) -> str:
    """Return a name without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


@functools.lru_cache(maxsize=4096)
def parse_name(column: str) -> _ColumnName:
    """Return what a column's name says: its role, its rank in `_NAMES`, and the unit of a time.

    >>> parse_name("File Name").role, parse_name("Begin Time (ms)").unit, parse_name("up_votes").role
    ('audio', 'ms', '')
    """
    name = plain_name(re.sub(r"\.\d+$", "", column))  # text.2 is a second column called text
    time = _TIME_NAME.fullmatch(name)
    if time is None:
        return _ColumnName(*_ROLE_AND_RANK.get(name, ("", 0)))
    unit = _UNIT_OF_NAME.get(time["unit_before"] or time["unit_after"], "")
    return _ColumnName(*_ROLE_AND_RANK[time["name"]], unit)


def role_of(column: str) -> str:
    return parse_name(column).role


def unnamed_column(index: int) -> str:
    return f"column_{index + 1}"


def _can_parse(parse: Callable[[str], object], value: str) -> bool:
    try:
        parse(value)
    except ValueError:
        return False
    return True


class Columns:
    """A table's columns, with a sample of its rows. `roles` maps each role to its column, if it has one."""

    def __init__(self, table: Table, flag: Mapping[str, str], finder: AudioFinder) -> None:
        """`flag` is the parsed --columns."""
        self.table = table
        self.flag = flag
        first_rows = list(itertools.islice(table.rows(), SAMPLE_ROWS))
        self.sample = [row for row in first_rows if not row.fault]
        self.names = list(table.columns or {name: None for row in self.sample for name in row.values})
        if not self.names:
            place, _, fault = first_rows[0] if first_rows else (table.path, None, "it has no rows.")
            raise NotAManifestError(f"{place}: {fault}")

        self.spare_texts: list[str] = []
        """Columns with another form of the text. A row whose text is empty takes it from these."""
        self.roles = {role: self._given(flag[role]) for role in ROLES if flag.get(role, "none") != "none"}
        if "audio" not in flag:
            self.roles["audio"] = self._audio_column(finder)
        if "text" not in flag:
            self.roles["text"] = (
                self._named_text_column() if table.has_header else self._unnamed_text_column()
            )
        for role in ROLES:
            if role not in flag and role not in self.roles and (named := self.named(role)):
                self.roles[role] = named[0]
        onset = self.roles.get("start", "")
        offsets = [column for column in self.named("start") if "offset" in column.lower()]
        if "onset" in onset.lower() and offsets and "end" not in flag:  # elsewhere an offset is a start
            self.roles.setdefault("end", offsets[0])

    def values(self, column: str) -> list[str]:
        """Return a column's values in the sample, without the empty ones."""
        return [row.text(column) for row in self.sample if row.text(column)]

    def mostly(self, column: str, test: Callable[[str], object]) -> bool:
        values = self.values(column)
        return 2 * sum(bool(test(value)) for value in values) > len(values)

    def is_numeric(self, column: str) -> bool:
        return self.mostly(column, functools.partial(_can_parse, parse_seconds))

    def holds(self, column: str, kind: type | tuple[type, ...]) -> bool:
        return any(isinstance(row.values.get(column), kind) for row in self.sample)

    def differ(self, first: str, second: str, key: Callable[[str], object] = str) -> float:
        """Return the share of the sample in which both columns have values, and their keys differ."""
        pairs = [(row.text(first), row.text(second)) for row in self.sample]
        return sum(key(a) != key(b) for a, b in pairs if a and b) / max(1, len(pairs))

    def free(self) -> list[str]:
        """Return the columns that have no role."""
        return [column for column in self.names if column not in self.roles.values()]

    def named(self, role: str) -> list[str]:
        """Return the free columns that are named for a role, the preferred first. Empty ones come last."""
        columns = []
        for column in self.free():
            parse, values = _VALUE_PARSERS.get(plain_name(column), str), self.values(column)
            if role_of(column) == role and (not values or any(_can_parse(parse, value) for value in values)):
                columns.append(column)
        return sorted(columns, key=lambda column: (not self.values(column), parse_name(column).rank))

    def label(self, column: str) -> str:
        """Return how a message names a column."""
        return f'"{column}"' if self.table.has_header else f"column {self.names.index(column) + 1}"

    def flag_with(self, **changes: str) -> str:
        """Return the user's --columns with more roles or a unit, ready to paste into a shell."""
        items = dict(self.flag)
        for role, value in changes.items():
            is_plain = self.table.has_header and value.replace("_", "").isalnum()
            items[role] = str(self.names.index(value) + 1) if value in self.names and not is_plain else value
        return "--columns " + shlex.quote(",".join(f"{role}={value}" for role, value in items.items()))

    def refuse(self, cause: str, columns: Sequence[str], *choices: dict[str, str]) -> NoReturn:
        """Raise, with a row's value for each column in doubt, and the flag for each choice."""
        row = max(self.sample, key=lambda row: sum(map(bool, map(row.text, columns))), default=None)
        row = row or TableRow(str(self.table.path), {})
        shown = [
            f'{self.label(column)} has "{" ".join(row.text(column).split())[:40]}"' for column in columns
        ]
        flags = " or ".join(self.flag_with(**choice) for choice in choices)
        raise AmbiguousError(f"{row.place}: {cause}: {', '.join(shown[:12])}. Say which, such as: {flags}")

    def _given(self, wanted: str) -> str:
        """Return the column that --columns names, by its name or by its number from 1."""
        if wanted in self.names:
            return wanted
        if wanted.isdecimal() and 1 <= int(wanted) <= len(self.names):
            return self.names[int(wanted) - 1]
        for column in self.names:
            if plain_name(column) == plain_name(wanted):
                return column
        known = (
            ", ".join(self.names) if self.table.has_header else f"no header, and {len(self.names)} columns"
        )
        raise AmbiguousError(
            f'{self.table.path}: there is no column "{wanted}".{suggestion(wanted, self.names)} '
            f"The table has {known}. Correct --columns."
        )

    def _audio_column(self, finder: AudioFinder) -> str:
        """Return the column of embedded audio, or else the one that lists existing files."""
        scalars = [column for column in self.free() if not self.holds(column, (list, dict))]
        named = [column for column in self.named("audio") if column in scalars]
        paths = [column for column in scalars if self.mostly(column, has_audio_ending)]
        unnamed = [column for column in scalars if not role_of(column)]
        words = [column for column in unnamed if not self.is_numeric(column)]  # a counter may match files

        found = [column for column in scalars if self.holds(column, EmbeddedAudio)]
        for candidates in (named, paths, self.named("id"), words, unnamed):
            found = found or [column for column in candidates if any(map(finder.exists, self.values(column)))]
        if not (found or named or paths):
            raise NotAManifestError(
                f"{self.table.path}: no column lists audio files that exist. If one should, give --columns audio=NAME"
            )
        found = found or (named or paths)[:1]  # each row will report its missing file
        if self.table.has_header or found[0] in paths:  # without a header, the text "yes" may match yes.wav
            found.sort(key=lambda column: -len(next(iter(self.values(column)), "")))
            for other in found[1:]:
                if self.holds(other, EmbeddedAudio) or not self._is_name_of(found[0], other):
                    self.refuse(
                        "two columns could be the audio", found, {"audio": found[0]}, {"audio": other}
                    )
        return found[0]

    def _is_name_of(self, paths: str, names: str) -> bool:
        """Return whether the column `names` only repeats the end of each path in the column `paths`."""

        def stem(path: str) -> str:
            return "/" + (stem_of(path) if has_audio_ending(path) else path).replace("\\", "/")

        pairs = [(row.text(paths), row.text(names)) for row in self.sample]
        return all(stem(path).endswith(stem(name)) for path, name in pairs if path and name)

    def _named_text_column(self) -> str:
        named = self.named("text")
        # "words" may also be a count, or a list with times.
        named = [
            each for each in named if not (self.is_numeric(each) or self.holds(each, (list, dict)))
        ] or named
        if not named:
            unknown = [column for column in self.free() if not role_of(column)]
            self._refuse_text("no column is named text, sentence or transcript", unknown)
        plain = [
            column for column in named if plain_name(column).rstrip("0123456789") in _PLAIN_TEXT_NAMES.split()
        ]
        if named[0] in plain and any(self.differ(named[0], other, plain_name) > 0.5 for other in plain):
            self.refuse("two columns could be the text", plain, *({"text": column} for column in plain))
        self.spare_texts = plain
        return named[0]

    def _unnamed_text_column(self) -> str:
        """Return the only column besides the audio and its id, or the last of LJSpeech's ID|TEXT|NORMALISED."""
        filled = [column for column in self.free() if self.values(column)]
        columns = [column for column in filled if not self._is_name_of(self.roles["audio"], column)] or filled
        if len(columns) == 2:
            first, last = columns
            is_same_text = self.differ(first, last, plain_name) < 0.5
            is_one_speaker = len(self.sample) > 1 and len(set(self.values(first))) == 1
            self.spare_texts = [first] if is_same_text else []
            if is_same_text or (is_one_speaker and self._count_spaces(last) > self._count_spaces(first) == 0):
                return last
        if len(columns) != 1:
            self._refuse_text("the table has no header that says which column is the text", columns)
        return columns[0]

    def _count_spaces(self, column: str) -> int:
        return sum(len(value.split()) - 1 for value in self.values(column))

    def _refuse_text(self, cause: str, columns: Sequence[str]) -> NoReturn:
        if not columns:
            raise NotAManifestError(
                f"{self.table.path}: it lists audio, but has no text column. If it has, give --columns text=NAME"
            )
        text = max(columns, key=self._count_spaces)
        choices = [{"text": text}]
        if len(columns) == 2 and not self.table.has_header:
            choices.append({"text": text, "speaker": next(column for column in columns if column != text)})
        self.refuse(cause, columns, *choices)
