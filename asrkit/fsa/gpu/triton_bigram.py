# mypy: disable-error-code="no-untyped-def"
"""The bigram denominator. Utterance i owns the states from i · classes, one for each token.

State 0 is the start in the forward direction and the end in the backward one, as row 0 and column 0 of P are.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from asrkit.fsa.gpu import triton_products
from asrkit.fsa.gpu.triton_jit import kernel
from asrkit.fsa.gpu.triton_log import exp32, normaliser
from asrkit.fsa.gpu.triton_recursion import add_posteriors, new_states
from asrkit.fsa.terms import Bigram, Sums

NARROW = 128
"""The most classes whose matrix fits in one program's registers."""
_PRECISION = "ieee" if torch.version.hip else "tf32x3"
"""Three products of TF32 halves keep about 21 of float32's 24 bits. AMD's GPUs lack that mode."""


def _matrices(bigram: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return `matrices`, `log_matrices`, `shifts` and `repeats`, as `triton_products` takes them."""
    log_matrices = torch.stack([bigram, bigram.T]).contiguous()
    log_matrices.diagonal(dim1=1, dim2=2).fill_(-torch.inf)
    log_matrices[:, :, 0].fill_(-torch.inf)
    shifts = log_matrices.amax(1)
    matrices = (log_matrices - shifts.nan_to_num(neginf=0.0)[:, None]).exp_()
    return matrices, log_matrices, shifts, bigram.diagonal().contiguous()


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
    tile = 32
    tiles = triton.cdiv(classes, tile)
    with torch.cuda.device_of(counts):
        counts_kernel[(len(frames), tiles, tiles)](
            bigram, frames, states, totals, factors, counts, span, classes, states.shape[3], TILE=tile
        )
    return counts


def forward_backward(term: Bigram, x: Tensor, frames: Tensor, longest: int, grad: Tensor | None) -> Sums:
    """Return the totals, and add the term's factor times its posteriors to `grad`.

    `longest` is the largest of `frames`, which the host would otherwise have to wait for.
    """
    batch, _, classes = x.shape
    bigram = term.weights.detach().contiguous()
    width = batch * classes
    states = new_states(x, width, backward=grad is not None)
    states[:, 0, :, ::classes].fill_(0)
    _take_steps(bigram, x, frames, longest, states)

    forward_s = states[0, :, 0].unflatten(1, (batch, classes))
    final_s = forward_s[frames, torch.arange(batch, device=x.device)]
    totals = (final_s + bigram[:, 0]).logsumexp(1)
    if grad is None:
        return Sums(totals)
    first_state = torch.arange(0, width + 1, classes, dtype=torch.int32, device=x.device)
    labels = torch.arange(width, dtype=torch.int32, device=x.device) % classes
    add_posteriors(x, frames, first_state, labels, states, totals, term.scale, grad)
    if not term.weights.requires_grad:
        return Sums(totals)
    return Sums(totals, functools.partial(_weight_grad, bigram, frames, states, totals))
