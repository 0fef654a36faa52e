"""Decoding graphs, from an LM over words, from an LM over tokens, or with no LM.

With characters or BPE a graph can also output tokens, as pieces of words. That gives it an open vocabulary.
"""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from asrkit.core.cache import cached, user_cache_folder
from asrkit.core.errors import AsrkitError, some
from asrkit.fsa.token_lm import TokenLm
from asrkit.lang import symbols
from asrkit.lang.directory import Lang
from asrkit.lang.graphs import building as graphs
from asrkit.lang.graphs.decoding_graph import DecodingGraph, piece_labels, word_starts
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.graphs.prefix_trees import compile_lg
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.lang.lm import kneser_ney
from asrkit.lang.lm.lm_files import word_lm
from asrkit.lang.lm.ngram import NgramLm
from asrkit.lang.text.normalization import MARK

_OOV_SHARE = 0.03
"""The unigram probability of all out-of-vocabulary words together, where no tuning set measures it."""
_SPELLING_ORDER = 3
_LETTER_SPELLING_ORDER = 5
_TEXT_ORDER = 3
_TEXT_PRUNING = (0, 0, 1)
"""The LM that `load_or_build_lm_graph` estimates from plain text."""
_CACHE_VERSION = 2
"""Raise this when the same inputs should give a different graph."""
_MARKS = (*symbols.LM_MARKS, symbols.EPSILON)
_log = logging.getLogger(__name__)


def is_special(token: str) -> bool:
    """Return whether a token, such as <s> or [UNK], is not part of any written word."""
    return not token or MARK.fullmatch(token) is not None


def _special_ids(tokens: Sequence[str]) -> list[int]:
    return [index for index, token in enumerate(tokens) if index and is_special(token)]


