"""The transducers H, L, G and P, and their composition.

G and P are back-off n-gram models. Each has a state for every history that some n-gram continues, and a back-off arc
from that state to the next shorter history. Decoding never builds H, because the search applies it on the fly.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.progress import progress
from asrkit.fsa.token_lm import TokenLm
from asrkit.lang import symbols
from asrkit.lang.chunks import chunks
from asrkit.lang.directory import Lang
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.lm.ngram import NgramLm, whole_histories

_ENDS_STRING = 0
"""The label of `</s>`, which becomes a final weight."""
_LEFT_OUT = -1
"""The label of a word that gets no arc."""


class _BackoffStates(NamedTuple):
    """Consecutive states of an n-gram model's graph, with their arcs. Weights are natural logarithms."""

    source: np.ndarray
    """[arcs], counted from the first of these states."""
    target: np.ndarray
    word: np.ndarray
    """An index into the vocabulary. An arc that reads `</s>` ends the sentence, whatever its target."""
    weight: np.ndarray
    backoff: np.ndarray
    """[states]: the state that each one backs off to, or -1."""
    backoff_weight: np.ndarray


def _number_states(lm: NgramLm, start: int) -> np.ndarray:
    """Return each n-gram node's state, or -1 if no longer n-gram continues it. `start` gets state 0."""
    is_state = np.zeros(len(lm.key), bool)
    for nodes in chunks(1, len(lm.key)):
        history, _ = lm.split_keys(nodes)
        is_state[history] = True
    is_state[start] = False

    state = np.full(len(lm.key), -1, np.int32)
    state[start] = 0
    num_states = 1
    for nodes in chunks(0, len(lm.key)):
        found = nodes.start + np.flatnonzero(is_state[nodes])
        state[found] = num_states + np.arange(len(found))
        num_states += len(found)
    return state


