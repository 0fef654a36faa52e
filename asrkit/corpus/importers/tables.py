"""From the rows of a table, in any file format, to clips."""

from __future__ import annotations

import functools
import itertools
import os
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_text
from asrkit.corpus.importers.clips import (
    COPY_ENDING,
    LOUDEST,
    WHOLE,
    Audio,
    Clip,
    custom_json,
    parse_channel,
    parse_seconds,
    split_named,
)
from asrkit.corpus.importers.columns import (
    SAMPLE_ROWS,
    TIME_ROLES,
    Columns,
    EmbeddedAudio,
    Table,
    TableRow,
    parse_name,
)
from asrkit.corpus.importers.context import UNITS, ImportContext, matches_language
from asrkit.corpus.importers.files import require_access, split_folder
from asrkit.data.audio.files import AudioInfo, UnreadableAudio, read_info

_SECONDS_PER_UNIT = {"s": 1.0, "ms": 0.001, "cs": 0.01, "min": 60.0}
_OVERRUN = 0.5
"""Seconds that a segment may reach past its recording."""
_SHORTEST = 0.2
_LONGEST = 120
"""Seconds, of a usual utterance. In milliseconds or samples, even the shortest is a larger number than this."""
_SPEECHBRAIN_COLUMNS = {"ID", "duration", "wav", "start", "stop"}
_NULL_NAMES = ("None", "null", "NULL", "nan", "NaN", "N/A", "n/a", "#N/A", "<NA>")
"""How programs write an unknown speaker or id."""
_COPIED = "copied (audio is read in place only from Parquet with Snappy, no compression or small pages)"


def _read_info(audio: Audio) -> AudioInfo | None:
    """Return the audio's rate and length, or None if it is missing or unreadable. The check then reports that."""
    try:
        return read_info(audio.source()) if os.path.isfile(audio.path) else None
    except UnreadableAudio:
        return None


