"""Decoding graphs that spell: over tokens alone, and over an LM's words with a way out for all others."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from asrkit.core.errors import AsrkitError, some
from asrkit.lang import symbols
from asrkit.lang.directory import Lang
from asrkit.lang.graphs import building as graphs
from asrkit.lang.graphs.decoding_graph import DecodingGraph, piece_labels, word_starts
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.graphs.prefix_trees import compile_lg
from asrkit.lang.lexicon.speller import Speller
from asrkit.lang.lm import kneser_ney
from asrkit.lang.lm.ngram import NgramLm

_UNLISTED_SHARE = 0.03
"""The probability, after backing off to unigrams, of a word that the LM does not list."""
_SPELLING_ORDER = 3
_LETTER_SPELLING_ORDER = 5
_MARKS = (*symbols.LM_MARKS, symbols.EPSILON)
_log = logging.getLogger(__name__)


def is_special(token: str) -> bool:
    """Return whether a token, such as <s> or [UNK], is no part of any written word."""
    return re.fullmatch(r"<[^<>]+>|\[[^\[\]]+\]|", token) is not None


def _special_ids(tokens: Sequence[str]) -> list[int]:
    return [index for index, token in enumerate(tokens) if index and is_special(token)]


def _with_pieces(words: Sequence[str], tokens: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Return `words` followed by the tokens as pieces, and each token's label there."""
    labels = piece_labels(tokens, len(words))
    in_label_order = 1 + np.argsort(labels[1:])
    return [*words, *(tokens[token] for token in in_label_order)], labels


def piece_graph(arcs: Fst, tokens: Sequence[str]) -> DecodingGraph:
    """Return the graph that outputs the tokens that `arcs` reads, as pieces of words."""
    words, labels = _with_pieces([symbols.EPSILON], tokens)
    return DecodingGraph(arcs._replace(output=labels[arcs.input]), tokens, words, first_piece=1)


def any_pieces(tokens: Sequence[str], special: bool = True) -> DecodingGraph:
    """Return the graph of all token strings, over which the search is greedy decoding."""
    labels = np.setdiff1d(np.arange(1, len(tokens)), [] if special else _special_ids(tokens))
    zeros = np.zeros_like(labels)
    return piece_graph(Fst.build(zeros, zeros, labels, labels, zeros, [0]), tokens)


def _spelling_model(lang: Lang, order: int) -> Fst:
    """Return the graph of an n-gram of tokens whose sentences are the lexicon's words. It can begin any word."""
    sentences = [[lang.token_ids[token] - 1 for token in spellings[0]] for spellings in lang.lexicon.values()]
    first_tokens = set(np.flatnonzero(word_starts(lang.tokens)[1:]).tolist())
    unseen = first_tokens - {sentence[0] for sentence in sentences}
    sentences += [[token] for token in sorted(unseen)]
    lm = kneser_ney.estimate(sentences, lang.tokens[1:], order)
    return graphs.ngram_token_graph(lm, lang.tokens)


def _with_spelling(arcs: Fst, grammar: Fst, lang: Lang, unlisted_share: float, order: int) -> DecodingGraph:
    """Return L∘G with a detour from G's unigram state and back, which spells any word as the listed ones are."""
    backs_off = np.isin(np.arange(len(grammar.final_cost)), grammar.source[grammar.output == 0])
    hub = int(np.argmin(backs_off))
    detour = _spelling_model(lang, order)
    words, labels = _with_pieces(lang.words, lang.tokens)
    offset = len(arcs.final_cost)

    starts_word = word_starts(lang.tokens)[detour.input]
    from_start = detour.source == detour.start
    entering = from_start & starts_word
    within = ~from_start & ~starts_word
    kept = (entering | within) & ~np.isin(detour.input, _special_ids(lang.tokens))
    exits = np.flatnonzero(detour.final_cost < np.inf)
    epsilons = np.zeros_like(exits)

    def joined(old: np.ndarray, of_detour: np.ndarray, of_exits: np.ndarray) -> np.ndarray:
        return np.concatenate([old, of_detour[kept], of_exits], dtype=old.dtype)

    whole = Fst.build(
        joined(arcs.source, np.where(entering, hub, detour.source + offset), exits + offset),
        joined(arcs.target, detour.target + offset, np.full_like(exits, hub)),
        joined(arcs.input, detour.input, epsilons),
        joined(arcs.output, labels[detour.input], epsilons),
        joined(arcs.cost, detour.cost - entering * math.log(unlisted_share), detour.final_cost[exits]),
        np.append(arcs.final_cost, np.full(len(detour.final_cost), np.inf)),
        arcs.start,
    )
    return DecodingGraph(whole, lang.tokens, words, first_piece=len(lang.words))


def word_graph(lm: NgramLm, speller: Speller, name: object) -> DecodingGraph:
    """Return L∘G for those of the model's words that can be spelt. Pieces can also spell any other word."""
    spelt = {word: speller(word) for word in lm.vocabulary if word not in _MARKS}
    lexicon = {word: spellings for word, spellings in spelt.items() if spellings}
    if not lexicon:
        raise AsrkitError(f"{name}: there is no word that the model can spell. Give an LM in its language.")
    missing = [word for word in spelt if word not in lexicon]
    if missing:
        _log.warning(
            f"{name}: left out {len(missing):,} of {len(spelt):,} words, which cannot be spelt: {some(missing)}"
        )
    lang = Lang.create(speller.tokens[1:], lexicon, speller.silence, speller.normalizer)
    grammar = graphs.grammar_graph(lm, lang)
    arcs = compile_lg(lang.spellings, grammar)
    if not speller.by_pieces:
        return DecodingGraph(arcs, lang.tokens, lang.words)
    return _with_spelling(arcs, grammar, lang, _UNLISTED_SHARE, _SPELLING_ORDER)


def share_of_unlisted_words(lang: Lang, texts: Iterable[str]) -> float:
    """Return how much of `texts` the lexicon lacks, as if they had one more such word, so that it is never 0."""
    words = [word for text in texts for word in lang.normalizer(text)]
    unlisted = sum(word not in lang.lexicon for word in words)
    return (unlisted + 1) / (len(words) + 1)


def open_vocabulary_graph(lang: Lang, grammar: Fst, unlisted_share: float) -> DecodingGraph:
    """Return L∘G for characters or BPE, in which an n-gram of the lexicon's spellings can spell any other word."""
    are_letters = all(len(token) == 1 or is_special(token) for token in lang.tokens)
    order = _LETTER_SPELLING_ORDER if are_letters else _SPELLING_ORDER
    return _with_spelling(compile_lg(lang.spellings, grammar), grammar, lang, unlisted_share, order)
