"""What differs between writing systems: scripts without spaces, invisible characters, and word boundaries.

Which punctuation belongs to a word follows Unicode's UAX #29, whose rules (WB4, WB6, ...) are cited below. That
standard leaves scripts without spaces to a dictionary. Here each of their characters can be a word.
"""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Callable, Sequence

import regex

_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese, Khmer
    "\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af]"  # kana, Han
)
_INVISIBLE = re.compile(
    "[\x00-\x08\x0e-\x1b\x7f-\x9f\xad\u200e\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]"
)
_INNER_CAPITAL = re.compile("[a-z][A-Z](?![a-z]{3})")
"""A capital inside a word, but not one that begins part of a name, as in YouTube."""
_FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}

_SIGN = r"[\p{P}\p{S}]"
_COMBINING = rf"(?:(?!{_SIGN})[\p{{WB=Extend}}\p{{WB=Format}}\p{{WB=ZWJ}}])*"  # WB4
_LETTER = rf"(?:(?!{_SIGN})[\p{{WB=ALetter}}\p{{WB=Hebrew_Letter}}])"
_HEBREW_LETTER = r"\p{WB=Hebrew_Letter}"
_DIGIT = rf"(?:(?!{_SIGN})\p{{WB=Numeric}})"
_LETTER_OR_DIGIT = f"(?:{_LETTER}|{_DIGIT})"
_SIGN_AS_LETTER = rf"(?={_SIGN})[\p{{WB=ALetter}}\p{{WB=Numeric}}]"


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


def remove_invisibles(text: str) -> str:
    """Return the text without soft hyphens, direction marks and the like.

    Zero-width joiners and non-joiners stay, since they change an Indic or Persian word.
    """
    return _INVISIBLE.sub("", text).replace("\N{ZERO WIDTH SPACE}", " ")


def separate_characters(text: str) -> str:
    """Return the text with spaces around each character of an unspaced script, with its combining marks.

    >>> separate_characters("我用ＰＣ工作").split()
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


def _between(before: str, middle: str, after: str) -> str:
    return f"(?<={before}{_COMBINING}){middle}(?={_COMBINING}{after})"


_INNER_PUNCTUATION = "|".join(
    [
        _between(_LETTER, r"[\p{WB=MidLetter}\p{WB=MidNumLet}]", _LETTER),  # WB6, WB7: col·lecció, EU:n
        _between(_HEBREW_LETTER, '"', _HEBREW_LETTER),  # WB7b, WB7c
        _between(_DIGIT, r"[\p{WB=MidNum}\p{WB=MidNumLet}]", _DIGIT),  # WB11, WB12: 3.14
        _between(_LETTER_OR_DIGIT, r"\p{Pc}", _LETTER_OR_DIGIT),  # WB13a, WB13b: new_york
        f"(?<={_LETTER_OR_DIGIT}{_COMBINING}){_SIGN_AS_LETTER}",  # WB5, WB8 to WB10: Hebrew's geresh
    ]
)
"""A pattern for one punctuation mark or symbol that does not end a word. Apostrophes have their own rule."""
_INNER = regex.compile(_INNER_PUNCTUATION)
_CONTINUATION = regex.compile(rf"\p{{M}}|{_INNER_PUNCTUATION}")
_ONLY_SIGNS = regex.compile(rf"{_SIGN}[\p{{P}}\p{{S}}\p{{M}}\p{{Cf}}]*")
_ENDS_IN_HEBREW = regex.compile(f"{_HEBREW_LETTER}{_COMBINING}$")
_APOSTROPHE_AND_JOINERS = "'\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"
_ARMENIAN_INTONATION = str.maketrans("", "", "՛՜՞")
"""The marks of emphasis, exclamation and question, which are written after a vowel of the word."""

SUFFIX_SPACE = re.compile("\u202f(?<=[\u180b-\u18aa].)(?=[\u1820-\u18aa])")
"""The narrow space that joins a Mongolian word to its suffix (WB13a). Elsewhere, as in French, it separates words."""
SUFFIX_JOINER = "\N{MONGOLIAN VOWEL SEPARATOR}"
"""It replaces `SUFFIX_SPACE`, since a word in a lexicon cannot contain a space."""


@functools.cache
def _is_punctuation(character: str) -> bool:
    return character != "'" and unicodedata.category(character)[0] in "PS"


def _strip_outer_punctuation(text: str) -> str:
    """Return the text with a space for those punctuation marks and symbols that end a word.

    >>> _strip_outer_punctuation("(col·lecció), 3.5-fold").split()
    ['col·lecció', '3.5', 'fold']
    """
    if text.isalnum():
        return text
    text = unicodedata.normalize("NFC", text.translate(_ARMENIAN_INTONATION))
    kept = []
    for index, character in enumerate(text):
        ends_word = _is_punctuation(character) and not _INNER.match(text, index)
        kept.append(" " if ends_word else character)
    return "".join(kept)


def continues_word(text: str, index: int) -> bool:
    """Return whether a combining mark, or punctuation that belongs to a word, stands at `index`."""
    return _CONTINUATION.match(text, index) is not None


def _strip_outer_apostrophes(word: str) -> str:
    """Return the word without apostrophes at its ends. One after a Hebrew letter is a geresh, and stays (WB7a)."""
    stripped = word.strip("'")
    if word.endswith("'") and _ENDS_IN_HEBREW.search(stripped):
        return stripped + "'"
    return stripped


def split_at_word_boundaries(
    text: str, split: Callable[[str], list[str]], keep_apostrophes: bool
) -> list[str]:
    """Return the words under the rule `word_boundaries: unicode`. `split` divides a text at its spaces."""
    words = split(_strip_outer_punctuation(text))
    words = [
        word for word in words if word.strip(_APOSTROPHE_AND_JOINERS) and not _ONLY_SIGNS.fullmatch(word)
    ]
    return words if keep_apostrophes else [_strip_outer_apostrophes(word) for word in words]


def split_at_all_punctuation(
    text: str, split: Callable[[str], list[str]], keep_apostrophes: bool
) -> list[str]:
    """Return the words under the rule `word_boundaries: punctuation`, where only an apostrophe can be in a word."""
    words = split("".join(" " if _is_punctuation(character) else character for character in text))
    words = [word for word in words if word.strip(_APOSTROPHE_AND_JOINERS)]
    return words if keep_apostrophes else [word.strip("'") for word in words]
