"""L, G and P as transducers. H is never built: the search applies it on the fly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import kaldifst
import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.fsa.token_lm import TokenLm
from asrkit.lang import symbols
from asrkit.lang.directory import Lang
from asrkit.lang.ngram import NgramLm
from asrkit.lang.transducer import Transducer


def lexicon_graph(lang: Lang, disambiguated: bool) -> Transducer:
    """Return L, from tokens to words. Silence is optional, once, at every word boundary and both ends.

    Like the numerator, L is unweighted. With `disambiguated` it also passes G's `#0` through.
    """
    ids = {token: index for index, token in enumerate(lang.all_tokens)}
    # A word ends in `boundary`, and the next one starts from `ready`, after silence or none.
    boundary, ready = (0, 1) if lang.silence else (0, 0)
    states = ready + 1
    arcs = [(boundary, ready, 0, 0)] if lang.silence else []
    if disambiguated:
        arcs.append((ready, ready, ids[symbols.BACKOFF], len(lang.words)))
    for word, spelling in lang.disambiguated:
        labels = [ids[token] for token in spelling if disambiguated or ids[token] < len(lang.tokens)]
        output = lang.word_ids[word]
        source, last = (ready, boundary) if output else (boundary, ready)
        for label in labels[:-1]:
            arcs.append((source, states, label, output))
            source, states, output = states, states + 1, 0
        arcs.append((source, last, labels[-1], output))
    sources, targets, inputs, outputs = np.array(arcs).T
    final_cost = np.where(np.arange(states) == ready, 0, np.inf)
    return Transducer.build(sources, targets, inputs, outputs, np.zeros(len(arcs)), final_cost)


def _backoff_graph(lm: Any, label: np.ndarray, backoff_label: int) -> Transducer:
    """Return a model with back-off as a transducer. Arcs labelled 0 end the string; -1 are left out."""
    reading, ending = label > 0, label == 0
    backing = np.flatnonzero(lm.backoff >= 0)
    final = np.full(len(lm.backoff), -np.inf)
    np.logaddexp.at(final, lm.source[ending], lm.weight[ending])
    return Transducer.build(
        np.append(lm.source[reading], backing),
        np.append(lm.target[reading], lm.backoff[backing]),
        np.append(label[reading], np.full(len(backing), backoff_label)),
        np.append(label[reading], np.zeros(len(backing))),
        -np.append(lm.weight[reading], lm.backoff_weight[backing]),
        -final,
    )


def grammar_graph(lm: NgramLm, lang: Lang) -> Transducer:
    """Return G, with `#0` on back-off arcs. It holds only words of the lexicon, and not `<UNK>`."""
    ids = lang.word_ids | {symbols.UNKNOWN: -1, symbols.EPSILON: -1, symbols.SENTENCE_END: 0}
    graph = lm.graph(for_summing=False)
    return _backoff_graph(
        graph, np.array([ids.get(word, -1) for word in lm.vocabulary])[graph.word], len(lang.words)
    )


def word_loop(lang: Lang) -> Transducer:
    """Return a G that accepts any words at no cost."""
    words = np.array([index for word, index in lang.word_ids.items() if index and word != symbols.UNKNOWN])
    zeros = np.zeros(len(words), np.int64)
    return Transducer.build(zeros, zeros, words, words, zeros, [0.0])


def token_graph(lm: TokenLm) -> Transducer:
    """Return P as a transducer from tokens to the same tokens, with epsilon for back-off."""
    return _backoff_graph(lm, lm.label, 0)


def ngram_token_graph(lm: NgramLm, tokens: Sequence[str]) -> Transducer:
    """Return a model over the names of tokens as a transducer from tokens to the same tokens."""
    ids = {token: index for index, token in enumerate(tokens) if index} | {symbols.SENTENCE_END: 0}
    graph = lm.graph(for_summing=False)
    return _backoff_graph(graph, np.array([ids.get(word, -1) for word in lm.vocabulary])[graph.word], 0)


def compose(left: Transducer, right: Transducer) -> Transducer:
    first, second = left.to_openfst(), right.to_openfst()
    kaldifst.arcsort(first, "olabel")
    kaldifst.arcsort(second, "ilabel")
    graph = Transducer.from_openfst(kaldifst.compose(first, second))
    if not graph.output.any():
        raise AsrkitError("the decoding graph is empty: P allows no word of the lexicon. Use another method.")
    return Transducer.build(
        graph.source, graph.target, graph.input, graph.output, graph.cost, graph.final_cost, graph.start
    )
