# mypy: disable-error-code="no-untyped-def"
"""The bigram denominator: `triton_recursion` in which a state is a token, and a step is a product with a matrix.

Utterance i owns the states from i · classes. State 0 is the start in the forward direction and the end in the
backward one, as row 0 and column 0 of P are.

Products run in float32, on masses divided by the frame's largest and on columns divided by their largest. Every
term is positive, so nothing cancels. A tile that is small enough to have underflowed is computed again in logarithms.

The kernels take three arrays for each direction. `log_matrices`, [2, classes, classes], is the weight of going from
a row's token to a column's, without repeats. `shifts`, [2, classes], is each column's largest weight, or -inf.
`matrices` is exp(log_matrices − shifts). `repeats` is P's diagonal.

A wide bigram that has a `Backoff` needs none of them: `backoff_kernel` sums its extras and its unigram in logarithms.
"""

import functools

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from asrkit.fsa.backoff import Backoff
from asrkit.fsa.gpu.triton_common import (
    accumulate,
    exp32,
    finite_or_zero,
    kernel,
    log_add,
    normaliser,
    to_log,
)
from asrkit.fsa.gpu.triton_recursion import add_posteriors, advance, after_steps, frame_read, new_states
from asrkit.fsa.terms import BigramTerm, Sums


@triton.jit
def _may_have_underflowed(product, wanted):
    return tl.min(tl.where(wanted, product, 1.0)) < 1e-25


@triton.jit
def _product_in_logs(s, columns, wanted, classes):
    """Return log Σ over j of exp(s[j] + columns[j · classes]). `s` and `columns` are addresses like `wanted`."""
    top = tl.full(wanted.shape, float("-inf"), tl.float64)
    total = tl.zeros(wanted.shape, tl.float32)
    first = 0
    while first < classes:
        j = (first + tl.arange(0, 4)).to(tl.int64)
        real = tl.expand_dims(wanted, -1) & (j < classes)
        terms = tl.load(tl.expand_dims(s, -1) + j, real, float("-inf"))
        terms += tl.load(tl.expand_dims(columns, -1) + j * classes, real, 0.0).to(tl.float64)
        top, total = accumulate(top, total, terms)
        first += 4
    return to_log(top, total)


@kernel
def narrow_kernel(
    x, frames, matrices, log_matrices, shifts, repeats, states, span, classes, width,
    TOKENS: tl.constexpr,
):  # fmt: skip
    """Take all steps of one utterance in one direction. The matrix and the masses stay in registers."""
    row = tl.program_id(0).to(tl.int64)
    direction = tl.program_id(1)
    length = tl.load(frames + row)
    c = tl.arange(0, TOKENS)
    real = c < classes
    columns = direction * classes * classes + c
    matrix = tl.load(matrices + c[:, None] * classes + columns[None, :], real[:, None] & real[None, :], 0.0)
    shift = tl.load(shifts + direction * classes + c, real, float("-inf")).to(tl.float64)
    repeat = tl.load(repeats + c, real, 0.0).to(tl.float64)

    s = tl.where(c == 0, 0.0, float("-inf")).to(tl.float64)
    b = s
    n = s
    step = 0
    while step < length:
        now = after_steps(states, direction, step, span, width) + row * classes
        outputs = x + (row * span + frame_read(direction, step, length)) * classes
        token_output = tl.load(outputs + c, real & (c > 0), float("-inf"))
        blank_output = tl.load(outputs)

        top = tl.max(s)
        # Given a plain column, the compiler spreads the sum over a warp's threads, with 19 times the shuffles.
        masses = tl.trans(exp32(s - finite_or_zero(top))[None, :])
        product = tl.sum(matrix * masses, 0)
        entering = to_log(top, product) + shift
        wanted = top + shift > float("-inf")
        if _may_have_underflowed(product, wanted):
            tl.debug_barrier()  # other threads have stored what this reads
            entering = _product_in_logs(now + 0 * c, log_matrices + columns, wanted, classes)

        arriving = log_add(entering, log_add(n, b + repeat))  # the inner sum does not wait for the product
        s, b, n = advance(s, arriving, token_output, blank_output, now + 3 * width + c, width, real)
        step += 1


