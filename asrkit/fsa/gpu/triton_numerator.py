# mypy: disable-error-code="no-untyped-def, assignment"
"""Numerators: `triton_recursion` over token graphs, with a program for each utterance and direction.

A program walks all frames itself. Its threads exchange values through global memory, with a barrier after
each frame. The loops are `while` loops, which the compiler does not pipeline across barriers.

A frame takes as long as its longest chain of loads and logarithms. So each thread keeps a state, with its masses
and its first arcs, in registers, and reads its outputs a frame ahead. Only the masses at its arcs' other ends are
left to wait for, all at once. Further arcs, and the states of a graph that outnumber the threads, are read anew
on every frame.
"""

import functools

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from asrkit.fsa.gpu.triton_common import kernel
from asrkit.fsa.gpu.triton_recursion import (
    add_arcs,
    add_posteriors,
    advance,
    after_steps,
    frame_read,
    new_states,
)
from asrkit.fsa.packing import GraphTables, pack_graphs
from asrkit.fsa.terms import Sums, TokenGraphTerm

_THREADS = (128, 256, 512)
"""A batch takes the fewest that hold its largest graph. Each is compiled once."""
_ARCS = 6
"""Of each state, in registers. No state of Mini LibriSpeech's transcripts has more than five."""


@triton.jit
def _arcs(lists, q, real, done, ARCS: tl.constexpr):
    """Return what the next `ARCS` arcs of the states `q` read, or -1, and their weights.

    Both are tuples of vectors. A matrix would be spread over other threads than its states.
    """
    first_listed, listed_reads, listed_arcs, all_weights = lists
    first = tl.load(first_listed + q, real, 0) + done
    last = tl.load(first_listed + q + 1, real, 0)
    reads = ()
    weights = ()
    for offset in tl.static_range(ARCS):
        at = first + offset
        reads += (tl.load(listed_reads + at, at < last, -1),)
        arc = tl.load(listed_arcs + at, at < last, 0)
        weights += (tl.load(all_weights + arc, at < last, 0.0).to(tl.float64),)
    return reads, weights


@triton.jit
def _add_later_arcs(mass, now, lists, q, real, most_arcs, DONE: tl.constexpr, ARCS: tl.constexpr):
    """Add all arcs of the states `q` but their first `DONE`."""
    done = DONE
    while done < most_arcs:
        reads, weights = _arcs(lists, q, real, done, ARCS)
        mass = add_arcs(mass, now, reads, weights, ARCS)
        done += ARCS
    return mass


@triton.jit
def _read_outputs(outputs, label, frames_left):
    """Return a frame's output for each label and for the blank. Past the last frame, nothing is read."""
    token_output = tl.load(outputs + label, tl.minimum(label, frames_left) > 0, float("-inf"))
    return token_output, tl.load(outputs, frames_left > 0, 0.0)


@triton.jit
def _advance_from_memory(now, outputs, labels, lists, q, last, most_arcs, width, ARCS: tl.constexpr):
    real = q < last
    label = tl.load(labels + q, real, 0)
    token_output = tl.load(outputs + label, label > 0, float("-inf"))
    s = tl.load(now + q, real, 0.0)
    n = tl.load(now + 2 * width + q, real, 0.0)
    arriving = _add_later_arcs(n, now, lists, q, real, most_arcs, 0, ARCS)
    advance(s, arriving, token_output, tl.load(outputs), now + 3 * width + q, width, real)


@kernel
def numerator_kernel(
    x, frames, first_state, labels, most_arcs_of, first_listed, reads, listed_arcs, weights, states, totals,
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
    lists = (first_listed + direction * width, reads, listed_arcs, weights)
    lane = tl.arange(0, STATES)

    beginning = tl.where(direction == 0, first, last - 1)
    now = after_steps(states, direction, 0, span, width)
    tl.store(now + beginning + lane * width, 0.0, lane < 3)
    tl.debug_barrier()

    q = first + lane
    real = q < last
    label = tl.load(labels + q, real, 0)
    own_reads, own_weights = _arcs(lists, q, real, 0, ARCS)
    s = tl.where(q == beginning, 0.0, float("-inf")).to(tl.float64)
    n = s
    outputs = x + (row * span + frame_read(direction, 0, length)) * classes
    stride = tl.where(direction == 0, classes, -classes)
    token_output, blank_output = _read_outputs(outputs, label, length)

    step = 0
    while step < length:
        step += 1
        next_token_output, next_blank_output = _read_outputs(outputs + stride, label, length - step)
        after = now + 3 * width
        arriving = add_arcs(n, now, own_reads, own_weights, ARCS)
        arriving = _add_later_arcs(arriving, now, lists, q, real, most_arcs, ARCS, ARCS)
        s, _, n = advance(s, arriving, token_output, blank_output, after + q, width, real)

        tile = first + STATES
        while tile < last:
            _advance_from_memory(now, outputs, labels, lists, tile + lane, last, most_arcs, width, ARCS)
            tile += STATES
        tl.debug_barrier()
        now = after
        outputs += stride
        token_output = next_token_output
        blank_output = next_blank_output

    if direction == 0:
        ending = tl.full([STATES], float("-inf"), tl.float64)
        ending = _add_later_arcs(ending, now, lists, last - 1 + lane, lane == 0, most_arcs, 0, ARCS)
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


def forward_backward(term: TokenGraphTerm, x: Tensor, frames: Tensor, grad: Tensor | None) -> Sums:
    """Return the totals, and add the term's factor times its posteriors to `grad`."""
    batch, span, classes = x.shape
    packed = pack_graphs(term.graphs) if term.packed is None else term.packed
    tables = packed.tables(x.device)
    weights = term.weights.detach().contiguous()
    width = len(tables.label)
    states = new_states(x, width, backward=grad is not None)
    totals = states.new_empty(batch)
    largest = np.diff(term.graphs.first_state).max() + 1  # with its end
    threads = next((count for count in _THREADS if count >= largest), _THREADS[-1])
    numerator_kernel[(batch, len(states))](
        x, frames, tables.first_state, tables.label, tables.most_arcs, tables.first_listed, tables.listed_read,
        tables.listed_arc, weights, states, totals, span, classes, width,
        STATES=threads, ARCS=_ARCS, num_warps=threads // 32,
    )  # fmt: skip
    if grad is None:
        return Sums(totals)
    forward, backward = states[:, :, 2]
    add_posteriors(x, frames, tables.first_state, tables.label, forward, backward, totals, term.scale, grad)
    if not term.weights.requires_grad:
        return Sums(totals)
    return Sums(totals, functools.partial(_weight_grad, tables, weights, frames, states, totals))
