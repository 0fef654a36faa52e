"""Word lattices: their best path, posteriors, text format and n-best lists."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from asrkit.core.kernels import kernel
from asrkit.fsa.trellis import group_starts


class LatticeScales(NamedTuple):
    """In a lattice or a list, a path scores acoustic + rescoring_scale · LM − rescoring_penalty · words."""

    rescoring_scale: float = 1.0
    rescoring_penalty: float = 0.0


@kernel
def _sweep(
    source: np.ndarray, target: np.ndarray, scores: np.ndarray, num_nodes: int, start: int, summing: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's score from `start`, in the log or else the tropical semiring, and the best arc into it."""
    totals = np.full(num_nodes, -np.inf)
    best_arcs = np.full(num_nodes, -1)
    totals[start] = 0
    for arc in range(len(scores)):
        value = totals[source[arc]] + scores[arc]
        if summing:
            totals[target[arc]] = np.logaddexp(totals[target[arc]], value)
        elif value > totals[target[arc]]:
            totals[target[arc]] = value
            best_arcs[target[arc]] = arc
    return totals, best_arcs


class Lattice(NamedTuple):
    """An acyclic acceptor. Arcs are sorted by source and lead to later nodes, from node 0 to the last one.

    The arcs into the last node, and no others, have label 0. A word sequence may have several paths, which
    differ in their times or pronunciations. All arrays but `frame` are [arcs].
    """

    source: np.ndarray
    target: np.ndarray
    label: np.ndarray
    """An index into the graph's words."""
    starts_word: np.ndarray
    """False for the end, and for a piece that continues a word."""
    acoustic: np.ndarray
    lm: np.ndarray
    """Log probabilities, before scaling. Both are right when summed along a path, but one arc's are not one word's."""
    frame: np.ndarray
    """For each node, a frame within the word that leads to it."""
    complete: bool
    """False if the search reached no final state, and these are partial paths."""

    @property
    def num_nodes(self) -> int:
        return len(self.frame)

    def with_arcs(self, arcs: np.ndarray) -> Lattice:
        """Return the lattice of the same nodes and these arcs, which are indices or a mask."""
        return self._replace(
            source=self.source[arcs],
            target=self.target[arcs],
            label=self.label[arcs],
            starts_word=self.starts_word[arcs],
            acoustic=self.acoustic[arcs],
            lm=self.lm[arcs],
        )

    def scores(self, weights: LatticeScales) -> np.ndarray:
        """Return each arc's score, [arcs]."""
        penalties = weights.rescoring_penalty * self.starts_word
        return self.acoustic + weights.rescoring_scale * self.lm - penalties

    def forward(self, scores: np.ndarray, summing: bool) -> np.ndarray:
        """Return the best or summed score of the paths from the first node to each node, [nodes]."""
        totals, _ = _sweep(self.source, self.target, scores, self.num_nodes, 0, summing)
        return totals

    def backward(self, scores: np.ndarray, summing: bool) -> np.ndarray:
        """Return the best or summed score of the paths from each node to the last node, [nodes]."""
        source = self.target[::-1].copy()
        target = self.source[::-1].copy()
        totals, _ = _sweep(source, target, scores[::-1].copy(), self.num_nodes, self.num_nodes - 1, summing)
        return totals

    def best_arcs(self, weights: LatticeScales) -> np.ndarray:
        """Return the best path, without its arc into the last node."""
        _, best_arcs = _sweep(self.source, self.target, self.scores(weights), self.num_nodes, 0, False)
        path = []
        node = self.source[best_arcs[-1]]
        while node:
            path.append(best_arcs[node])
            node = self.source[best_arcs[node]]
        return np.array(path[::-1], np.int64)

    def posteriors(self, scores: np.ndarray) -> np.ndarray:
        """Return each arc's posterior probability, [arcs]."""
        forward = self.forward(scores, summing=True)
        backward = self.backward(scores, summing=True)
        return np.exp(forward[self.source] + scores + backward[self.target] - backward[0])

    def text_lines(self, weights: LatticeScales) -> Iterator[str]:
        """Yield OpenFst's text form, with each label as both input and output."""
        costs = 0.0 - self.scores(weights)  # negation alone would write "-0"
        arcs = zip(self.source.tolist(), self.target.tolist(), self.label.tolist(), costs.tolist())
        for source, target, label, cost in arcs:
            if label:
                yield f"{source} {target} {label} {label} {cost:.7g}"
            else:
                yield f"{source} {cost:.7g}"


