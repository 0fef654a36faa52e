"""Forced alignment: where in a network's output the words of a known text lie."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asrkit.core.errors import AsrkitError, some
from asrkit.decoding.search.graph import DecodingGraph
from asrkit.decoding.search.graph_search import Scales, SearchConfig, best_path, penalized
from asrkit.decoding.timed.words import Token, Word
from asrkit.lang import symbols
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.graphs.transcript_graphs import Spellings, fewest_frames
from asrkit.lang.lexicon.entries import Spelling
from asrkit.lang.lexicon.speller import Speller

_MOST_RECORDS = 50_000_000
"""Frames × hypotheses, at 8 bytes each. Within that, about five minutes of speech, alignment is exact."""
_TRAILING_SECONDS = 0.08
"""CTC marks a token on a frame or two. A word lasts this much longer, unless the next one begins."""
_POOR_FIT = 0.06
_log = logging.getLogger(__name__)


class SpeltWord(NamedTuple):
    text: str
    spellings: Sequence[Spelling]


def _graph(words: Sequence[SpeltWord], speller: Speller) -> tuple[DecodingGraph, np.ndarray]:
    """Return the graph of the text, and each arc's word or -1. Word i leads from state i to state i + 1."""
    states, arcs = len(words) + 1, []
    for i, word in enumerate(words):
        for spelling in speller.encode(word.spellings):
            route = [i, *range(states, states + len(spelling) - 1), i + 1]
            arcs += [
                (source, target, token, i + 1) for source, target, token in zip(route, route[1:], spelling)
            ]
            states += len(spelling) - 1
    if speller.silence:
        arcs += [(i, i, speller.ids[speller.silence], 0) for i in range(len(words) + 1)]
    source, target, token, owner = np.array(arcs).T
    final_cost = np.where(np.arange(states) == len(words), 0, np.inf)
    built = Fst.build(source, target, token, owner, np.zeros(len(arcs)), final_cost)
    silent = built._replace(output=np.zeros_like(built.output))
    return DecodingGraph(silent, speller.tokens, [symbols.EPSILON]), built.output - 1


def align_words(
    x: np.ndarray,
    words: Sequence[SpeltWord],
    speller: Speller,
    frame_seconds: float,
    blank_penalty: float = 0.0,
) -> list[Word] | None:
    """Return the words with their times, or None if they do not fit.

    A word's confidence is how much of the best free reading's probability its own keeps, per token.
    """
    if not words:
        return []
    graph, owners = _graph(words, speller)
    x = penalized(x, blank_penalty)
    config = SearchConfig(math.inf, max(100, _MOST_RECORDS // max(1, len(x))))
    found = best_path(graph, x, config, Scales())
    if not found.complete:
        return None
    read = np.zeros(len(x), np.int64)
    tokens: list[list[tuple[str, int, int]]] = [[] for _ in words]
    for token, start, end, arc in zip(found.tokens, found.token_frames, found.token_ends, found.token_arcs):
        read[start:end] = token
        # A mark that stands alone lies in the pause before its word.
        if owners[arc] >= 0 and speller.tokens[token] != symbols.WORD_START:
            tokens[owners[arc]].append((speller.tokens[token], start, end))
    lost = np.append(0, np.cumsum(x.max(1) - x[np.arange(len(x)), read], dtype=np.float64))
    timed = []
    for word, own, following in zip(words, tokens, [*(each[0][1] for each in tokens[1:]), len(x)]):
        names, starts, ends = zip(*own)
        stop = min(ends[-1] * frame_seconds + _TRAILING_SECONDS, following * frame_seconds)
        times = [*(start * frame_seconds for start in starts), stop]
        fit = math.exp((lost[starts[0]] - lost[ends[-1]]) / len(own))
        timed.append(Word(word.text, times[0], stop, fit, tuple(map(Token, names, times, times[1:]))))
    return timed


def spell_text(text: str, speller: Speller, place: str) -> list[SpeltWord]:
    """Return the words of `text`, as they are written there unless normalising splits them."""
    words, unknown = [], []
    for field in text.split():
        normalized = speller.normalizer(field)
        for word in normalized:
            spellings = speller(word) if word.strip(symbols.WORD_START) else []
            if not spellings:
                unknown.append(field)
                letters = "".join(letter for letter in word if letter in speller.ids).strip(
                    symbols.WORD_START
                )
                spellings = speller(letters) if speller.by_pieces and letters else speller(symbols.UNKNOWN)
            if not spellings:
                raise AsrkitError(
                    f'{place}: "{field}" has no letter that the model knows. Write it out as it is spoken.'
                )
            words.append(SpeltWord(field if len(normalized) == 1 else word, spellings))
    if not words:
        raise AsrkitError(f"{place}: the text has no words to align.")
    if unknown and not speller.by_pieces and len(unknown) == len(words):
        raise AsrkitError(
            f"{place}: no word of the text is in the model's lexicon: {some(unknown)}. Check its language."
        )
    if unknown:
        how = "by their known letters" if speller.by_pieces else "as unknown speech"
        _log.warning(f"{place}: the model cannot spell {some(dict.fromkeys(unknown))}; aligned {how}")
    return words


def align_text(
    x: np.ndarray, words: Sequence[SpeltWord], speller: Speller, frame_seconds: float, place: str
) -> list[Word]:
    """Return the words with their times, or say why they cannot be had."""
    spellings = Spellings.build([speller.encode(word.spellings) for word in words], 0)
    if (needed := fewest_frames(spellings.graphs([np.arange(len(words))]))[0]) > len(x):
        raise AsrkitError(
            f"{place}: {len(words):,} words need at least {needed * frame_seconds:.2f} s, and the audio has "
            f"{len(x) * frame_seconds:.2f} s. Check that the text belongs to it."
        )
    if (timed := align_words(x, words, speller, frame_seconds)) is None:
        raise AsrkitError(
            f"{place}: the audio ends before the text does. Remove what is not spoken, or align shorter parts."
        )
    if np.median([word.confidence for word in timed]) < _POOR_FIT:
        _log.warning(
            f"{place}: the text fits the audio poorly, so the times may be wrong. Check that it belongs to it."
        )
    return timed
