"""What differs between writing systems."""

from __future__ import annotations

import re
import unicodedata

_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese, Khmer
    "\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af]"  # kana, Han
)
_INVISIBLE = re.compile(
    "[\x00-\x08\x0e-\x1b\x7f-\x9f\xad\u200e\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]"
)
_NARROWED = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}


def is_unspaced(word: str) -> bool:
    """Return whether `word` begins in a script that puts no spaces between words."""
    return _UNSPACED.match(word) is not None


def without_invisibles(text: str) -> str:
    """Drop soft hyphens, direction marks and the like. The joiners stay: they change an Indic or Persian word."""
    return _INVISIBLE.sub("", text).replace("\u200b", " ")


def characters_apart(text: str) -> str:
    """Put spaces around each character of an unspaced script, with its combining marks.

    >>> characters_apart("我用ＰＣ工作").split()
    ['我', '用', 'PC', '工', '作']
    """
    parts, open_ended = [], False
    for letter in text.translate(_NARROWED):
        if unicodedata.category(letter)[0] != "M":
            parts.append(" " * (open_ended or is_unspaced(letter)))
            open_ended = is_unspaced(letter)
        parts.append(letter)
    return "".join(parts)
