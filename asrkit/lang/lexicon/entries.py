"""Reading users' pronunciation lexicons.

Lexicons come with tabs or spaces, probabilities, extra columns and phrases. The meaning of the columns is decided
once, from the whole file. The entries are then checked, and their words are normalised.
"""

from __future__ import annotations

import functools
import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from asrkit.core.errors import AsrkitError, some
from asrkit.core.textfile import read_lines
from asrkit.lang.bad_lines import BadLines
from asrkit.lang.symbols import BLANK, EPSILON, SILENCE, SPOKEN_NOISE, is_disambiguation
from asrkit.lang.text.normalization import Normalizer

_FORM = "Write each entry as: WORD PHONE PHONE ..."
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

Spelling = tuple[str, ...]
"""A word's tokens: its phones, characters or BPE pieces."""
Lexicon = dict[str, list[Spelling]]
"""Each word's distinct spellings."""

_VARIANT = re.compile(r"(?<=.)\(\d+\)$")
_STRESSED = re.compile(r"(A[AEHOWXY]|E[HRY]|I[HXY]|O[WY]|U[HWX])[012]", re.IGNORECASE)
_ENTRIES_PER_PHONE = 20
"""In a lexicon with this many entries for each phone, a phone that only one of them has is suspect."""

_log = logging.getLogger(__name__)


class LexiconEntry(NamedTuple):
    number: int
    """The line number."""
    word: str
    """As written. It may be a phrase."""
    phones: list[str]


def _refuse_folder(path: Path) -> None:
    """Raise an error that names the lexicon inside, if `path` is a folder such as Kaldi's dict/."""
    if not path.is_dir():
        return
    for pattern in _FILES_IN_FOLDERS:
        for inside in sorted(path.glob(pattern)):
            if inside.is_file():
                raise AsrkitError(f"{path} is a folder. Give the lexicon that is in it: {inside}")
    raise AsrkitError(f"{path} is a folder, with no lexicon.txt. Give the lexicon's file. {_FORM}")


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
    """Return the pattern between a word and its phones, if most lines have a tab or several spaces there."""
    for separator in (_TAB, _SPACES):
        words = [separator.split(line)[0] for line in lines if separator.search(line)]
        single_words = sum(len(word.split()) == 1 for word in words)
        if 2 * len(words) > len(lines) and 3 * single_words >= len(words):
            return separator
    return None


def _phone_column(rows: Sequence[list[str]]) -> tuple[int, int] | None:
    """Return the column of the phones and the number of columns, if the rows are a table with extra columns.

    In such a table nearly all rows have the same number of columns, and only one column has several symbols.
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
    """Return each line's word. The rest of the line becomes its phones, probabilities included."""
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


def _drop_probabilities(path: Path, entries: Sequence[LexiconEntry]) -> list[LexiconEntry]:
    """Return the entries without the probabilities that follow their words."""
    columns = _count_number_columns(entries)
    # Some files give weights to only a few words. There a 0 or 1 is a weight, unless it is also used as a phone.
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


def _join_phrases(entries: Sequence[LexiconEntry]) -> list[LexiconEntry]:
    """Return the entries with `ice cream AY S ...` read as a phrase, in a file whose only separator is a space.

    A symbol after the first is taken for a word if it never ends an entry or follows a phone, and it either has an
    entry of its own or is clearly longer than any phone.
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


def _read_entries(path: Path, bad: BadLines) -> list[LexiconEntry]:
    """Return a lexicon's entries, some of which may lack phones. Undecodable lines are added to `bad`."""
    _refuse_folder(path)
    lines = _entry_lines(path, bad)
    if not lines:
        return []
    separator = _word_separator([line for _, line in lines])
    entries = _split_words(path, lines, separator)
    _refuse_symbol_table(path, entries)
    if separator is None:
        entries = _join_phrases(entries)
    return _drop_probabilities(path, entries)


def _fault(entry: LexiconEntry, inventory: Collection[str] | None) -> str | None:
    """Return why an entry cannot be used and how to correct it, or None if it can."""
    if not entry.phones:
        return f'"{entry.word}" has no phones. {_FORM}'
    for phone in entry.phones:
        if phone in (BLANK, EPSILON) or is_disambiguation(phone):
            return f'"{entry.word}" uses the reserved symbol {phone}. Rename that phone.'
        if inventory is not None and phone not in inventory:
            return (
                f'"{entry.word}" is spelt with the unknown token "{phone}". '
                "Correct the entry, or add the token to the phone list."
            )
    return None


