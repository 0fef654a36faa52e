"""The likeliest graphones of a word under their n-gram, by a beam search that reads a letter at a time."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from asrkit.core.compute.kernels import inline, kernel
from asrkit.lang.lm.ngram import NgramLm
from asrkit.lang.symbols import SENTENCE_END, SENTENCE_START

_MOST_ACTIVE = 24
_BEAM = 9.0
"""Natural-log units."""


class Trie(NamedTuple):
    """An `NgramLm` as the kernel reads it. The arrays are [nodes]."""

    first_child: np.ndarray
    """With one more entry, where the last node's children end."""
    graphone: np.ndarray
    log_prob: np.ndarray
    backoff: np.ndarray
    suffix: np.ndarray
    start: int
    """The node of the start of a word."""
    end: int
    """The graphone that ends one."""

    @classmethod
    def of(cls, lm: NgramLm) -> Trie:
        first_child = lm.first_child(np.arange(len(lm.key) + 1))
        _, graphone = lm.split_keys(slice(None))
        start = lm.ids[SENTENCE_START] + 1
        return cls(first_child, graphone, lm.log_prob, lm.backoff, lm.suffix, start, lm.ids[SENTENCE_END])


@inline
def _continue(trie: Any, node: int, first: int, last: int, log_probs: np.ndarray, nodes: np.ndarray) -> None:
    """Fill in the log probability after `node` of the graphones from `first` up to `last`, and their nodes."""
    nodes[: last - first] = -1
    backed_off = 0.0
    while True:
        first_child = trie.first_child[node]
        last_child = trie.first_child[node + 1]
        child = first_child + np.searchsorted(trie.graphone[first_child:last_child], first)
        while child < last_child and trie.graphone[child] < last:
            offset = trie.graphone[child] - first
            if nodes[offset] < 0:
                nodes[offset] = child
                log_probs[offset] = backed_off + trie.log_prob[child]
            child += 1
        if node == 0:
            return
        backed_off += trie.backoff[node]
        node = trie.suffix[node]


@inline
def _keep(scores: np.ndarray, states: np.ndarray, size: int, score: float, state: int) -> int:
    """Return the place among `size` hypotheses that a new one takes, or -1. Those with one state compete."""
    worst = 0
    for place in range(size):
        if states[place] == state:
            return place if score > scores[place] else -1
        if scores[place] < scores[worst]:
            worst = place
    if size < len(scores):
        return size
    return worst if score > scores[worst] else -1


@kernel
def best_graphones(trie: Trie, first: np.ndarray, last: np.ndarray, is_silent: np.ndarray) -> np.ndarray:
    """Return the best graphone for each letter, [letters], where letter i has those from `first[i]` up to `last[i]`.

    Not all of them are silent, unless the search has found nothing else.
    """
    steps = len(first) + 1
    # A state is 2 · node + whether a phone has been said.
    states = np.empty((steps + 1, _MOST_ACTIVE), np.int64)
    scores = np.empty((steps + 1, _MOST_ACTIVE))
    came_from = np.empty((steps + 1, _MOST_ACTIVE), np.int64)
    read = np.empty((steps + 1, _MOST_ACTIVE), np.int64)
    log_probs = np.empty(len(is_silent))
    nodes = np.empty(len(is_silent), np.int64)
    states[0, 0] = 2 * trie.start
    scores[0, 0] = 0
    size = 1

    for step in range(steps):
        is_end = step == steps - 1
        lowest = trie.end if is_end else first[step]
        highest = trie.end + 1 if is_end else last[step]
        next_size = 0
        best = -np.inf
        for hypothesis in np.argsort(-scores[step, :size]):
            node, has_phone = divmod(states[step, hypothesis], 2)
            _continue(trie, node, lowest, highest, log_probs, nodes)
            for offset in range(highest - lowest):
                score = scores[step, hypothesis] + log_probs[offset]
                if is_end:
                    score -= 0 if has_phone else 1000
                    state = 0
                else:
                    state = 2 * nodes[offset] + (has_phone or not is_silent[lowest + offset])
                if score < best - _BEAM:
                    continue
                best = max(best, score)
                place = _keep(scores[step + 1], states[step + 1], next_size, score, state)
                if place >= 0:
                    states[step + 1, place] = state
                    scores[step + 1, place] = score
                    came_from[step + 1, place] = hypothesis
                    read[step + 1, place] = lowest + offset
                    next_size = max(next_size, place + 1)
        size = next_size

    graphones = np.empty(steps - 1, np.int64)
    hypothesis = came_from[steps, 0]
    for step in range(steps - 1, 0, -1):
        graphones[step - 1] = read[step, hypothesis]
        hypothesis = came_from[step, hypothesis]
    return graphones
