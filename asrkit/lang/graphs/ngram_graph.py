"""An n-gram model as an acceptor with back-off, with a state for each history that some n-gram continues."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from asrkit.core.progress import progress
from asrkit.lang.chunks import chunks
from asrkit.lang.lm.ngram import NgramLm, whole_histories
from asrkit.lang.symbols import SENTENCE_END, SENTENCE_START


class NgramGraph(NamedTuple):
    """A run of states with their arcs. State 0 is the start, and weights are natural logarithms."""

    source: np.ndarray
    """[arcs], counted from the run's first state."""
    target: np.ndarray
    word: np.ndarray
    """An index into the vocabulary. An arc that reads `</s>` ends the sentence, whatever its target."""
    weight: np.ndarray
    backoff: np.ndarray
    """[states]: the state that each one backs off to, or -1."""
    backoff_weight: np.ndarray


def _number_states(lm: NgramLm, start: int) -> np.ndarray:
    """Return each node's state, or -1 if nothing continues it."""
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


def _settle(lm: NgramLm, state: np.ndarray, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the state that each node leads to, and the weight of getting there.

    An n-gram that nothing continues backs off at once.
    """
    target = state[nodes]
    weight = np.zeros(len(nodes))
    leaves = np.flatnonzero(target < 0)
    if len(leaves):
        target[leaves], further = _settle(lm, state, lm.suffix[nodes[leaves]])
        weight[leaves] = lm.backoff[nodes[leaves]] + further
    return target, weight


def _part(
    lm: NgramLm, state: np.ndarray, histories: np.ndarray, children: slice, for_summing: bool
) -> NgramGraph:
    """Return the states of the nodes `histories`, which the nodes `children` continue."""
    nodes = np.arange(children.start, children.stop)
    history, word = lm.split_keys(children)
    weight = lm.log_prob[children].astype(np.float64)
    if for_summing:
        longer = history > 0
        surplus = np.exp(weight[longer]) - np.exp(lm.backed_off(nodes[longer]))
        with np.errstate(divide="ignore"):
            weight[longer] = np.log(np.maximum(surplus, 0))
    target, detour = _settle(lm, state, nodes)
    weight += np.where(word == lm.ids[SENTENCE_END], 0, detour)
    possible = (word != lm.ids[SENTENCE_START]) & (weight > -np.inf)

    backoff, backoff_detour = _settle(lm, state, lm.suffix[histories])
    return NgramGraph(
        source=state[history[possible]] - state[histories[0]],
        target=target[possible],
        word=word[possible],
        weight=weight[possible],
        backoff=np.where(histories == 0, -1, backoff),
        backoff_weight=lm.backoff[histories] + backoff_detour,
    )


def graph_parts(lm: NgramLm, for_summing: bool = False) -> Iterator[NgramGraph]:
    """Yield the acceptor's states in order, a run at a time.

    In a graph, back-off can be taken even where the n-gram is listed. For a best path that hardly
    matters. A sum would count the n-gram twice, so `for_summing` leaves on each arc only what
    back-off does not already give it, or nothing if back-off gives more.
    """
    start = lm.ids[SENTENCE_START] + 1
    state = _number_states(lm, start)
    first_opening, last_opening = lm.first_child(np.array([start, start + 1]))
    yield _part(lm, state, np.array([start]), slice(first_opening, last_opening), for_summing)

    size = len(lm.vocabulary)
    before = whole_histories(lm.key, size, 1, first_opening)
    after = whole_histories(lm.key, size, last_opening, len(lm.key))
    with progress(None, "graph", len(lm.key), "n-grams", unit_scale=True) as bar:
        for children in itertools.chain(before, after):
            history, _ = lm.split_keys(children)
            histories = history[np.diff(history, prepend=-1) > 0]
            yield _part(lm, state, histories, children, for_summing)
            bar.update(len(history))


def whole_graph(lm: NgramLm, for_summing: bool = False) -> NgramGraph:
    """Return all of `graph_parts` as one."""
    parts = []
    first_state = 0
    for part in graph_parts(lm, for_summing):
        parts.append(part._replace(source=part.source + first_state))
        first_state += len(part.backoff)
    return NgramGraph(*map(np.concatenate, zip(*parts)))