@triton.jit
def _finish_step(entering, repeat, now, outputs, c, real, running, width):
    """Store the masses of tokens `c` after a step, given what enters them from other tokens. Return s."""
    token_output = tl.load(outputs + c, real & (c > 0), float("-inf"))
    blank_output = tl.load(outputs, running, 0.0)
    s = tl.load(now + c, real, 0.0)
    b = tl.load(now + width + c, real, 0.0)
    n = tl.load(now + 2 * width + c, real, 0.0)
    arriving = log_add(n, log_add(entering, b + repeat.to(tl.float64)))
    s, _, _ = advance(s, arriving, token_output, blank_output, now + 3 * width + c, width, real)
    return s


@kernel
def wide_kernel(
    x, frames, matrices, log_matrices, shifts, repeats, states, span, classes, width, step,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Take one step for some tokens of `ROWS` utterances, in one direction, on the tensor cores.

    A launch for each step is what lets an utterance spread over many programs: none waits for another.
    """
    c = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[None, :]
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    direction = tl.program_id(2)
    length = tl.load(frames + row, row * classes < width, 0)
    running = step < length
    real = running & (c < classes)
    now = after_steps(states, direction, step, span, width) + row * classes
    columns = direction.to(tl.int64) * classes * classes + c

    # The largest mass is found along the way, and what has been summed so far is scaled down to it.
    top = tl.full([ROWS, 1], float("-inf"), tl.float64)
    product = tl.zeros([ROWS, TOKENS], tl.float32)
    first = 0
    while first < classes:
        j = (first + tl.arange(0, DEPTH)).to(tl.int64)
        masses = tl.load(now + j[None, :], running & (j < classes)[None, :], float("-inf"))
        matrix = tl.load(
            matrices + j[:, None] * classes + columns, (j < classes)[:, None] & (c < classes), 0.0
        )
        new_top = tl.maximum(top, tl.max(masses, 1)[:, None])
        divisor = finite_or_zero(new_top)
        product *= exp32(top - divisor)
        product += tl.dot(exp32(masses - divisor), matrix, input_precision=PRECISION)
        top = new_top
        first += DEPTH

    shift = tl.load(shifts + direction * classes + c, c < classes, float("-inf")).to(tl.float64)
    entering = to_log(top, product) + shift
    wanted = top + shift > float("-inf")
    if _may_have_underflowed(product, wanted):
        entering = _product_in_logs(now + 0 * c, log_matrices + columns + 0 * row, wanted, classes)

    outputs = x + (row * span + frame_read(direction, step, length)) * classes
    repeat = tl.load(repeats + c, c < classes, 0.0)
    _finish_step(entering, repeat, now, outputs, c, real, running, width)


@kernel
def backoff_kernel(
    x, frames, bigram, factors, first_arc, other, weight, tile_sums, states, span, classes, width, step,
    TOKENS: tl.constexpr, ARCS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """Take one step for one tile of an utterance's tokens, in one direction.

    `tile_sums`, [2, directions, batch, tiles], is the mass that backs off from each tile, before an even step
    and before an odd one. What reaches token c is that of the other tiles and of the other tokens of its own.
    """
    tile = tl.program_id(0)
    tiles = tl.num_programs(0)
    row = tl.program_id(1).to(tl.int64)
    direction = tl.program_id(2)
    length = tl.load(frames + row)
    if step < length:
        c = tile * TOKENS + tl.arange(0, TOKENS)
        real = c < classes
        now = after_steps(states, direction, step, span, width) + row * classes
        tile_sums += (direction * tl.num_programs(1) + row) * tiles
        parity_size = tl.num_programs(2) * tl.num_programs(1) * tiles

        leaving = tl.load(factors + direction * classes + c, real, float("-inf"))
        own = tl.load(now + c, real, float("-inf")) + leaving
        top = tl.full([1], float("-inf"), tl.float64)
        total = tl.zeros([1], tl.float32)
        first = 0
        while first < tiles:
            j = first + tl.arange(0, TILES)[None, :]
            others = tl.load(tile_sums + step % 2 * parity_size + j, (j < tiles) & (j != tile), float("-inf"))
            top, total = accumulate(top, total, others)
            first += TILES
        top, total = accumulate(top, total, tl.where(c[:, None] == c[None, :], float("-inf"), own[None, :]))
        top += tl.load(factors + (1 - direction) * classes + c, real, float("-inf"))

        first_arc += direction * (classes + 1)
        start = tl.load(first_arc + c, real, 0)
        count = tl.load(first_arc + c + 1, real, 0) - start
        most = tl.max(count)
        first = 0
        while first < most:
            k = first + tl.arange(0, ARCS)[None, :]
            exists = k < count[:, None]
            masses = tl.load(now + tl.load(other + start[:, None] + k, exists, 0), exists, float("-inf"))
            top, total = accumulate(top, total, masses + tl.load(weight + start[:, None] + k, exists, 0.0))
            first += ARCS

        outputs = x + (row * span + frame_read(direction, step, length)) * classes
        repeat = tl.load(bigram + c.to(tl.int64) * (classes + 1), real, 0.0)
        s = _finish_step(to_log(top, total), repeat, now, outputs, c, real, step < length, width)
        own = tl.where(real, s + leaving, float("-inf"))
        largest = tl.max(own)
        backing_off = to_log(largest, tl.sum(exp32(own - finite_or_zero(largest))))
        tl.store(tile_sums + (step + 1) % 2 * parity_size + tile, backing_off)


NARROW = 128
"""The most classes whose matrix fits in one program's registers."""
_PRECISION = "ieee" if torch.version.hip else "tf32x3"
"""Three products of TF32 halves keep about 21 of float32's 24 bits. AMD's GPUs lack that mode."""
_TILE = 32
_MOST_ARCS = 2**21
"""Each utterance reads the extras for itself, so more of them would take longer than the tensor cores."""


@triton.jit
def _log_matrix(bigram, direction, a, c, classes):
    """Return the weights of going from tokens `a` to tokens `c` in a direction, without repeats and the end."""
    at = tl.where(direction == 0, a * classes + c, c * classes + a)
    return tl.load(bigram + at, (a < classes) & (c < classes) & (a != c) & (c > 0), float("-inf"))


@kernel
def matrices_kernel(bigram, matrices, log_matrices, shifts, repeats, classes, TILE: tl.constexpr):
    """Write some columns of one direction's matrices."""
    c = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)
    direction = tl.program_id(1).to(tl.int64)
    lane = tl.arange(0, TILE).to(tl.int64)[:, None]
    shift = tl.full([TILE], float("-inf"), tl.float32)
    first = 0
    while first < classes:
        shift = tl.maximum(
            shift, tl.max(_log_matrix(bigram, direction, first + lane, c[None, :], classes), 0)
        )
        first += TILE
    tl.store(shifts + direction * classes + c, shift, c < classes)
    if direction == 0:
        tl.store(repeats + c, tl.load(bigram + c * classes + c, c < classes, 0.0), c < classes)

    first = 0
    while first < classes:
        a = first + lane
        weights = _log_matrix(bigram, direction, a, c[None, :], classes)
        at = (direction * classes + a) * classes + c[None, :]
        real = (a < classes) & (c < classes)[None, :]
        tl.store(log_matrices + at, weights, real)
        tl.store(matrices + at, tl.exp(weights - finite_or_zero(shift)[None, :]), real)
        first += TILE


