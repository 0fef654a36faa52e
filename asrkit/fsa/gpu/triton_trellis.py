# mypy: disable-error-code="no-untyped-def"
"""Forward-backward over trellises, the most general graphs: one launch, one program an utterance.

A program walks all frames and levels itself. Its threads exchange values through global memory, with a
barrier after each level. The loops are `while` loops, which the compiler does not pipeline across barriers.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from asrkit.fsa.gpu.triton_jit import kernel
from asrkit.fsa.gpu.triton_log import accumulate, exp32, normaliser, to_log
from asrkit.fsa.terms import TrellisTerm
from asrkit.fsa.trellis import Trellis

TILES = {"sparse": {"NODES": 256, "ARCS": 4}, "dense": {"NODES": 128, "ARCS": 16}}
"""Nodes handled at once, and arcs of each."""


@triton.jit
def _sweep(
    values, first_arc, other, arc_ids, weights, nodes, wanted, counts, reference,
    COUNTING: tl.constexpr, NODES: tl.constexpr, ARCS: tl.constexpr,
):  # fmt: skip
    """Return log Σ exp(values[other end] + weight) over the arcs of each node.

    With `COUNTING`, also add exp(reference + that term) to each arc's count.
    """
    first = tl.load(first_arc + nodes, wanted, 0)
    last = tl.load(first_arc + nodes + 1, wanted, 0)
    top = tl.full([NODES], float("-inf"), tl.float64)
    total = tl.zeros([NODES], tl.float32)
    done = 0
    most = tl.max(last - first)
    while done < most:
        at = first[:, None] + done + tl.arange(0, ARCS)[None, :]
        real = at < last[:, None]
        arcs = tl.load(arc_ids + at, real, 0)
        terms = tl.load(values + tl.load(other + at, real, 0), real, float("-inf"))
        terms += tl.load(weights + arcs, real, 0.0).to(tl.float64)
        top, total = accumulate(top, total, terms)
        if COUNTING:
            tl.atomic_add(counts + arcs, exp32(reference[:, None] + terms).to(tl.float64), real)
        done += ARCS
    return to_log(top, total)


@kernel
def trellis_kernel(
    x, frames, weights, layout, labels, first_in, sources, in_ids, first_out, targets, out_ids,
    alpha, onward, totals, grad, counts, scale, span, classes, width, depth, layout_stride, counts_stride,
    BACKWARD: tl.constexpr, COUNTING: tl.constexpr, NODES: tl.constexpr, ARCS: tl.constexpr,
):  # fmt: skip
    """A row of `layout` holds a graph's offset in the node arrays, then the bounds of its `depth` levels.

    The last level is the end node alone. `alpha` is [batch, span + 1, width], and `onward` [batch, 2, width];
    both start as -inf.
    """
    row = tl.program_id(0).to(tl.int64)
    length = tl.load(frames + row)
    layout += row * layout_stride
    offset = tl.load(layout)
    labels += offset
    first_in += offset
    first_out += offset
    levels = layout + 1
    end = tl.load(levels + depth - 1)
    x += row * span * classes
    grad += row * span * classes
    alpha += row * (span + 1) * width
    onward += row * 2 * width
    counts += row * counts_stride
    lane = tl.arange(0, NODES)
    unused = tl.zeros([NODES], tl.float64)

    tl.store(alpha, 0.0)
    tl.debug_barrier()
    t = length * 0
    while t <= length:
        level = tl.where(t == 0, 1, 0)
        while level < tl.where(t == length, depth, depth - 1):
            start = tl.load(levels + level)
            stop = tl.load(levels + level + 1)
            before = alpha + tl.where(level == 0, t - 1, t) * width
            while start < stop:
                nodes = start + lane
                wanted = nodes < stop
                value = _sweep(
                    before,
                    first_in,
                    sources,
                    in_ids,
                    weights,
                    nodes,
                    wanted,
                    counts,
                    unused,
                    False,
                    NODES,
                    ARCS,
                )
                # Triton 3.9's interpreter cannot join a mask with a scalar condition.
                emits = nodes < tl.where(level == 0, stop, 0)
                read = (t - 1) * classes + tl.load(labels + nodes, emits, 0)
                value += tl.load(x + read, emits, 0.0).to(tl.float64)
                tl.store(alpha + t * width + nodes, value, wanted)
                start += NODES
            tl.debug_barrier()
            level += 1
        t += 1
    total = tl.load(alpha + length * width + end)
    tl.store(totals + row, total)

    if BACKWARD:
        # `onward` holds what an arc finds at its target: β if that is silent, x·β a frame later if not.
        t = length
        while t >= 0:
            now = onward + t % 2 * width
            earlier = onward + (t + 1) % 2 * width
            tl.store(now + end, tl.where(t == length, 0.0, float("-inf")).to(tl.float64))
            tl.debug_barrier()
            back = depth - 2
            while back >= 0:
                start = tl.load(levels + back)
                stop = tl.load(levels + back + 1)
                while start < stop:
                    nodes = start + lane
                    wanted = nodes < stop
                    mass = tl.load(alpha + t * width + nodes, wanted, float("-inf")) - normaliser(total)
                    beta = _sweep(
                        now,
                        first_out,
                        targets,
                        out_ids,
                        weights,
                        nodes,
                        wanted,
                        counts,
                        mass,
                        COUNTING,
                        NODES,
                        ARCS,
                    )
                    tl.store(now + nodes, beta, nodes < tl.where(back > 0, stop, 0))
                    emits = nodes < tl.where((back == 0) & (t > 0), stop, 0)
                    at = (t - 1) * classes + tl.load(labels + nodes, emits, 0)
                    posterior = exp32(mass + beta)
                    tl.atomic_add(grad + at, scale * posterior, emits & (posterior > 1e-12))
                    tl.store(earlier + nodes, beta + tl.load(x + at, emits, 0.0).to(tl.float64), emits)
                    start += NODES
                tl.debug_barrier()
                back -= 1
            t -= 1


def _packed(graphs: Sequence[Trellis], device: torch.device) -> list[Tensor]:
    """Return the kernel's arguments from `layout` to `out_ids`, sent to the device in one piece."""
    if len(graphs) == 1 and ("triton", device) in graphs[0].cache:
        return graphs[0].cache["triton", device]
    depth = max(len(graph.levels) for graph in graphs)
    rows = []
    nodes = 0
    arcs = 0
    for graph in graphs:
        first_out, order = graph.by_source
        layout = [nodes, *graph.levels, *[graph.end] * (depth - len(graph.levels)), graph.end + 1]
        labels = np.pad(graph.label, (0, graph.end + 2 - len(graph.label)))
        into = (graph.first_arc + arcs, graph.source, np.arange(len(order)) + arcs)
        rows.append((layout, labels, *into, first_out + arcs, graph.target[order], order + arcs))
        nodes = nodes + graph.end + 2
        arcs = arcs + len(order)
    # A spare element keeps every array from being empty, which would give it no address.
    columns = [np.concatenate([*column, [0]]).astype(np.int32) for column in zip(*rows)]
    in_one_piece = torch.from_numpy(np.concatenate(columns)).to(device, non_blocking=True)
    packed = list(in_one_piece.split([len(column) for column in columns]))
    if len(graphs) == 1:
        graphs[0].cache["triton", device] = packed
    return packed