def _append_pieces(words: Sequence[str], tokens: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Return the output symbols, which are `words` and then the tokens, and each token's output label."""
    labels = piece_labels(tokens, len(words))
    in_label_order = 1 + np.argsort(labels[1:])
    return [*words, *(tokens[token] for token in in_label_order)], labels


def output_as_pieces(arcs: Fst, tokens: Sequence[str]) -> DecodingGraph:
    """Return `arcs` as a decoding graph that outputs the tokens that it reads, as pieces of words."""
    words, labels = _append_pieces([symbols.EPSILON], tokens)
    return DecodingGraph(arcs._replace(output=labels[arcs.input]), tokens, words, first_piece=1)


def build_token_loop(tokens: Sequence[str], special: bool = True) -> DecodingGraph:
    """Return the graph that accepts any token string at no cost. Searching it is greedy decoding.

    Without `special`, tokens such as <s> are not accepted.
    """
    labels = np.setdiff1d(np.arange(1, len(tokens)), [] if special else _special_ids(tokens))
    zeros = np.zeros_like(labels)
    return output_as_pieces(Fst.build(zeros, zeros, labels, labels, zeros, [0]), tokens)


def build_token_ngram_graph(lm: NgramLm, tokens: Sequence[str]) -> DecodingGraph:
    """Return the decoding graph of an n-gram model over characters or BPE pieces."""
    return output_as_pieces(graphs.build_token_ngram(lm, tokens), tokens)


def build_piece_graph(tokens: Sequence[str], token_lm: TokenLm | None) -> DecodingGraph:
    """Return the graph for characters or BPE without a word LM: P for an LF-MMI model, or else any token string."""
    return output_as_pieces(graphs.build_p(token_lm), tokens) if token_lm else build_token_loop(tokens)


def build_lexicon_graph(lang: Lang, token_lm: TokenLm | None) -> DecodingGraph:
    """Return the graph for phones without a word LM: P∘L for an LF-MMI model, or else a loop over L."""
    arcs = compile_lg(lang.spellings, graphs.build_word_loop(lang))
    if token_lm:
        arcs = graphs.compose(graphs.build_p(token_lm), arcs)
    return DecodingGraph(arcs, lang.tokens, lang.words)


def build_lg(lang: Lang, grammar: Fst) -> DecodingGraph:
    """Return L∘G, which outputs only words of the lexicon."""
    return DecodingGraph(compile_lg(lang.spellings, grammar), lang.tokens, lang.words)


def build_hlg(graph: DecodingGraph, lm_scale: float, word_penalty: float) -> Fst:
    """Return H∘`graph` with the scales folded into its costs, for decoders that do not apply H themselves."""
    arcs = graph.arcs
    cost = lm_scale * arcs.cost + word_penalty * graph.starts_word(arcs.output)
    final_cost = arcs.final_cost.copy()
    final_cost[final_cost < np.inf] *= lm_scale
    scaled = arcs._replace(cost=cost.astype(np.float32), final_cost=final_cost)
    return graphs.compose(graphs.build_h(len(graph.tokens)), scaled)


def _spelling_model(lang: Lang, order: int) -> Fst:
    """Return the graph of a token n-gram that is estimated on the lexicon's words, each as a sentence.

    Every token that can begin a word is added as a sentence, so that any word has a path.
    """
    sentences = [[lang.token_ids[token] - 1 for token in spellings[0]] for spellings in lang.lexicon.values()]
    first_tokens = set(np.flatnonzero(word_starts(lang.tokens)[1:]).tolist())
    unseen = first_tokens - {sentence[0] for sentence in sentences}
    sentences += [[token] for token in sorted(unseen)]
    lm = kneser_ney.estimate(sentences, lang.tokens[1:], order)
    return graphs.build_token_ngram(lm, lang.tokens)


def _flat_spelling_model(lang: Lang) -> Fst:
    """Return a graph in which any word costs the log of the lexicon's size, however it is spelt.

    It is for a model whose own LM judges spellings. A second judge would make a long word dearer than leaving it out.
    """
    labels = np.arange(1, len(lang.tokens))
    continues = ~word_starts(lang.tokens)[1:]
    cost = np.where(continues, 0, math.log(len(lang.lexicon)))
    return Fst.build(continues.astype(int), np.ones_like(labels), labels, labels, cost, [np.inf, 0])


def _build_open_lg(lang: Lang, grammar: Fst, oov_share: float, spelling: Fst) -> DecodingGraph:
    """Return L∘G with a spelling model for out-of-vocabulary words, entered and left at G's unigram state."""
    arcs = compile_lg(lang.spellings, grammar)
    backs_off = np.isin(np.arange(len(grammar.final_cost)), grammar.source[grammar.output == 0])
    unigram_state = int(np.argmin(backs_off))
    words, labels = _append_pieces(lang.words, lang.tokens)
    offset = len(arcs.final_cost)

    starts_word = word_starts(lang.tokens)[spelling.input]
    from_start = spelling.source == spelling.start
    entering = from_start & starts_word
    within = ~from_start & ~starts_word
    kept = (entering | within) & ~np.isin(spelling.input, _special_ids(lang.tokens))
    exits = np.flatnonzero(spelling.final_cost < np.inf)
    epsilons = np.zeros_like(exits)

    def join_arcs(old: np.ndarray, of_spelling: np.ndarray, of_exits: np.ndarray) -> np.ndarray:
        return np.concatenate([old, of_spelling[kept], of_exits], dtype=old.dtype)

    whole = Fst.build(
        join_arcs(arcs.source, np.where(entering, unigram_state, spelling.source + offset), exits + offset),
        join_arcs(arcs.target, spelling.target + offset, np.full_like(exits, unigram_state)),
        join_arcs(arcs.input, spelling.input, epsilons),
        join_arcs(arcs.output, labels[spelling.input], epsilons),
        join_arcs(arcs.cost, spelling.cost - entering * math.log(oov_share), spelling.final_cost[exits]),
        np.append(arcs.final_cost, np.full(len(spelling.final_cost), np.inf)),
        arcs.start,
    )
    return DecodingGraph(whole, lang.tokens, words, first_piece=len(lang.words))


def build_lm_graph(lm: NgramLm, tokenizer: Tokenizer, name: object, flat_oov: bool = False) -> DecodingGraph:
    """Return L∘G for the words of `lm` that the tokenizer can spell. With pieces, the vocabulary is open.

    With `flat_oov`, all other words cost the same. Otherwise an n-gram model of tokens scores their spellings.
    """
    spelt = {word: tokenizer(word) for word in lm.vocabulary if word not in _MARKS}
    lexicon = {word: spellings for word, spellings in spelt.items() if spellings}
    if not lexicon:
        raise AsrkitError(f"{name}: there is no word that the model can spell. Give an LM in its language.")
    missing = [word for word in spelt if word not in lexicon]
    if missing:
        _log.warning(
            f"{name}: left out {len(missing):,} of {len(spelt):,} words, which cannot be spelt: {some(missing)}"
        )
    lang = Lang.create(tokenizer.tokens[1:], lexicon, tokenizer.silence, tokenizer.normalizer)
    grammar = graphs.build_g(lm, lang)
    if not tokenizer.by_pieces:
        return build_lg(lang, grammar)
    spelling = _flat_spelling_model(lang) if flat_oov else _spelling_model(lang, _SPELLING_ORDER)
    return _build_open_lg(lang, grammar, _OOV_SHARE, spelling)


def load_or_build_lm_graph(path: Path, tokenizer: Tokenizer, flat_oov: bool = False) -> DecodingGraph:
    """Return `build_lm_graph` of an ARPA file or a text. It is compiled once, into the user's cache folder."""
    if not path.is_file():
        raise AsrkitError(f"{path}: there is no such file. Give the LM as an ARPA file or as plain text.")

    def build(output: Path) -> None:
        _log.info(f"compiling the graph of {path}; later runs read it from the cache")
        lm = word_lm(path, tokenizer.normalizer, _TEXT_ORDER, _TEXT_PRUNING)
        build_lm_graph(lm, tokenizer, path, flat_oov).save(output)

    inputs = {
        "version": _CACHE_VERSION,
        "lm": path,
        "flat_oov": flat_oov,
        "tokens": list(tokenizer.tokens),
        "rules": dataclasses.asdict(tokenizer.normalizer),
        "silence": tokenizer.silence,
        "lexicon": tokenizer.lexicon_source,
        "bpe": tokenizer.bpe and tokenizer.bpe.serialized_model_proto().hex(),
        "g2p": tokenizer.g2p_path,
    }
    return DecodingGraph.load(cached(user_cache_folder() / "LG.npz", inputs, build))


def measure_oov_rate(lang: Lang, texts: Iterable[str]) -> float:
    """Return the out-of-vocabulary rate of `texts`. One such word is added, so that the rate is never 0."""
    words = [word for text in texts for word in lang.normalizer(text)]
    num_oov = sum(word not in lang.lexicon for word in words)
    return (num_oov + 1) / (len(words) + 1)


def build_open_lg(lang: Lang, grammar: Fst, oov_share: float) -> DecodingGraph:
    """Return L∘G for characters or BPE, with `oov_share` of the unigram probability for out-of-vocabulary words."""
    are_letters = all(len(token) == 1 or is_special(token) for token in lang.tokens)
    order = _LETTER_SPELLING_ORDER if are_letters else _SPELLING_ORDER
    return _build_open_lg(lang, grammar, oov_share, _spelling_model(lang, order))
