"""Reading pronunciation lexicons, and telling their entries apart."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from asrkit.core.errors import AsrkitError, some
from asrkit.core.textfile import read_fields
from asrkit.lang.symbols import BLANK, EPSILON, is_disambiguation
from asrkit.lang.text.normalization import Normalizer

Spelling = tuple[str, ...]
Lexicon = dict[str, list[Spelling]]
"""Every word with its distinct pronunciations."""

_VARIANT = re.compile(r"(?<=.)\(\d+\)$")
_STRESSED = re.compile(r"(A[AEHOWXY]|E[HRY]|I[HXY]|O[WY]|U[HWX])[012]", re.IGNORECASE)
_PROBABILITY = re.compile(r"\d*[.,]\d+([eE]-?\d+)?|\d+[eE]-\d+")
_log = logging.getLogger(__name__)


def _entries(path: Path) -> Iterator[tuple[int, str, list[str]]]:
    rows = [
        (number, fields)
        for number, fields in read_fields(path)
        if not fields[0].startswith(";;;") and fields[0].strip("#")
    ]
    weighted = any(len(fields) > 2 and _PROBABILITY.fullmatch(fields[1]) for _, fields in rows)
    for number, (word, *phones) in rows:
        if "#" in phones:
            del phones[phones.index("#") :]
        while weighted and phones and (phones[0] in ("0", "1") or _PROBABILITY.fullmatch(phones[0])):
            del phones[0]
        if not phones:
            raise AsrkitError(
                f'{path}:{number}: "{word}" has no phones. Write each entry as: WORD PHONE PHONE ...'
            )
        yield number, word, phones


def read_lexicon(
    path: Path, normalizer: Normalizer, keep_stress: bool = True, inventory: Collection[str] | None = None
) -> Lexicon:
    """Read `WORD PHONE ...` lines, with CMUdict's comments and `WORD(2)`; probabilities are passed over.

    An entry that loses punctuation to `normalizer` counts only if the plain word has none of its own,
    so that "in." (inch) is no way to say "in". One that becomes several words cannot occur in
    normalised text, and is left out.
    """
    plain: Lexicon = {}
    stripped: Lexicon = {}
    unusable = []
    for number, written, phones in _entries(path):
        for phone in phones:
            if phone in (BLANK, EPSILON) or is_disambiguation(phone):
                raise AsrkitError(
                    f'{path}:{number}: "{written}" uses the reserved symbol {phone}. Rename that phone.'
                )
            if inventory is not None and phone not in inventory:
                raise AsrkitError(
                    f'{path}:{number}: "{written}" is spelt with the unknown token "{phone}". '
                    "Correct the entry, or add the token to the phone list."
                )
        written = _VARIANT.sub("", written)
        words = normalizer(written)
        if len(words) != 1:
            unusable.append(written)
            continue
        spelling = tuple(
            phone if keep_stress or not _STRESSED.fullmatch(phone) else phone[:-1] for phone in phones
        )
        known = (plain if words[0] == normalizer.recase(written) else stripped).setdefault(words[0], [])
        if spelling not in known:
            known.append(spelling)
    if not plain and not stripped:
        raise AsrkitError(f"{path}: the lexicon has no words. Write each entry as: WORD PHONE PHONE ...")
    if unusable:
        _log.info(f"{path.name}: left out entries that are not one word once normalised: {some(unusable, 3)}")
    return stripped | plain


def disambiguate(spellings: Sequence[Spelling]) -> list[int]:
    """Return the number of the symbol `#n` that ends each spelling, or 0 if it needs none.

    With them no spelling equals or begins another, which is what makes L∘G determinisable.

    >>> disambiguate([("T", "UW"), ("T", "UW"), ("T", "UW", "L"), ("T",)])
    [1, 2, 0, 1]
    """
    counts = Counter(spellings)
    prefixes = {spelling[:end] for spelling in counts for end in range(1, len(spelling))}
    used: Counter[Spelling] = Counter()
    numbers = []
    for spelling in spellings:
        used[spelling] += counts[spelling] > 1 or spelling in prefixes
        numbers.append(used[spelling])
    return numbers