def _matrices(bigram: Tensor) -> list[Tensor]:
    """Return `matrices`, `log_matrices`, `shifts` and `repeats`."""
    classes = len(bigram)
    shapes = [(2, classes, classes), (2, classes, classes), (2, classes), (classes,)]
    outputs = [bigram.new_empty(shape) for shape in shapes]
    matrices_kernel[(triton.cdiv(classes, _TILE), 2)](bigram, *outputs, classes, TILE=_TILE)
    return outputs


def _take_steps(bigram: Tensor, x: Tensor, frames: Tensor, longest: int, states: Tensor) -> None:
    batch, span, classes = x.shape
    directions = len(states)
    arguments = (x, frames, *_matrices(bigram), states, span, classes, batch * classes)
    if classes <= NARROW:
        tokens = 64 if classes <= 64 else 128
        narrow_kernel[(batch, directions)](*arguments, TOKENS=tokens, num_warps=tokens // 16)
        return
    rows = 16
    tokens = 32
    launch = wide_kernel[(triton.cdiv(classes, tokens), triton.cdiv(batch, rows), directions)]
    for step in range(longest):
        launch(*arguments, step, ROWS=rows, TOKENS=tokens, DEPTH=64, PRECISION=_PRECISION)


@functools.lru_cache(maxsize=2)
def _backoff_arrays(backoff: Backoff, device: torch.device) -> list[Tensor]:
    arrays = (backoff.factors, backoff.first_arc, backoff.other, backoff.weight)
    return [torch.from_numpy(array).to(device, non_blocking=True) for array in arrays]


def _take_backoff_steps(
    bigram: Tensor, backoff: Backoff, x: Tensor, frames: Tensor, longest: int, states: Tensor
) -> None:
    batch, span, classes = x.shape
    directions = len(states)
    tiles = triton.cdiv(classes, _TILE)
    arrays = _backoff_arrays(backoff, x.device)
    tile_sums = states.new_full((2, directions, batch, tiles), -torch.inf)
    tile_sums[0, :, :, 0] = arrays[0][:directions, :1]  # all mass is in state 0
    arguments = (x, frames, bigram, *arrays, tile_sums, states, span, classes, batch * classes)
    launch = backoff_kernel[(tiles, batch, directions)]
    for step in range(longest):
        launch(*arguments, step, TOKENS=_TILE, ARCS=32, TILES=256)


@kernel
def total_kernel(bigram, frames, states, totals, classes, width, TILE: tl.constexpr):
    """Write one utterance's total: its masses after the last frame, each times its weight of ending."""
    row = tl.program_id(0).to(tl.int64)
    final = states + tl.load(frames + row) * 3 * width + row * classes
    top = tl.full([1], float("-inf"), tl.float64)
    total = tl.zeros([1], tl.float32)
    first = 0
    while first < classes:
        a = (first + tl.arange(0, TILE)).to(tl.int64)[None, :]
        ending = tl.load(bigram + a * classes, a < classes, 0.0).to(tl.float64)
        top, total = accumulate(top, total, tl.load(final + a, a < classes, float("-inf")) + ending)
        first += TILE
    tl.store(totals + row + tl.arange(0, 1), to_log(top, total))


@kernel
def counts_kernel(bigram, frames, states, totals, factors, counts, span, classes, width, TILE: tl.constexpr):
    """Add one utterance's expected counts, times its factor, to one tile of `counts`."""
    row = tl.program_id(0).to(tl.int64)
    a = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    c = tl.program_id(2) * TILE + tl.arange(0, TILE)[None, :]
    at = a.to(tl.int64) * classes + c
    real = (a < classes) & (c < classes)
    weight = tl.load(bigram + at, real, float("-inf")).to(tl.float64) - normaliser(tl.load(totals + row))
    length = tl.load(frames + row)
    states += row * classes

    count = tl.zeros([TILE, TILE], tl.float32)
    t = length * 0
    while t <= length:
        forward = states + t * 3 * width
        backward = states + (span + 1 + length - t) * 3 * width
        s = tl.load(forward + a, a < classes, 0.0)
        b = tl.load(forward + width + a, a < classes, 0.0)
        onward = tl.load(backward + 2 * width + c, c < classes, 0.0)
        count += exp32(tl.where(a == c, b, s) + weight + onward)
        t += 1
    tl.atomic_add(counts + at, count.to(tl.float64) * tl.load(factors + row), real, sem="relaxed")


def _weight_grad(bigram: Tensor, frames: Tensor, states: Tensor, totals: Tensor, factors: Tensor) -> Tensor:
    """Return Σ factor · each bigram's expected count, [classes, classes]."""
    classes = len(bigram)
    span = states.shape[1] - 1
    counts = states.new_zeros(classes, classes)
    tiles = triton.cdiv(classes, _TILE)
    with torch.cuda.device_of(counts):
        counts_kernel[(len(frames), tiles, tiles)](
            bigram, frames, states, totals, factors, counts, span, classes, states.shape[3], TILE=_TILE
        )
    return counts


def forward_backward(term: BigramTerm, x: Tensor, frames: Tensor, longest: int, grad: Tensor | None) -> Sums:
    """Return the totals, and add the term's factor times its posteriors to `grad`.

    `longest` is the largest of `frames`, which the host would otherwise have to wait for.
    """
    batch, _, classes = x.shape
    bigram = term.weights.detach().contiguous()
    width = batch * classes
    states = new_states(x, width, backward=grad is not None)
    states[:, 0, :, ::classes].fill_(0)
    if term.backoff and len(term.backoff.other) <= _MOST_ARCS:
        _take_backoff_steps(bigram, term.backoff, x, frames, longest, states)
    else:
        _take_steps(bigram, x, frames, longest, states)

    totals = states.new_empty(batch)
    total_kernel[(batch,)](bigram, frames, states, totals, classes, width, TILE=128)
    if grad is None:
        return Sums(totals)
    tables = np.concatenate([np.arange(batch + 1) * classes, np.arange(width) % classes]).astype(np.int32)
    first_state, labels = torch.from_numpy(tables).to(x.device, non_blocking=True).split([batch + 1, width])
    forward, backward = states[:, :, 2]
    add_posteriors(x, frames, first_state, labels, forward, backward, totals, term.scale, grad)
    if not term.weights.requires_grad:
        return Sums(totals)
    return Sums(totals, functools.partial(_weight_grad, bigram, frames, states, totals))
