"""Lattices of words: their best path, their posteriors and their text form."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from asrkit.core.compute.kernels import kernel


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
    """Log probabilities, before scaling. The two add up along a path, but an arc is no word's own share."""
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

    def best(self, weights: LatticeScales) -> np.ndarray:
        """Return the best path's labels."""
        return self.label[self.best_arcs(weights)]

    def posteriors(self, scores: np.ndarray) -> np.ndarray:
        """Return each arc's share of the probability of all paths, [arcs]."""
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
