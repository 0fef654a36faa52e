"""The ways in which a written word with numbers and signs may be read aloud."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator

from asrkit.lang.text import numbers

_ENGLISH_SIGNS = {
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


def _with_fraction_said(text: str) -> Iterator[str]:
    text = _VULGAR_FRACTION.sub(lambda sign: " " + unicodedata.normalize("NFKC", sign[0]), text)
    found = _FRACTION.search(text)
    if not found:
        return
    numerator, denominator = found.groups()
    before = text[: found.start()]
    if before.strip().isdecimal():
        before += "and "
    ordinal = numbers.readings(f"{denominator}th", "en")[0]
    for one, several in (
        _DENOMINATORS.get(denominator) or (ordinal, f"{ordinal}s"),
        (ordinal, f"{ordinal}s"),
    ):
        fractions = [f"one {one}", f"a {one}", one] if numerator == "1" else [f"{numerator} {several}"]
        yield from (f"{before}{fraction}{text[found.end() :]}" for fraction in fractions)


def _as_attribute(reading: str) -> Iterator[str]:
    """Yield an amount as it is said by itself, and before a noun, as in "of hundred dollar bills"."""
    singular = re.sub(r"\b(dollar|euro|pound|degree)s\b", r"\1", reading)
    for variant in (reading, singular):
        yield variant
        yield re.sub(r"^a (?=hundred|thousand|million)", "", variant)


def spoken_readings(written: str, language: str) -> list[str]:
    """Return the texts that a written word may be read as, the likeliest first. Some leave a sign as it stands.

    Numbers are read in num2words' languages, and fractions and signs only in English.

    >>> spoken_readings("1/4", "en")[:3], spoken_readings("R&D", "en")
    (['one quarter', 'a quarter', 'quarter'], ['R and D', 'R&D'])
    """
    if not language.startswith("en"):
        return numbers.readings(written, language)
    texts = [*_with_fraction_said(written), written]
    for sign, names in _ENGLISH_SIGNS.items():
        if re.search(sign, written):
            texts = [re.sub(sign, f" {name} ", text) for name in names for text in texts]
    readings = (reading for text in (*texts, written) for reading in numbers.readings(text, language))
    variants = (variant for reading in readings for variant in _as_attribute(" ".join(reading.split())))
    return list(dict.fromkeys(variants))
