"""The ways in which a written number may be read."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal

from num2words import CONVERTER_CLASSES, num2words

from asrkit.core.errors import AsrkitError

_NUMBER = re.compile(r"\d+(?:[.,:]\d+)*")
_ROMAN = re.compile(r"(?=[IVXLC])C{0,3}(XC|XL|L?X{0,3})(IX|IV|V?I{0,3})")
_ROMAN_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100}
_ORDINAL_ENDING = re.compile(r"(st|nd|rd|th|er|re|ème|e|º|ª)\b", re.IGNORECASE)
ENGLISH_SIGNS = {"%": "percent", "$": "dollars", "€": "euros", "£": "pounds"}
_ENGLISH_PRICE = re.compile(r"(?P<sign>[$€£])(?P<whole>\d{1,12})\.(?P<cents>\d\d)")
_ENGLISH_CLOCK = re.compile(r"(?P<hour>\d\d?):0(?P<minute>\d)")
_ENGLISH_DECADE = re.compile(r"(?P<year>(\d\d)?\d0)['’]?[sS]")
_ENGLISH_COMMON_WORDS = {
    "the",
    "and",
    "you",
    "that",
    "with",
    "this",
    "it",
    "of",
    "she",
    "have",
    "they",
    "what",
}
_MOST_DIGITS = 15
WRITTEN_NUMBER = r"[$€£]?\d+(?:[.,:]\d+)*(?:['’]s\b)?[a-zA-Zèºª%$€£]*"
"""A pattern for a number with the signs and the ending that are read with it."""


def check_language(language: str, place: str = "") -> None:
    try:
        num2words(1, lang=language)
    except NotImplementedError:
        raise AsrkitError(
            f'{place}numbers cannot be spelt in "{language}". '
            "Give a code that num2words knows, such as en, de or fr."
        ) from None


def _spelt(value: int | Decimal, language: str, form: str = "cardinal") -> list[str]:
    """Return num2words' reading, or none where the language has no such form."""
    try:
        return [str(num2words(value, lang=language, to=form))]
    except (NotImplementedError, OverflowError, TypeError, KeyError, ValueError, AttributeError):
        return []


def guess_language(words: Sequence[str]) -> str | None:
    """Return the language in which to spell a text's numbers, if its lower-case words leave no doubt.

    That is the one language of whose words for 1 to 10 the text has eight, or else English by its commonest words.

    >>> guess_language("eins zwei drei vier fünf sechs sieben acht".split()), guess_language(["ni3", "hao3"])
    ('de', None)
    """
    vocabulary = set(words)
    found = []
    for language in CONVERTER_CLASSES:
        numerals = {word for value in range(1, 11) for word in _spelt(value, language)}
        if "_" not in language and len(numerals & vocabulary) >= 8:
            found.append(language)
    common = [word for word in words if word in _ENGLISH_COMMON_WORDS]
    if not found and len(set(common)) > 1 and len(common) > 0.08 * len(words):
        return "en"
    return found[0] if len(found) == 1 else None


def _digit_by_digit(digits: str, language: str) -> str:
    return " ".join(word for digit in digits for word in _spelt(int(digit), language))


def _whole_readings(digits: str, language: str) -> Iterator[str]:
    if digits.startswith("0"):
        yield _digit_by_digit(digits, language)
    if len(digits) <= _MOST_DIGITS:
        yield from _spelt(int(digits), language)
        yield from _spelt(int(digits), language, "ordinal")
    if len(digits) in (3, 4):
        yield from _spelt(int(digits), language, "year")
    yield _digit_by_digit(digits, language)


def _number_readings(number: str, language: str) -> Iterator[str]:
    groups = re.split(r"[.,:]", number)
    if re.fullmatch(r"(1[1-9]|20)\d\d", number) and language.startswith(("en", "de")):
        yield from _spelt(int(number), language, "year")
    is_english_decimal = language.startswith("en") and number.count(".") == 1 and ":" not in number
    if is_english_decimal:  # num2words drops the zeros at the end
        whole, fraction = number.replace(",", "").split(".")
        yield f"{next(_whole_readings(whole, language))} point {_digit_by_digit(fraction, language)}"
    elif ":" not in number and all(len(group) == 3 for group in groups[1:]):
        yield from _whole_readings("".join(groups), language)
    if len(groups) > 1 and len(number) <= _MOST_DIGITS:
        if ":" not in number:
            yield from _spelt(Decimal(f"{''.join(groups[:-1])}.{groups[-1]}"), language)
        if len(groups) > 2 or len(groups[1]) == 2:  # a time, a price or a date
            yield " ".join(word for group in groups for word in _spelt(int(group), language))


def _roman_value(numeral: str) -> int:
    values = [_ROMAN_VALUES[letter] for letter in numeral]
    return sum(-value if value < after else value for value, after in zip(values, [*values[1:], 0]))


def _english_variants(reading: str) -> Iterator[str]:
    for variant in (reading, reading.replace(" and ", " "), reading.replace("zero", "oh")):
        yield variant
        yield re.sub(r"^one (?=hundred|thousand|million)", "a ", variant)


def _english_idioms(written: str) -> list[str]:
    """Return the readings of a price, a time early in the hour or a decade, which are not those of its numbers."""
    if price := _ENGLISH_PRICE.fullmatch(written):
        whole, cents = int(price["whole"]), int(price["cents"])
        unit = ENGLISH_SIGNS[price["sign"]]
        amount = f"{num2words(whole)} {unit[:-1] if whole == 1 else unit}"
        change = f"{num2words(cents)} {'pence' if unit == 'pounds' else 'cents'}"
        if not (whole and cents):
            return [change if cents else amount]
        return [
            f"{amount} and {change}",
            f"{amount} {num2words(cents)}",
            f"{num2words(whole)} {num2words(cents)}",
        ]
    if clock := _ENGLISH_CLOCK.fullmatch(written):
        hour, minute = num2words(int(clock["hour"])), int(clock["minute"])
        return [f"{hour} oh {num2words(minute)}"] if minute else [f"{hour} o'clock", hour]
    if decade := _ENGLISH_DECADE.fullmatch(written):
        return [re.sub("y$", "ie", num2words(int(decade["year"]), to="year")) + "s"]
    return []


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
    idioms = []
    if language.startswith("en"):
        idioms = _english_idioms(written.strip('.,:;!?()"“”'))
        if before in ("-", "−"):
            before = "minus"
        for sign, name in ENGLISH_SIGNS.items():
            if sign in before + after:
                before = before.replace(sign, "")
                after = f"{name.removesuffix('s') if found[0] == '1' else name} {after.replace(sign, '')}"
        idioms = [variant for reading in idioms for variant in _english_variants(reading)]
        spoken = [variant for reading in spoken for variant in _english_variants(reading)]
    spoken = [f"{before} {reading} {after}".strip() for reading in spoken]
    return list(dict.fromkeys(idioms + spoken)) or [written]
