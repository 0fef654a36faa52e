"""Back-off n-gram models, held as a trie in flat arrays."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.mapped_arrays import save_compressed
from asrkit.lang.chunks import chunks
from asrkit.lang.symbols import SENTENCE_END, SENTENCE_START, UNKNOWN

MOST_NGRAMS = 2**31 - 2
"""Nodes are numbered in 32 bits."""
_WORTH_SORTING = 1024


@dataclass
class Level:
    """The n-grams of one length, sorted by key, while a model is being built."""

    key: np.ndarray
    """The history's index in the level below · the vocabulary's size + the last word."""
    log_prob: np.ndarray
    backoff: np.ndarray
    suffix: np.ndarray | None = None
    """The index, in the level below, of the n-gram without its first word, if that is known."""


@dataclass(frozen=True, eq=False)
class NgramLm:
    """A trie in which node 0 is the empty history and every other node is an n-gram. Shorter n-grams come first.

    A node's key is parent · len(vocabulary) + last word. Keys increase with the node number, so one binary search
    finds any n-gram. Every word has a unigram, at node word + 1. Logarithms are natural.
    """

    vocabulary: list[str]
    key: np.ndarray
    log_prob: np.ndarray
    backoff: np.ndarray
    first_node: list[int]
    """Where the n-grams of length 0, 1, ... begin, and where the last ones end."""
    known_suffix: np.ndarray | None = None
    """`suffix`, if it was computed while the model was built."""

    @classmethod
    def from_levels(cls, vocabulary: list[str], levels: list[Level]) -> NgramLm:
        """Return the model of unigrams, bigrams and so on. `levels` is emptied, to free its memory."""
        while len(levels[-1].key) == 0:
            levels.pop()
        first_node = [0, 1]
        for level in levels:
            first_node.append(first_node[-1] + len(level.key))
        num_nodes = first_node[-1]
        if num_nodes > MOST_NGRAMS:
            raise AsrkitError(f"the LM has over {MOST_NGRAMS:,} n-grams. Prune it, or lower its order.")

        # Zeros take no memory until they are written, and the highest order's back-off weights are never written.
        key = np.zeros(num_nodes, np.int64)
        log_prob = np.zeros(num_nodes, levels[0].log_prob.dtype)
        backoff = np.zeros(num_nodes, log_prob.dtype)
        suffix = None if levels[0].suffix is None else np.zeros(num_nodes, np.int32)
        key[0] = -1
        order = len(levels)
        for length in range(1, order + 1):
            level = levels.pop(0)
            nodes = slice(first_node[length], first_node[length + 1])
            first_history = first_node[length - 1]
            np.add(level.key, first_history * len(vocabulary), out=key[nodes])
            log_prob[nodes] = level.log_prob
            if length < order:
                backoff[nodes] = level.backoff
            if suffix is not None and level.suffix is not None:
                np.add(level.suffix, first_history, out=suffix[nodes])
        return cls(vocabulary, key, log_prob, backoff, first_node, suffix)

    @property
    def order(self) -> int:
        return len(self.first_node) - 2

    def count(self, length: int) -> int:
        """Return the number of n-grams of a length."""
        if length > self.order:
            return 0
        return self.first_node[length + 1] - self.first_node[length]

    def chunks_of_length(self, length: int) -> Iterator[slice]:
        """Yield slices that cover the nodes of a length."""
        if length <= self.order:
            yield from chunks(self.first_node[length], self.first_node[length + 1])

    def split_keys(self, nodes: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """Return each node's history, as a node, and its last word."""
        return np.divmod(self.key[nodes], len(self.vocabulary))

    def first_child(self, nodes: np.ndarray) -> np.ndarray:
        """Return each node's first child. Its children end where those of the next node begin."""
        return _search(self.key, nodes.astype(np.int64) * len(self.vocabulary))

    @cached_property
    def ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.vocabulary)}

    @cached_property
    def suffix(self) -> np.ndarray:
        """Each node's back-off node: its longest proper suffix that is in the model, [nodes]."""
        if self.known_suffix is not None:
            return self.known_suffix
        suffix = np.zeros(len(self.key), np.int32)
        for length in range(2, self.order + 1):
            for nodes in self.chunks_of_length(length):
                history, word = self.split_keys(nodes)
                _, suffix[nodes] = self._advance(suffix[history], word, suffix)
        return suffix

    def advance(self, history: np.ndarray, word: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return log P(word | history), and the node of the longest suffix of history + word. All are [n]."""
        return self._advance(history, word, self.suffix)

    def _advance(
        self, history: np.ndarray, word: np.ndarray, suffix: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        log_prob = np.zeros(len(word))
        node = np.empty(len(word), np.int64)
        pending = np.arange(len(word))
        while len(pending):
            found = find_keys(self.key, history.astype(np.int64) * len(self.vocabulary) + word[pending])
            listed = found >= 0
            node[pending] = found
            log_prob[pending] += np.where(listed, self.log_prob[found], self.backoff[history])
            pending = pending[~listed]
            history = suffix[history[~listed]]
        return log_prob, node

    def backed_off(self, nodes: np.ndarray) -> np.ndarray:
        """Return the log probability that backing off would give each n-gram, which must not be a unigram."""
        history, word = self.split_keys(nodes)
        log_prob, _ = self.advance(self.suffix[history], word)
        return self.backoff[history] + log_prob

    def score(self, words: Sequence[str]) -> float:
        """Return the log probability of a sentence, its end included."""
        node = np.array([self.ids[SENTENCE_START] + 1])
        total = 0.0
        for word in [*words, SENTENCE_END]:
            index = self.ids.get(word, self.ids.get(UNKNOWN))
            if index is None:
                return -np.inf
            log_prob, node = self.advance(node, np.array([index]))
            total += float(log_prob[0])
        return total


def _search(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return `np.searchsorted(keys, wanted)`. Many queries are sorted first, which avoids cache misses."""
    if len(wanted) < _WORTH_SORTING or (wanted[:-1] <= wanted[1:]).all():
        return np.searchsorted(keys, wanted)
    order = np.argsort(wanted)
    index = np.empty(len(wanted), np.int64)
    index[order] = np.searchsorted(keys, wanted[order])
    return index


def find_keys(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the index of each of `wanted` in the sorted `keys`, or -1."""
    if len(keys) == 0:
        return np.full(len(wanted), -1)
    index = np.minimum(_search(keys, wanted), len(keys) - 1)
    return np.where(keys[index] == wanted, index, -1)


def whole_histories(keys: np.ndarray, vocabulary_size: int, first: int, last: int) -> Iterator[slice]:
    """Yield chunks of `keys[first:last]`, such that all n-grams of one history are in the same chunk."""
    start = first
    while start < last:
        last_history = keys[next(chunks(start, last)).stop - 1] // vocabulary_size
        stop = int(np.searchsorted(keys, (last_history + 1) * vocabulary_size))
        yield slice(start, stop)
        start = stop


def save_lm(path: Path, lm: NgramLm) -> None:
    """Write the model as one compressed .npz file."""
    arrays = {
        "vocabulary": np.frombuffer("\n".join(lm.vocabulary).encode(), np.uint8),
        "key_steps": np.diff(lm.key, prepend=0),
        "log_prob": lm.log_prob.astype(np.float32),
        "backoff": lm.backoff.astype(np.float32),
        "first_node": lm.first_node,
    }
    save_compressed(path, arrays)


def load_lm(path: Path) -> NgramLm:
    try:
        with np.load(path, allow_pickle=False) as stored:
            vocabulary = stored["vocabulary"].tobytes().decode().split("\n")
            key = stored["key_steps"].cumsum()
            return NgramLm(
                vocabulary, key, stored["log_prob"], stored["backoff"], stored["first_node"].tolist()
            )
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise AsrkitError(f"{path} is damaged. Export again.") from None