class NbestList(NamedTuple):
    """Distinct label sequences, each with the scores of its best path. The arrays are [paths]."""

    labels: list[np.ndarray]
    label_frames: list[np.ndarray]
    acoustic: np.ndarray
    lm: np.ndarray
    num_words: np.ndarray
    complete: bool
    arc_lm: list[np.ndarray]
    """The lattice's LM score of each label's arc, and of the arc that ends the path."""

    def scores(self, weights: LatticeScales) -> np.ndarray:
        return self.acoustic + weights.rescoring_scale * self.lm - weights.rescoring_penalty * self.num_words


@kernel
def _best_first(
    first_arc: np.ndarray,
    target: np.ndarray,
    label: np.ndarray,
    score: np.ndarray,
    ahead: np.ndarray,
    wanted: int,
) -> tuple[list[int], list[int], list[int]]:
    """Run A*. Return each step's arc and previous step, and the steps that complete a label sequence.

    `ahead` is the exact best score from each node to the end. Of the paths that reach a node with the same label
    prefix, only the first is extended, so the sequences are distinct.
    """
    num_nodes = len(ahead)
    num_labels = label.max() + 1
    step_arcs = [-1]
    steps_before = [-1]
    last_steps = [0][:0]
    prefix_ids = {-1: 0}
    step_of_visit = {-1: 0}
    # An entry is (cost, -node, arc, step before, prefix, score so far). On a tie the later node goes first,
    # because a lattice full of ties would otherwise be searched breadth first.
    heap = [(-ahead[0], 0, -1, -1, 0, 0.0)]
    while heap and len(last_steps) < wanted:
        _, negated_node, arc, step, prefix, so_far = heapq.heappop(heap)
        node = -negated_node
        if arc >= 0:
            prefix = prefix_ids.setdefault(prefix * num_labels + label[arc], len(prefix_ids))
            first_visit = step_of_visit.setdefault(prefix * num_nodes + node, len(step_arcs))
            if first_visit != len(step_arcs):
                continue
            step_arcs.append(arc)
            steps_before.append(step)
        step = len(step_arcs) - 1
        if node == num_nodes - 1:
            last_steps.append(step)
        for onward in range(first_arc[node], first_arc[node + 1]):
            next_node = target[onward]
            total = so_far + score[onward]
            if total + ahead[next_node] > -np.inf:
                cost = -np.rint(1e6 * (total + ahead[next_node]))
                heapq.heappush(heap, (cost, -next_node, onward, step, prefix, total))
    return step_arcs, steps_before, last_steps


def nbest(lattice: Lattice, weights: LatticeScales, count: int) -> NbestList:
    """Return up to `count` different label sequences, the best first."""
    scores = lattice.scores(weights)
    first_arc = group_starts(lattice.source, lattice.num_nodes)
    ahead = lattice.backward(scores, summing=False)
    step_arcs, steps_before, last_steps = _best_first(
        first_arc, lattice.target, lattice.label, scores, ahead, count
    )
    paths = []
    for step in last_steps:
        path = []
        while step:
            path.append(step_arcs[step])
            step = steps_before[step]
        paths.append(np.array(path[::-1]))
    # A path's last arc only ends it.
    return NbestList(
        labels=[lattice.label[path[:-1]] for path in paths],
        label_frames=[lattice.frame[lattice.target[path[:-1]]] for path in paths],
        acoustic=np.array([lattice.acoustic[path].sum() for path in paths]),
        lm=np.array([lattice.lm[path].sum() for path in paths]),
        num_words=np.array([lattice.starts_word[path].sum() for path in paths]),
        complete=lattice.complete,
        arc_lm=[lattice.lm[path] for path in paths],
    )
