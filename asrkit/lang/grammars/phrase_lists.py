"""Lists with one phrase a line: `PHRASE`, then perhaps `= SOUND`, then perhaps `:WEIGHT`."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.lang.grammars.grammar import END, START, Arc, Grammar, GrammarWord
from asrkit.lang.grammars.listing import Listing
from asrkit.lang.grammars.spoken_forms import respelt_words, spoken_words
from asrkit.lang.lexicon.speller import Speller

_MOST_PHRASES = 20_000
_MOST_WORDS = 100
_HIGHEST_WEIGHT = 10.0
_WEIGHT = re.compile(r"(?<!\d):\s*([-+.\d]\S*)$")
"""The colon of 10:30 begins none."""
_WAY_OUT = "Say how it sounds, as in: R2D2 = are two dee two. A weight is written :2."


class Phrase(NamedTuple):
    words: list[GrammarWord]
    weight: float


def _without_weight(text: str, place: str) -> tuple[str, float | None]:
    text = text.strip()
    found = _WEIGHT.search(text)
    if not found:
        return text, None
    try:
        weight = float(found[1].replace(",", "."))
    except ValueError:
        weight = math.nan
    if not 0 < weight <= _HIGHEST_WEIGHT:
        raise AsrkitError(
            f'{place}: the weight "{found[1]}" must be above 0 and at most {_HIGHEST_WEIGHT:g}.'
        )
    return text[: found.start()].strip(), weight


def _phrase(line: str, speller: Speller, place: str) -> Phrase:
    if len(line.split()) > _MOST_WORDS:
        raise AsrkitError(f"{place}: the line has over {_MOST_WORDS} words. Give one phrase a line.")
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


def read_phrases(listing: Listing, speller: Speller) -> list[Phrase]:
    """Return the phrase of each line that is neither empty nor begins with #."""
    lines = [(number, line.strip()) for number, line in enumerate(listing.lines, 1)]
    lines = [(number, line) for number, line in lines if line and not line.startswith("#")]
    if len(lines) > _MOST_PHRASES:
        raise AsrkitError(f"{listing.name} has over {_MOST_PHRASES:,} phrases. So many belong in --lm.")
    return [_phrase(line, speller, f"{listing.name}:{number}") for number, line in lines]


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