class _Times:
    """A table's start, end and duration columns.

    The unit comes from --columns, else from the column's name, else it is seconds. It is never estimated: times
    that cannot be seconds are refused, and so are unnamed columns that could be times.
    """

    def __init__(self, columns: Columns, sample: list[tuple[TableRow, Audio]]) -> None:
        self._columns = columns
        self._sample = sample
        self._read_info = functools.lru_cache(maxsize=256)(_read_info)
        self._used = {role: columns.roles[role] for role in TIME_ROLES if role in columns.roles}
        if self._used.keys() == {"duration"} or len(self._used) == 3:
            del self._used["duration"]  # it is redundant, and often rounded
        self._units = {
            role: columns.flag.get("unit") or parse_name(column).unit for role, column in self._used.items()
        }
        self._check_units()
        self._is_presegmented = not columns.flag.keys() & set(TIME_ROLES) and self._spans_are_whole_files()
        if self._is_presegmented:
            self._used = {}
        elif len(self._used) < 2 and "none" not in map(columns.flag.get, TIME_ROLES):
            self._refuse_unnamed_times()

    def _check_units(self) -> None:
        columns, used = self._columns, list(self._used.values())
        for role, column in self._used.items():
            for other in columns.named(role):
                is_rival = role not in columns.flag and parse_name(other).unit == parse_name(column).unit
                if is_rival and columns.differ(column, other):
                    columns.refuse(f"two columns could be the {role}", [column, other], {role: column})
        if "frames" in self._units.values():
            columns.refuse(
                "frames may be samples or steps of 10 ms", used, {"unit": "samples"}, {"unit": "cs"}
            )
        if all(self._units.values()):
            return
        is_whole = all(
            re.fullmatch(r"-?\d+([.,]0*)?", value) for each in used for value in columns.values(each)
        )
        lengths = [end - start for _, start, end in self._sampled_spans()]
        if is_whole and lengths and statistics.median(lengths) > _LONGEST:
            if not set(columns.names) >= _SPEECHBRAIN_COLUMNS:
                choices = ({"unit": unit} for unit in ("ms", "samples", "cs", "s"))
                columns.refuse("the times have no unit, and are too large for seconds", used, *choices)
            self._units = dict.fromkeys(self._units, "samples")

    def _sampled_spans(self) -> Iterator[tuple[Audio, float, float]]:
        for row, audio in self._sample:
            with suppress(ValueError):
                start, end = self.span(row, audio)
                if end != WHOLE:
                    yield audio, start, end

    def _spans_are_whole_files(self) -> bool:
        """Return whether the times only say where each file was cut from a longer one, as in GigaSpeech and MLS."""
        spans = list(self._sampled_spans())
        if len({audio for audio, _, _ in spans}) < len(spans) or all(
            start <= _OVERRUN for _, start, _ in spans
        ):
            return False
        whole = 0
        for audio, start, end in spans:
            info = self._read_info(audio)
            if info and info.seconds > end - start + _OVERRUN:
                return False
            whole += bool(info and abs(end - start - info.seconds) < 0.1)
        return whole >= 0.8 * len(self._sample)

    def _refuse_unnamed_times(self) -> None:
        """Raise if a start or an end is lacking, and a column without a role could be it."""
        columns = self._columns
        numeric = [column for column in columns.free() if columns.is_numeric(column)]
        if self._used:
            lacking = "end" if "start" in self._used else "start"
            if numeric or (lacking == "end" and self._rows_share_audio()):
                choices = [{lacking: column} for column in (*numeric[:1], "none")]
                columns.refuse(
                    f"no column is named as the {lacking}", [*self._used.values(), *numeric], *choices
                )
            return

        # Whole numbers under 100 are more likely votes or ages.
        large = [each for each in numeric if not all(re.fullmatch(r"\d\d?", x) for x in columns.values(each))]
        guesses = [{"start": start, "end": end} for start, end in itertools.permutations(large[:20], 2)]
        if duration := columns.roles.get("duration"):
            guesses += [{"start": start, "duration": duration} for start in large]
        guesses = [guess for guess in guesses if self._fit_recordings(*guess.values())]
        if numeric and not guesses and self._rows_share_audio():
            guesses = [dict(zip(("start", "end"), numeric))]
        if guesses:
            columns.refuse("these columns could be times", numeric, guesses[0], {"start": "none"})

    def _rows_share_audio(self) -> bool:
        """Return whether many rows give different texts for the same channel of the same recording."""
        channel, text = self._columns.roles.get("channel"), self._columns.roles["text"]
        rows = {(audio, row.text(channel), row.text(text)) for row, audio in self._sample}
        counts = Counter((audio, channel) for audio, channel, _ in rows).values()
        return 4 * sum(count for count in counts if count > 1) > len(self._sample)

    def _fit_recordings(self, *columns: str) -> bool:
        """Return whether, in some unit, two columns could be a start and an end or a duration within each file."""
        rows = []
        for row, audio in self._sample:
            with suppress(ValueError):
                start, length = (parse_seconds(row.text(column)) for column in columns)
                if info := self._read_info(audio):
                    rows.append((info, start, length))
        if len(rows) > 1 and len({length for _, _, length in rows}) == 1:  # such as a sampling rate
            return False
        for unit in ("s", "ms", "samples"):
            fits, is_partial = True, False
            for info, start, length in rows:
                scale = _SECONDS_PER_UNIT.get(unit, 1 / info.rate)
                fits &= 0 <= start * scale < info.seconds
                fits &= _SHORTEST <= length * scale <= info.seconds + _OVERRUN
                is_partial |= length * scale < info.seconds - _OVERRUN
            if fits and is_partial:
                return True
        return False

    def _seconds(self, row: TableRow, role: str, audio: Audio) -> float | None:
        """Return a row's time in seconds, or None if it has none. An end or a duration of -1 is none."""
        text = row.text(self._used.get(role))
        if not text:
            return None
        value, unit = parse_seconds(text), self._units[role] or "s"
        if value == WHOLE and role != "start":
            return None
        if ":" in text:
            return value
        if unit != "samples":
            return value * _SECONDS_PER_UNIT[unit]
        info = self._read_info(audio)
        return value / info.rate if info else None

    def span(self, row: TableRow, audio: Audio) -> tuple[float, float]:
        """Return a row's start and end in seconds. Raise ValueError, with the cause, if they cannot be read."""
        if not self._used:
            return 0.0, WHOLE
        start, end, duration = (self._seconds(row, role, audio) for role in TIME_ROLES)
        if self._used.keys() == {"start", "end"}:
            has_start, has_end = (bool(row.text(column)) for column in self._used.values())
            if has_end and not has_start:
                raise ValueError("the row has an end and no start. Give both, or neither for the whole file.")
            if has_start and not has_end:
                raise ValueError("the row has a start and no end. Give both; -1 is the end of the file.")
        if end is not None:
            return max(0.0, end - duration) if duration else start or 0.0, end
        if duration is None or duration < 0:
            return start or 0.0, WHOLE
        if start is not None:
            return start, start + duration
        info = self._read_info(audio)  # NeMo writes no offset for a recording's first segment
        return 0.0, duration if info and duration < info.seconds - _OVERRUN else WHOLE

    def describe(self) -> str:
        if self._is_presegmented:
            return "not used: each span is as long as its file, so it only says where the file was cut from"
        parts = [
            f"{role} {self._columns.label(column)} in {UNITS[self._units[role] or 's']}"
            for role, column in self._used.items()
        ]
        return ", ".join(parts) or "none, so each row is a whole file"


