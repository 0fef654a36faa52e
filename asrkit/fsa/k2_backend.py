"""Sums over paths computed by k2, and graphs in k2's form. The only module that imports k2."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from asrkit.core.errors import AsrkitError
from asrkit.fsa.denominator import bigram_trellis
from asrkit.fsa.terms import BigramTerm, Sums, Term, TokenGraphTerm, TrellisTerm, as_trellises, mask_invalid
from asrkit.fsa.trellis import Trellis

_NO_BEAM = 1e10
_MOST = 2**30
"""A limit on states and arcs that is never reached."""


def _k2() -> Any:
    try:
        import k2
    except ImportError as error:
        raise AsrkitError(
            f"k2 cannot be imported ({error}). Install the build for torch {torch.__version__}, or use "
            "--fsa-backend asrkit."
        ) from None
    return k2


def make_fsa(
    source: np.ndarray, target: np.ndarray, label: np.ndarray, scores: Tensor, num_states: int
) -> Any:
    """Return a `k2.Fsa`, differentiable in `scores`, with the arcs sorted by source."""
    if not (label == -1).any():
        # k2 finds the final state by the arcs into it. One from an unreachable state changes no path.
        source = np.append(source, num_states - 1)
        target = np.append(target, num_states)
        label = np.append(label, -1)
        scores = torch.cat([scores, scores.new_zeros(1)])
    order = np.argsort(source, kind="stable")
    arcs = np.stack([source, target, label, np.zeros_like(label)], axis=1)[order].astype(np.int32)
    fsa = _k2().Fsa(torch.from_numpy(arcs).to(scores.device))
    fsa.scores = scores.float()[torch.from_numpy(order).to(scores.device)]
    return fsa


class _Expanded(NamedTuple):
    """A trellis without silent nodes, which k2 cannot follow: each way through them is an arc."""

    source: np.ndarray
    target: np.ndarray
    label: np.ndarray
    parts: np.ndarray
    """[arcs, steps]: the trellis's arcs whose weights add up to each arc's; -1 adds nothing."""


def _expand(graph: Trellis) -> _Expanded:
    """Return the trellis without silent nodes.

    State q + 1 is node q. State 0 spends one extra frame, since k2 takes no utterance without frames.
    """
    emitting = len(graph.label)
    first_arc = graph.first_arc.astype(np.int64)
    last_steps = np.flatnonzero((graph.target < emitting) | (graph.target == graph.end))
    parts = last_steps[:, None]
    source = graph.source[last_steps].astype(np.int64)
    target = graph.target[last_steps].astype(np.int64)
    # An arc that leaves a silent node becomes one arc for each way into that node, until none does.
    while (source >= emitting).any():
        is_silent = source >= emitting
        ways = np.where(is_silent, first_arc[source + 1] - first_arc[source], 1)
        old = np.repeat(np.arange(len(source)), ways)
        way = np.arange(len(old)) - (np.cumsum(ways) - ways)[old]
        step = np.where(is_silent[old], first_arc[source[old]] + way, -1)
        parts = np.column_stack([parts[old], step])
        target = target[old]
        source = np.where(is_silent[old], graph.source[step], source[old])
    target = np.minimum(target, emitting)
    label = np.append(graph.label.astype(np.int64), -1)[target]
    return _Expanded(
        source=np.append(0, source + 1),
        target=np.append(1, target + 1),
        label=np.append(0, label),
        parts=np.vstack([np.full((1, parts.shape[1]), -1), parts]),
    )


def _as_fsa(graph: Trellis, weights: Tensor) -> Any:
    if "k2" not in graph.cache:
        graph.cache["k2"] = _expand(graph)
    source, target, label, parts = graph.cache["k2"]
    scores = torch.cat([weights, weights.new_zeros(1)])[torch.from_numpy(parts).to(weights.device)].sum(1)
    possible = scores > -torch.inf
    kept = possible.cpu().numpy()
    return make_fsa(source[kept], target[kept], label[kept], scores[possible], len(graph.label) + 2)


class K2Backend:
    """k2 computes in float32, with the totals in float64."""

    def __init__(self) -> None:
        _k2()

    def adapt(self, term: Term, x: Tensor) -> Term:
        if isinstance(term, BigramTerm):
            graph = bigram_trellis((term.weights > -torch.inf).cpu().numpy())
            return TrellisTerm([graph], graph.arc_weights(term.weights), term.scale)
        return as_trellises(term) if isinstance(term, TokenGraphTerm) else term

    def run(self, terms: Sequence[Term], x: Tensor, lengths: np.ndarray, grad: Tensor | None) -> list[Sums]:
        x, invalid = mask_invalid(x, torch.from_numpy(lengths).to(x.device))
        x = torch.nn.functional.pad(x.float(), (0, 0, 1, 0))
        results = [self._sum(term, x, lengths + 1, grad) for term in terms if isinstance(term, TrellisTerm)]
        return [sums._replace(totals=sums.totals.masked_fill(invalid, torch.nan)) for sums in results]

    @torch.enable_grad()
    def _sum(self, term: TrellisTerm, x: Tensor, lengths: np.ndarray, grad: Tensor | None) -> Sums:
        k2 = _k2()
        shared = len(term.graphs) == 1
        x = x.detach().requires_grad_()
        order = np.argsort(-lengths, kind="stable")  # k2 wants the longest first
        parts = term.weights.detach().split([len(graph.source) for graph in term.graphs])
        if shared and not term.weights.requires_grad:
            weights = []
            fsas = [_as_fsa(term.graphs[0], parts[0])] * len(x)
        else:
            weights = [parts[row % len(parts)].clone().requires_grad_() for row in range(len(x))]
            fsas = [_as_fsa(term.graphs[row % len(parts)], weights[row]) for row in order]
        segments = np.stack([order, np.zeros_like(order), lengths[order]], axis=1).astype(np.int32)
        dense = k2.DenseFsaVec(x, torch.from_numpy(segments))
        if term.beam is None:
            lattice = k2.intersect_dense(
                k2.create_fsa_vec(fsas), dense, _NO_BEAM, max_states=_MOST, max_arcs=_MOST
            )
        else:
            lattice = k2.intersect_dense_pruned(
                k2.create_fsa_vec(fsas[:1]), dense, term.beam, term.beam, 30, _MOST
            )
        totals = lattice.get_tot_scores(log_semiring=True, use_double_scores=True)[np.argsort(order)]
        if grad is None:
            return Sums(totals.detach())
        posteriors, *counts = torch.autograd.grad(totals[totals.isfinite()].sum(), [x, *weights])
        grad += term.scale * posteriors[:, 1:].nan_to_num()

        def weight_grad(factors: Tensor) -> Tensor:
            weighted = [factor * count.nan_to_num() for factor, count in zip(factors, counts)]
            return torch.stack(weighted).sum(0) if shared else torch.cat(weighted)

        return Sums(totals.detach(), weight_grad)