def _usable_entries(path: Path, inventory: Collection[str] | None, bare_words: bool) -> list[LexiconEntry]:
    bad = BadLines(path)
    entries = []
    num_bare = 0
    for entry in _read_entries(path, bad):
        if bare_words and not entry.phones and len(entry.word.split()) == 1:
            num_bare += 1
            continue
        fault = _fault(entry, inventory)
        if fault:
            bad.add(entry.number, fault)
        else:
            entries.append(entry)
    bad.report(good=len(entries) + num_bare)
    return entries


@functools.cache
def _strip_stress(phone: str) -> str:
    return phone[:-1] if _STRESSED.fullmatch(phone) else phone


def _name_entries(entries: Sequence[LexiconEntry]) -> str:
    return some(f'"{entry.word}" (line {entry.number})' for entry in entries)


def _warn_of_lone_phones(path: Path, entries: Sequence[LexiconEntry]) -> None:
    """Warn of phones that only one entry has. They are usually typing errors or come from a stray column."""
    counts = Counter(phone for entry in entries for phone in set(map(_strip_stress, entry.phones)))
    if len(entries) < _ENTRIES_PER_PHONE * len(counts):
        return
    lone = []
    for entry in entries:
        for phone in dict.fromkeys(entry.phones):
            if counts[_strip_stress(phone)] == 1 and phone.upper() not in (SILENCE, SPOKEN_NOISE, "NSN"):
                lone.append(f'"{phone}" (line {entry.number})')
    if lone:
        _log.warning(f"{path}: {len(lone):,} phone(s) are in only one entry: {some(lone)}. Are they phones?")


def read_lexicon(
    path: Path,
    normalizer: Normalizer,
    keep_stress: bool = True,
    inventory: Collection[str] | None = None,
    bare_words: bool = False,
) -> Lexicon:
    """Return the lexicon in a file of `WORD PHONE ...` lines, and report the entries that are left out.

    CMUdict's comments and `WORD(2)` are understood, and probabilities are ignored. An entry whose punctuation
    `normalizer` removes is used only if the plain word has no entry, so that "in." (inch) is not a pronunciation
    of "in". An entry that normalises to several words is left out. With `bare_words`, a word without phones is
    skipped silently.
    """
    entries = _usable_entries(path, inventory, bare_words)
    if bare_words and not entries:
        return {}
    plain: dict[str, list[LexiconEntry]] = {}
    punctuated: dict[str, list[LexiconEntry]] = {}
    not_one_word = []
    for entry in entries:
        written = _VARIANT.sub("", entry.word)
        words = normalizer(written)
        if len(words) != 1:
            not_one_word.append(entry)
        elif words[0] == normalizer.recase(written):
            plain.setdefault(words[0], []).append(entry)
        else:
            punctuated.setdefault(words[0], []).append(entry)

    if not plain and not punctuated:
        cause = f" These entries are not one word: {_name_entries(not_one_word)}." if not_one_word else ""
        raise AsrkitError(f"{path}: the lexicon has no words.{cause} {_FORM}")
    if not_one_word:
        _log.warning(
            f"{path}: {len(not_one_word):,} of {len(entries):,} entries are not one word once normalised, "
            f"and are left out: {_name_entries(not_one_word)}"
        )
    shadowed = [entry for word in punctuated if word in plain for entry in punctuated[word]]
    if shadowed:
        _log.info(
            f"    {path.name}: {len(shadowed):,} entries are left out, as they normalise to a word that has "
            f"an entry of its own: {_name_entries(shadowed)}"
        )
    _warn_of_lone_phones(path, entries)

    lexicon: Lexicon = {}
    for word, variants in (punctuated | plain).items():
        spellings = [entry.phones if keep_stress else map(_strip_stress, entry.phones) for entry in variants]
        lexicon[word] = list(dict.fromkeys(map(tuple, spellings)))
    return lexicon


def disambiguate(spellings: Sequence[Spelling]) -> list[int]:
    """Return the n of the disambiguation symbol `#n` that each spelling needs, or 0 if it needs none.

    With these symbols no spelling equals another or is its prefix, which makes L∘G determinisable.

    >>> disambiguate([("T", "UW"), ("T", "UW"), ("T", "UW", "L"), ("T",)])
    [1, 2, 0, 1]
    """
    counts = Counter(spellings)
    prefixes = {spelling[:end] for spelling in counts for end in range(1, len(spelling))}
    last_number: Counter[Spelling] = Counter()
    numbers = []
    for spelling in spellings:
        if counts[spelling] > 1 or spelling in prefixes:
            last_number[spelling] += 1
        numbers.append(last_number[spelling])
    return numbers
