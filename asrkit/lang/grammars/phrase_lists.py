"""Phrase lists, with one phrase a line: `PHRASE`, optionally `= SOUND`, and optionally `:WEIGHT`.

The list formats of other programs, such as Vosk's JSON and sherpa-onnx's keywords, are first rewritten in that form.
"""

from __future__ import annotations

import json
import logging
import math
import re
from typing import NamedTuple

from asrkit.core.errors import AsrkitError, some
from asrkit.lang.grammars.grammar import END, START, Arc, Grammar, GrammarWord, ListSource
from asrkit.lang.grammars.spoken_forms import respelt_words, spoken_words
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.lang.symbols import WORD_START

_OPENS_JSON = re.compile(r'\s*[\[{][\s\[{]*"')
_OPENS_SRGS = re.compile(r"\s*(<\?xml|<grammar\b|#ABNF)")
_COMMENTS = ("#", "//", "```")
_BULLET = re.compile(r"[-*•]\s+")
_NUMBERING = re.compile(r"\d+[.)]\s+")
_QUOTED = re.compile(r"""(["'])(?P<phrase>(?:(?!\1).)+)\1,?""")
_VOSK_UNKNOWN = "[unk]"
"""Vosk's entry for any other speech. It is skipped, since rejection needs no entry here."""

_ListEntry = tuple[int, str]
"""A line's number, and one phrase."""

_MOST_PHRASES = 20_000
_MOST_WORDS = 100
_HIGHEST_WEIGHT = 10.0
_WEIGHT = re.compile(r"(?:(?<!\d):\s*|(?<![\d\s])[,;]|\t)(?P<weight>[-+.\d][^\s:]*)$")
"""A weight after a colon, or in a table's second column. It does not match 10:30 or 1,000."""
_KEYWORD_OPTION = re.compile(r"(?<=\s)(@\w\S*$|#0?\.\d+|/\d[\d.e+-]*/$)")
_SEPARATOR = re.compile(r"(?!(?<=\d)[,/]\d)[,;/\t(，、；](?<=..)\W*\w")
_ADVICE = "Say how it sounds, as in: R2D2 = are two dee two. A weight is written :2."

_log = logging.getLogger(__name__)


def _json_entries(text: str, name: str) -> list[_ListEntry]:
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


def _list_entries(source: ListSource) -> list[_ListEntry]:
    """Return each phrase of a list. Empty lines and comments have none."""
    if _OPENS_SRGS.match("\n".join(source.lines)):
        raise AsrkitError(
            f"{source.name}:1: this is an SRGS grammar. Write it as JSGF, or one phrase a line."
        )
    stripped = ["" if line.startswith(_COMMENTS) else line for line in map(str.strip, source.lines)]
    text = "\n".join(stripped)
    if _OPENS_JSON.match(text):
        entries = _json_entries(text, source.name)
    else:
        lines = [(number, line) for number, line in enumerate(stripped, 1) if line]
        is_numbered = len(lines) > 1 and all(_NUMBERING.match(line) for _, line in lines)
        marker = _NUMBERING if is_numbered else _BULLET
        lines = [(number, marker.sub("", line, 1) if marker.match(line) else line) for number, line in lines]
        entries = [(number, phrase) for number, line in lines for phrase in _phrases_of(line)]
    return [(number, phrase) for number, phrase in entries if phrase not in ("", _VOSK_UNKNOWN)]


class Phrase(NamedTuple):
    words: list[GrammarWord]
    weight: float


def _split_weight(text: str, place: str) -> tuple[str, float | None]:
    text = text.strip()
    found = _WEIGHT.search(text)
    if not found:
        return text, None
    try:
        weight = float(found["weight"].replace(",", "."))
    except ValueError:
        weight = math.nan
    if not 0 < weight < math.inf:
        raise AsrkitError(f'{place}: the weight "{found["weight"]}" must be a number above 0.')
    return text[: found.start()].strip(), weight


def _parse_phrase(line: str, tokenizer: Tokenizer, place: str) -> Phrase:
    if len(line.split()) > _MOST_WORDS:
        raise AsrkitError(f"{place}: the line has over {_MOST_WORDS} words. Give one phrase a line.")
    if found := _KEYWORD_OPTION.search(line):
        raise AsrkitError(
            f'{place}: "{found[0]}" looks like a label or threshold of sherpa-onnx or PocketSphinx. Delete it, or '
            "write: LABEL = how it sounds."
        )
    left, equals, right = line.partition("=")
    written, first_weight = _split_weight(left, place)
    sound, last_weight = _split_weight(right, place)
    if equals and (not written or not sound or "=" in sound):
        raise AsrkitError(
            f"{place}: = needs a phrase before it, and one sound after it. Give each sound a line."
        )
    if equals:
        words = respelt_words(written, sound, tokenizer, place)
    else:
        words = spoken_words(written, tokenizer, place, _ADVICE)
    return Phrase(words, last_weight or first_weight or 1.0)


def read_phrases(source: ListSource, tokenizer: Tokenizer, as_odds: bool = False) -> list[Phrase]:
    """Return the phrases. A bad line is reported and left out, and it is an error if no phrase is left.

    Weights are capped at `_HIGHEST_WEIGHT`, unless they are relative frequencies (`as_odds`).
    """
    entries = _list_entries(source)
    if len(entries) > _MOST_PHRASES:
        raise AsrkitError(
            f"{source.name} has over {_MOST_PHRASES:,} phrases. Give that many as an LM's text, with --lm."
        )
    phrases = []
    faults = []
    lowered = []
    joined = []
    for number, line in entries:
        try:
            phrase = _parse_phrase(line, tokenizer, f"{source.name}:{number}")
        except AsrkitError as error:
            faults.append(str(error))
            continue
        if phrase.weight > _HIGHEST_WEIGHT and not as_odds:
            lowered.append(f"{source.name}:{number}")
            phrase = phrase._replace(weight=_HIGHEST_WEIGHT)
        if "=" not in line and _SEPARATOR.search(_WEIGHT.sub("", line)):
            joined.append(f"{source.name}:{number}")
        phrases.append(phrase)

    if faults and not phrases:
        raise AsrkitError("\n".join(faults))
    for fault in faults:
        _log.warning(f"{fault} The phrase is left out.")
    if lowered:
        _log.warning(f"{some(lowered)}: the weight is lowered to {_HIGHEST_WEIGHT:g}. A usual one is 1 to 3.")
    if joined:
        _log.warning(
            f"{some(joined)}: the line looks like a list, but is read as one phrase. Give each phrase a line, or "
            "delete the punctuation."
        )
    return phrases


def phrase_grammar(phrases: list[Phrase], as_odds: bool = False) -> Grammar:
    """Return the prefix tree of the phrases. Their weights are boosts, or with `as_odds` relative frequencies."""
    heaviest = max(phrase.weight for phrase in phrases)
    arcs: list[dict[Arc, None]] = [{}, {}]
    child: dict[tuple[int, GrammarWord, float], int] = {}
    for words, weight in phrases:
        boost = 1.0 if as_odds else weight
        state = START
        for word in words[:-1]:
            target = child.setdefault((state, word, boost), len(arcs))
            if target == len(arcs):
                arcs.append({})
                arcs[state][Arc(word, target, boost=boost)] = None
            state = target
        arcs[state][Arc(words[-1], END, math.log(heaviest / weight) if as_odds else 0.0, boost)] = None
    return Grammar([list(own) for own in arcs])
