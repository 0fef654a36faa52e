"""L, G and P as transducers. H is never built: the search applies it on the fly."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import kaldifst
import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.fsa.token_lm import TokenLm
from asrkit.lang import symbols
from asrkit.lang.directory import Lang
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.graphs.ngram_graph import NgramGraph, graph_parts
from asrkit.lang.lm.ngram import NgramLm

_ENDS_STRING = 0
_LEFT_OUT = -1


def lexicon_graph(lang: Lang, disambiguated: bool) -> Fst:
    """Return L, from tokens to words. Silence is optional, once, at every word boundary and both ends.

    Like the numerator, L is unweighted. With `disambiguated` it also passes G's `#0` through.
    """
    ids = {token: index for index, token in enumerate(lang.all_tokens)}
    # A word ends in `boundary`, and the next one starts from `ready`, after silence or none.
    boundary = 0
    ready = 1 if lang.silence else 0
    num_states = ready + 1
    arcs = []
    if lang.silence:
        arcs.append((boundary, ready, 0, 0))
    if disambiguated:
        arcs.append((ready, ready, ids[symbols.BACKOFF], len(lang.words)))

    for word, spelling in lang.disambiguated:
        labels = [ids[token] for token in spelling]
        if not disambiguated:
            labels = [label for label in labels if label < len(lang.tokens)]
        is_silence = word == symbols.EPSILON
        source = boundary if is_silence else ready
        output = lang.word_ids[word]
        for label in labels[:-1]:
            arcs.append((source, num_states, label, output))
            source = num_states
            num_states += 1
            output = 0
        arcs.append((source, ready if is_silence else boundary, labels[-1], output))

    sources, targets, inputs, outputs = np.array(arcs).T
    final_cost = np.where(np.arange(num_states) == ready, 0, np.inf)
    return Fst.build(sources, targets, inputs, outputs, np.zeros(len(arcs)), final_cost)


def _backoff_graph(lm: NgramGraph | TokenLm, label: np.ndarray, backoff_label: int) -> Fst:
    """Return a model with back-off as a transducer. Each arc has a `label`, `_ENDS_STRING` or `_LEFT_OUT`."""
    reads = label > 0
    ends = label == _ENDS_STRING
    backs_off = np.flatnonzero(lm.backoff >= 0)
    final_weight = np.full(len(lm.backoff), -np.inf)
    np.logaddexp.at(final_weight, lm.source[ends], lm.weight[ends])
    return Fst.build(
        source=np.append(lm.source[reads], backs_off),
        target=np.append(lm.target[reads], lm.backoff[backs_off]),
        input=np.append(label[reads], np.full(len(backs_off), backoff_label)),
        output=np.append(label[reads], np.zeros_like(backs_off)),
        cost=-np.append(lm.weight[reads], lm.backoff_weight[backs_off]),
        final_cost=-final_weight,
    )


def _ngram_parts(lm: NgramLm, ids: Mapping[str, int], backoff_label: int) -> Iterator[Fst]:
    """Yield the model's transducer in parts. Words without one of the `ids` are left out."""
    label = np.array([ids.get(word, _LEFT_OUT) for word in lm.vocabulary])
    label[lm.ids[symbols.SENTENCE_END]] = _ENDS_STRING
    for part in graph_parts(lm):
        yield _backoff_graph(part, label[part.word], backoff_label)


def _grammar_parts(lm: NgramLm, lang: Lang) -> Iterator[Fst]:
    ids = lang.word_ids | {symbols.UNKNOWN: _LEFT_OUT, symbols.EPSILON: _LEFT_OUT}
    return _ngram_parts(lm, ids, backoff_label=len(lang.words))


def grammar_graph(lm: NgramLm, lang: Lang) -> Fst:
    """Return G, with `#0` on back-off arcs. It holds only words of the lexicon, and not `<UNK>`."""
    return Fst.join(_grammar_parts(lm, lang))


def write_grammar_graph(path: Path, lm: NgramLm, lang: Lang) -> None:
    """Write `grammar_graph` without holding it in memory."""
    Fst.save_parts(path, _grammar_parts(lm, lang))


def word_loop(lang: Lang) -> Fst:
    """Return a G that accepts any words at no cost."""
    left_out = (symbols.EPSILON, symbols.UNKNOWN)
    words = np.array([index for word, index in lang.word_ids.items() if word not in left_out])
    zeros = np.zeros(len(words), np.int64)
    return Fst.build(zeros, zeros, input=words, output=words, cost=zeros, final_cost=[0.0])


def token_graph(lm: TokenLm) -> Fst:
    """Return P as a transducer from tokens to the same tokens, with epsilon for back-off."""
    return _backoff_graph(lm, lm.label, backoff_label=0)


def ngram_token_graph(lm: NgramLm, tokens: Sequence[str]) -> Fst:
    """Return a model over the names of tokens as a transducer from tokens to the same tokens."""
    ids = {token: index for index, token in enumerate(tokens) if index > 0}
    return Fst.join(_ngram_parts(lm, ids, backoff_label=0))


def compose(left: Fst, right: Fst) -> Fst:
    """Return left∘right, with each state's arcs sorted by input."""
    left_fst = left.to_openfst()
    right_fst = right.to_openfst()
    kaldifst.arcsort(left_fst, "olabel")
    kaldifst.arcsort(right_fst, "ilabel")
    graph = Fst.from_openfst(kaldifst.compose(left_fst, right_fst))
    if not graph.output.any():
        raise AsrkitError("the decoding graph is empty: P allows no word of the lexicon. Use another method.")
    return Fst.build(
        graph.source, graph.target, graph.input, graph.output, graph.cost, graph.final_cost, graph.start
    )
