"""The lines of a lexicon. What its columns are is decided once, from the whole file."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_lines
from asrkit.lang.bad_lines import BadLines

FORM = "Write each entry as: WORD PHONE PHONE ..."
_FILES_IN_FOLDERS = ("lexicon.txt", "lexiconp.txt", "lexiconp_silprob.txt", "*.dict", "*.dic", "*lexicon*")
_TRAILING_COMMENT = re.compile(r"\s#(\s.*)?$")
_FRACTION = re.compile(r"\d*[.,]\d+([eE][-+]?\d+)?|\d+[eE][-+]\d+|\d+\.")
_TAB = re.compile(r"\s*\t\s*")
_SPACES = re.compile(r"\s{2,}")
_SILENCE_COLUMNS = 4
"""Kaldi and the Montreal Forced Aligner may follow a word's probability with three numbers for silence."""
_NEARLY_ALL = 0.9
_HEADINGS = re.compile(
    r"(words?|graphemes?|orthography)\s(.*\s)?(phones|phonemes|pron\w*|ipa)", re.IGNORECASE
)
_log = logging.getLogger(__name__)


class LexiconEntry(NamedTuple):
    number: int
    """Its line."""
    word: str
    """As written. It may be a phrase."""
    phones: list[str]


def refuse_folder(path: Path) -> None:
    """Raise an error that names the lexicon inside, if `path` is a folder such as Kaldi's dict/."""
    if not path.is_dir():
        return
    for pattern in _FILES_IN_FOLDERS:
        for inside in sorted(path.glob(pattern)):
            if inside.is_file():
                raise AsrkitError(f"{path} is a folder. Give the lexicon that is in it: {inside}")
    raise AsrkitError(f"{path} is a folder, with no lexicon.txt. Give the lexicon's file. {FORM}")


def _is_number(field: str) -> bool:
    return field.isdecimal() or _is_fraction(field)


def _is_fraction(field: str) -> bool:
    return _FRACTION.fullmatch(field) is not None


def _entry_lines(path: Path, bad: BadLines) -> list[tuple[int, str]]:
    """Return the lines that are neither blank, comments nor headings."""
    lines = []
    for number, line in read_lines(path, bad.add):
        fields = line.split()
        if fields and not fields[0].startswith(";;;") and fields[0].strip("#"):
            lines.append((number, _TRAILING_COMMENT.sub("", line.strip()).rstrip()))
    if lines and _HEADINGS.fullmatch(lines[0][1]):
        number, _ = lines.pop(0)
        _log.info(f"    {path.name}: line {number} is taken for the columns' headings")
    return lines


def _word_separator(lines: Sequence[str]) -> re.Pattern[str] | None:
    """Return what sets words off from their phones, if that is more than one space in most lines."""
    for separator in (_TAB, _SPACES):
        words = [separator.split(line)[0] for line in lines if separator.search(line)]
        single_words = sum(len(word.split()) == 1 for word in words)
        if 2 * len(words) > len(lines) and 3 * single_words >= len(words):
            return separator
    return None


def _phone_column(rows: Sequence[list[str]]) -> tuple[int, int] | None:
    """Return the column of the phones and the number of columns, in a table that holds other things too.

    That is one with the same columns in nearly all rows, of which only one holds several symbols.
    """
    width, num_rows = Counter(map(len, rows)).most_common(1)[0]
    if width < 3 or num_rows < _NEARLY_ALL * len(rows):
        return None
    full_rows = [row for row in rows if len(row) == width]
    spaced = [column for column in range(1, width) if any(len(row[column].split()) > 1 for row in full_rows)]
    return (spaced[0], width) if len(spaced) == 1 else None


def _split_words(
    path: Path, lines: Sequence[tuple[int, str]], separator: re.Pattern[str] | None
) -> list[LexiconEntry]:
    """Return each line's word, and as its phones all that may be phones."""
    rows = []
    for _, line in lines:
        rows.append(separator.split(line) if separator and separator.search(line) else line.split())

    table = _phone_column(rows) if separator is _TAB else None
    if table:
        column, width = table
        _log.info(f"    {path.name}: the phones are in column {column + 1} of {width}; the rest is not used")
        rows = [[row[0], row[column]] if len(row) == width else row for row in rows]
    return [LexiconEntry(number, row[0], " ".join(row[1:]).split()) for (number, _), row in zip(lines, rows)]


