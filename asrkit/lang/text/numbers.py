"""The ways in which a written number may be read."""

from __future__ import annotations

import re
from collections.abc import Iterator
from decimal import Decimal

from num2words import num2words

from asrkit.core.errors import AsrkitError

_NUMBER = re.compile(r"\d+(?:[.,:]\d+)*")
_ROMAN = re.compile(r"(?=[IVXLC])C{0,3}(XC|XL|L?X{0,3})(IX|IV|V?I{0,3})")
_ROMAN_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100}
_ORDINAL_ENDING = re.compile(r"(st|nd|rd|th|er|re|ème|e|º|ª)\b", re.IGNORECASE)
_ENGLISH_SIGNS = {"%": "percent", "$": "dollars", "€": "euros", "£": "pounds"}
_MOST_DIGITS = 15


def check_language(language: str) -> None:
    try:
        num2words(1, lang=language)
    except NotImplementedError:
        raise AsrkitError(
            f'numbers cannot be spelt in "{language}". Give a code that num2words knows, such as en, de or fr.'
        ) from None


def _spelt(value: int | Decimal, language: str, form: str = "cardinal") -> list[str]:
    """Return num2words' reading, or none where the language has no such form."""
    try:
        return [str(num2words(value, lang=language, to=form))]
    except (NotImplementedError, OverflowError, TypeError, KeyError, ValueError, AttributeError):
        return []


def _digit_by_digit(digits: str, language: str) -> str:
    return " ".join(word for digit in digits for word in _spelt(int(digit), language))


def _whole_readings(digits: str, language: str) -> Iterator[str]:
    if len(digits) <= _MOST_DIGITS:
        yield from _spelt(int(digits), language)
        yield from _spelt(int(digits), language, "ordinal")
    if len(digits) in (3, 4):
        yield from _spelt(int(digits), language, "year")
    yield _digit_by_digit(digits, language)


def _number_readings(number: str, language: str) -> Iterator[str]:
    groups = re.split(r"[.,:]", number)
    if ":" not in number and all(len(group) == 3 for group in groups[1:]):
        yield from _whole_readings("".join(groups), language)
    if len(groups) > 1 and len(number) <= _MOST_DIGITS:
        if ":" not in number:
            yield from _spelt(Decimal(f"{''.join(groups[:-1])}.{groups[-1]}"), language)
        yield " ".join(word for group in groups for word in _spelt(int(group), language))


def _roman_value(numeral: str) -> int:
    values = [_ROMAN_VALUES[letter] for letter in numeral]
    return sum(-value if value < after else value for value, after in zip(values, [*values[1:], 0]))


def _english_variants(reading: str) -> Iterator[str]:
    for variant in (reading, reading.replace(" and ", " "), reading.replace("zero", "oh")):
        yield variant
        yield re.sub(r"^one (?=hundred|thousand|million)", "a ", variant)


def readings(written: str, language: str) -> list[str]:
    """Return the texts that a written word may be read as, the likeliest first. Without a number that is itself.

    >>> "nineteen eighty-four" in readings("1984", "en")
    True
    >>> readings("3rd", "en"), readings("2,5", "de")[0], readings("IV.", "en")[:2]
    (['third'], 'zwei Komma fünf', ['IV.', 'four'])
    """
    numeral = written.strip(".,:;")
    if _ROMAN.fullmatch(numeral) and written != "I":
        value = _roman_value(numeral)
        return [written, *_spelt(value, language), *_spelt(value, language, "ordinal")]
    found = _NUMBER.search(written)
    if not found:
        return [written]

    before = written[: found.start()]
    after = written[found.end() :]
    spoken = list(_number_readings(found[0], language))
    ending = _ORDINAL_ENDING.match(after)
    if ending and found[0].isdecimal() and len(found[0]) <= _MOST_DIGITS:
        spoken = _spelt(int(found[0]), language, "ordinal")
        after = after[ending.end() :]
    after = _NUMBER.sub(lambda more: f" {next(_number_readings(more[0], language), '')} ", after)
    if language.startswith("en"):
        spoken = [variant for reading in spoken for variant in _english_variants(reading)]
        for sign, name in _ENGLISH_SIGNS.items():
            if sign in before + after:
                before = before.replace(sign, "")
                after = f"{name} {after.replace(sign, '')}"
    return list(dict.fromkeys(f"{before} {reading} {after}".strip() for reading in spoken)) or [written]
