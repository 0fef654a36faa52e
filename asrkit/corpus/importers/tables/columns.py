"""Choosing each column's role from --columns, from its name and from its values, or refusing to."""

from __future__ import annotations

import itertools
import os
import statistics
from collections.abc import Callable, Sequence
from typing import NoReturn

from rapidfuzz import fuzz

from asrkit.core.errors import suggestion
from asrkit.corpus.importers.clips import channel_named, seconds
from asrkit.corpus.importers.files import has_audio_ending
from asrkit.corpus.importers.hints import ROLES, AmbiguousError, Hints, NotAListingError
from asrkit.corpus.importers.paths import AudioFinder
from asrkit.corpus.importers.tables.names import Meaning, meaning_of, plain_name, role_of
from asrkit.corpus.importers.tables.table import EmbeddedAudio, Row, Table

_SIMILAR = 65
"""Of 100: two columns that agree so far are one text, as printed and as normalised."""


def _parses(parse: Callable[[str], object], value: str) -> bool:
    try:
        parse(value)
    except ValueError:
        return False
    return True


def is_time(value: str) -> bool:
    return _parses(seconds, value)


def _is_text_file(value: str) -> bool:
    return value.lower().endswith((".txt", ".lab"))


def _stem(value: str) -> str:
    value = value.replace("\\", "/")
    return os.path.splitext(value)[0] if has_audio_ending(value) else value


def _meaning(column: str) -> Meaning:
    return meaning_of(column) or Meaning("")


