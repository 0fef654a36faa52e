"""Lattices of words: their best path, their posteriors and their text form."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from asrkit.core.compute.kernels import kernel


class Weights(NamedTuple):
    """In a lattice or a list, a path scores acoustic + rescoring_scale · LM − rescoring_penalty · words.

    The attention decoder's log probability is added with attention_scale.
    """

    rescoring_scale: float = 1.0
    rescoring_penalty: float = 0.0
    attention_scale: float = 0.5


@kernel
def _sweep(source: Any, target: Any, score: Any, nodes: int, start: int, summing: bool) -> Any:
    """Return each node's best or summed score from `start`, and the best arc into it."""
    total, came_by = np.full(nodes, -np.inf), np.full(nodes, -1)
    total[start] = 0
    for arc in range(len(score)):
        value = total[source[arc]] + score[arc]
        if summing:
            total[target[arc]] = np.logaddexp(total[target[arc]], value)
        elif value > total[target[arc]]:
            total[target[arc]], came_by[target[arc]] = value, arc
    return total, came_by


class Lattice(NamedTuple):
    """An acyclic acceptor. Arcs are sorted by source and lead to later nodes, from node 0 to the last one.

    The arcs into the last node, and no others, have label 0. A word sequence may have several paths, which
    differ in their times or pronunciations.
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

    def scores(self, weights: Weights) -> np.ndarray:
        return (
            self.acoustic + weights.rescoring_scale * self.lm - weights.rescoring_penalty * self.starts_word
        )

    def forward(self, scores: np.ndarray, summing: bool) -> tuple[np.ndarray, np.ndarray]:
        return _sweep(self.source, self.target, scores, len(self.frame), 0, summing)

    def backward(self, scores: np.ndarray, summing: bool) -> np.ndarray:
        arcs = (column[::-1].copy() for column in (self.target, self.source, scores))
        return _sweep(*arcs, len(self.frame), len(self.frame) - 1, summing)[0]

    def best_arcs(self, weights: Weights) -> np.ndarray:
        """Return the best path, without its arc into the last node."""
        came_by = self.forward(self.scores(weights), summing=False)[1]
        arcs = [came_by[-1]]
        while self.source[arcs[-1]]:
            arcs.append(came_by[self.source[arcs[-1]]])
        return np.array(arcs[:0:-1], np.int64)

    def best(self, weights: Weights) -> np.ndarray:
        """Return the best path's labels."""
        return self.label[self.best_arcs(weights)]

    def posteriors(self, scores: np.ndarray) -> np.ndarray:
        """Return each arc's share of the probability of all paths."""
        forward, backward = self.forward(scores, summing=True)[0], self.backward(scores, summing=True)
        return np.exp(forward[self.source] + scores + backward[self.target] - backward[0])

    def text_lines(self, weights: Weights) -> Iterator[str]:
        """Yield OpenFst's text form, with each label as both input and output."""
        columns = (self.source, self.target, self.label, 0.0 - self.scores(weights))
        for source, target, label, cost in zip(*(column.tolist() for column in columns)):
            yield f"{source} {target} {label} {label} {cost:.7g}" if label else f"{source} {cost:.7g}"
