"""The best distinct word sequences of a lattice."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from asrkit.core.compute.kernels import kernel
from asrkit.decoding.lattice.word_lattice import Lattice, Weights
from asrkit.fsa.path_sum import path_sum
from asrkit.fsa.terms import Strings
from asrkit.fsa.trellis import group_starts
from asrkit.lang.graphs.transcript_graphs import Spellings


class NbestList(NamedTuple):
    labels: list[np.ndarray]
    acoustic: np.ndarray
    lm: np.ndarray
    words: np.ndarray
    """How many each has."""
    attention: np.ndarray
    complete: bool

    def best(self, weights: Weights) -> np.ndarray:
        scores = self.acoustic + weights.rescoring_scale * self.lm - weights.rescoring_penalty * self.words
        return self.labels[np.argmax(scores + weights.attention_scale * self.attention)]


@kernel
def _best_first(first_arc: Any, target: Any, label: Any, score: Any, ahead: Any, wanted: int) -> Any:
    """A*, with the exact best score `ahead` of each node. Only the first to bring a prefix to a node goes on.

    Return the steps taken, each an arc and the step before it, and those that end a sequence.
    """
    nodes, labels = len(ahead), label.max() + 1
    arcs, before, ends = [-1], [-1], [0][:0]
    prefixes, visited = {-1: 0}, {-1: 0}
    # Of equal scores the later node goes first, or a lattice full of ties would be searched breadth first.
    heap = [(-ahead[0], 0, -1, -1, 0, 0.0)]
    while heap and len(ends) < wanted:
        _, negated_node, arc, step, prefix, so_far = heapq.heappop(heap)
        node = -negated_node
        if arc >= 0:
            prefix = prefixes.setdefault(prefix * labels + label[arc], len(prefixes))
            if visited.setdefault(prefix * nodes + node, len(arcs)) != len(arcs):
                continue
            arcs.append(arc)
            before.append(step)
        if node == nodes - 1:
            ends.append(len(arcs) - 1)
        for onward in range(first_arc[node], first_arc[node + 1]):
            value, to = so_far + score[onward], target[onward]
            if value + ahead[to] > -np.inf:
                heapq.heappush(
                    heap, (-np.rint(1e6 * (value + ahead[to])), -to, onward, len(arcs) - 1, prefix, value)
                )
    return arcs, before, ends


def nbest(lattice: Lattice, weights: Weights, count: int) -> NbestList:
    """Return up to `count` different label sequences, the best first, each with the scores of its best path."""
    scores, first_arc = lattice.scores(weights), group_starts(lattice.source, len(lattice.frame))
    ahead = lattice.backward(scores, summing=False)
    arcs, before, ends = _best_first(first_arc, lattice.target, lattice.label, scores, ahead, count)
    paths = []
    for step in ends:
        path = []
        while step:
            path.append(arcs[step])
            step = before[step]
        paths.append(np.array(path[::-1]))
    acoustic, lm, words = (
        np.array([column[path].sum() for path in paths])
        for column in (lattice.acoustic, lattice.lm, lattice.starts_word)
    )
    labels = [lattice.label[path[:-1]] for path in paths]
    return NbestList(labels, acoustic, lm, words, np.zeros(len(paths)), lattice.complete)


def summed_scores(x: np.ndarray, transcripts: Sequence[np.ndarray], spellings: Spellings) -> np.ndarray:
    """Return the log probability of each array of word ids, over all its pronunciations and alignments."""
    graphs = spellings.graphs(transcripts)
    term = Strings(graphs, torch.zeros(len(graphs.source)))
    copies = torch.from_numpy(x).expand(len(transcripts), -1, -1)
    return path_sum([term], copies, np.full(len(transcripts), len(x)), -np.inf)[1][0].numpy()
