"""Back-off n-gram models, held as a trie in flat arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from asrkit.lang.symbols import SENTENCE_END, SENTENCE_START, UNKNOWN


class NgramGraph(NamedTuple):
    """A model as an acceptor with back-off. State 0 is the start, and weights are natural logarithms."""

    source: np.ndarray
    target: np.ndarray
    word: np.ndarray
    """An index into the vocabulary. An arc that reads `</s>` ends the sentence, whatever its target."""
    weight: np.ndarray
    backoff: np.ndarray
    """The state that each state backs off to, or -1."""
    backoff_weight: np.ndarray


@dataclass(frozen=True, eq=False)
class NgramLm:
    """Node 0 is the empty history, and every other node an n-gram, the shorter ones first.

    A node's key is parent · len(vocabulary) + last word. Keys rise with the nodes, so one binary search
    finds any n-gram. Every word has a unigram, at node word + 1. Logarithms are natural.
    """

    vocabulary: list[str]
    key: np.ndarray
    log_prob: np.ndarray
    backoff: np.ndarray
    first_node: list[int]
    """Where the n-grams of length 0, 1, ... begin, and where the last ones end."""

    @property
    def order(self) -> int:
        return len(self.first_node) - 2

    def nodes_of_length(self, length: int) -> slice:
        return slice(self.first_node[length], self.first_node[length + 1])

    @cached_property
    def ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.vocabulary)}

    @cached_property
    def suffix(self) -> np.ndarray:
        """For each node, the longest other node that it ends with."""
        suffix = np.zeros(len(self.key), np.int64)
        for length in range(2, self.order + 1):
            parent, word = np.divmod(self.key[self.nodes_of_length(length)], len(self.vocabulary))
            suffix[self.nodes_of_length(length)] = self._advance(suffix[parent], word, suffix)[1]
        return suffix

    def _advance(
        self, history: np.ndarray, word: np.ndarray, suffix: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        log_prob, node = np.zeros(len(word)), np.empty(len(word), np.int64)
        pending = np.arange(len(word))
        while len(pending):
            found = find_keys(self.key, history * len(self.vocabulary) + word[pending])
            hit = found >= 0
            node[pending] = found
            log_prob[pending] += np.where(hit, self.log_prob[found], self.backoff[history])
            pending, history = pending[~hit], suffix[history[~hit]]
        return log_prob, node

    def backed_off(self, nodes: np.ndarray) -> np.ndarray:
        """Return the log probability that n-grams longer than 1 would have if they were not listed."""
        parent, word = np.divmod(self.key[nodes], len(self.vocabulary))
        return self.backoff[parent] + self._advance(self.suffix[parent], word, self.suffix)[0]

    def score(self, words: Sequence[str]) -> float:
        """Return the log probability of a sentence, its end included."""
        node, total = np.array([self.ids[SENTENCE_START] + 1]), 0.0
        for word in [*words, SENTENCE_END]:
            index = self.ids.get(word, self.ids.get(UNKNOWN))
            if index is None:
                return -np.inf
            log_prob, node = self._advance(node, np.array([index]), self.suffix)
            total += float(log_prob[0])
        return total

    def graph(self, for_summing: bool) -> NgramGraph:
        """Return the model as an acceptor, with a state for each history that some n-gram continues.

        In a graph, back-off can be taken even where the n-gram is listed. For a best path that hardly
        matters. A sum would count the n-gram twice, so `for_summing` leaves on each arc only what
        back-off does not already give it, or nothing if back-off gives more.
        """
        parent, word = np.divmod(self.key, len(self.vocabulary))
        start = self.ids[SENTENCE_START] + 1
        is_state = np.zeros(len(self.key), bool)
        is_state[parent[1:]] = is_state[start] = True
        nodes = np.flatnonzero(is_state)
        nodes = np.append(start, nodes[nodes != start])
        state, detour = np.zeros(len(self.key), np.int64), np.zeros(len(self.key))
        state[nodes] = np.arange(len(nodes))
        # An n-gram that nothing continues backs off at once.
        for length in range(1, self.order + 1):
            leaves = np.flatnonzero(~is_state[self.nodes_of_length(length)]) + self.first_node[length]
            state[leaves] = state[self.suffix[leaves]]
            detour[leaves] = self.backoff[leaves] + detour[self.suffix[leaves]]

        weight = self.log_prob.copy()
        if for_summing:
            longer = np.arange(self.first_node[2], len(self.key))
            with np.errstate(divide="ignore"):
                weight[longer] = np.log(
                    np.maximum(np.exp(weight[longer]) - np.exp(self.backed_off(longer)), 0)
                )
        weight += np.where(word == self.ids[SENTENCE_END], 0, detour)
        arcs = 1 + np.flatnonzero((word[1:] != start - 1) & (weight[1:] > -np.inf))
        lower = self.suffix[nodes]
        return NgramGraph(
            state[parent[arcs]],
            state[arcs],
            word[arcs],
            weight[arcs],
            np.where(nodes == 0, -1, state[lower]),
            self.backoff[nodes] + detour[lower],
        )


def find_keys(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the index of each of `wanted` in the sorted `keys`, or -1."""
    index = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return np.where(keys[index] == wanted, index, -1)
