"""Forward-backward over one trellis for several utterances at once, one in each lane of a vector.

Every arc is then a single multiply-add. Values are rescaled float32, with the floor and the error
bound that `bigram` explains.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from asrkit.core.kernels import inline, kernel
from asrkit.fsa.cpu import simd
from asrkit.fsa.cpu.bigram import FLOOR, NEGLIGIBLE, TINY, TRUSTED, exponentiate
from asrkit.fsa.cpu.simd import LANES, element, fma, load, splat, store, where_above


@inline
def _sum(values: Any, node: int, arcs: Any) -> Any:
    """Return Σ weight · value at the other end, over the arcs of `node`, in two independent accumulators."""
    first_arc, other, weight = arcs
    first = np.int64(element(first_arc, node))
    last = np.int64(element(first_arc, node + 1))
    even = odd = splat(FLOOR)
    for arc in range(first, last - 1, 2):
        even = fma(load(values, element(other, arc) * LANES), element(weight, arc), even)
        odd = fma(load(values, element(other, arc + 1) * LANES), element(weight, arc + 1), odd)
    if (last - first) & 1:
        even = fma(load(values, element(other, last - 1) * LANES), element(weight, last - 1), even)
    return even + odd


@kernel
def forward_backward(
    rows: np.ndarray,
    x: np.ndarray,
    lengths: np.ndarray,
    label: np.ndarray,
    into: Any,
    out_of: Any,
    scale: float,
    tape: np.ndarray,
    nodes: np.ndarray,
    totals: np.ndarray,
    grad: np.ndarray,
) -> None:
    """For the utterances in `rows`, set the total (NaN if not trusted) and add `scale`·posteriors to `grad`.

    `into` and `out_of` hold the arcs by destination and by source, with weights as probabilities.
    `tape` is room for [frames + 1, emitting nodes, LANES] values, and `nodes` for [2, nodes, LANES].
    An empty `grad` is left alone.
    """
    span = x.shape[1]
    classes = x.shape[2]
    longest = len(tape) - 1
    emitting = len(label)
    end = len(into[0]) - 2
    output = np.ones((longest, classes, LANES), np.float32)
    frame = np.empty(classes + LANES, np.float32)
    for i, row in enumerate(rows):
        totals[row] = 0
        for t in range(lengths[row]):
            totals[row] += exponentiate(x, (row * span + t) * classes, classes, frame, 0)
            for c in range(classes):
                output[t, c, i] = frame[c]

    # Forward. `now` and `then` hold α for this frame and the one before.
    nodes[:] = 0
    now, then = nodes[0], nodes[1]
    sums = np.ones((longest + 1, LANES), np.float32)
    lanes = np.empty((2, LANES), np.float32)
    now[0] = 1
    tape[0] = now[:emitting]
    for t in range(longest + 1):
        if t > 0:
            now, then = then, now
            inverse = splat(1.0) / load(sums, (t - 1) * LANES)
            mass = splat(0.0)
            for q in range(emitting):
                token = load(output, ((t - 1) * classes + element(label, q)) * LANES)
                alpha = fma(_sum(then, q, into) * inverse, token, FLOOR)
                store(now, q * LANES, alpha)
                store(tape, (t * emitting + q) * LANES, alpha)
                mass = mass + alpha
            store(sums, t * LANES, mass)
        for q in range(emitting, end):
            store(now, q * LANES, _sum(now, q, into))

    # Backward. `now` holds what an arc finds at its destination: β if that is silent, x·β a frame later if not.
    now[:] = 0
    beta = then
    posterior = np.empty((classes, LANES), np.float32)
    for t in range(longest, -1, -1):
        now[end] = 0
        for i, row in enumerate(rows):
            if t == lengths[row]:
                now[:, i] = 0
                now[end, i] = 1
        mass = splat(0.0)
        overlap = splat(TINY)
        for q in range(end - 1, emitting - 1, -1):
            value = _sum(now, q, out_of)
            store(now, q * LANES, value)
            mass = mass + value

        # Each class's posterior is its Σαβ, divided by that of all classes.
        posterior[:] = TINY
        for q in range(emitting):
            value = _sum(now, q, out_of)
            alpha = load(tape, (t * emitting + q) * LANES)
            at = element(label, q) * LANES
            store(beta, q * LANES, value)
            store(posterior, at, fma(value, alpha, load(posterior, at)))
            mass = mass + value
        for c in range(classes):
            overlap = overlap + load(posterior, c * LANES)
        store(lanes, 0, overlap)
        store(lanes, LANES, mass)
        for c in range(classes):
            share = load(posterior, c * LANES) / overlap
            store(posterior, c * LANES, where_above(share, NEGLIGIBLE, share, 0.0) * scale)

        for i, row in enumerate(rows):
            if t > lengths[row]:
                continue
            z = lanes[0, i]
            totals[row] += math.log(z if t == lengths[row] else sums[t, i])
            if not TRUSTED * max(1.0, sums[t, i], lanes[1, i]) < z < 1e30:
                totals[row] = np.nan
            if t > 0 and len(grad):
                for c in range(classes):
                    grad[row, t - 1, c] += posterior[c, i]
        if t > 0:
            inverse = splat(1.0) / simd.maximum(mass, FLOOR)
            for q in range(emitting):
                token = load(output, ((t - 1) * classes + element(label, q)) * LANES)
                store(now, q * LANES, fma(load(beta, q * LANES) * inverse, token, FLOOR))
