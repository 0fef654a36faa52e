"""Forward-backward over the part of a trellis that lies within a beam of each frame's best node.

Work and memory follow the number of nodes that survive, not the size of the graph. Values are
float64, rescaled so that each frame's best is 1.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from asrkit.core.kernels import inline, kernel
from asrkit.fsa.cpu.simd import IMPOSSIBLE


@inline
def _spread(
    node: Any,
    value: float,
    out_of: Any,
    depth: np.ndarray,
    mass: np.ndarray,
    queue: np.ndarray,
    queued: np.ndarray,
) -> None:
    """Push `value` along the arcs out of `node`, and queue by depth the nodes that it reaches first."""
    first_arc, target, weight = out_of
    for arc in range(first_arc[node], first_arc[node + 1]):
        q = target[arc]
        flow = value * weight[arc]
        if mass[q] == 0 and flow > 0:
            queue[queued[depth[q]]] = q
            queued[depth[q]] += 1
        mass[q] += flow


@kernel
def forward_backward(
    x: np.ndarray,
    label: np.ndarray,
    levels: np.ndarray,
    out_of: Any,
    beam: float,
    scale: float,
    grad: np.ndarray,
) -> float:
    """Return one utterance's pruned total, and add `scale`·posteriors to `grad` unless that is empty.

    `levels` bounds the groups of nodes, emitting ones first. `out_of` holds the arcs by source, with
    weights as probabilities. Returns -inf, and leaves `grad` alone, if no path survives.
    """
    first_arc, target, weight = out_of
    frames = len(x)
    emitting = len(label)
    end = levels[-1]
    depth = np.full(end + 1, len(levels) - 1, np.uint8)
    for level in range(len(levels) - 1):
        depth[levels[level] : levels[level + 1]] = level
    mass = np.zeros(end + 1)
    queue = np.empty(end + 1, np.uint32)
    queued = levels.astype(np.uint32)
    output = np.empty((frames, x.shape[1]))
    # The survivors of all frames, end to end: those of frame t begin at `first_kept[t]`.
    nodes = [np.int64(0)]
    alphas = [1.0]
    first_kept = np.zeros(frames + 2, np.int64)
    total = 0.0
    threshold = math.exp(-beam)

    for t in range(frames + 1):
        if t > 0:  # read the frame, rescale, and keep what is within the beam
            largest = max(np.float64(x[t - 1].max()), IMPOSSIBLE)
            best = 0.0
            for c in range(x.shape[1]):
                output[t - 1, c] = math.exp(x[t - 1, c] - largest)
            for q in queue[: queued[0]]:
                best = max(best, mass[q] * output[t - 1, label[q]])
            if not 1e-290 < best < 1e290:
                return -np.inf
            total += largest + math.log(best)
            output[t - 1] /= best
            for q in queue[: queued[0]]:
                value = mass[q] * output[t - 1, label[q]]
                mass[q] = 0.0
                if value > threshold:
                    nodes.append(np.int64(q))
                    alphas.append(value)
        mass[end] = 0
        queued[:] = levels
        for i in range(first_kept[t], len(nodes)):
            _spread(nodes[i], alphas[i], out_of, depth, mass, queue, queued)
        # Silent nodes are all kept: they are few, and the only way to tokens that need back-off.
        for level in range(1, len(levels) - 1):
            for q in queue[levels[level] : queued[level]]:
                nodes.append(np.int64(q))
                alphas.append(mass[q])
                mass[q] = 0
                _spread(nodes[-1], alphas[-1], out_of, depth, mass, queue, queued)
        first_kept[t + 1] = len(nodes)
    z = mass[end]
    if not 1e-290 < z < 1e290:
        return -np.inf
    if len(grad) == 0:
        return total + math.log(z)

    # `mass` becomes what an arc finds at its destination: β if that is silent, x·β a frame later if not.
    mass[:] = 0
    mass[end] = 1 / z
    beta = np.empty(end)
    for t in range(frames, 0, -1):
        for i in range(first_kept[t + 1] - 1, first_kept[t] - 1, -1):
            q = nodes[i]
            value = 0.0
            for arc in range(first_arc[q], first_arc[q + 1]):
                value += weight[arc] * mass[target[arc]]
            if q < emitting:
                beta[q] = value
            else:
                mass[q] = value
        mass[end] = 0
        for i in range(first_kept[t], first_kept[min(t + 2, frames + 1)]):
            mass[nodes[i]] = 0
        for i in range(first_kept[t], first_kept[t + 1]):
            q = nodes[i]
            if q < emitting:
                grad[t - 1, label[q]] += scale * alphas[i] * beta[q]
                mass[q] = beta[q] * output[t - 1, label[q]]
    return total + math.log(z)
