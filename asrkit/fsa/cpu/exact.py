"""Forward-backward over any trellis, in float64 with an exponent for each value (see `extended`).

It cannot underflow, and so is what the faster kernels fall back on. The backward pass hands each
node's posterior back to its arcs in proportion to their terms.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from asrkit.core.compute.kernels import inline, kernel
from asrkit.fsa.cpu.extended import from_log, normalise, shift_down, to_log
from asrkit.fsa.cpu.simd import ZERO_EXPONENT


@inline
def _largest_exponent(
    alpha: np.ndarray, t: int, first: int, last: int, source: np.ndarray, weight: np.ndarray
) -> float:
    top = ZERO_EXPONENT
    for arc in range(first, last):
        top = max(top, alpha[t, source[arc], 1] + weight[arc, 1])
    return top


@inline
def _term(alpha: np.ndarray, t: int, arc: int, top: float, source: np.ndarray, weight: np.ndarray) -> float:
    p = source[arc]
    return alpha[t, p, 0] * weight[arc, 0] * shift_down(top - (alpha[t, p, 1] + weight[arc, 1]))


@inline
def _sum(
    alpha: np.ndarray, t: int, first: int, last: int, source: np.ndarray, weight: np.ndarray
) -> tuple[float, float]:
    """Return Σ weight · α(source, t) over the arcs from `first` to `last`, as a mantissa and an exponent."""
    top = _largest_exponent(alpha, t, first, last, source, weight)
    total = 0.0
    for arc in range(first, last):
        total += _term(alpha, t, arc, top, source, weight)
    return total, top


@kernel
def forward_backward(
    x: np.ndarray, trellis: Any, weights: np.ndarray, scale: float, grad: np.ndarray, counts: np.ndarray
) -> float:
    """Return one utterance's total, add `scale`·posteriors to `grad`, and add each arc's count to `counts`.

    `trellis` holds the arrays of a `Trellis`. An empty `counts` skips the backward pass.
    """
    label, first_arc, source = trellis
    frames = len(x)
    emitting = len(label)
    end = len(first_arc) - 2
    weight = np.empty((len(weights), 2))
    for arc in range(len(weights)):
        weight[arc, 0], weight[arc, 1] = from_log(weights[arc])
    used = np.zeros(x.shape[1], np.bool_)
    for c in label:
        used[c] = True
    tokens = np.flatnonzero(used)
    output = np.empty((x.shape[1], 2))

    alpha = np.empty((frames + 1, end, 2))  # mantissa and exponent
    for q in range(emitting):
        alpha[0, q, 0] = 1.0
        alpha[0, q, 1] = ZERO_EXPONENT if q else 0.0
    for t in range(frames + 1):
        if t > 0:
            for c in tokens:
                output[c, 0], output[c, 1] = from_log(np.float64(x[t - 1, c]))
            for q in range(emitting):
                m, e = _sum(alpha, t - 1, first_arc[q], first_arc[q + 1], source, weight)
                alpha[t, q, 0], alpha[t, q, 1] = normalise(m * output[label[q], 0], e + output[label[q], 1])
        for q in range(emitting, end):
            m, e = _sum(alpha, t, first_arc[q], first_arc[q + 1], source, weight)
            alpha[t, q, 0], alpha[t, q, 1] = normalise(m, e)
    m, e = _sum(alpha, frames, first_arc[end], first_arc[end + 1], source, weight)
    total = to_log(m, e)
    if total == -np.inf or len(counts) == 0:
        return total

    posterior = np.zeros((2, end + 1))  # for this frame and the one before, in turn
    posterior[frames % 2, end] = 1.0
    for t in range(frames, -1, -1):
        for q in range(end, -1 if t else emitting - 1, -1):
            share = posterior[t % 2, q]
            posterior[t % 2, q] = 0.0
            if share < 1e-20:
                continue
            before = t
            if q < emitting:
                before = t - 1
                grad[before, label[q]] += scale * share
            m, top = _sum(alpha, before, first_arc[q], first_arc[q + 1], source, weight)
            share /= m
            for arc in range(first_arc[q], first_arc[q + 1]):
                flow = share * _term(alpha, before, arc, top, source, weight)
                posterior[before % 2, source[arc]] += flow
                counts[arc] += flow
    return total
