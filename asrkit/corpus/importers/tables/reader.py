"""From the rows of any table to clips."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_text
from asrkit.corpus.importers.clips import LOUDEST, Audio, Clip, channel_named, custom_json, split_named
from asrkit.corpus.importers.hints import NotAListingError, is_language
from asrkit.corpus.importers.job import COPY_ENDING, ImportJob
from asrkit.corpus.importers.lines import require_access
from asrkit.corpus.importers.paths import AudioFinder, PathFinder
from asrkit.corpus.importers.readings import Reading
from asrkit.corpus.importers.tables.columns import Columns
from asrkit.corpus.importers.tables.table import EmbeddedAudio, Row, Table
from asrkit.corpus.importers.tables.times import SampledRow, Times

_SAMPLE_ROWS = 40
_NO_NAME = ("None", "null", "NULL", "nan", "NaN", "N/A", "n/a", "#N/A", "<NA>")
"""How programs write that a speaker or an id is unknown."""
_SINGLE_VALUED = ("audio", "text", "speaker", "id", "channel", "split")
_COPIED = (
    "copied, as only audio files in Parquet with Snappy, no compression or small pages are read in place"
)


class TableReader:
    """Decides how a table is read when it is made, so that a refusal comes before any work."""

    def __init__(self, table: Table, job: ImportJob, audio: Audio | None = None) -> None:
        """With `audio`, the table holds the segments of that one recording."""
        self.table = table
        self._job = job
        self._only_audio = audio
        self._finder = AudioFinder(table.path, job)
        self._text_finder = PathFinder(table.path)

        first_rows = list(itertools.islice(table.rows(), _SAMPLE_ROWS))
        sample = [row for row in (*first_rows, *table.unusual_rows) if not row.fault]
        if first_rows and not sample and not table.columns:
            raise NotAListingError(f"{first_rows[0].place}: {first_rows[0].fault}")
        columns = Columns(table, sample, job.hints, None if audio else self._finder)
        self._roles = columns.roles
        self._text_is_in_files = columns.text_is_in_files
        self._text_is_guessed = columns.text_is_guessed
        self._is_embedded = any(isinstance(self._cell(row, "audio"), EmbeddedAudio) for row in sample)
        if not self._is_embedded:
            self._finder.adapt_to(list(filter(None, (self._text(row, "audio") for row in sample))))
        self._times = Times(table, columns, list(self._sampled(sample)), job.hints.unit)
        columns.forget_sample()

    def _sampled(self, sample: list[Row]) -> Iterator[SampledRow]:
        for row in sample:
            try:
                yield SampledRow(row, self._audio(row), self._transcript(row))
            except ValueError:
                continue

    def _cell(self, row: Row, role: str) -> object:
        column = row.first_filled(self._roles[role])
        return row.values[column] if column else None

    def _text(self, row: Row, role: str) -> str:
        column = row.first_filled(self._roles[role])
        return row.text(column) if column else ""

    def _name(self, row: Row, role: str) -> str:
        name = self._text(row, role)
        return "" if name in _NO_NAME else name

    def _audio(self, row: Row) -> Audio:
        if self._only_audio:
            return self._only_audio
        cell = self._cell(row, "audio")
        if cell is None:
            raise ValueError("it names no audio file.")
        if isinstance(cell, EmbeddedAudio):
            return cell.audio
        return Audio(self._finder.locate(str(cell)))

    def _transcript(self, row: Row) -> str:
        text = self._text(row, "text")
        if not self._text_is_in_files or not text:
            return text
        path = self._text_finder.find(text)
        if path is None:
            raise ValueError(f"the file {text}, which should hold its text, does not exist.")
        require_access(Path(path))
        try:
            return read_text(Path(path))
        except AsrkitError as error:
            raise ValueError(str(error)) from None

    def _speaker(self, row: Row, audio: Audio) -> str:
        if self.table.speaker_pattern and not self._roles["speaker"]:
            match = re.match(self.table.speaker_pattern, os.path.basename(audio.path))
            return match[0] if match else ""
        return self._name(row, "speaker")

    def _subset(self, row: Row, audio: Audio, split_of_table: str, reading: Reading) -> str:
        """Return the name that gives the row its split, or "" if it has that of the table's file."""
        name = self._text(row, "split")
        if name and not split_named(name):
            reading.mention("names that are not train, dev or test, and are passed over", f'"{name}"')
        folder = self._job.split_folder(audio.path) if self._finder.by_name and not split_of_table else ""
        return next(filter(split_named, (name, self.table.sheet if split_of_table else "", folder)), "")

    def _custom(self, row: Row) -> str:
        """Return the cells that nothing else has taken."""
        taken = {row.first_filled(self._roles[role]) for role in _SINGLE_VALUED}
        for role in ("audio", "start", "end", "duration"):
            taken.update(self._roles[role])
        fields = {}
        for column, value in row.values.items():
            if column not in taken and not isinstance(value, bytes | EmbeddedAudio):
                fields[column] = value
        return custom_json(fields)

    def _clip(self, row: Row, split: str, reading: Reading) -> Clip:
        """Raise ValueError, with the cause, for a value that cannot be read."""
        for role in _SINGLE_VALUED:
            if isinstance(self._cell(row, role), list | dict):
                raise ValueError(f"{row.first_filled(self._roles[role])} must be a single value.")
        audio = self._audio(row)
        start, end = self._times.span(row, audio)
        channel = self._text(row, "channel")
        subset = self._subset(row, audio, split, reading)
        return Clip(
            audio=audio,
            text=self._transcript(row),
            place=row.place,
            id=self._name(row, "id"),
            speaker=self._speaker(row, audio),
            start=start,
            end=end,
            channel=channel_named(channel) if channel else LOUDEST,
            split=split_named(subset) or split,
            custom=self._custom(row),
            reading=reading.number,
            subset=subset,
            language=self._name(row, "language"),
        )

    def _labels(self, role: str) -> str:
        return ", or else ".join(map(self.table.label, self._roles[role]))

    def _details(self) -> dict[str, str]:
        details = {"audio": self._labels("audio"), "text": self._labels("text")}
        if self._only_audio:
            details["audio"] = "the file of the same name"
        elif self._is_embedded:
            details["audio"] += ", read where it lies"
        elif self._finder.by_name:
            details["audio"] += ", sought by that name in the corpus's folders"
        if self._text_is_in_files:
            details["text"] = f"in the files that {details['text']} names"
        details["times"] = self._times.describe()
        if self.table.speaker_pattern:
            details["speaker"] = "the start of the audio's name"
        for role in ("speaker", "id", "channel", "split", "language"):
            if self._roles[role]:
                details[role] = self._labels(role)

        used = {columns[0] for role, columns in self._roles.items() if columns and role != "language"}
        used.update(self._roles["audio"])
        rest = [self.table.label(column) for column in self.table.columns if column not in used]
        if rest:
            details["only kept, in custom"] = ", ".join(rest)
        times = [column for role in ("start", "end", "duration") for column in self._roles[role][:1]]
        unused = [self.table.label(column) for column in times if not self._times.uses(column)]
        if unused:
            details["not used"] = ", ".join(unused)
        return details

    def clips(self, split: str) -> Iterator[Clip]:
        job = self._job
        job.used_flags.add("--columns")
        text_flag = ""
        if "text" not in job.hints.columns:
            text_flag = f"--columns text={self.table.flag_value(self._roles['text'][0])}"
        reading = job.readings.add(
            self.table.source, self.table.form, self._details(), text_flag, self._text_is_guessed
        )
        # Within a folder en_us, the rows may call their language English.
        wanted = "" if job.is_in_language_folder(self.table.path) else job.hints.language
        for row in self.table.rows():
            if row.fault:
                job.report("unreadable line", row.place, row.fault)
                continue
            language = self._text(row, "language")
            if language:
                job.used_flags.add("--language")
                reading.mention("languages (--language chooses)", language)
            if language and wanted and not is_language(language, wanted):
                job.readings.pass_over(row.place, f"the language is not {wanted}")
                continue
            try:
                clip = self._clip(row, split, reading)
            except ValueError as error:
                job.report("unreadable line", row.place, str(error))
                continue
            if clip.audio.path.endswith(COPY_ENDING):
                reading.mention(_COPIED, self.table.path.name)
            yield clip
