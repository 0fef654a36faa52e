"""Forward-backward over trellises in plain torch operations: a few of them for each frame and level."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asrkit.fsa.terms import TrellisTerm
from asrkit.fsa.trellis import Trellis


class _Level(NamedTuple):
    """The arcs into one level of every graph, as [graphs, arcs]. Padding has the arc index -1."""

    source: Tensor
    target: Tensor
    arc: Tensor


def _pad_rows(rows: Sequence[np.ndarray], fill: int, device: torch.device) -> Tensor:
    table = np.full((len(rows), max(1, *map(len, rows))), fill, np.int64)
    for padded, row in zip(table, rows):
        padded[: len(row)] = row
    return torch.from_numpy(table).to(device, non_blocking=True)


def _levels(graphs: Sequence[Trellis], device: torch.device) -> tuple[Tensor, list[_Level]]:
    """Return the emitting nodes' labels, and the levels: emitting, silent ones in order, then the end."""
    if len(graphs) == 1 and ("plain", device) in graphs[0].cache:
        return graphs[0].cache["plain", device]
    depth = max(len(graph.levels) for graph in graphs)
    end = max(graph.end for graph in graphs)
    offsets = np.cumsum([0, *(len(graph.source) for graph in graphs)])
    bounds = []  # for each graph, the first arc into each level, and the number of arcs
    for graph in graphs:
        first_nodes = np.pad(graph.levels, (0, depth - len(graph.levels)), "edge")
        bounds.append(graph.first_arc[[*first_nodes, -1]])

    levels = []
    for level in range(depth):
        sources = []
        targets = []
        arcs = []
        for graph, first, offset in zip(graphs, bounds, offsets):
            own = np.arange(int(first[level]), int(first[level + 1]))
            sources.append(graph.source[own])
            targets.append(graph.target[own] if level < depth - 1 else np.full(len(own), end))
            arcs.append(own + offset)
        levels.append(
            _Level(_pad_rows(sources, 0, device), _pad_rows(targets, 0, device), _pad_rows(arcs, -1, device))
        )
    labels = [np.pad(graph.label, (0, end + 1 - len(graph.label))) for graph in graphs]
    result = (_pad_rows(labels, 0, device), levels)
    if len(graphs) == 1:
        graphs[0].cache["plain", device] = result
    return result


def _log_sum_by_node(terms: Tensor, index: Tensor, like: Tensor) -> Tensor:
    """Return log Σ exp of the `terms` that `index` sends to each node."""
    top = torch.full_like(like, -torch.inf).scatter_reduce_(1, index, terms, "amax").nan_to_num_(neginf=0.0)
    sums = torch.zeros_like(like).scatter_add_(1, index, (terms - top.gather(1, index)).exp())
    return sums.log_().add_(top)


def forward_backward(
    term: TrellisTerm, x: Tensor, frames: Tensor, grad: Tensor | None, counts: Tensor | None
) -> Tensor:
    """Return the totals, add the term's factor times its posteriors to `grad`, and arc counts to `counts`."""
    batch, span, _ = x.shape
    label, levels = _levels(term.graphs, x.device)
    label = label.expand(batch, -1)
    levels = [_Level(*(part.expand(batch, -1) for part in level)) for level in levels]
    all_weights = torch.cat([term.weights.detach(), term.weights.new_full((1,), -torch.inf)]).double()
    weights = [all_weights[level.arc] for level in levels]

    # Level 0 emits, and so reads the frame before. The others read the same frame.
    alpha = x.new_full(
        (span + 1, *label.shape), -torch.inf, dtype=torch.float64
    )  # [frames + 1, batch, nodes]
    alpha[0, :, 0] = 0
    for t in range(span + 1):
        for depth in range(0 if t else 1, len(levels)):
            level = levels[depth]
            before = alpha[t if depth else t - 1]
            arriving = _log_sum_by_node(before.gather(1, level.source) + weights[depth], level.target, before)
            if depth == 0:
                alpha[t] = arriving + x[:, t - 1].gather(1, label)
            else:
                alpha[t] = torch.maximum(alpha[t], arriving)
    totals = alpha[frames, torch.arange(batch, device=x.device), -1]
    if grad is None:
        return totals

    # Each node's posterior is handed back to its arcs in proportion to their terms.
    posterior = torch.zeros_like(alpha[0])
    for t in range(span, -1, -1):
        posterior[:, -1] = (frames == t) & totals.isfinite()
        earlier = torch.zeros_like(posterior)
        for depth in reversed(range(0 if t else 1, len(levels))):
            level = levels[depth]
            terms = alpha[t if depth else t - 1].gather(1, level.source) + weights[depth]
            sums = _log_sum_by_node(terms, level.target, posterior).gather(1, level.target)
            flow = (terms - sums).exp().nan_to_num_() * posterior.gather(1, level.target)  # [batch, arcs]
            if depth == 0:
                earlier.scatter_add_(1, level.source, flow)
                grad[:, t - 1].scatter_add_(
                    1, label.gather(1, level.target), (term.scale * flow).to(grad.dtype)
                )
            else:
                posterior.scatter_add_(1, level.source, flow)
            if counts is not None and counts.numel():
                arcs = level.arc.clamp(min=0).reshape(len(counts), -1)
                counts.scatter_add_(1, arcs, flow.reshape(len(counts), -1))
        posterior = earlier
    return totals
