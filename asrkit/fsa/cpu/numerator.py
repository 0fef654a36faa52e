"""Forward-backward over token graphs, with the CTC topology applied on the fly.

For a state q with token l, let n be the mass inside l, b the mass in blank after it, s = n + b:

    b'(q) = x(blank) · s(q)
    n'(q) = x(l) · [ n(q) + Σ over arcs p → q of w · (b(p) if p also has token l, else s(p)) ]

A transcript's graph is nearly a chain. Arcs from q − 1 to q are summed a vector of states at a time;
the others, the *jumps*, one by one.

The state that the best path uses can lie hundreds of orders of magnitude below its frame's largest,
so one scale a frame will not do: every value has an exponent of its own (see `exact`), and the
time does not depend on the input. The forward pass records which share of each sum each term gave.
The backward pass hands posteriors back along those shares, in ordinary floats.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from asrkit.core.kernels import inline, kernel, subroutine
from asrkit.fsa.cpu import simd
from asrkit.fsa.cpu.exact import from_log, shift_down, to_log
from asrkit.fsa.cpu.simd import LANES, ZERO_EXPONENT, fma, load, splat, store, where_above

_STAY, _CHAIN, _JUMP, _INSIDE, _BLANK, _SHARES = range(6)
"""The shares kept for each frame and state: of the three terms of n, and of n and b in s."""
_NEGLIGIBLE = 1e-12
"""Posteriors below this are dropped, which keeps the backward pass out of the subnormal range."""


@inline
def _shifted(e: Any, top: Any) -> Any:
    """Return 2^(e − top) in each lane, or 0 where that is negligible."""
    gap = e - top
    return where_above(gap, -60.0, simd.power_of_two(gap), 0.0)


@subroutine
def _sort_arcs(
    label: np.ndarray, source: np.ndarray, target: np.ndarray, weight: np.ndarray, width: int
) -> Any:
    """Return the chain, as each state's arc with its weight's mantissa and exponent, and the jumps.

    Those are [jumps, 3] of source, target and arc, and [jumps, 2] of mantissa and exponent. A jump's source
    indexes the array [0, s, b].
    """
    chain_arc = np.full(width, -1, np.int32)
    chain_m = np.ones(width, np.float32)
    chain_e = np.full(width, ZERO_EXPONENT, np.float32)
    ends = np.empty((len(source), 3), np.uint32)
    weights = np.empty((len(source), 2), np.float32)
    count = 0
    for arc in range(len(source)):
        p = source[arc]
        q = target[arc]
        if q < 0:
            continue
        m, e = from_log(weight[arc])
        if q == p + 1 and label[p] != label[q] and chain_arc[q] < 0:
            chain_arc[q] = arc
            chain_m[q] = m
            chain_e[q] = e
        else:
            ends[count, 0] = 1 + p + (width if label[p] == label[q] else 0)
            ends[count, 1] = q
            ends[count, 2] = arc
            weights[count, 0] = m
            weights[count, 1] = e
            count += 1
    return (chain_arc, chain_m, chain_e), (ends[:count], weights[:count])


@subroutine
def _forward(
    x: np.ndarray,
    frames: int,
    tokens: np.ndarray,
    chain: Any,
    jumps: Any,
    shares: np.ndarray,
    terms: np.ndarray,
) -> Any:
    """Return the mantissas and exponents of [0, s, b, n] after the last frame."""
    width = len(tokens)
    classes = x.shape[1]
    _, chain_m, chain_e = chain
    ends, weights = jumps
    count = len(ends)
    # Where each of the three begins in `m` and `e`. The first entry is the chain's left neighbour of state 0.
    s = 1
    b = 1 + width
    n = 1 + 2 * width
    m = np.ones(1 + 3 * width, np.float32)
    e = np.full(1 + 3 * width, ZERO_EXPONENT, np.float32)
    e[s] = e[b] = 0
    jump_m = np.zeros(width, np.float32)
    jump_e = np.full(width, ZERO_EXPONENT, np.float32)
    arriving = np.empty(count, np.float32)
    for t in range(frames):
        # Sum the jumps into each state: first the largest exponent, then the terms shifted to it.
        for j in range(count):
            arriving[j] = e[ends[j, 0]] + weights[j, 1]
            jump_e[ends[j, 1]] = max(jump_e[ends[j, 1]], arriving[j])
        for j in range(count):
            gap = jump_e[ends[j, 1]] - arriving[j]
            term = np.float32(m[ends[j, 0]] * weights[j, 0] * shift_down(gap if gap < 60 else 127))
            terms[np.uint64(t * count + j)] = term
            jump_m[ends[j, 1]] += term

        blank_m, blank_e = simd.split_exp(splat(x[t, 0]))
        # Downwards, so that each state still finds the previous frame's value to its left.
        for q in range(width - LANES, -1, -LANES):
            # The bracket of n'(q).
            stay_e = load(e, n + q)
            from_jumps_e = load(jump_e, q)
            left_e = load(e, s + q - 1) + load(chain_e, q)
            top = simd.maximum(simd.maximum(stay_e, left_e), from_jumps_e)
            stay = load(m, n + q) * _shifted(stay_e, top)
            left = load(m, s + q - 1) * load(chain_m, q) * _shifted(left_e, top)
            jump_shift = _shifted(from_jumps_e, top)
            total = simd.maximum(fma(load(jump_m, q), jump_shift, stay + left), 2.0**-10)
            store(jump_m, q, splat(0.0))
            store(jump_e, q, splat(ZERO_EXPONENT))
            at = (t * width + q) * _SHARES
            inverse = splat(1.0) / total
            store(shares, at + _STAY * LANES, stay * inverse)
            store(shares, at + _CHAIN * LANES, left * inverse)
            store(shares, at + _JUMP * LANES, jump_shift * inverse)

            # n'(q), b'(q) and their sum s'(q).
            token_m, token_e = simd.split_exp(simd.gather(x, t * classes, tokens, q))
            total = total * token_m
            n_m = simd.mantissa(total)
            n_e = top + token_e + simd.exponent(total)
            b_m = load(m, s + q) * blank_m
            b_e = load(e, s + q) + blank_e
            top = simd.maximum(n_e, b_e)
            inside = n_m * _shifted(n_e, top)
            blank = b_m * _shifted(b_e, top)
            total = inside + blank
            inverse = splat(1.0) / total
            store(shares, at + _INSIDE * LANES, inside * inverse)
            store(shares, at + _BLANK * LANES, blank * inverse)
            store(m, n + q, n_m)
            store(e, n + q, n_e)
            store(m, b + q, b_m)
            store(e, b + q, b_e)
            store(m, s + q, simd.mantissa(total))
            store(e, s + q, top + simd.exponent(total))
    return m, e


@subroutine
def _backward(
    grad: np.ndarray,
    scale: float,
    frames: int,
    tokens: np.ndarray,
    jumps: Any,
    shares: np.ndarray,
    terms: np.ndarray,
    back: np.ndarray,
    counts: np.ndarray,
) -> Any:
    """Return the chain's counts, after adding posteriors to `grad` and the jumps' counts to `counts`.

    `back` is laid out as [0, s, b]: the posteriors that the next frame hands to s and to b.
    """
    width = len(tokens)
    ends = jumps[0]
    count = len(ends)
    s = 1
    b = 1 + width
    stayed = np.zeros(width, np.float32)
    jumped = np.zeros(width, np.float32)
    chained = np.zeros(width + 1, np.float32)
    chain_counts = np.zeros(width, np.float32)
    scaled = np.empty(LANES, np.float32)
    for t in range(frames - 1, -1, -1):
        blanks = splat(0.0)
        for q in range(0, width, LANES):
            at = (t * width + q) * _SHARES
            both = load(back, s + q) + load(chained, q + 1)
            inside = fma(both, load(shares, at + _INSIDE * LANES), load(stayed, q))
            blank = fma(both, load(shares, at + _BLANK * LANES), load(back, b + q))
            inside = where_above(inside, _NEGLIGIBLE, inside, 0.0)
            blank = where_above(blank, _NEGLIGIBLE, blank, 0.0)
            blanks = blanks + blank
            store(back, s + q, blank)
            store(back, b + q, splat(0.0))
            left = inside * load(shares, at + _CHAIN * LANES)
            store(stayed, q, inside * load(shares, at + _STAY * LANES))
            store(chained, q, left)
            store(jumped, q, inside * load(shares, at + _JUMP * LANES))
            store(chain_counts, q, load(chain_counts, q) + left)
            if simd.any_above(inside, 0.0):
                store(scaled, 0, inside * scale)
                for lane in range(LANES):
                    grad[t, tokens[np.uint64(q + lane)]] += scaled[lane]
        grad[t, 0] += scale * simd.lane_sum(blanks)
        for j in range(count):
            if jumped[ends[j, 1]] > _NEGLIGIBLE * 2.0**-10:
                posterior = terms[np.uint64(t * count + j)] * jumped[ends[j, 1]]
                back[ends[j, 0]] += posterior
                counts[ends[j, 2]] += posterior
    return chain_counts


@kernel
def forward_backward(
    rows: np.ndarray,
    x: np.ndarray,
    lengths: np.ndarray,
    graphs: Any,
    weights: np.ndarray,
    scale: float,
    totals: np.ndarray,
    grad: np.ndarray,
    counts: np.ndarray,
) -> None:
    """For each utterance in `rows`, set its total and its arcs' counts, and add `scale`·posteriors to `grad`.

    `graphs` holds the arrays of a `TokenGraphs`. An empty `grad` skips the backward pass.
    """
    first_state, label, first_arc, sources, targets = graphs
    shares = np.empty(0, np.float32)
    terms = np.empty(0, np.float32)
    for row in rows:
        frames = lengths[row]
        arcs = slice(first_arc[row], first_arc[row + 1])
        source = sources[arcs]
        target = targets[arcs]
        weight = weights[arcs]
        count = counts[arcs]
        states = first_state[row + 1] - first_state[row]
        width = (states + LANES - 1) // LANES * LANES
        tokens = np.zeros(width, np.uint32)
        for q in range(states):
            tokens[q] = label[first_state[row] + q]
        chain, jumps = _sort_arcs(tokens, source, target, weight, width)
        if len(shares) < frames * width * _SHARES:
            shares = np.empty(frames * width * _SHARES, np.float32)
        if len(terms) < frames * len(jumps[0]):
            terms = np.empty(frames * len(jumps[0]), np.float32)
        m, e = _forward(x[row], frames, tokens, chain, jumps, shares, terms)

        # The total is the sum over the arcs that end a string.
        final = np.flatnonzero(target < 0)
        scores = np.empty(len(final))
        total = -np.inf
        for i, arc in enumerate(final):
            end_m, end_e = from_log(weight[arc])
            scores[i] = to_log(m[1 + source[arc]] * end_m, e[1 + source[arc]] + end_e)
            total = np.logaddexp(total, scores[i])
        totals[row] = total
        if total == -np.inf or len(grad) == 0:
            continue

        back = np.zeros(1 + 2 * width, np.float32)
        for i, arc in enumerate(final):
            count[arc] = np.exp(scores[i] - total)
            back[1 + source[arc]] += count[arc]
        chain_counts = _backward(grad[row], scale, frames, tokens, jumps, shares, terms, back, count)
        chain_arc = chain[0]
        for q in range(states):
            if chain_arc[q] >= 0:
                count[chain_arc[q]] = chain_counts[q]
