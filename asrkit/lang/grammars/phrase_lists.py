"""Lists with one phrase a line: `PHRASE`, then perhaps `= SOUND`, then perhaps `:WEIGHT`."""

from __future__ import annotations

import logging
import math
import re
from typing import NamedTuple

from asrkit.core.errors import AsrkitError, some
from asrkit.lang.grammars.grammar import END, START, Arc, Grammar, GrammarWord
from asrkit.lang.grammars.list_formats import list_entries
from asrkit.lang.grammars.listing import ListSource
from asrkit.lang.grammars.spoken_forms import respelt_words, spoken_words
from asrkit.lang.lexicon.speller import Speller

_MOST_PHRASES = 20_000
_MOST_WORDS = 100
_HIGHEST_WEIGHT = 10.0
_WEIGHT = re.compile(r"(?:(?<!\d):\s*|(?<![\d\s])[,;]|\t)(?P<weight>[-+.\d][^\s:]*)$")
"""After a colon, or in a table's second column. Neither 10:30 nor 1,000 has one."""
_KEYWORD_OPTION = re.compile(r"(?<=\s)(@\w\S*$|#0?\.\d+|/\d[\d.e+-]*/$)")
_SEPARATOR = re.compile(r"(?!(?<=\d)[,/]\d)[,;/\t(，、；](?<=..)\W*\w")
_WAY_OUT = "Say how it sounds, as in: R2D2 = are two dee two. A weight is written :2."
_log = logging.getLogger(__name__)


class Phrase(NamedTuple):
    words: list[GrammarWord]
    weight: float


def _without_weight(text: str, place: str) -> tuple[str, float | None]:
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


def _phrase(line: str, speller: Speller, place: str) -> Phrase:
    if len(line.split()) > _MOST_WORDS:
        raise AsrkitError(f"{place}: the line has over {_MOST_WORDS} words. Give one phrase a line.")
    if found := _KEYWORD_OPTION.search(line):
        raise AsrkitError(
            f'{place}: "{found[0]}" looks like a label or threshold of sherpa-onnx or PocketSphinx. Delete it, or '
            "write: LABEL = how it sounds."
        )
    left, equals, right = line.partition("=")
    written, first_weight = _without_weight(left, place)
    sound, last_weight = _without_weight(right, place)
    if equals and (not written or not sound or "=" in sound):
        raise AsrkitError(
            f"{place}: = needs a phrase before it, and one sound after it. Give each sound a line."
        )
    if equals:
        words = respelt_words(written, sound, speller, place)
    else:
        words = spoken_words(written, speller, place, _WAY_OUT)
    return Phrase(words, last_weight or first_weight or 1.0)


def read_phrases(listing: ListSource, speller: Speller, as_odds: bool = False) -> list[Phrase]:
    """Return the phrases. A faulty line is named and costs only itself, unless no phrase is left.

    Weights are lowered to the highest boost, unless they count `as_odds`.
    """
    entries = list_entries(listing)
    if len(entries) > _MOST_PHRASES:
        raise AsrkitError(f"{listing.name} has over {_MOST_PHRASES:,} phrases. So many belong in --lm.")
    phrases = []
    faults = []
    lowered = []
    joined = []
    for number, line in entries:
        try:
            phrase = _phrase(line, speller, f"{listing.name}:{number}")
        except AsrkitError as error:
            faults.append(str(error))
            continue
        if phrase.weight > _HIGHEST_WEIGHT and not as_odds:
            lowered.append(f"{listing.name}:{number}")
            phrase = phrase._replace(weight=_HIGHEST_WEIGHT)
        if "=" not in line and _SEPARATOR.search(_WEIGHT.sub("", line)):
            joined.append(f"{listing.name}:{number}")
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
    """Return the tree of the phrases. Their weights are boosts, or `as_odds` how often each is said."""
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
