"""Forward-backward over any trellis, in float64 numbers of the form m·2^e, with e a float of its own.

Like a logarithm, such a number neither underflows nor overflows, so the faster kernels fall back on this one. Unlike
logarithms, sums need no exp or log: the terms are shifted to the largest exponent. Zero is any mantissa with a hugely
negative exponent. The backward pass divides each node's posterior among its arcs, in proportion to their terms.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from asrkit.core.kernels import inline, kernel
from asrkit.fsa.cpu.simd import IMPOSSIBLE, ZERO_EXPONENT

_LOG_2 = math.log(2)
_HALVES = np.append(0.5 ** np.arange(127), 0.0)


@inline
def from_log(x: float) -> tuple[float, float]:
    if not x > IMPOSSIBLE:
        return 1.0, ZERO_EXPONENT
    e = np.floor(x / _LOG_2)
    return math.exp(x - e * _LOG_2), e


@inline
def to_log(m: float, e: float) -> float:
    return math.log(m) + e * _LOG_2 if m > 0 and e > 0.1 * ZERO_EXPONENT else -math.inf


@inline
def shift_down(by: float) -> float:
    """Return 2^−by for a whole number `by` ≥ 0, or zero from 127 on."""
    return _HALVES[np.uint32(np.int32(by if 0 <= by < 127 else 127)) & np.uint32(127)]


@inline
def normalise(m: float, e: float) -> tuple[float, float]:
    """Return the same number with its mantissa in [1, 2)."""
    if m == 0:
        return 1.0, ZERO_EXPONENT
    bits = np.float64(m).view(np.int64)
    mantissa = np.int64(bits & 0x000FFFFFFFFFFFFF | 0x3FF0000000000000).view(np.float64)
    exponent = (bits >> 52) - 1023
    return mantissa, e + exponent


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