class _TableReader:
    def __init__(self, table: Table, context: ImportContext) -> None:
        self._table = table
        self._context = context
        self._finder = context.audio_finder(table.path)
        self._text_finder = context.audio_finder(table.path)
        self._columns = Columns(table, context.columns, self._finder)
        self._roles = self._columns.roles
        self._is_embedded = self._columns.holds(self._roles["audio"], EmbeddedAudio)
        self._text_is_in_files = self._columns.mostly(
            self._roles["text"], re.compile(r"(?i).*\.(txt|lab)$").match
        )
        self._has_split = bool(context.split_of(table.path) or split_named(table.sheet))
        self._columns.sample = []  # a corpus may have thousands of tables open

    def _cell(self, row: TableRow, role: str) -> str:
        return row.text(self._roles.get(role))

    def _name(self, row: TableRow, role: str) -> str:
        name = self._cell(row, role)
        return "" if name in _NULL_NAMES else name

    def _audio(self, row: TableRow) -> Audio:
        cell = row.values.get(self._roles["audio"])
        if isinstance(cell, EmbeddedAudio):
            return cell.audio
        if not self._cell(row, "audio"):
            raise ValueError("it names no audio file.")
        return Audio(self._finder.locate(str(cell)))

    def _text(self, row: TableRow) -> str:
        text = self._cell(row, "text") or next(filter(None, map(row.text, self._columns.spare_texts)), "")
        if not self._text_is_in_files or not text:
            return text
        path = self._text_finder.find(text)
        if path is None:
            raise ValueError(f"its text file {text} does not exist.")
        require_access(Path(path))
        return read_text(Path(path))

    def _subset(self, row: TableRow, audio: Audio) -> str:
        """Return the cell, sheet or audio folder that names the row's split, or "" if none does."""
        name = self._cell(row, "split")
        if name and not split_named(name):
            self._context.summary.mention("ignored splits, which are not train, dev or test", f'"{name}"')
        folder = (
            split_folder(audio.path, self._context.root)
            if self._finder.by_name and not self._has_split
            else ""
        )
        return next(filter(split_named, (name, self._table.sheet, folder)), "")

    def _clip(self, row: TableRow, times: _Times) -> Clip:
        """Raise ValueError, with the cause, if a value cannot be read."""
        taken = [column for role, column in self._roles.items() if role != "language"]
        custom = {}
        for column, value in row.values.items():
            if column in taken and isinstance(value, list | dict):
                raise ValueError(f"{column} must be a single value.")
            if column not in taken and not isinstance(value, bytes | EmbeddedAudio):
                custom[column] = value
        audio = self._audio(row)
        start, end = times.span(row, audio)
        channel = self._cell(row, "channel")
        subset = self._subset(row, audio)
        return Clip(
            audio=audio,
            text=self._text(row),
            place=row.place,
            id=self._name(row, "id"),
            speaker=self._name(row, "speaker"),
            start=start,
            end=end,
            channel=parse_channel(channel) if channel else LOUDEST,
            split=split_named(subset),
            custom=custom_json(custom),
            subset=subset,
            language=self._name(row, "language"),
        )

    def _describe(self, times: _Times) -> None:
        columns, table = self._columns, self._table
        labels = {
            role: columns.label(column) for role, column in self._roles.items() if role not in TIME_ROLES
        }
        details = {"audio": labels["audio"], "text": labels["text"], "times": times.describe()} | labels
        if self._is_embedded:
            details["audio"] += ", read in place"
        elif self._finder.by_name:
            details["audio"] += ", searched for by that name in the corpus's folders"
        if self._text_is_in_files:
            details["text"] = f"in the files that {details['text']} names"
        if columns.free():
            details["only kept, in custom"] = ", ".join(map(columns.label, columns.free()))
        is_text_named = table.has_header or "text" in columns.flag
        text_flag = "" if is_text_named else columns.flag_with(text=self._roles["text"])
        source = f'{table.path}, sheet "{table.sheet}"' if table.sheet else table.path
        self._context.summary.begin(source, table.format, details, text_flag)

    def clips(self) -> Iterator[Clip]:
        context, columns = self._context, self._columns
        context.used_flags.add("--columns")
        rows = self._table.rows()
        first_rows = list(itertools.islice(rows, SAMPLE_ROWS))
        columns.sample = [row for row in first_rows if not row.fault]
        if not self._is_embedded:
            self._finder.choose_lookup(columns.values(self._roles["audio"]))
        sample = []
        for row in columns.sample:
            with suppress(ValueError):
                sample.append((row, self._audio(row)))
        times = _Times(columns, sample)
        self._describe(times)

        # Inside a folder en_us, the rows may call their language English.
        wanted = "" if context.is_in_language_folder(self._table.path) else context.language
        for row in itertools.chain(first_rows, rows):
            if language := self._cell(row, "language"):
                context.used_flags.add("--language")
                context.summary.mention("languages (--language chooses)", language)
                if wanted and not matches_language(language, wanted):
                    context.summary.skip(row.place, f"the language is not {wanted}")
                    continue
            try:
                if row.fault:
                    raise ValueError(row.fault)
                clip = self._clip(row, times)
            except (ValueError, AsrkitError) as error:
                context.report("unreadable line", row.place, str(error))
                continue
            if clip.audio.path.endswith(COPY_ENDING):
                context.summary.mention(_COPIED, self._table.path.name)
            yield clip


def read_table(table: Table, context: ImportContext) -> Iterator[Clip]:
    """Return a table's clips. Raise at once if its audio and text columns cannot be told."""
    return _TableReader(table, context).clips()
