# mypy: disable-error-code="no-untyped-def"
"""The bigram denominator in one launch: a program an utterance, and a matrix-vector product a frame.

The recursion is that of `cpu.bigram`. The product runs in float32 on probabilities scaled to the
frame's largest. A tile of it that comes out so small that underflow could matter is redone on the
spot in logarithms.

`states` is [batch, span + 1, 4, classes] and holds, as logarithms, s, b, n and u, where u is x·β
inside each token a frame later. Column 0 of P is the end, so u(0) is 1 after the last frame and 0 before.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from asrkit.fsa.gpu.triton_log import accumulate, exp32, finite_or_zero, log_add, normaliser, to_log
from asrkit.fsa.terms import Bigram, Sums

_DEPTH, _LOG_DEPTH = tl.constexpr(32), tl.constexpr(8)
"""Columns taken at once by the product, and by its repair. More would not fit in registers."""


@triton.jit
def _rescale(logs, scaled, classes, TILE: tl.constexpr):
    """Write exp(logs − their largest) to `scaled`, and return that largest."""
    lane = tl.arange(0, TILE)
    tops = tl.full([TILE], float("-inf"), tl.float64)
    start = 0
    while start < classes:
        tops = tl.maximum(tops, tl.load(logs + start + lane, start + lane < classes, float("-inf")))
        start += TILE
    top = finite_or_zero(tl.max(tops))
    start = 0
    while start < classes:
        real = start + lane < classes
        tl.store(scaled + start + lane, exp32(tl.load(logs + start + lane, real, float("-inf")) - top), real)
        start += TILE
    tl.debug_barrier()
    return top


@triton.jit
def _product(logs, scaled, top, matrix, log_matrix, rows, wanted, classes, TILE: tl.constexpr):
    """Return log Σ over j of exp(logs[j]) · matrix[row, j] for the `wanted` rows."""
    offsets = rows.to(tl.int64)[:, None] * classes
    partial = tl.zeros([TILE, _DEPTH], tl.float32)
    start = 0
    while start < classes:
        j = start + tl.arange(0, _DEPTH)[None, :]
        partial += tl.load(matrix + offsets + j, wanted[:, None] & (j < classes), 0.0) * tl.load(
            scaled + j, j < classes, 0.0
        )
        start += _DEPTH
    tops, total = tl.zeros([TILE], tl.float64) + top, tl.sum(partial, 1)
    if tl.min(tl.where(wanted, total, 1.0)) < 1e-25:
        tops, total = tl.full([TILE], float("-inf"), tl.float64), tl.zeros([TILE], tl.float32)
        start = 0
        while start < classes:
            k = start + tl.arange(0, _LOG_DEPTH)[None, :]
            weights = tl.load(log_matrix + offsets + k, wanted[:, None] & (k < classes), float("-inf"))
            tops, total = accumulate(
                tops, total, weights.to(tl.float64) + tl.load(logs + k, k < classes, float("-inf"))
            )
            start += _LOG_DEPTH
    return to_log(tops, total)


@triton.jit
def bigram_kernel(
    x, frames, matrices, log_matrices, repeats, shifts, states, scaled, held, totals, grad, scale, span, classes,
    BACKWARD: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """`matrices` holds P transposed and P, both without repeats and divided by exp(shifts[0])."""
    row = tl.program_id(0).to(tl.int64)
    length, shift = tl.load(frames + row), tl.load(shifts).to(tl.float64)
    x += row * span * classes
    grad += row * span * classes
    states += row * (span + 1) * 4 * classes
    scaled += row * classes
    held += row * 2 * classes
    lane = tl.arange(0, TILE)

    t = length * 0
    while t < length:
        now = states + t * 4 * classes
        top = _rescale(now, scaled, classes, TILE)
        blank = tl.load(x + t * classes).to(tl.float64)
        start = 0
        while start < classes:
            c = start + lane
            real = c < classes
            token = real & (c > 0)
            entering = _product(now, scaled, top, matrices, log_matrices, c, token, classes, TILE) + shift
            again = tl.load(now + classes + c, real, 0.0) + tl.load(repeats + c, real, 0.0).to(tl.float64)
            n = log_add(log_add(tl.load(now + 2 * classes + c, real, 0.0), again), entering)
            n += tl.load(x + t * classes + c, token, float("-inf")).to(tl.float64)
            b = tl.load(now + c, real, 0.0) + blank
            tl.store(now + 4 * classes + c, log_add(n, b), real)
            tl.store(now + 5 * classes + c, b, real)
            tl.store(now + 6 * classes + c, n, real)
            start += TILE
        tl.debug_barrier()
        t += 1
    final = states + length * 4 * classes
    ending = _product(
        final,
        scaled,
        _rescale(final, scaled, classes, TILE),
        matrices,
        log_matrices,
        lane,
        lane == 0,
        classes,
        TILE,
    )
    total = tl.max(tl.where(lane == 0, ending + shift, float("-inf")))
    tl.store(totals + row, total)

    if BACKWARD:
        second = tl.full([], 1, tl.int64) * classes * classes
        tl.store(final + 3 * classes, 0.0)
        tl.debug_barrier()
        t = length
        while t > 0:
            here = states + t * 4 * classes
            u = here + 3 * classes
            largest = _rescale(u, scaled, classes, TILE)
            blank_before = tl.load(x + (t - 1) * classes).to(tl.float64)
            blanks = tl.zeros([TILE], tl.float32)
            first = 0
            while first < classes:
                a = first + lane
                known = a < classes
                onward = _product(
                    u, scaled, largest, matrices + second, log_matrices + second, a, known, classes, TILE
                )
                onward = log_add(onward + shift, tl.load(held + t % 2 * classes + a, known, 0.0))
                staying = tl.load(u + a, known, 0.0)
                beta_n = log_add(onward, staying)
                beta_b = log_add(onward, staying + tl.load(repeats + a, known, 0.0).to(tl.float64))
                spoken, at = known & (a > 0), (t - 1) * classes + a
                inside = exp32(
                    tl.load(here + 2 * classes + a, spoken, float("-inf")) + beta_n - normaliser(total)
                )
                blanks += exp32(
                    tl.load(here + classes + a, known, float("-inf")) + beta_b - normaliser(total)
                )
                tl.atomic_add(grad + at, scale * inside, spoken & (inside > 1e-12))
                tl.store(
                    u - 4 * classes + a, beta_n + tl.load(x + at, spoken, float("-inf")).to(tl.float64), known
                )
                tl.store(held + (t - 1) % 2 * classes + a, beta_b + blank_before, known)
                first += TILE
            tl.atomic_add(grad + (t - 1) * classes, scale * tl.sum(blanks))
            tl.debug_barrier()
            t -= 1


@triton.jit
def counts_kernel(bigram, frames, states, totals, factors, counts, span, classes, TILE: tl.constexpr):
    """Add one utterance's expected counts, times its factor, to one tile of `counts`."""
    row = tl.program_id(2).to(tl.int64)
    a, c = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    at, real = a.to(tl.int64)[:, None] * classes + c[None, :], (a < classes)[:, None] & (c < classes)[None, :]
    weight = tl.load(bigram + at, real, float("-inf")).to(tl.float64) - normaliser(tl.load(totals + row))
    repeated = (a[:, None] == c[None, :]) & (c > 0)[None, :]
    length = tl.load(frames + row)
    total = tl.zeros([TILE, TILE], tl.float32)
    t = length * 0
    while t <= length:
        now = states + (row * (span + 1) + t) * 4 * classes
        s, b = tl.load(now + a, a < classes, 0.0), tl.load(now + classes + a, a < classes, 0.0)
        u = tl.load(now + 3 * classes + c, c < classes, 0.0)
        total += exp32(tl.where(repeated, b[:, None], s[:, None]) + weight + u[None, :])
        t += 1
    tl.atomic_add(counts + at, total.to(tl.float64) * tl.load(factors + row), real)


