# mypy: disable-error-code="no-untyped-def, assignment"
"""The CTC topology over a graph whose labels are on its states: what numerators and the bigram share.

For each state q, n is the mass inside its token, b that in the blank after it, and s their sum. With x a
frame's outputs, and e(q) what enters q through its arcs:

    n'(q) = x(label q) · (n(q) + e(q))        b'(q) = x(blank) · s(q)        s' = n' + b'

An arc reads s at its other end, or b if both ends have one label. The start and the end have label 0,
and never emit a token.

The same recursion, over the reversed graph and the reversed frames, sums the paths' other halves. So the
two directions run at the same time, and all frames' posteriors can then be found at once: with n̄ from the
backward direction, frame t is inside q with probability n(q, t + 1) · n̄(q, length − t) / (x(label q) · Z).

`states` is [directions, span + 1, 3, width], and holds s, b and n as float64 logarithms after each number
of steps. `width` counts the states of the whole batch. What lies past an utterance's length is never written.
Before the first step, all three are 1 in the state where the direction begins.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from asrkit.fsa.gpu.triton_common import exp32, finite_or_zero, kernel, log_add, normaliser, to_log

_FRAMES = 16
"""Frames whose posteriors one program finds."""


def new_states(x: Tensor, width: int, backward: bool) -> Tensor:
    """Return `states` with no mass before the first step, and nothing written after it."""
    states = x.new_empty((2 if backward else 1, x.shape[1] + 1, 3, width), dtype=torch.float64)
    states[:, 0].fill_(-torch.inf)
    return states


@triton.jit
def after_steps(states, direction, steps, span, width):
    """Return the address of s after `steps`; b and n follow, each `width` later."""
    return states + (direction.to(tl.int64) * (span + 1) + steps) * 3 * width


@triton.jit
def frame_read(direction, step, length):
    return tl.where(direction == 0, step, length - 1 - step).to(tl.int64)


@triton.jit
def add_arcs(mass, now, reads, weights, ARCS: tl.constexpr):
    """Return log(exp(mass) + Σ exp(what an arc reads + its weight)) for each state, with one logarithm."""
    terms = ()
    top = mass
    for arc in tl.static_range(ARCS):
        terms += (tl.load(now + reads[arc], reads[arc] >= 0, float("-inf")) + weights[arc],)
        top = tl.maximum(top, terms[arc])
    shift = finite_or_zero(top)
    total = exp32(mass - shift)
    for arc in tl.static_range(ARCS):
        total += exp32(terms[arc] - shift)
    return to_log(top, total)


@triton.jit
def advance(s, arriving, token_output, blank_output, after, width, real):
    """Take one step, where `arriving` is n + e. Store s, b and n at the addresses `after`, and return them."""
    n = arriving + token_output.to(tl.float64)
    b = s + blank_output.to(tl.float64)
    s = log_add(n, b)
    tl.store(after, s, real)
    tl.store(after + width, b, real)
    tl.store(after + 2 * width, n, real)
    return s, b, n


@kernel
def posterior_kernel(
    x, frames, first_state, labels, forward, backward, totals, grad, scale, span, classes, stride,
    FRAMES: tl.constexpr, STATES: tl.constexpr,
):  # fmt: skip
    """Add `scale` times the posteriors of some frames of one utterance to `grad`."""
    row = tl.program_id(0).to(tl.int64)
    t = tl.program_id(1).to(tl.int64) * FRAMES + tl.arange(0, FRAMES)
    length = tl.load(frames + row)
    log_z = normaliser(tl.load(totals + row))
    within = t < length
    frame = (row * span + t) * classes
    forward_n = forward + (t + 1) * stride
    backward_n = backward + (length - t) * stride

    in_tokens = tl.zeros([FRAMES], tl.float32)
    first = tl.load(first_state + row)
    last = tl.load(first_state + row + 1)
    while first < last:
        q = first + tl.arange(0, STATES)[None, :]
        label = tl.load(labels + q, q < last, 0)
        emits = within[:, None] & (label > 0)
        at = frame[:, None] + label
        output = tl.load(x + at, emits, 0.0).to(tl.float64)
        mass = tl.load(forward_n[:, None] + q, emits, float("-inf"))
        mass += tl.load(backward_n[:, None] + q, emits, float("-inf"))
        posterior = exp32(mass - finite_or_zero(output) - log_z)
        tl.atomic_add(grad + at, scale * posterior, emits & (posterior > 1e-12), sem="relaxed")
        in_tokens += tl.sum(posterior, 1)
        first += STATES

    may_be_blank = tl.load(x + frame, within, float("-inf")) > float("-inf")
    tl.atomic_add(grad + frame, scale * tl.maximum(1 - in_tokens, 0.0), may_be_blank, sem="relaxed")


def add_posteriors(
    x: Tensor,
    frames: Tensor,
    first_state: Tensor,
    labels: Tensor,
    forward: Tensor,
    backward: Tensor,
    totals: Tensor,
    scale: float,
    grad: Tensor,
) -> None:
    """Add `scale` times each frame's posteriors to `grad`, given n of both directions as [steps, width]."""
    batch, span, classes = x.shape
    if span == 0:
        return
    posterior_kernel[(batch, triton.cdiv(span, _FRAMES))](
        x, frames, first_state, labels, forward, backward, totals, grad, float(scale), span, classes,
        forward.stride(0),
        FRAMES=_FRAMES, STATES=64,
    )  # fmt: skip
