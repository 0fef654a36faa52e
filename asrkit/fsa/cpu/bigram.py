"""The bigram denominator as one matrix product a frame, in rescaled float32.

With n(a) the mass inside token a, b(a) the mass in blank after it, s = n + b and b(0) = 1 at first:

    b'(a) = x(blank) · s(a)
    n'(c) = x(c) · [ n(c) + b(c) · P(c|c) + Σ over a ≠ c of s(a) · P(c|a) ]

With a `Backoff`, the sum over a is a sparse product, plus unigram(c) · Σ over a ≠ c of s(a) · weight(a). That is the
sum over the tokens before c plus the sum over those after it, since subtracting c from the whole would cancel.

Underflow. Every new α and β gets `FLOOR` added, so both are upper bounds and never subnormal. What a
frame's floor adds to Z, relatively, is then at most FLOOR · (Σα + Σβ) / Σαβ. An utterance for which
that is not negligible at every frame is marked, for the caller to redo exactly. Comparing Σαβ with Z
would not be enough: a path that α loses early and β loses late is missing from every frame alike.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from asrkit.core.kernels import inline, kernel
from asrkit.fsa.backoff import ARC_BLOCK
from asrkit.fsa.cpu import simd
from asrkit.fsa.cpu.simd import IMPOSSIBLE, LANES, element, fma, load, splat, store, where_above

FLOOR = 1e-30
TRUSTED = 1e-20
"""The least Σαβ / max(1, Σα, Σβ): the floors then change Z by about 1e-10 a frame at most."""
NEGLIGIBLE = 1e-12
"""Posteriors below this are dropped."""
TINY = 1e-37
"""Sums begin with this, which keeps them out of the slow subnormal range."""
ROWS = 4
"""Utterances that share each load of the matrix."""
_LANE = np.arange(LANES, dtype=np.float32)


@kernel
def pack(bigram: np.ndarray, panels: np.ndarray, transposed: bool) -> None:
    """Store P without its diagonal and its end column as `panels[column // LANES, row, lane]`."""
    classes = len(bigram)
    for panel in range(len(panels)):
        for row in range(panels.shape[1]):
            for lane in range(LANES):
                column = panel * LANES + lane
                a, c = (column, row) if transposed else (row, column)
                inside = a < classes and 0 < c < classes and a != c
                panels[panel, row, lane] = element(bigram, a * classes + c) if inside else -np.inf
    for at in range(0, panels.size, LANES):
        store(panels, at, simd.exp(load(panels, at)))


@inline
def _multiply(rows: np.ndarray, panels: np.ndarray, out: np.ndarray) -> None:
    """Set `out` to `rows` times the packed matrix, in eight independent accumulators."""
    depth = panels.shape[1]
    width = rows.shape[1]
    for column in range(0, width, LANES):
        for r in range(0, rows.size, ROWS * width):
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = splat(FLOOR)
            for k in range(0, depth, 2):
                even = load(panels, column * depth + k * LANES)
                odd = load(panels, column * depth + (k + 1) * LANES)
                a0 = fma(even, element(rows, r + k), a0)
                a1 = fma(even, element(rows, r + width + k), a1)
                a2 = fma(even, element(rows, r + 2 * width + k), a2)
                a3 = fma(even, element(rows, r + 3 * width + k), a3)
                b0 = fma(odd, element(rows, r + k + 1), b0)
                b1 = fma(odd, element(rows, r + width + k + 1), b1)
                b2 = fma(odd, element(rows, r + 2 * width + k + 1), b2)
                b3 = fma(odd, element(rows, r + 3 * width + k + 1), b3)
            store(out, r + column, a0 + b0)
            store(out, r + width + column, a1 + b1)
            store(out, r + 2 * width + column, a2 + b2)
            store(out, r + 3 * width + column, a3 + b3)


@inline
def _multiply_sparse(
    rows: np.ndarray, backoff: Any, direction: int, lanes: np.ndarray, out: np.ndarray
) -> None:
    """Do `_multiply` for `LANES` rows, one in each lane of a vector. `lanes` is room for 2 · width vectors."""
    factors, first_arc, other, weight = backoff
    classes = factors.shape[1]
    leaving, entering = direction * classes, (1 - direction) * classes
    firsts = direction * (classes + 1)
    width = rows.shape[1]
    results = width * LANES
    for c in range(0, width, LANES):
        simd.transpose(rows, c, width, lanes, c * LANES, LANES)
    later = splat(TINY)
    for c in range(classes - 1, -1, -1):
        store(lanes, results + c * LANES, later)
        later = fma(load(lanes, c * LANES), element(factors, leaving + c), later)
    earlier = splat(TINY)
    for c in range(classes):
        a0 = fma(earlier + load(lanes, results + c * LANES), element(factors, entering + c), FLOOR)
        a1 = a2 = a3 = splat(FLOOR)
        earlier = fma(load(lanes, c * LANES), element(factors, leaving + c), earlier)
        arc = np.int64(element(first_arc, firsts + c))
        last = element(first_arc, firsts + c + 1)
        while arc < last:
            a0 = fma(load(lanes, element(other, arc)), element(weight, arc), a0)
            a1 = fma(load(lanes, element(other, arc + 1)), element(weight, arc + 1), a1)
            a2 = fma(load(lanes, element(other, arc + 2)), element(weight, arc + 2), a2)
            a3 = fma(load(lanes, element(other, arc + 3)), element(weight, arc + 3), a3)
            arc += ARC_BLOCK
        store(lanes, results + c * LANES, (a0 + a1) + (a2 + a3))
    for c in range(0, width, LANES):
        simd.transpose(lanes, results + c * LANES, LANES, out, c, width)


@inline
def exponentiate(x: np.ndarray, start: int, classes: int, out: np.ndarray, at: int) -> float:
    """Return a frame's maximum, after writing exp(frame − maximum), padded with zeros to whole vectors."""
    top = splat(IMPOSSIBLE)
    for c in range(0, classes, LANES):
        if start + c + LANES <= x.size:
            values = load(x, start + c)
        else:
            values = splat(0.0)
            for lane in range(x.size - start - c):
                values = simd.with_lane(values, lane, element(x, start + c + lane))
        values = where_above(load(_LANE, 0), classes - c - 1, -np.inf, values)
        top = simd.maximum(top, values)
        store(out, at + c, values)
    largest = simd.lane_max(top)
    for c in range(0, classes, LANES):
        store(out, at + c, simd.exp(load(out, at + c) - largest))
    return largest


