"""Pronunciation lexicons over normalised words, and telling their entries apart."""

from __future__ import annotations

import functools
import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from asrkit.core.errors import AsrkitError, some
from asrkit.lang.bad_lines import BadLines
from asrkit.lang.lexicon.reading import FORM, LexiconEntry, read_entries
from asrkit.lang.symbols import BLANK, EPSILON, SILENCE, SPOKEN_NOISE, is_disambiguation
from asrkit.lang.text.normalization import Normalizer

Spelling = tuple[str, ...]
Lexicon = dict[str, list[Spelling]]
"""Every word with its distinct pronunciations."""

_VARIANT = re.compile(r"(?<=.)\(\d+\)$")
_STRESSED = re.compile(r"(A[AEHOWXY]|E[HRY]|I[HXY]|O[WY]|U[HWX])[012]", re.IGNORECASE)
_ENTRIES_PER_PHONE = 20
"""In a lexicon with this many entries for each phone, a phone that only one of them has is suspect."""
_log = logging.getLogger(__name__)


def _fault(entry: LexiconEntry, inventory: Collection[str] | None) -> str | None:
    """Return why an entry cannot be used, with the way out."""
    if not entry.phones:
        return f'"{entry.word}" has no phones. {FORM}'
    for phone in entry.phones:
        if phone in (BLANK, EPSILON) or is_disambiguation(phone):
            return f'"{entry.word}" uses the reserved symbol {phone}. Rename that phone.'
        if inventory is not None and phone not in inventory:
            return (
                f'"{entry.word}" is spelt with the unknown token "{phone}". '
                "Correct the entry, or add the token to the phone list."
            )
    return None


def _sound_entries(path: Path, inventory: Collection[str] | None, bare_words: bool) -> list[LexiconEntry]:
    bad = BadLines(path)
    entries = []
    num_bare = 0
    for entry in read_entries(path, bad):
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
def _without_stress(phone: str) -> str:
    return phone[:-1] if _STRESSED.fullmatch(phone) else phone


def _named(entries: Sequence[LexiconEntry]) -> str:
    return some(f'"{entry.word}" (line {entry.number})' for entry in entries)


def _warn_of_lone_phones(path: Path, entries: Sequence[LexiconEntry]) -> None:
    """A typing error or a stray column makes a phone that no model could learn."""
    counts = Counter(phone for entry in entries for phone in set(map(_without_stress, entry.phones)))
    if len(entries) < _ENTRIES_PER_PHONE * len(counts):
        return
    lone = []
    for entry in entries:
        for phone in dict.fromkeys(entry.phones):
            if counts[_without_stress(phone)] == 1 and phone.upper() not in (SILENCE, SPOKEN_NOISE, "NSN"):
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
    """Return the lexicon of `WORD PHONE ...` lines, and name what is left out of it.

    CMUdict's comments and `WORD(2)` are understood, and probabilities are passed over. An entry that
    loses punctuation to `normalizer` counts only if the plain word has none of its own, so that "in."
    (inch) is no way to say "in". One that becomes several words cannot occur in normalised text. With
    `bare_words`, a word without phones is no fault, and is left to the caller.
    """
    entries = _sound_entries(path, inventory, bare_words)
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
        cause = f" These entries are not one word: {_named(not_one_word)}." if not_one_word else ""
        raise AsrkitError(f"{path}: the lexicon has no words.{cause} {FORM}")
    if not_one_word:
        _log.warning(
            f"{path}: {len(not_one_word):,} of {len(entries):,} entries are not one word once normalised, "
            f"and are left out: {_named(not_one_word)}"
        )
    outranked = [entry for word in punctuated if word in plain for entry in punctuated[word]]
    if outranked:
        _log.info(
            f"    {path.name}: {len(outranked):,} entries are left out, as they normalise to a word that has "
            f"its own: {_named(outranked)}"
        )
    _warn_of_lone_phones(path, entries)

    lexicon: Lexicon = {}
    for word, variants in (punctuated | plain).items():
        spellings = [
            entry.phones if keep_stress else map(_without_stress, entry.phones) for entry in variants
        ]
        lexicon[word] = list(dict.fromkeys(map(tuple, spellings)))
    return lexicon


def disambiguate(spellings: Sequence[Spelling]) -> list[int]:
    """Return the number of the symbol `#n` that ends each spelling, or 0 if it needs none.

    With them no spelling equals or begins another, which is what makes L∘G determinisable.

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
