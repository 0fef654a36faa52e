"""Which punctuation belongs to a word, by Unicode's word boundaries (UAX #29, whose rules are numbered here).

Unicode leaves scripts without spaces to a dictionary. Those are `scripts.py`'s concern.
"""

from __future__ import annotations

import functools
import re
import unicodedata

import regex

_SIGN = r"[\p{P}\p{S}]"
_COMBINING = rf"(?:(?!{_SIGN})[\p{{WB=Extend}}\p{{WB=Format}}\p{{WB=ZWJ}}])*"  # WB4
_LETTER = rf"(?:(?!{_SIGN})[\p{{WB=ALetter}}\p{{WB=Hebrew_Letter}}])"
_HEBREW_LETTER = r"\p{WB=Hebrew_Letter}"
_DIGIT = rf"(?:(?!{_SIGN})\p{{WB=Numeric}})"
_LETTER_OR_DIGIT = f"(?:{_LETTER}|{_DIGIT})"
_SIGN_AS_LETTER = rf"(?={_SIGN})[\p{{WB=ALetter}}\p{{WB=Numeric}}]"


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
_ARMENIAN_INTONATION = str.maketrans("", "", "՛՜՞")
"""The marks of emphasis, exclamation and question, which are written after a vowel of the word."""

SUFFIX_SPACE = re.compile("\u202f(?<=[\u180b-\u18aa].)(?=[\u1820-\u18aa])")
"""The narrow space that joins a Mongolian word to its suffix (WB13a). Elsewhere, as in French, it parts words."""
SUFFIX_JOINER = "\N{MONGOLIAN VOWEL SEPARATOR}"
"""What takes its place, since a word in a lexicon cannot hold a space."""


@functools.cache
def _is_punctuation(character: str) -> bool:
    return character != "'" and unicodedata.category(character)[0] in "PS"


def without_any_punctuation(text: str) -> str:
    """Return the text with a space for every punctuation mark and symbol but the apostrophe."""
    return "".join(" " if _is_punctuation(character) else character for character in text)


def without_outer_punctuation(text: str) -> str:
    """Return the text with a space for those punctuation marks and symbols that end a word.

    >>> without_outer_punctuation("(col·lecció), 3.5-fold").split()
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


def is_only_punctuation(word: str) -> bool:
    return _ONLY_SIGNS.fullmatch(word) is not None


def without_outer_apostrophes(word: str) -> str:
    """Return the word without apostrophes at its ends. One after a Hebrew letter is a geresh (WB7a)."""
    stripped = word.strip("'")
    if word.endswith("'") and _ENDS_IN_HEBREW.search(stripped):
        return stripped + "'"
    return stripped
