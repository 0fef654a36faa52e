"""What the user says outright about a corpus, and the refusals that ask for it."""

from __future__ import annotations

import locale
import re
from dataclasses import dataclass, field

from asrkit.core.errors import AsrkitError, suggestion

ROLES = ("audio", "text", "speaker", "id", "start", "end", "duration", "channel", "split", "language")
"""What a table's column may be."""
UNITS = {"s": "seconds", "ms": "milliseconds", "cs": "centiseconds", "min": "minutes", "samples": "samples"}
_EXAMPLE = "Write it as: --columns audio=path,text=3,start=from,end=to,unit=ms"
_LANGUAGES = {name.partition("_")[0] for name in locale.locale_alias} - {"c", "posix", "universal"}


class AmbiguousError(AsrkitError):
    """A source can be read in more than one way. The message names the flag that chooses."""


class NotAListingError(AsrkitError):
    """A file does not list audio with its text."""


@dataclass(frozen=True)
class Hints:
    columns: dict[str, str] = field(default_factory=dict)
    """For some roles, the column's name or its number from 1; or "" if no column has that role."""
    unit: str = ""
    """Of the time columns: a key of `UNITS`."""
    tiers: tuple[str, ...] = ()
    """Patterns, as the shell's, for the names of a TextGrid's tiers of speech."""
    language: str = ""

    @classmethod
    def parse(cls, columns: str | None, tiers: str | None, language: str | None) -> Hints:
        """Return what the values of --columns, --tiers and --language say.

        >>> Hints.parse("Audio=File Name, speaker=none, unit=ms", None, None).columns
        {'audio': 'File Name', 'speaker': ''}
        """
        roles = _parse_columns(columns or "")
        unit = _parse_unit(roles.pop("unit", ""))
        patterns = [pattern.strip() for pattern in (tiers or "").split(",")]
        return cls(roles, unit, tuple(filter(None, patterns)), (language or "").strip())


def _parse_columns(value: str) -> dict[str, str]:
    if not value.strip():
        return {}
    known = (*ROLES, "unit")
    roles: dict[str, str] = {}
    # Only a comma before the next role divides, since a column's name may hold one.
    for item in re.split(r",(?=[^,=]*=)", value.strip().rstrip(",")):
        role, equals, column = item.partition("=")
        role = role.strip().lower()
        column = column.strip()
        if not equals:
            raise AsrkitError(f'--columns: "{item}" does not say which column has which role. {_EXAMPLE}')
        if role not in known:
            raise AsrkitError(
                f'--columns: there is no role "{role}".{suggestion(role, known)} There are: {", ".join(known)}.'
            )
        if role in roles:
            raise AsrkitError(f"--columns gives {role} twice. Keep one.")
        roles[role] = "" if column.lower() == "none" else column
    for role in ("audio", "text"):
        if roles.get(role) == "":
            raise AsrkitError(f"--columns: the {role} needs a column. {_EXAMPLE}")
    return roles


def _parse_unit(value: str) -> str:
    if not value:
        return ""
    for short, long in UNITS.items():
        if value.lower() in (short, long):
            return short
    raise AsrkitError(f'--columns: the unit must be one of {", ".join(UNITS)}, not "{value}".')


def names_a_language(name: str) -> bool:
    """Return whether a folder's or a file's tag is a language's code or its English name.

    >>> names_a_language("en_us"), names_a_language("mls_german"), names_a_language("id_001")
    (True, True, False)
    """
    tag = re.fullmatch(r"(?:mls_)?([a-z]+)(?:[-_][a-z]{4})?(?:[-_](?:[a-z]{2}|419))?", name.lower())
    return tag is not None and tag[1] in _LANGUAGES


def is_language(tag: str, wanted: str) -> bool:
    """Return whether `tag` is the wanted language, or a variety of it.

    >>> is_language("en_US", "en"), is_language("en", "en-US"), is_language("eng", "en")
    (True, False, False)
    """
    tag_parts = re.split(r"[-_.]", tag.lower())
    wanted_parts = re.split(r"[-_.]", wanted.lower())
    return tag_parts[: len(wanted_parts)] == wanted_parts
