# mypy: disable-error-code="no-untyped-def, assignment"
"""Forward-backward over trellises, the most general graphs, with a program for each utterance and direction.

The host lays each graph out as a list of *rounds*. In a round, every thread adds a few arcs to the sum of one node,
and stores the node if those were its last arcs. A program runs all rounds for each frame, with a barrier after each
round. The loops are `while` loops, which the compiler does not pipeline across barriers.

`states` is [directions, span + 2, batch · nodes], in float64 logarithms. Its row 0 holds no mass.

- Forward, row t + 1 holds v(q, t) of `Trellis`.
- Backward, row length − t + 1 holds the sum over the paths from node q after t frames to the end. For an emitting
  node it includes the node's own output, as the forward value does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from asrkit.fsa.gpu.triton_common import exp32, kernel, normaliser
from asrkit.fsa.gpu.triton_recursion import add_arcs, add_posteriors
from asrkit.fsa.terms import TrellisTerm
from asrkit.fsa.trellis import Trellis

_THREADS = (128, 256)
"""For graphs of up to 128 nodes, and for larger ones. On an H100, more threads were slower for a phone trigram."""
_ARCS = 8
"""Arcs that a thread adds in one round."""
_COUNTED_ARCS = 256
"""Arcs whose counts one program finds."""


@triton.jit
def _load_round(rounds, weights, index, width, THREADS: tl.constexpr, ARCS: tl.constexpr):
    """Return each thread's node and label, and its arcs: their places in two rows of `states`, and their weights."""
    at = index.to(tl.int64) * (ARCS + 2) * THREADS + tl.arange(0, THREADS)
    reads = ()
    arc_weights = ()
    for arc in tl.static_range(ARCS):
        read = tl.load(rounds + at + (arc + 2) * THREADS)
        reads += (tl.where(read < 0, -1, (read >> 1) + (read & 1) * width),)
        arc_weights += (tl.load(weights + at + (arc + 2) * THREADS).to(tl.float64),)
    return tl.load(rounds + at), tl.load(rounds + at + THREADS), reads, arc_weights


@kernel
def trellis_kernel(
    x, frames, first_round, ends, rounds, weights, states, totals, span, classes, nodes, width, graphs,
    THREADS: tl.constexpr, ARCS: tl.constexpr,
):  # fmt: skip
    """Fill one direction of one utterance's `states`. The forward direction also writes the total."""
    row = tl.program_id(0).to(tl.int64)
    direction = tl.program_id(1)
    length = tl.load(frames + row)
    graph = row % graphs
    first = tl.load(first_round + 2 * graph + direction)
    last = tl.load(first_round + 2 * graph + direction + 1)
    end = tl.load(ends + graph)
    beginning = tl.where(direction == 0, 0, end)
    before = states + direction.to(tl.int64) * (span + 2) * width + row * nodes

    node, label, reads, arc_weights = _load_round(rounds, weights, first, width, THREADS, ARCS)
    mass = tl.full([THREADS], float("-inf"), tl.float64)
    step = length * 0
    while step <= length:
        frame = tl.where(direction == 0, step - 1, length - 1 - step)
        outputs = x + (row * span + frame) * classes
        index = first
        while index < last:
            index += 1
            upcoming = _load_round(
                rounds, weights, tl.where(index < last, index, first), width, THREADS, ARCS
            )
            output = tl.load(outputs + label, tl.minimum(label, frame) >= 0, 0.0)
            mass = add_arcs(mass, before, reads, arc_weights, ARCS)
            value = tl.where(node == tl.where(step == 0, beginning, -1), 0.0, mass + output.to(tl.float64))
            tl.store(before + width + node, value, node >= 0)
            mass = tl.where(node >= 0, float("-inf"), mass)
            node, label, reads, arc_weights = upcoming
            tl.debug_barrier()
        before += width
        step += 1
    if direction == 0:
        tl.store(totals + row, tl.load(before + end))


@kernel
def arc_counts_kernel(
    frames, first_arc, sources, targets, weights, states, totals, counts, span, nodes, width, graphs, counts_stride,
    ARCS: tl.constexpr,
):  # fmt: skip
    """Write how often one utterance is expected to take each of some arcs. `targets` are as `_Layout` has them."""
    row = tl.program_id(0).to(tl.int64)
    length = tl.load(frames + row)
    arc = tl.load(first_arc + row % graphs) + tl.program_id(1) * ARCS + tl.arange(0, ARCS)
    real = arc < tl.load(first_arc + row % graphs + 1)
    target = tl.load(targets + arc, real, 0)
    weight = tl.load(weights + arc, real, 0.0).to(tl.float64) - normaliser(tl.load(totals + row))
    forward = states + row * nodes + width + tl.load(sources + arc, real, 0)
    backward = states + row * nodes + (length.to(tl.int64) + span + 2 + (target & 1)) * width + (target >> 1)
    count = tl.zeros([ARCS], tl.float64)
    t = length * 0
    while t <= length:
        count += exp32(tl.load(forward) + weight + tl.load(backward)).to(tl.float64)
        forward += width
        backward -= width
        t += 1
    tl.store(counts + row * counts_stride + arc, count, real)


