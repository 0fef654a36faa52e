# mypy: disable-error-code="no-untyped-def"
"""Numerators: `triton_recursion` over token graphs, with a program for each utterance and direction.

A program walks all frames itself. Its threads exchange values through global memory, with a barrier after
each frame. The loops are `while` loops, which the compiler does not pipeline across barriers.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from asrkit.fsa.gpu.triton_jit import kernel
from asrkit.fsa.gpu.triton_log import log_add
from asrkit.fsa.gpu.triton_recursion import add_posteriors, advance, after_steps, frame_read, new_states
from asrkit.fsa.packing import GraphTables, pack_graphs
from asrkit.fsa.terms import Strings, Sums


@triton.jit
def _entering(now, first_listed, reads, weights, q, real, most_arcs, ARCS: tl.constexpr):
    """Return log Σ exp(what an arc reads + its weight) over the arcs of each of the states `q`."""
    first = tl.load(first_listed + q, real, 0)
    last = tl.load(first_listed + q + 1, real, 0)
    entering = tl.full(q.shape, float("-inf"), tl.float64)
    done = 0
    while done < most_arcs:
        for offset in tl.static_range(ARCS):  # unrolled, so that the loads overlap
            at = first + done + offset
            exists = at < last
            mass = tl.load(now + tl.load(reads + at, exists, 0), exists, float("-inf"))
            entering = log_add(entering, mass + tl.load(weights + at, exists, 0.0).to(tl.float64))
        done += ARCS
    return entering


@kernel
def strings_kernel(
    x, frames, first_state, labels, most_arcs_of, first_listed, reads, weights, states, totals,
    span, classes, width,
    STATES: tl.constexpr, ARCS: tl.constexpr,
):  # fmt: skip
    """Fill one direction of one utterance's `states`. The forward direction also writes the total."""
    row = tl.program_id(0).to(tl.int64)
    direction = tl.program_id(1)
    length = tl.load(frames + row)
    first = tl.load(first_state + row)
    last = tl.load(first_state + row + 1)
    most_arcs = tl.load(most_arcs_of + 2 * row + direction)
    first_listed += direction * width
    lane = tl.arange(0, STATES)

    beginning = after_steps(states, direction, 0, span, width) + tl.where(direction == 0, first, last - 1)
    tl.store(beginning + lane * width, 0.0, lane < 3)
    tl.debug_barrier()

    step = 0
    while step < length:
        now = after_steps(states, direction, step, span, width)
        outputs = x + (row * span + frame_read(direction, step, length)) * classes
        blank_output = tl.load(outputs)
        tile = first
        while tile < last:
            q = tile + lane
            real = q < last
            label = tl.load(labels + q, real, 0)
            token_output = tl.load(outputs + label, label > 0, float("-inf"))
            s = tl.load(now + q, real, 0.0)
            n = tl.load(now + 2 * width + q, real, 0.0)
            entering = _entering(now, first_listed, reads, weights, q, real, most_arcs, ARCS)
            advance(s, n, entering, token_output, blank_output, now + 3 * width + q, width, real)
            tile += STATES
        tl.debug_barrier()
        step += 1

    if direction == 0:
        final = after_steps(states, direction, length, span, width)
        ending = _entering(final, first_listed, reads, weights, last - 1 + lane, lane == 0, most_arcs, ARCS)
        tl.store(totals + row + lane, ending, lane == 0)


def _weight_grad(
    tables: GraphTables, weights: Tensor, frames: Tensor, states: Tensor, totals: Tensor, factors: Tensor
) -> Tensor:
    """Return how often each arc is expected to be taken, times its utterance's factor, [arcs]."""
    row = tables.arc_row.long()
    frames_left = frames[row] - torch.arange(states.shape[1], device=states.device)[:, None]
    before = states[0].flatten(1)[:, tables.arc_read.long()]
    after = states[1, :, 2][frames_left.clamp(min=0), tables.arc_target.long()]
    taken = (before + weights + after - totals[row]).exp()
    counted = (frames_left >= 0) & totals[row].isfinite()
    return torch.where(counted, taken, 0).sum(0) * factors[row]


def forward_backward(term: Strings, x: Tensor, frames: Tensor, grad: Tensor | None) -> Sums:
    """Return the totals, and add the term's factor times its posteriors to `grad`."""
    batch, span, classes = x.shape
    packed = pack_graphs(term.graphs) if term.packed is None else term.packed
    tables = packed.tables(x.device)
    weights = term.weights.detach()
    width = len(tables.label)
    states = new_states(x, width, backward=grad is not None)
    totals = states.new_empty(batch)
    strings_kernel[(batch, len(states))](
        x, frames, tables.first_state, tables.label, tables.most_arcs, tables.first_listed, tables.listed_read,
        weights.index_select(0, tables.listed_arc), states, totals, span, classes, width,
        STATES=512, ARCS=4, num_warps=16,
    )  # fmt: skip
    if grad is None:
        return Sums(totals)
    add_posteriors(x, frames, tables.first_state, tables.label, states, totals, term.scale, grad)
    if not term.weights.requires_grad:
        return Sums(totals)
    return Sums(totals, functools.partial(_weight_grad, tables, weights, frames, states, totals))