class Columns:
    """The roles of a table's columns, chosen on a sample of its rows.

    A role may have several columns. A row then takes its value from the first that is not empty.
    """

    def __init__(self, table: Table, sample: Sequence[Row], hints: Hints, finder: AudioFinder | None) -> None:
        """Without a `finder`, the table belongs to one recording and names no audio."""
        self._table = table
        self._sample = sample
        self.roles = {role: self._named_by_flag(column) for role, column in hints.columns.items()}
        self.given = set(self.roles)
        """The roles that --columns gave."""
        self.text_is_guessed = False
        if finder and "audio" not in self.roles:
            self.roles["audio"] = self._audio_columns(finder)
        if "text" not in self.roles and table.has_names:
            self.roles["text"] = self._named_text_columns()
        elif "text" not in self.roles:
            self.roles["text"] = self._unnamed_text_columns()
        self._settle_onset_and_offset()
        for role in ROLES:
            if role not in self.roles:
                self.roles[role] = self._other_columns(role)
        self.text_is_in_files = self.mostly(self.roles["text"][0], _is_text_file)

    def forget_sample(self) -> None:
        """Free the rows, which may hold audio, while a corpus's other tables are opened."""
        self._sample = ()

    def values(self, column: str) -> list[str]:
        """Return a column's values in the sample, without the empty ones."""
        return [row.text(column) for row in self._sample if row.text(column)]

    def mostly(self, column: str, test: Callable[[str], bool]) -> bool:
        values = self.values(column)
        return 2 * sum(map(test, values)) > len(values)

    def free(self) -> list[str]:
        """Return the columns that have no role."""
        taken = {column for columns in self.roles.values() for column in columns}
        return [column for column in self._table.columns if column not in taken]

    def refuse(self, cause: str, columns: Sequence[str], flag: str) -> NoReturn:
        """Raise with a value of each column in question, and with what --columns could say."""
        shown = []
        for column in columns[:12]:
            value = " ".join(next(iter(self.values(column)), "").split())
            shown.append(f'{self._table.label(column)} has "{value[:40]}"')
        raise AmbiguousError(
            f"{self._table.source}: {cause}: {', '.join(shown)}. Say it outright, such as: --columns {flag}"
        )

    def _named_by_flag(self, wanted: str) -> list[str]:
        if not wanted:
            return []
        columns = list(self._table.columns)
        if wanted in columns:
            return [wanted]
        if wanted.isdecimal() and 1 <= int(wanted) <= len(columns):
            return [columns[int(wanted) - 1]]
        for column in columns:
            if plain_name(column) == plain_name(wanted):
                return [column]
        known = ", ".join(columns) if self._table.has_names else f"no header, and {len(columns)} columns"
        raise AmbiguousError(
            f'{self._table.source}: there is no column "{wanted}".{suggestion(wanted, columns)} '
            f"It has {known}. Correct --columns."
        )

    def _by_name(self, role: str) -> list[str]:
        """Return the free columns whose names suggest a role, the likeliest first."""
        named = [column for column in self.free() if role_of(column) == role]
        return sorted(named, key=lambda column: (_meaning(column).is_vague, _meaning(column).rank))

    def _pairs(self, first: str, second: str) -> list[tuple[str, str]]:
        """Return two columns' values in the rows that have both."""
        pairs = [(row.text(first), row.text(second)) for row in self._sample]
        return [pair for pair in pairs if all(pair)]

    def _require_agreement(self, role: str, columns: list[str], agree: Callable[[str, str], bool]) -> None:
        for first, second in itertools.combinations(columns, 2):
            if self._pairs(first, second) and not agree(first, second):
                flag = f"{role}={self._table.flag_value(first)}"
                self.refuse(f"two columns could be the {role}", [first, second], flag)

    def _holds(self, column: str, kind: type | tuple[type, ...]) -> bool:
        return any(isinstance(row.values.get(column), kind) for row in self._sample)

    def _audio_columns(self, finder: AudioFinder) -> list[str]:
        embedded = [column for column in self.free() if self._holds(column, EmbeddedAudio)]
        if embedded:
            self._require_agreement("audio", embedded, lambda first, second: False)
            return embedded

        def exists(column: str) -> bool:
            return not self._holds(column, (list, dict)) and any(map(finder.exists, self.values(column)))

        named = self._by_name("audio")
        files = [column for column in self.free() if self.mostly(column, has_audio_ending)]
        others = [column for column in self.free() if role_of(column) in ("", "id")]
        # A counter or a speaker's number can be a file's name by chance.
        words = [column for column in others if not self.mostly(column, is_time) or role_of(column) == "id"]
        for candidates in (named, files, words, others):
            found = [column for column in candidates if exists(column)]
            if found and not self._table.has_names and candidates is not files:
                return found[:1]
            if found:
                found.sort(key=lambda column: -len(self.values(column)[0]))
                self._require_agreement("audio", found, self._name_the_same_files)
                return found
        if named or files:  # each row will say that its file is missing
            return (named or files)[:1]
        raise NotAListingError(
            f"{self._table.source}: no column of it names audio that is there. "
            "If one should, give it as: --columns audio=NAME"
        )

    def _name_the_same_files(self, longer: str, shorter: str) -> bool:
        pairs = self._pairs(longer, shorter)
        return all(f"/{_stem(path)}".endswith(f"/{_stem(tail)}") for path, tail in pairs)

    def _are_one_text(self, first: str, second: str) -> bool:
        ratios = [fuzz.ratio(one.casefold(), other.casefold()) for one, other in self._pairs(first, second)]
        return bool(ratios) and statistics.mean(ratios) >= _SIMILAR

    def _wordiest(self, columns: Sequence[str]) -> str:
        return max(columns, key=lambda column: sum(value.count(" ") + 0.5 for value in self.values(column)))

    def _named_text_columns(self) -> list[str]:
        named = self._by_name("text")
        in_files = [column for column in self.free() if self.mostly(column, _is_text_file)]
        if not named and len(in_files) == 1:
            return in_files
        if not named:
            unknown = [column for column in self.free() if not role_of(column)]
            self._refuse_text("no column's name says that it is the text", unknown)

        # "words" may be a count, or a list with times.
        filled = [column for column in named if self.values(column)] or named
        single = [column for column in filled if not self._holds(column, (list, dict))] or filled
        worded = [column for column in single if not self.mostly(column, is_time)] or single
        certain = [column for column in worded if not _meaning(column).is_vague]
        if certain:
            self._require_agreement("text", certain, self._are_one_text)
            return certain

        self.text_is_guessed = True
        rivals = [column for column in self.free() if not role_of(column) or column in worded]
        if self._wordiest([worded[0], *rivals]) != worded[0]:
            self._refuse_text("more than one column could be the text", rivals)
        return worded[:1]

    def _unnamed_text_columns(self) -> list[str]:
        self.text_is_guessed = True
        candidates = [column for column in self.free() if self.values(column)]
        audio = self.roles["audio"][0]
        no_ids = [column for column in candidates if not self._name_the_same_files(audio, column)]
        candidates = no_ids or candidates
        no_labels = [column for column in candidates if not self._is_one_label(column)]
        candidates = no_labels or candidates
        if not candidates or not all(self._are_one_text(candidates[0], other) for other in candidates[1:]):
            self._refuse_text("the table has no header that says which column is the text", candidates)
        # LJSpeech spells its numbers out in the last.
        return sorted(candidates, key=lambda column: (self._count_digits(column), -candidates.index(column)))

    def _is_one_label(self, column: str) -> bool:
        """Return whether every row has the same word, such as a language or the only speaker."""
        values = self.values(column)
        return len(values) > 1 and len(set(values)) == 1 and " " not in values[0] and not is_time(values[0])

    def _count_digits(self, column: str) -> int:
        return sum(letter.isdigit() for value in self.values(column) for letter in value)

    def _refuse_text(self, cause: str, columns: Sequence[str]) -> NoReturn:
        if not columns:
            raise NotAListingError(
                f"{self._table.source}: it names audio, and has no column of text. "
                "If one is, give it as: --columns text=NAME"
            )
        text = self._wordiest(columns)
        flag = f"text={self._table.flag_value(text)}"
        others = [column for column in columns if column != text]
        if len(others) == 1 and not self._table.has_names:
            flag += f" or --columns {flag},speaker={self._table.flag_value(others[0])}"
        self.refuse(cause, columns, flag)

    def _settle_onset_and_offset(self) -> None:
        """An offset is where a segment starts, except beside an onset."""
        starts = self._by_name("start")
        onsets = [column for column in starts if "onset" in plain_name(column)]
        offsets = [column for column in starts if "offset" in plain_name(column)]
        if onsets and offsets and not self._by_name("end"):
            self.roles.setdefault("end", offsets)

    def _other_columns(self, role: str) -> list[str]:
        named = self._by_name(role)
        if role == "channel":  # not YouTube's
            return [column for column in named if self._may_be_channel(column)]
        if role not in ("start", "end", "duration"):
            return named
        certain = [column for column in named if not _meaning(column).is_vague]
        times = certain or [column for column in named if self.mostly(column, is_time)]
        self._require_agreement(role, times, self._are_one_time)
        return times

    def _may_be_channel(self, column: str) -> bool:
        values = self.values(column)
        return not values or any(_parses(channel_named, value) for value in values)

    def _are_one_time(self, first: str, second: str) -> bool:
        units = {_meaning(first).unit or "s", _meaning(second).unit or "s"}
        return len(units) == 2 or all(one == other for one, other in self._pairs(first, second))