class _Layout(NamedTuple):
    """A batch's graphs on the device. An arc's other end is 2 · node, plus 1 if it is read in the same step."""

    first_round: Tensor
    """[2 · graphs + 1]: where the rounds of each graph and direction begin."""
    rounds: Tensor
    """[rounds, 2 + arcs, threads]: the node to store, its label, and each arc's other end; -1 for none."""
    round_arcs: Tensor
    """In the shape of `rounds`: each arc's index among the weights."""
    labels: Tensor
    """[graphs, nodes], with 0 for a silent node."""
    ends: Tensor
    first_arc: Tensor
    sources: Tensor
    targets: Tensor


def _rounds(graph: Trellis, backward: bool, threads: int) -> np.ndarray:
    """Return `rounds` and `round_arcs` of one direction of one graph, stacked."""
    owner, other = (graph.source, graph.target) if backward else (graph.target, graph.source)
    degree = np.bincount(owner, minlength=graph.end + 1)
    levels = np.split(np.arange(graph.end + 1), graph.levels[1:])
    thread = np.empty_like(degree)
    first_round = np.empty_like(degree)
    last_round = np.empty_like(degree)
    count = 0
    for level in reversed(levels) if backward else levels:
        # Nodes with equally many arcs share their rounds, so that few threads are idle.
        by_degree = level[np.argsort(-degree[level], kind="stable")]
        for start in range(0, len(level), threads):
            group = by_degree[start : start + threads]
            thread[group] = np.arange(len(group))
            first_round[group] = count
            count += max(1, triton.cdiv(int(degree[group[0]]), _ARCS))
            last_round[group] = count - 1

    rounds = np.full((count, 2 + _ARCS, threads), -1)
    round_arcs = np.zeros_like(rounds)
    emitting = len(graph.label)
    rounds[last_round, 0, thread] = np.arange(len(degree))
    rounds[last_round[:emitting], 1, thread[:emitting]] = graph.label
    arcs = np.argsort(owner, kind="stable")
    node = owner[arcs]
    later, slot = np.divmod(np.arange(len(arcs)) - (np.cumsum(degree) - degree)[node], _ARCS)
    places = (first_round[node] + later, 2 + slot, thread[node])
    rounds[places] = 2 * other[arcs] + (graph.target[arcs] >= emitting)
    round_arcs[places] = arcs
    return np.stack([rounds, round_arcs])


def _lay_out(graphs: Sequence[Trellis], device: torch.device) -> _Layout:
    """A graph that all utterances share keeps its layout for the next batch."""
    if len(graphs) == 1 and ("triton", device) in graphs[0].cache:
        return graphs[0].cache["triton", device]
    nodes = max(graph.end for graph in graphs) + 1
    threads = _THREADS[nodes > _THREADS[0]]
    first_arc = np.cumsum([0, *(len(graph.source) for graph in graphs)])
    parts = []
    for graph, offset in zip(graphs, first_arc):
        for backward in (False, True):
            parts.append(_rounds(graph, backward, threads))
            parts[-1][1] += offset
    arrays = [
        np.cumsum([0, *(part.shape[1] for part in parts)]),
        *np.concatenate(parts, 1),
        np.stack([np.pad(graph.label, (0, nodes - len(graph.label))) for graph in graphs]),
        np.array([graph.end for graph in graphs]),
        first_arc,
        np.concatenate([graph.source for graph in graphs]),
        np.concatenate([2 * graph.target + (graph.target >= len(graph.label)) for graph in graphs]),
    ]
    layout = _Layout(
        *(torch.from_numpy(each.astype(np.int32)).to(device, non_blocking=True) for each in arrays)
    )
    if len(graphs) == 1:
        graphs[0].cache["triton", device] = layout
    return layout


def forward_backward(
    term: TrellisTerm, x: Tensor, frames: Tensor, grad: Tensor | None, counts: Tensor | None
) -> Tensor:
    """Return the totals, add the term's factor times its posteriors to `grad`, and write arc counts to `counts`."""
    batch, span, classes = x.shape
    layout = _lay_out(term.graphs, x.device)
    graphs, nodes = layout.labels.shape
    width = batch * nodes
    threads = layout.rounds.shape[2]
    weights = torch.cat([term.weights.detach(), x.new_zeros(1)])  # a graph may have no arc
    states = x.new_empty((1 if grad is None else 2, span + 2, width), dtype=torch.float64)
    states[:, 0].fill_(-torch.inf)
    totals = states.new_empty(batch)
    trellis_kernel[(batch, len(states))](
        x, frames, layout.first_round, layout.ends, layout.rounds, weights[layout.round_arcs], states, totals,
        span, classes, nodes, width, graphs,
        THREADS=threads, ARCS=_ARCS, num_warps=threads // 32,
    )  # fmt: skip
    if grad is None:
        return totals
    first_state = torch.arange(0, width + 1, nodes, dtype=torch.int32, device=x.device)
    labels = layout.labels.expand(batch, -1).flatten()
    add_posteriors(x, frames, first_state, labels, states[0, 1:], states[1], totals, term.scale, grad)
    if counts is not None and counts.numel():
        tiles = triton.cdiv(max(len(graph.source) for graph in term.graphs), _COUNTED_ARCS)
        arc_counts_kernel[(batch, tiles)](
            frames, layout.first_arc, layout.sources, layout.targets, weights, states, totals, counts,
            span, nodes, width, graphs, counts.shape[1] if graphs == 1 else 0, ARCS=_COUNTED_ARCS,
        )  # fmt: skip
    return totals
