"""The forms that lists of phrases have in other programs, rewritten as `PHRASE = SOUND :WEIGHT`."""

from __future__ import annotations

import json
import re

from asrkit.core.errors import AsrkitError
from asrkit.lang.grammars.listing import ListSource
from asrkit.lang.symbols import WORD_START

_OPENS_JSON = re.compile(r'\s*[\[{][\s\[{]*"')
_OPENS_SRGS = re.compile(r"\s*(<\?xml|<grammar\b|#ABNF)")
_COMMENTS = ("#", "//", "```")
_BULLET = re.compile(r"[-*•]\s+")
_NUMBERING = re.compile(r"\d+[.)]\s+")
_QUOTED = re.compile(r"""(["'])(?P<phrase>(?:(?!\1).)+)\1,?""")
_VOSK_UNKNOWN = "[unk]"
"""Vosk's entry for any other speech, which needs none here."""

Entry = tuple[int, str]
"""A line's number, and one phrase."""


def _json_entries(text: str, name: str) -> list[Entry]:
    """Return the strings of a list, or the phrases and weights of an object, each with the line that it is on."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise AsrkitError(
            f"{name}:{error.lineno}: this is not JSON: {error.msg}. Repair it, or give one phrase a line."
        ) from None
    except RecursionError:
        value = None
    if isinstance(value, dict) and len(value) == 1 and isinstance(inner := next(iter(value.values())), list):
        text = re.sub(r'"[^"]*"', "", text, count=1)
        value = inner
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        phrases = value
    elif isinstance(value, dict) and all(isinstance(each, int | float) for each in value.values()):
        phrases = [f"{phrase} :{weight}" for phrase, weight in value.items()]
    else:
        raise AsrkitError(f"{name}:1: this JSON is not a list of phrases. Give one phrase a line.")
    lines = enumerate(text.split("\n"), 1)
    numbers = (number for number, line in lines for _ in re.finditer(r'"(?:[^"\\]|\\.)*"', line))
    return list(zip(numbers, map(str.strip, phrases)))


def _from_pieces(line: str) -> str:
    """Return the phrase of one of sherpa-onnx's keywords: pieces, :boost, #threshold and @label."""
    options = {field[0]: field[1:] for field in line.split() if field[0] in ":#@"}
    pieces = [field for field in line.split() if field[0] not in options]
    phrase = "".join(pieces).replace(WORD_START, " ").strip()
    if "@" in options:
        phrase = f"{options['@'].replace('_', ' ')} = {phrase}"
    return f"{phrase} :{options.get(':', 1)}"


def _phrases_of(line: str) -> list[str]:
    if line.startswith(WORD_START):
        return [_from_pieces(line)]
    if quoted := _QUOTED.fullmatch(line):
        return [quoted["phrase"]]
    if re.search(r"[=(\[{]", line):
        return [line]
    return [part.strip() for part in line.split("|")]


def list_entries(listing: ListSource) -> list[Entry]:
    """Return each phrase of a list. Empty lines and comments have none."""
    if _OPENS_SRGS.match("\n".join(listing.lines)):
        raise AsrkitError(
            f"{listing.name}:1: this is an SRGS grammar. Write it as JSGF, or one phrase a line."
        )
    stripped = ["" if line.startswith(_COMMENTS) else line for line in map(str.strip, listing.lines)]
    text = "\n".join(stripped)
    if _OPENS_JSON.match(text):
        entries = _json_entries(text, listing.name)
    else:
        lines = [(number, line) for number, line in enumerate(stripped, 1) if line]
        is_numbered = len(lines) > 1 and all(_NUMBERING.match(line) for _, line in lines)
        marker = _NUMBERING if is_numbered else _BULLET
        lines = [(number, marker.sub("", line, 1) if marker.match(line) else line) for number, line in lines]
        entries = [(number, phrase) for number, line in lines for phrase in _phrases_of(line)]
    return [(number, phrase) for number, phrase in entries if phrase not in ("", _VOSK_UNKNOWN)]