@inline
def _add_posteriors(grad: np.ndarray, start: int, limit: int, values: Any) -> None:
    """Add a vector to `grad` without touching anything from `limit` on, which is another thread's."""
    if start + LANES <= limit:
        store(grad, start, load(grad, start) + values)
    else:
        for lane in range(limit - start):
            grad.flat[start + lane] += simd.get_lane(values, lane)


@kernel
def forward_backward(
    rows: np.ndarray,
    x: np.ndarray,
    lengths: np.ndarray,
    matrices: Any,
    scale: float,
    tape: np.ndarray,
    scratch: np.ndarray,
    totals: np.ndarray,
    grad: np.ndarray,
    counting: bool,
) -> None:
    """For the utterances in `rows`, set the total (NaN if not trusted) and add `scale`·posteriors to `grad`.

    `tape[i, t]` holds n, b and x, each padded to whole vectors, for `rows[i]` and t up to its length.
    With `counting` it is left holding s, b and u, such that s(a)·P(c|a)·u(c) is the posterior of token c
    starting after a ≠ c on frame t, and b(c)·P(c|c)·u(c) that of a repeat. After the last frame, u is
    such that s(a)·P(end|a)·u(a) is the posterior of ending in a. An empty `grad` is left alone.

    `matrices` has the panels of both directions, the repeats, the ends, and a `Backoff`'s arrays, with
    probabilities for weights and offsets of vectors for tokens. If the panels are empty, the `Backoff` is used,
    and `rows` has at most `LANES` utterances. `scratch` is zeros, [5, padded rows, width]: the rows are padded to
    `LANES` then, and otherwise to a multiple of `ROWS`.
    """
    panels, repeat, end, backoff = matrices
    is_sparse = panels.size == 0
    span = x.shape[1]
    classes = x.shape[2]
    width = len(end)
    operand, product, held = scratch[0], scratch[1], scratch[2]
    lanes = scratch[3:]
    sums = np.ones((len(rows), tape.shape[1]), np.float32)
    frame_size = 3 * width
    longest = tape.shape[1] - 1
    for i, row in enumerate(rows):
        tape[i, 0] = 0
        tape[i, 0, 1, 0] = operand[i, 0] = 1
        totals[row] = 0

    # Forward. `operand` holds s, so that `product` is the sum over a ≠ c. Each frame is divided by the last one's sum.
    for t in range(longest):
        if is_sparse:
            _multiply_sparse(operand, backoff, 0, lanes, product)
        else:
            _multiply(operand, panels[0], product)
        for i, row in enumerate(rows):
            if t >= lengths[row]:
                continue
            at = (i * (longest + 1) + t) * frame_size
            largest = exponentiate(x, (row * span + t) * classes, classes, tape, at + 2 * width)
            totals[row] += largest + math.log(sums[i, t])
            inverse = np.float32(1) / sums[i, t]
            blank = element(tape, at + 2 * width) * inverse
            mass = splat(0.0)
            for c in range(0, width, LANES):
                n = load(tape, at + c)
                b = load(tape, at + width + c)
                entering = (fma(b, load(repeat, c), n) + load(product, i * width + c)) * inverse
                # Class 0 is blank, not a token that a path can be inside.
                token = where_above(load(_LANE, 0), -c, load(tape, at + 2 * width + c), 0.0)
                b = fma(n + b, blank, FLOOR)
                n = fma(entering, token, FLOOR)
                store(tape, at + frame_size + c, n)
                store(tape, at + frame_size + width + c, b)
                store(operand, i * width + c, n + b)
                mass = mass + n + b
            sums[i, t + 1] = simd.lane_sum(mass)

    # Backward. From here `operand` holds x·β inside each token, and `held` x·β in blank, one frame later.
    beta = np.empty((2, width), np.float32)
    for t in range(longest, -1, -1):
        if is_sparse:
            _multiply_sparse(operand, backoff, 1, lanes, product)
        else:
            _multiply(operand, panels[1], product)
        for i, row in enumerate(rows):
            if t > lengths[row]:
                continue
            at = (i * (longest + 1) + t) * frame_size
            last = t == lengths[row]
            overlap = splat(TINY)
            mass = splat(0.0)
            for c in range(0, width, LANES):
                if last:
                    beta_n = beta_b = load(end, c) + FLOOR
                else:
                    onward = load(product, i * width + c) + load(held, i * width + c)
                    u = load(operand, i * width + c)
                    beta_n = onward + u
                    beta_b = fma(u, load(repeat, c), onward)
                store(beta, c, beta_n)
                store(beta, width + c, beta_b)
                overlap = fma(beta_n, load(tape, at + c), fma(beta_b, load(tape, at + width + c), overlap))
                mass = mass + beta_n + beta_b

            # z = Σαβ, in this frame's scale.
            z = simd.lane_sum(overlap)
            beta_sum = simd.lane_sum(mass)
            if last:
                totals[row] += math.log(z)
            if not TRUSTED * max(1.0, sums[i, t], beta_sum) < z < 1e30:
                totals[row] = np.nan
            normaliser = np.float32(1) / z

            if t > 0 and len(grad):  # the posteriors are αβ / z
                start = (row * span + t - 1) * classes
                blanks = splat(TINY)
                for c in range(0, width, LANES):
                    inside = fma(load(beta, c) * normaliser, load(tape, at + c), TINY)
                    blanks = fma(load(beta, width + c), load(tape, at + width + c), blanks)
                    inside = where_above(inside, NEGLIGIBLE, inside, 0.0)
                    inside = where_above(load(_LANE, 0), classes - c - 1, 0.0, inside)  # padding
                    _add_posteriors(grad, start + c, (row + 1) * span * classes, inside * scale)
                posterior = simd.lane_sum(blanks) * normaliser
                grad[row, t - 1, 0] += scale * posterior if posterior > NEGLIGIBLE else 0.0
            if counting:
                for c in range(0, width, LANES):
                    store(tape, at + c, load(tape, at + c) + load(tape, at + width + c))
                    u = splat(1.0) if last else load(operand, i * width + c)
                    store(tape, at + 2 * width + c, u * normaliser)
            if t > 0:  # x·β for the frame before
                frame = at - frame_size + 2 * width
                inverse = np.float32(1) / beta_sum
                blank = element(tape, frame) * inverse
                for c in range(0, width, LANES):
                    token = where_above(load(_LANE, 0), -c, load(tape, frame + c), 0.0)
                    store(operand, i * width + c, fma(load(beta, c) * inverse, token, FLOOR))
                    store(held, i * width + c, fma(load(beta, width + c), blank, FLOOR))
