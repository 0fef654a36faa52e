"""The best path through an acceptor."""

from __future__ import annotations

from typing import Any

import numpy as np

from asrkit.core.kernels import kernel
from asrkit.fsa.cpu.simd import IMPOSSIBLE


@kernel
def best_path(
    x: np.ndarray,
    num_states: int,
    source: np.ndarray,
    target: np.ndarray,
    label: np.ndarray,
    score: np.ndarray,
) -> Any:
    """Return the arcs of the best path, one a frame and then the final one; none if there is no path.

    Of equally good arcs into a state, the first wins.
    """
    frames = len(x)
    came_by = np.empty((frames + 1, num_states), np.int32)
    best = np.full(num_states, -np.inf)
    new = np.empty(num_states)
    best[0] = 0
    for t in range(frames + 1):
        new[:] = -np.inf
        for arc in range(len(label)):
            if (label[arc] < 0) == (t == frames) and score[arc] > IMPOSSIBLE:
                output = x[t, label[arc]] if t < frames else 0.0
                value = best[source[arc]] + score[arc] + output
                if value > new[target[arc]] and output > IMPOSSIBLE:
                    new[target[arc]] = value
                    came_by[t, target[arc]] = arc
        best, new = new, best
    state = np.argmax(best)
    if best[state] == -np.inf:
        return np.empty(0, np.int64)
    arcs = np.empty(frames + 1, np.int64)
    for t in range(frames, -1, -1):
        arcs[t] = came_by[t, state]
        state = source[arcs[t]]
    return arcs
