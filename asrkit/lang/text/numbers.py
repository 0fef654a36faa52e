"""The ways in which written numbers and signs may be read aloud."""

from __future__ import annotations

import re
import unicodedata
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

_ENGLISH_SIGN_READINGS = {
    r"&": ("and",),
    r"\+": ("plus",),
    r"#": ("sharp", "hash", "number"),
    r"@": ("at",),
    r"°": ("degrees",),
    r"(?<=[^\W\d]{2})\.(?=[^\W\d]{2})": ("dot",),
}
_FRACTION = re.compile(r"(?<![\d/])(\d{1,3})[/⁄](\d{1,3})(?![\d/])")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_DENOMINATORS = {"2": ("half", "halves"), "4": ("quarter", "quarters")}


def check_language(language: str, place: str = "") -> None:
    try:
        num2words(1, lang=language)
    except NotImplementedError:
        raise AsrkitError(
            f'{place}numbers cannot be spelt in "{language}". '
            "Give a code that num2words knows, such as en, de or fr."
        ) from None


def _spell_out(value: int | Decimal, language: str, form: str = "cardinal") -> list[str]:
    """Return num2words' reading, or none where the language has no such form."""
    try:
        return [str(num2words(value, lang=language, to=form))]
    except (NotImplementedError, OverflowError, TypeError, KeyError, ValueError, AttributeError):
        return []


def guess_language(words: Sequence[str]) -> str | None:
    """Return the language in which to spell a text's numbers, or None if its lower-case `words` do not show it.

    It is the only language for which the text has eight of the words for 1 to 10. If no language has, it is
    English, provided that English's commonest words are common in the text.

    >>> guess_language("eins zwei drei vier fünf sechs sieben acht".split()), guess_language(["ni3", "hao3"])
    ('de', None)
    """
    vocabulary = set(words)
    found = []
    for language in CONVERTER_CLASSES:
        numerals = {word for value in range(1, 11) for word in _spell_out(value, language)}
        if "_" not in language and len(numerals & vocabulary) >= 8:
            found.append(language)
    common = [word for word in words if word in _ENGLISH_COMMON_WORDS]
    if not found and len(set(common)) > 1 and len(common) > 0.08 * len(words):
        return "en"
    return found[0] if len(found) == 1 else None


def _digit_by_digit(digits: str, language: str) -> str:
    return " ".join(word for digit in digits for word in _spell_out(int(digit), language))


def _whole_readings(digits: str, language: str) -> Iterator[str]:
    if digits.startswith("0"):
        yield _digit_by_digit(digits, language)
    if len(digits) <= _MOST_DIGITS:
        yield from _spell_out(int(digits), language)
        yield from _spell_out(int(digits), language, "ordinal")
    if len(digits) in (3, 4):
        yield from _spell_out(int(digits), language, "year")
    yield _digit_by_digit(digits, language)


def _number_readings(number: str, language: str) -> Iterator[str]:
    groups = re.split(r"[.,:]", number)
    if re.fullmatch(r"(1[1-9]|20)\d\d", number) and language.startswith(("en", "de")):
        yield from _spell_out(int(number), language, "year")
    is_english_decimal = language.startswith("en") and number.count(".") == 1 and ":" not in number
    if is_english_decimal:  # num2words drops the zeros at the end
        whole, fraction = number.replace(",", "").split(".")
        yield f"{next(_whole_readings(whole, language))} point {_digit_by_digit(fraction, language)}"
    elif ":" not in number and all(len(group) == 3 for group in groups[1:]):
        yield from _whole_readings("".join(groups), language)
    if len(groups) > 1 and len(number) <= _MOST_DIGITS:
        if ":" not in number:
            yield from _spell_out(Decimal(f"{''.join(groups[:-1])}.{groups[-1]}"), language)
        if len(groups) > 2 or len(groups[1]) == 2:  # a time, a price or a date
            yield " ".join(word for group in groups for word in _spell_out(int(group), language))


def _roman_value(numeral: str) -> int:
    values = [_ROMAN_VALUES[letter] for letter in numeral]
    return sum(-value if value < after else value for value, after in zip(values, [*values[1:], 0]))


def _english_variants(reading: str) -> Iterator[str]:
    for variant in (reading, reading.replace(" and ", " "), reading.replace("zero", "oh")):
        yield variant
        yield re.sub(r"^one (?=hundred|thousand|million)", "a ", variant)


def _english_idioms(written: str) -> list[str]:
    """Return the special readings of a price ($2.50), a time such as 7:05, or a decade (1980s)."""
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
    """Return the texts that a written word may be read as, the likeliest first. A word with no number is itself.

    >>> "nineteen eighty-four" in readings("1984", "en")
    True
    >>> readings("3rd", "en"), readings("2,5", "de")[0], readings("IV.", "en")[:2]
    (['third'], 'zwei Komma fünf', ['IV.', 'four'])
    """
    numeral = written.strip(".,:;")
    if _ROMAN.fullmatch(numeral) and written != "I":
        value = _roman_value(numeral)
        return [written, *_spell_out(value, language), *_spell_out(value, language, "ordinal")]
    found = _NUMBER.search(written)
    if not found:
        return [written]

    before = written[: found.start()]
    after = written[found.end() :]
    spoken = list(_number_readings(found[0], language))
    ending = _ORDINAL_ENDING.match(after)
    if ending and found[0].isdecimal() and len(found[0]) <= _MOST_DIGITS:
        spoken = _spell_out(int(found[0]), language, "ordinal")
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


def _fraction_readings(text: str) -> Iterator[str]:
    text = _VULGAR_FRACTION.sub(lambda sign: " " + unicodedata.normalize("NFKC", sign[0]), text)
    found = _FRACTION.search(text)
    if not found:
        return
    numerator, denominator = found.groups()
    before = text[: found.start()]
    if before.strip().isdecimal():
        before += "and "
    ordinal = readings(f"{denominator}th", "en")[0]
    for one, several in (
        _DENOMINATORS.get(denominator) or (ordinal, f"{ordinal}s"),
        (ordinal, f"{ordinal}s"),
    ):
        fractions = [f"one {one}", f"a {one}", one] if numerator == "1" else [f"{numerator} {several}"]
        yield from (f"{before}{fraction}{text[found.end() :]}" for fraction in fractions)


def _amount_variants(reading: str) -> Iterator[str]:
    """Yield an amount as it is read by itself and before a noun, as in "hundred dollar bills"."""
    singular = re.sub(r"\b(dollar|euro|pound|degree)s\b", r"\1", reading)
    for variant in (reading, singular):
        yield variant
        yield re.sub(r"^a (?=hundred|thousand|million)", "", variant)


def spoken_readings(written: str, language: str) -> list[str]:
    """Return `readings`, extended to fractions and to signs such as & and +, which are read only in English.

    The likeliest comes first. Some of the readings keep a sign as it is written.

    >>> spoken_readings("1/4", "en")[:3], spoken_readings("R&D", "en")
    (['one quarter', 'a quarter', 'quarter'], ['R and D', 'R&D'])
    """
    if not language.startswith("en"):
        return readings(written, language)
    texts = [*_fraction_readings(written), written]
    for sign, names in _ENGLISH_SIGN_READINGS.items():
        if re.search(sign, written):
            texts = [re.sub(sign, f" {name} ", text) for name in names for text in texts]
    spoken = (reading for text in (*texts, written) for reading in readings(text, language))
    variants = (variant for reading in spoken for variant in _amount_variants(" ".join(reading.split())))
    return list(dict.fromkeys(variants))
