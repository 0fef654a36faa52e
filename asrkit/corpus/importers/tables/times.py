"""A table's times: their unit, and whether any were overlooked. Both are tested against the recordings."""

from __future__ import annotations

import functools
import itertools
import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import soundfile

from asrkit.corpus.importers.clips import WHOLE, Audio, seconds
from asrkit.corpus.importers.hints import UNITS
from asrkit.corpus.importers.lines import raise_if_machine_failure
from asrkit.corpus.importers.tables.columns import Columns, is_time
from asrkit.corpus.importers.tables.names import meaning_of
from asrkit.corpus.importers.tables.table import Row, Table

_TIME_ROLES = ("start", "end", "duration")
_SECONDS_PER_UNIT = {"s": 1.0, "ms": 0.001, "cs": 0.01, "min": 60.0}
_LIKELY_UNITS = ("s", "ms", "samples")
_OVERRUN = 0.5
"""Seconds that a segment may reach past its recording."""
_SAME_LENGTH = 0.1
"""Seconds by which rounding and codecs change a length."""
_SLOWEST = 1.0
_FASTEST = 30.0
"""Characters a second, over all of the sample. The next unit is 8 times off or more."""
_SLOWEST_IN_SECONDS = 0.05
"""Seconds are so much the likeliest that they are doubted only below this pace."""


class AudioHeader(NamedTuple):
    sampling_rate: int
    duration: float
    """Seconds."""


@functools.lru_cache(maxsize=256)
def _cached_header(audio: Audio, _version: tuple[int, int]) -> AudioHeader | None:
    try:
        with audio.open() as stream:
            info = soundfile.info(stream)
    except (OSError, soundfile.SoundFileError) as error:
        raise_if_machine_failure(error)
        return None
    return AudioHeader(info.samplerate, info.duration)


def audio_header(audio: Audio) -> AudioHeader | None:
    """Return None if the file is missing, or must be decoded to be known."""
    if not os.path.isfile(audio.path):
        return None
    status = os.stat(audio.path)
    return _cached_header(audio, (status.st_size, status.st_mtime_ns))


class SampledRow(NamedTuple):
    row: Row
    audio: Audio
    text: str


class _Span(NamedTuple):
    start: float
    end: float


def _fits(spans: Sequence[tuple[SampledRow, _Span]], slowest: float, share: float) -> bool:
    """Return whether a share of the spans lie within their recordings, and their text has the pace of speech."""
    inside = 0
    duration = 0.0
    characters = 0
    for sampled, (start, end) in spans:
        header = audio_header(sampled.audio)
        if end == WHOLE and header:
            end = header.duration
        if 0 <= start < end and (header is None or end <= header.duration + _OVERRUN):
            inside += 1
            duration += end - start
            characters += len(sampled.text)
    return inside > 0 and inside >= share * len(spans) and slowest <= characters / duration <= _FASTEST


