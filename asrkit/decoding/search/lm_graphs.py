"""Decoding graphs that spell: over tokens alone, and over an LM's words with a way out for all others."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Sequence

import numpy as np

from asrkit.core.errors import AsrkitError, some
from asrkit.decoding.search.graph import DecodingGraph, word_starts
from asrkit.lang import symbols
from asrkit.lang.directory import Lang
from asrkit.lang.graphs import building as graphs
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.graphs.prefix_trees import compile_lg
from asrkit.lang.lexicon.speller import Speller
from asrkit.lang.lm import kneser_ney
from asrkit.lang.lm.ngram import NgramLm

_UNLISTED_SHARE = 0.03
"""The probability, after backing off to unigrams, of a word that the LM does not list."""
_SPELLING_ORDER = 3
_log = logging.getLogger(__name__)


def is_special(token: str) -> bool:
    """Tell whether a token, such as <s> or [UNK], is no part of any written word."""
    return re.fullmatch(r"<[^<>]+>|\[[^\[\]]+\]|", token) is not None


def _special(tokens: Sequence[str]) -> list[int]:
    return [index for index, token in enumerate(tokens) if index and is_special(token)]


def _with_pieces(words: Sequence[str], tokens: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Return `words` followed by the tokens, those that start a word first, and each token's label there."""
    order = 1 + np.argsort(~word_starts(tokens)[1:], kind="stable")
    label = np.zeros(len(tokens), np.int32)
    label[order] = len(words) + np.arange(len(order))
    return [*words, *(tokens[token] for token in order)], label


def piece_graph(arcs: Fst, tokens: Sequence[str]) -> DecodingGraph:
    """Return the graph that outputs the tokens that `arcs` reads, as pieces of words."""
    words, label = _with_pieces([symbols.EPSILON], tokens)
    return DecodingGraph(arcs._replace(output=label[arcs.input]), tokens, words, first_piece=1)


def any_pieces(tokens: Sequence[str], special: bool = True) -> DecodingGraph:
    """Return the graph of all token strings, over which the search is greedy decoding."""
    labels = np.setdiff1d(np.arange(1, len(tokens)), [] if special else _special(tokens))
    zeros = np.zeros_like(labels)
    return piece_graph(Fst.build(zeros, zeros, labels, labels, zeros, [0]), tokens)


def _with_spelling(arcs: Fst, hub: int, lang: Lang) -> DecodingGraph:
    """Add a detour from the state `hub` and back, which spells any word as the listed ones tend to be spelt."""
    spelt = [[lang.token_ids[token] - 1 for token in each[0]] for each in lang.lexicon.values()]
    spelt += [
        [token]
        for token in sorted({*np.flatnonzero(word_starts(lang.tokens)[1:])} - {each[0] for each in spelt})
    ]
    detour = graphs.ngram_token_graph(
        kneser_ney.estimate(spelt, lang.tokens[1:], _SPELLING_ORDER), lang.tokens
    )
    words, label = _with_pieces(lang.words, lang.tokens)
    offset, starts = len(arcs.final_cost), word_starts(lang.tokens)[detour.input]
    entering = (detour.source == detour.start) & starts
    kept = (entering | (~starts & (detour.source != detour.start))) & ~np.isin(
        detour.input, _special(lang.tokens)
    )
    exits = np.flatnonzero(detour.final_cost < np.inf)
    added = (
        (np.where(entering, hub, detour.source + offset)[kept], exits + offset),
        (detour.target[kept] + offset, np.full_like(exits, hub)),
        (detour.input[kept], np.zeros_like(exits)),
        (label[detour.input[kept]], np.zeros_like(exits)),
        ((detour.cost - entering * math.log(_UNLISTED_SHARE))[kept], detour.final_cost[exits]),
    )
    old = (arcs.source, arcs.target, arcs.input, arcs.output, arcs.cost)
    source, target, input, output, cost = (
        np.concatenate([column, *more], dtype=column.dtype) for column, more in zip(old, added)
    )
    final_cost = np.append(arcs.final_cost, np.full(len(detour.final_cost), np.inf))
    joined = Fst.build(source, target, input, output, cost, final_cost, arcs.start)
    return DecodingGraph(joined, lang.tokens, words, first_piece=len(lang.words))


def word_graph(lm: NgramLm, speller: Speller, name: object) -> DecodingGraph:
    """Return L∘G for those of the model's words that can be spelt. Pieces can also spell any other word."""
    marks = (symbols.SENTENCE_START, symbols.SENTENCE_END, symbols.UNKNOWN, symbols.EPSILON)
    spelt = {word: speller(word) for word in lm.vocabulary if word not in marks}
    lexicon = {word: spellings for word, spellings in spelt.items() if spellings}
    if not lexicon:
        raise AsrkitError(f"{name}: there is no word that the model can spell. Give an LM in its language.")
    if missing := [word for word in spelt if word not in lexicon]:
        _log.warning(
            f"{name}: left out {len(missing):,} of {len(spelt):,} words, which cannot be spelt: {some(missing)}"
        )
    lang = Lang.create(speller.tokens[1:], lexicon, speller.silence, speller.normalizer)
    grammar = graphs.grammar_graph(lm, lang)
    arcs = compile_lg(lang.spellings, grammar)
    if not speller.by_pieces:
        return DecodingGraph(arcs, lang.tokens, lang.words)
    backs_off = np.isin(np.arange(len(grammar.final_cost)), grammar.source[grammar.output == 0])
    return _with_spelling(arcs, int(np.argmin(backs_off)), lang)