def forward_backward(term: Bigram, x: Tensor, frames: Tensor, grad: Tensor | None) -> Sums:
    batch, span, classes = x.shape
    bigram = term.weights.detach().contiguous()
    shift = bigram.max().clamp(min=0)
    repeats, others = bigram.diagonal().clone(), bigram - shift
    repeats[:1].fill_(-torch.inf)
    others.diagonal()[1:].fill_(-torch.inf)
    log_matrices = torch.stack([others.T, others])
    states = x.new_full((batch, span + 1, 4, classes), -torch.inf, dtype=torch.float64)
    states[:, 0, :2, 0].fill_(0)
    held, totals = states.new_full((batch, 2, classes), -torch.inf), states.new_empty(batch)
    with torch.cuda.device_of(x):
        bigram_kernel[(batch,)](
            x,
            frames,
            log_matrices.exp(),
            log_matrices,
            repeats,
            shift,
            states,
            x.new_empty(batch, classes),
            held,
            totals,
            x if grad is None else grad,
            float(term.scale),
            span,
            classes,
            BACKWARD=grad is not None,
            TILE=64 if classes <= 64 else 128,
            num_warps=8,
        )

    def weight_grad(factors: Tensor) -> Tensor:
        counts, tiles = states.new_zeros(classes, classes), triton.cdiv(classes, 64)
        with torch.cuda.device_of(counts):
            counts_kernel[(tiles, tiles, batch)](
                bigram, frames, states, totals, factors, counts, span, classes, TILE=64
            )
        return counts

    return Sums(totals, weight_grad if term.weights.requires_grad else None)
