"""What differs between writing systems."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence

_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese, Khmer
    "\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af]"  # kana, Han
)
_INVISIBLE = re.compile(
    "[\x00-\x08\x0e-\x1b\x7f-\x9f\xad\u200e\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]"
)
_INNER_CAPITAL = re.compile("[a-z][A-Z](?![a-z]{3})")
"""Not one that begins a part of a name, as in YouTube."""
_FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_OPENING = ("Ps", "Pi")
"""Unicode's categories of opening brackets and quotation marks."""


def is_unspaced(word: str) -> bool:
    """Return whether `word` begins in a script that puts no spaces between words."""
    return _UNSPACED.match(word) is not None


def is_transliteration(words: Sequence[str]) -> bool:
    """Return whether capitals are letters of their own, as in Buckwalter's Arabic or Harvard-Kyoto's Sanskrit.

    >>> is_transliteration("hrb mn AlHrb mE sA}l".split()), is_transliteration("My iPhone is in the car".split())
    (True, False)
    """
    mixed = [word for word in words if _INNER_CAPITAL.search(word)]
    return len(set(mixed)) >= 3 and len(mixed) > 0.2 * len(words)


def without_invisibles(text: str) -> str:
    """Return the text without soft hyphens, direction marks and the like.

    The joiners stay, since they change an Indic or Persian word.
    """
    return _INVISIBLE.sub("", text).replace("\N{ZERO WIDTH SPACE}", " ")


def characters_apart(text: str) -> str:
    """Return the text with spaces around each character of an unspaced script, with its combining marks.

    >>> characters_apart("我用ＰＣ工作").split()
    ['我', '用', 'PC', '工', '作']
    """
    parts = []
    after_unspaced = False
    for character in text.translate(_FULL_WIDTH_TO_ASCII):
        is_combining = unicodedata.category(character).startswith("M")
        if not is_combining:
            if after_unspaced or is_unspaced(character):
                parts.append(" ")
            after_unspaced = is_unspaced(character)
        parts.append(character)
    return "".join(parts)


def character_cuts(field: str) -> Iterator[int]:
    """Yield where to cut a run of text so that each unspaced character stands with its own punctuation.

    >>> list(character_cuts("好，「我」用PC。"))
    [2, 5, 6]
    """
    previous_letter = ""
    for index, character in enumerate(field):
        if not character.isalnum():
            continue
        if previous_letter and (is_unspaced(previous_letter) or is_unspaced(character)):
            cut = index
            while unicodedata.category(field[cut - 1]) in _OPENING:
                cut -= 1
            yield cut
        previous_letter = character