def _follow_backoff(lm: NgramLm, state: np.ndarray, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the state that each node leads to, and the back-off weight on the way.

    A node that is not a state backs off at once to its longest suffix that is one.
    """
    target = state[nodes]
    weight = np.zeros(len(nodes))
    leaves = np.flatnonzero(target < 0)
    if len(leaves):
        target[leaves], further = _follow_backoff(lm, state, lm.suffix[nodes[leaves]])
        weight[leaves] = lm.backoff[nodes[leaves]] + further
    return target, weight


def _states_of(
    lm: NgramLm, state: np.ndarray, histories: np.ndarray, children: slice, for_summing: bool
) -> _BackoffStates:
    """Return the states of the nodes `histories`. The nodes `children`, which continue them, become the arcs."""
    nodes = np.arange(children.start, children.stop)
    history, word = lm.split_keys(children)
    weight = lm.log_prob[children].astype(np.float64)
    if for_summing:
        longer = history > 0
        surplus = np.exp(weight[longer]) - np.exp(lm.backed_off(nodes[longer]))
        with np.errstate(divide="ignore"):
            weight[longer] = np.log(np.maximum(surplus, 0))
    target, extra_weight = _follow_backoff(lm, state, nodes)
    weight += np.where(word == lm.ids[symbols.SENTENCE_END], 0, extra_weight)
    possible = (word != lm.ids[symbols.SENTENCE_START]) & (weight > -np.inf)

    backoff, extra_backoff_weight = _follow_backoff(lm, state, lm.suffix[histories])
    return _BackoffStates(
        source=state[history[possible]] - state[histories[0]],
        target=target[possible],
        word=word[possible],
        weight=weight[possible],
        backoff=np.where(histories == 0, -1, backoff),
        backoff_weight=lm.backoff[histories] + extra_backoff_weight,
    )


def _backoff_states(lm: NgramLm, for_summing: bool = False) -> Iterator[_BackoffStates]:
    """Yield the states of the model's graph in order, a chunk at a time. State 0 is the start.

    In a graph, a back-off arc can be taken even where the n-gram is listed. That hardly changes a best path, but a
    sum over paths would count the n-gram twice. So `for_summing` subtracts the back-off route's probability from
    each arc, and drops the arc if nothing is left.
    """
    start = lm.ids[symbols.SENTENCE_START] + 1
    state = _number_states(lm, start)
    first_opening, last_opening = lm.first_child(np.array([start, start + 1]))
    yield _states_of(lm, state, np.array([start]), slice(first_opening, last_opening), for_summing)

    size = len(lm.vocabulary)
    before = whole_histories(lm.key, size, 1, first_opening)
    after = whole_histories(lm.key, size, last_opening, len(lm.key))
    with progress(None, "graph", len(lm.key), "n-grams", unit_scale=True) as bar:
        for children in itertools.chain(before, after):
            history, _ = lm.split_keys(children)
            histories = history[np.diff(history, prepend=-1) > 0]
            yield _states_of(lm, state, histories, children, for_summing)
            bar.update(len(history))


def from_ngram(lm: NgramLm, tokens: Sequence[str]) -> TokenLm:
    """Return `lm` as P, for the LF-MMI denominator. N-grams of symbols that are not tokens are left out."""
    parts = []
    first_state = 0
    for part in _backoff_states(lm, for_summing=True):
        parts.append(part._replace(source=part.source + first_state))
        first_state += len(part.backoff)
    graph = _BackoffStates(*map(np.concatenate, zip(*parts)))

    ids = {token: index for index, token in enumerate(tokens) if index > 0}
    ids[symbols.SENTENCE_END] = _ENDS_STRING
    ids.setdefault(symbols.UNKNOWN, ids.get(symbols.UNKNOWN.lower(), _LEFT_OUT))
    label = np.array([ids.get(word, _LEFT_OUT) for word in lm.vocabulary])[graph.word]
    weight = np.where(label == _LEFT_OUT, -np.inf, graph.weight)
    return TokenLm.build(
        len(tokens), graph.source, graph.target, label, weight, graph.backoff, graph.backoff_weight
    )


def build_h(num_tokens: int) -> Fst:
    """Return H, the CTC topology. State i has just read token i, whose input label is i + 1, since 0 is epsilon."""
    source, target = np.divmod(np.arange(num_tokens**2), num_tokens)
    output = np.where(source == target, 0, target)
    return Fst.build(source, target, target + 1, output, np.zeros(len(source)), np.zeros(num_tokens))


def build_l(lang: Lang, disambiguated: bool) -> Fst:
    """Return L, from tokens to words. One optional silence may stand at every word boundary and at both ends.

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


def _backoff_graph(lm: _BackoffStates | TokenLm, label: np.ndarray, backoff_label: int) -> Fst:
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
    """Yield the model's transducer in parts, for `Fst.join`. Words that are not in `ids` are left out."""
    label = np.array([ids.get(word, _LEFT_OUT) for word in lm.vocabulary])
    label[lm.ids[symbols.SENTENCE_END]] = _ENDS_STRING
    for part in _backoff_states(lm):
        yield _backoff_graph(part, label[part.word], backoff_label)


def _grammar_parts(lm: NgramLm, lang: Lang) -> Iterator[Fst]:
    ids = lang.word_ids | {symbols.UNKNOWN: _LEFT_OUT, symbols.EPSILON: _LEFT_OUT}
    return _ngram_parts(lm, ids, backoff_label=len(lang.words))


def build_g(lm: NgramLm, lang: Lang) -> Fst:
    """Return G, with `#0` on back-off arcs. It holds only words of the lexicon, and not `<UNK>`."""
    return Fst.join(_grammar_parts(lm, lang))


def write_g(path: Path, lm: NgramLm, lang: Lang) -> None:
    """Write G a part at a time, without holding all of it in memory."""
    Fst.save_parts(path, _grammar_parts(lm, lang))


def build_word_loop(lang: Lang) -> Fst:
    """Return a G that accepts any words at no cost."""
    left_out = (symbols.EPSILON, symbols.UNKNOWN)
    words = np.array([index for word, index in lang.word_ids.items() if word not in left_out])
    zeros = np.zeros(len(words), np.int64)
    return Fst.build(zeros, zeros, input=words, output=words, cost=zeros, final_cost=[0.0])


def build_p(lm: TokenLm) -> Fst:
    """Return P as a transducer from tokens to the same tokens, with epsilon for back-off."""
    return _backoff_graph(lm, lm.label, backoff_label=0)


def build_token_ngram(lm: NgramLm, tokens: Sequence[str]) -> Fst:
    """Return a model over the names of tokens as a transducer from tokens to the same tokens."""
    ids = {token: index for index, token in enumerate(tokens) if index > 0}
    return Fst.join(_ngram_parts(lm, ids, backoff_label=0))


def compose(left: Fst, right: Fst) -> Fst:
    """Return left∘right, with each state's arcs sorted by input."""
    import kaldifst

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