def forward_backward(
    term: TrellisTerm, x: Tensor, frames: Tensor, grad: Tensor | None, counts: Tensor | None
) -> Tensor:
    """Return the totals, add the term's factor times its posteriors to `grad`, and arc counts to `counts`."""
    batch, span, classes = x.shape
    graphs = term.graphs
    depth = max(len(graph.levels) for graph in graphs)
    width = max(graph.end for graph in graphs) + 1
    alpha = x.new_full((batch, span + 1, width), -torch.inf, dtype=torch.float64)
    onward = x.new_full((batch, 2, width), -torch.inf, dtype=torch.float64)
    totals = x.new_empty(batch, dtype=torch.float64)
    dense = len(term.weights) > 4 * sum(graph.end for graph in graphs)
    with torch.cuda.device_of(x):
        trellis_kernel[(batch,)](
            x,
            frames,
            term.weights.detach().contiguous(),
            *_packed(graphs, x.device),
            alpha,
            onward,
            totals,
            x if grad is None else grad,
            totals if counts is None else counts,
            float(term.scale),
            span,
            classes,
            width,
            depth,
            0 if len(graphs) == 1 else depth + 2,
            counts.shape[1] if counts is not None and len(graphs) == 1 else 0,
            BACKWARD=grad is not None,
            COUNTING=counts is not None,
            **TILES["dense" if dense else "sparse"],
            num_warps=8,
        )
    return totals