def _count_number_columns(entries: Sequence[LexiconEntry]) -> int:
    """Return how many columns of numbers stand between the words and their phones.

    Phones can be digits too, as in SAMPA, so whole numbers are a column only if nearly all lines have them.
    """
    rows = [entry.phones for entry in entries]
    phones_are_numbers = 2 * sum(row[-1].isdecimal() for row in rows if row) > len(rows)
    has_fractions = []
    for column in range(_SILENCE_COLUMNS):
        numbers = [row[column] for row in rows if len(row) > column + 1 and _is_number(row[column])]
        fractions = any(map(_is_fraction, numbers))
        if fractions:
            phones = {phone for row in rows for phone in row[column + 1 :] if phone.isdecimal()}
            surely_numbers = sum(number not in phones for number in numbers)
            is_column = len(numbers) >= _NEARLY_ALL * len(rows) or 2 * surely_numbers > len(rows)
        else:
            is_column = len(numbers) >= _NEARLY_ALL * len(rows) and not phones_are_numbers
        if not is_column:
            break
        has_fractions.append(fractions)

    count = len(has_fractions)
    while 1 < count < _SILENCE_COLUMNS and not has_fractions[count - 1]:
        count -= 1
    return count


def _without_numbers(path: Path, entries: Sequence[LexiconEntry]) -> list[LexiconEntry]:
    """Return the entries without the probabilities that follow their words."""
    columns = _count_number_columns(entries)
    # Some files weigh only a few of their words. There a 1 is a weight, unless it is also used as a phone.
    has_weights = any(entry.phones and _is_fraction(entry.phones[0]) for entry in entries)
    weights = {"0", "1"} if has_weights and columns == 0 else set()
    for entry in entries:
        weights.difference_update(entry.phones[_count_leading_numbers(entry.phones) :])
        weights.difference_update(entry.phones[-1:])

    result = []
    num_weighted = 0
    for entry in entries:
        leading = entry.phones[: _count_leading_numbers(entry.phones)]
        count = min(columns, len(leading))
        while count < len(leading) and (_is_fraction(leading[count]) or leading[count] in weights):
            count += 1
        result.append(entry._replace(phones=entry.phones[count:]))
        num_weighted += count > 0
    if num_weighted:
        _log.info(
            f"    {path.name}: the numbers after {num_weighted:,} words are not phones, and are not used"
        )
    return result


def _count_leading_numbers(fields: Sequence[str]) -> int:
    count = 0
    while count < len(fields) and _is_number(fields[count]):
        count += 1
    return count


def _with_phrases_joined(entries: Sequence[LexiconEntry]) -> list[LexiconEntry]:
    """Return the entries with `ice cream AY S ...` as a phrase, in a file that has only spaces to go by.

    A word that has strayed among the phones never ends an entry, nor follows a phone. It also has an
    entry of its own, or is clearly longer than any phone.
    """
    words = {entry.word for entry in entries}
    last_phones = {entry.phones[-1] for entry in entries if entry.phones}
    phones = set(last_phones)
    for entry in entries:
        first_known = next((i for i, phone in enumerate(entry.phones) if phone in last_phones), 0)
        phones.update(entry.phones[first_known:])
    longest_phone = max(map(len, phones), default=0)
    times_used = Counter(symbol for entry in entries for symbol in entry.phones)

    def is_stray_word(symbol: str) -> bool:
        if symbol in phones or not symbol.isalpha():
            return False
        if symbol in words and len(symbol) > 2:
            return True
        return len(symbol) > max(3, longest_phone + 1) and times_used[symbol] < len(entries) / 2

    result = []
    for entry in entries:
        count = 0
        while count < len(entry.phones) and is_stray_word(entry.phones[count]):
            count += 1
        phrase = " ".join([entry.word, *entry.phones[:count]])
        result.append(LexiconEntry(entry.number, phrase, entry.phones[count:]))
    return result


def _refuse_symbol_table(path: Path, entries: Sequence[LexiconEntry]) -> None:
    if len(entries) > 1 and all(entry.phones == [str(index)] for index, entry in enumerate(entries)):
        raise AsrkitError(
            f"{path}: this is a table of symbols and their ids. Give the lexicon.txt beside it."
        )


def read_entries(path: Path, bad: BadLines) -> list[LexiconEntry]:
    """Return a lexicon's entries, some of which may lack phones. Lines that are not text go to `bad`."""
    refuse_folder(path)
    lines = _entry_lines(path, bad)
    if not lines:
        return []
    separator = _word_separator([line for _, line in lines])
    entries = _split_words(path, lines, separator)
    _refuse_symbol_table(path, entries)
    if separator is None:
        entries = _with_phrases_joined(entries)
    return _without_numbers(path, entries)
