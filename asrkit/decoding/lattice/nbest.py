"""The best distinct word sequences of a lattice."""

from __future__ import annotations

import heapq
from typing import NamedTuple

import numpy as np

from asrkit.core.compute.kernels import kernel
from asrkit.decoding.lattice.word_lattice import Lattice, LatticeScales
from asrkit.fsa.trellis import group_starts


class NbestList(NamedTuple):
    """Different label sequences, each with the scores of its best path. The arrays are [paths]."""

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
    """Return the steps of A*, as each one's arc and the step before it, and the steps that end a sequence.

    `ahead` is the exact best score from each node on. Only the first path to bring a prefix to a node goes on.
    """
    num_nodes = len(ahead)
    num_labels = label.max() + 1
    step_arcs = [-1]
    steps_before = [-1]
    last_steps = [0][:0]
    prefix_ids = {-1: 0}
    step_of_visit = {-1: 0}
    # An entry is (cost, -node, arc, step before, prefix, score so far). Of equal costs the later node goes
    # first, or a lattice full of ties would be searched breadth first.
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
