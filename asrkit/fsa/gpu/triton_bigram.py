# mypy: disable-error-code="no-untyped-def"
"""The bigram denominator. Utterance i owns the states from i · classes, one for each token.

State 0 is the start in the forward direction and the end in the backward one, as row 0 and column 0 of P are.
"""

import functools

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from asrkit.fsa.gpu import triton_products
from asrkit.fsa.gpu.triton_jit import kernel
from asrkit.fsa.gpu.triton_log import accumulate, exp32, finite_or_zero, normaliser, to_log
from asrkit.fsa.gpu.triton_recursion import add_posteriors, new_states
from asrkit.fsa.terms import BigramTerm, Sums

NARROW = 128
"""The most classes whose matrix fits in one program's registers."""
_PRECISION = "ieee" if torch.version.hip else "tf32x3"
"""Three products of TF32 halves keep about 21 of float32's 24 bits. AMD's GPUs lack that mode."""
_TILE = 32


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
    """Return `matrices`, `log_matrices`, `shifts` and `repeats`, as `triton_products` takes them."""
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
        triton_products.narrow_kernel[(batch, directions)](*arguments, TOKENS=tokens, num_warps=tokens // 16)
        return
    rows = 16
    tokens = 32
    launch = triton_products.wide_kernel[(triton.cdiv(classes, tokens), triton.cdiv(batch, rows), directions)]
    for step in range(longest):
        launch(*arguments, step, ROWS=rows, TOKENS=tokens, DEPTH=64, PRECISION=_PRECISION)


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
    _take_steps(bigram, x, frames, longest, states)

    totals = states.new_empty(batch)
    total_kernel[(batch,)](bigram, frames, states, totals, classes, width, TILE=128)
    if grad is None:
        return Sums(totals)
    tables = np.concatenate([np.arange(batch + 1) * classes, np.arange(width) % classes]).astype(np.int32)
    first_state, labels = torch.from_numpy(tables).to(x.device, non_blocking=True).split([batch + 1, width])
    add_posteriors(x, frames, first_state, labels, *states[:, :, 2], totals, term.scale, grad)
    if not term.weights.requires_grad:
        return Sums(totals)
    return Sums(totals, functools.partial(_weight_grad, bigram, frames, states, totals))