class Times:
    def __init__(self, table: Table, columns: Columns, sample: Sequence[SampledRow], unit: str) -> None:
        """`unit` is the one that --columns gave, if any."""
        self._table = table
        self._columns = columns
        self._start = columns.roles["start"]
        self._end = columns.roles["end"]
        self._duration = columns.roles["duration"]
        self._given_unit = unit
        self._are_cut_already = self._describe_a_source(sample)
        if self._are_cut_already:
            self._start = []
            self._end = []
        else:
            self._refuse_overlooked_times(sample)
        self._refuse_frames()
        self._unit = unit or self._unit_that_fits(sample)
        """Of the columns whose names give none."""

    def _describe_a_source(self, sample: Sequence[SampledRow]) -> bool:
        """Return whether the times say where each file was cut from a longer one, as in GigaSpeech and MLS.

        Each span is then as long as its whole file, though it begins later than that does.
        """
        if not self._start or self._columns.given & set(_TIME_ROLES):
            return False
        if any(self._unit_of(column, "") == "frames" for column in self._used_columns()):
            return False
        for unit in _LIKELY_UNITS:
            whole_files = 0
            begins_late = False
            for sampled, (start, end) in self._spans(sample, unit):
                header = audio_header(sampled.audio)
                if header and abs(end - start - header.duration) < _SAME_LENGTH:
                    whole_files += 1
                    begins_late |= start > _OVERRUN
            if begins_late and whole_files >= 0.8 * len(sample):
                return True
        return False

    def _used_columns(self) -> list[str]:
        """Without a start or an end, a duration only describes its file, and is often rounded."""
        if self._end and self._start:
            return [*self._start, *self._end]
        if self._start or self._end:
            return [*self._start, *self._end, *self._duration]
        return []

    def uses(self, column: str) -> bool:
        return column in self._used_columns()

    def _unit_of(self, column: str, default: str) -> str:
        meaning = meaning_of(column)
        return self._given_unit or (meaning.unit if meaning else "") or default

    def _time(self, row: Row, columns: Sequence[str], audio: Audio, default_unit: str) -> float | None:
        """Return a row's value in seconds, or None if it has none. -1 stands for none in any unit."""
        column = row.first_filled(columns)
        if column is None:
            return None
        value = seconds(row.text(column))
        unit = self._unit_of(column, default_unit)
        if value == WHOLE and columns is not self._start:
            return None
        if ":" in row.text(column):
            return value
        if unit != "samples":
            return value * _SECONDS_PER_UNIT[unit]
        header = audio_header(audio)
        if header:
            return value / header.sampling_rate
        if os.path.isfile(audio.path):
            raise ValueError(f"its times are in samples, and {audio} gives no sampling rate. Give seconds.")
        return None

    def _span(self, row: Row, audio: Audio, unit: str) -> _Span:
        if not self._start and not self._end:
            return _Span(0.0, WHOLE)
        start = self._time(row, self._start, audio, unit)
        end = self._time(row, self._end, audio, unit)
        if start is not None and end is not None:
            return _Span(start, end)
        duration = self._time(row, self._duration, audio, unit)
        if self._start and self._end and duration is None:
            self._require_both_or_neither(row)
        if end is not None:
            return _Span(max(0.0, end - duration) if duration else 0.0, end)
        if duration is None or duration < 0:
            return _Span(start or 0.0, WHOLE)
        if start is not None:
            return _Span(start, start + duration)
        header = audio_header(audio)  # NeMo writes no offset of 0
        is_first_part = header is not None and duration < header.duration - _OVERRUN
        return _Span(0.0, duration if is_first_part else WHOLE)

    def _require_both_or_neither(self, row: Row) -> None:
        has_start = row.first_filled(self._start) is not None
        has_end = row.first_filled(self._end) is not None
        if has_end and not has_start:
            raise ValueError("the row has an end and no start. Give both, or neither for the whole file.")
        if has_start and not has_end:
            raise ValueError("the row has a start and no end. Give both; -1 is the end of the file.")

    def span(self, row: Row, audio: Audio) -> tuple[float, float]:
        """Return a row's start and end in seconds. Raise ValueError, with the cause, if they cannot be read."""
        return self._span(row, audio, self._unit)

    def describe(self) -> str:
        """Return which columns give the times, and in which units."""
        if self._are_cut_already:
            return "none: each span is as long as its file, so it says where that was cut from"
        parts = []
        for role in _TIME_ROLES:
            for column in self._columns.roles[role]:
                if self.uses(column):
                    unit = UNITS[self._unit_of(column, self._unit)]
                    parts.append(f"{role} {self._table.label(column)} in {unit}")
        return ", ".join(parts) or "none, so each row is a whole file"

    def _spans(self, sample: Sequence[SampledRow], unit: str) -> list[tuple[SampledRow, _Span]]:
        spans = []
        for sampled in sample:
            try:
                span = self._span(sampled.row, sampled.audio, unit)
            except ValueError:
                continue
            if span != (0, WHOLE):
                spans.append((sampled, span))
        return spans

    def _durations_confirm(self, spans: Sequence[tuple[SampledRow, _Span]]) -> bool:
        """Return whether a column of durations in seconds agrees with the spans, as SpeechBrain's does."""
        agreeing = 0
        for sampled, (start, end) in spans:
            column = sampled.row.first_filled(self._duration)
            if column and is_time(sampled.row.text(column)):
                duration = self._time(sampled.row, [column], sampled.audio, "s")
                agreeing += duration is not None and abs(end - start - duration) < _SAME_LENGTH
        return 2 * agreeing > len(spans)

    def _unit_that_fits(self, sample: Sequence[SampledRow]) -> str:
        """Return the one unit in which the rows make sense. If none does, return seconds: the rows will say why."""
        unstated = [column for column in self._used_columns() if not self._unit_of(column, "")]
        if not unstated:
            return "s"
        spans = {unit: self._spans(sample, unit) for unit in _LIKELY_UNITS}
        if self._start and self._end and self._duration:
            confirmed = [unit for unit in _LIKELY_UNITS if self._durations_confirm(spans[unit])]
            if len(confirmed) == 1:
                return confirmed[0]
        if _fits(spans["s"], _SLOWEST_IN_SECONDS, share=0.5):
            return "s"
        fitting = [unit for unit in _LIKELY_UNITS[1:] if _fits(spans[unit], _SLOWEST, share=0.5)]
        if len(fitting) > 1:
            self._columns.refuse("the times could be in milliseconds or in samples", unstated, "unit=ms")
        return fitting[0] if fitting else "s"

    def _refuse_frames(self) -> None:
        in_frames = [column for column in self._used_columns() if self._unit_of(column, "") == "frames"]
        if in_frames:
            cause = "frames may be samples, or steps of 10 ms"
            self._columns.refuse(cause, in_frames, "unit=samples or --columns unit=cs")

    def _refuse_overlooked_times(self, sample: Sequence[SampledRow]) -> None:
        """Raise if a start or an end is lacking, and columns without a role could be it."""
        is_complete = sum(map(bool, (self._start, self._end, self._duration))) >= 2
        is_declined = any(
            role in self._columns.given and not self._columns.roles[role] for role in _TIME_ROLES
        )
        if is_complete or is_declined:
            return
        numeric = [column for column in self._columns.free() if self._columns.mostly(column, is_time)]
        named = [*self._start, *self._end, *self._duration]
        shares_audio = self._shares_audio(sample)
        pairs = self._possible_spans(sample, numeric)
        if shares_audio and self._start and not numeric:
            cause = "several rows have one recording, and no column says where each ends"
            self._columns.refuse(cause, named, "end=NAME")
        if not (pairs or (numeric and (shares_audio or self._start or self._end))):
            return
        if pairs:
            first, second, role = pairs[0]
            flag = f"start={self._table.flag_value(first)},{role}={self._table.flag_value(second)}"
        else:
            flag = "start=NAME,end=NAME"
        lacking = "end" if self._start else "start"
        flag += f" or, if they are no times, --columns {lacking}=none"
        self._columns.refuse("these columns could be the rows' times", [*named, *numeric], flag)

    def _shares_audio(self, sample: Sequence[SampledRow]) -> bool:
        """Return whether many rows give different texts for one channel of one recording."""
        channels = self._columns.roles["channel"]
        rows = {(each.audio, each.row.text(channels[0]) if channels else "", each.text) for each in sample}
        counts = Counter((audio, channel) for audio, channel, _ in rows)
        return 4 * sum(count for count in counts.values() if count > 1) > len(sample)

    def _possible_spans(self, sample: Sequence[SampledRow], numeric: list[str]) -> list[tuple[str, str, str]]:
        """Return each two columns that fit every row as its start and as its end or duration, with that role."""
        numeric = [column for column in numeric if not self._is_small_count(column)][:20]
        starts = self._start[:1] or numeric
        seconds_by_role = {"end": self._end[:1] or numeric, "duration": self._duration[:1] or numeric}
        pairs = []
        for role, candidates in seconds_by_role.items():
            for first, second in itertools.product(starts, candidates):
                if first != second and self._is_span(sample, first, second, role):
                    pairs.append((first, second, role))
        return pairs

    def _is_small_count(self, column: str) -> bool:
        """Return whether a column could be votes, an age or a speaker's number."""
        return all(value.isdecimal() and len(value) < 3 for value in self._columns.values(column))

    def _is_span(self, sample: Sequence[SampledRow], first: str, second: str, role: str) -> bool:
        numbers = []
        for sampled in sample:
            texts = (sampled.row.text(first), sampled.row.text(second))
            header = audio_header(sampled.audio) if all(map(is_time, texts)) else None
            if header:
                start, end = map(seconds, texts)
                numbers.append((sampled, header, start, start + end if role == "duration" else end))

        for unit in _LIKELY_UNITS:
            spans = []
            is_partial = False
            for sampled, header, start, end in numbers:
                scale = _SECONDS_PER_UNIT.get(unit, 1 / header.sampling_rate)
                spans.append((sampled, _Span(start * scale, end * scale)))
                is_partial |= (end - start) * scale < header.duration - _OVERRUN
            if is_partial and _fits(spans, _SLOWEST, share=1.0):
                return True
        return False
