"""Chooses a CPU kernel for each term, and shares the utterances out among the threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from asrkit.core.kernels import for_each, kernel
from asrkit.fsa.backoff import Backoff
from asrkit.fsa.cpu import bigram, exact, numerator, pruned, shared
from asrkit.fsa.cpu.simd import LANES
from asrkit.fsa.denominator import bigram_trellis
from asrkit.fsa.terms import BigramTerm, Sums, Term, TokenGraphTerm, TrellisTerm, as_trellises, per_arc
from asrkit.fsa.trellis import Trellis

_LARGEST_WEIGHT = 10.0
"""The float32 kernels' error bound assumes log weights no greater than this."""
_CACHED_MATRIX = 200
"""Up to this many classes the bigram stays in a core's cache, and small groups of utterances do best."""
_NO_BACKOFF = Backoff(np.empty((2, 0), "f"), np.empty((2, 0), "i"), np.empty(0, "i"), np.empty(0, "f"))


class _Batch(NamedTuple):
    x: np.ndarray
    lengths: np.ndarray
    grad: np.ndarray
    """Empty if no gradient is wanted."""
    order: np.ndarray
    """The rows, longest first."""

    def groups(self, size: int) -> list[np.ndarray]:
        return [self.order[i : i + size] for i in range(0, len(self.order), size)]

    def grad_of(self, row: int) -> np.ndarray:
        return self.grad[row] if len(self.grad) else np.empty((0, 0), self.x.dtype)


@kernel
def _find_invalid(x: np.ndarray, lengths: np.ndarray) -> Any:
    """Return whether each utterance's frames hold NaN or +inf, [batch]."""
    invalid = np.zeros(len(x), np.bool_)
    for row in range(len(x)):
        values = x[row, : lengths[row]].ravel()
        count = np.int32(0)
        for i in range(len(values)):
            count |= np.int32(not values[i] < x.dtype.type(np.inf))
        invalid[row] = count != 0
    return invalid


def _array(weights: Tensor) -> np.ndarray:
    return weights.detach().contiguous().numpy()


def _aligned_empty(*shape: int) -> np.ndarray:
    """Return float32 room that starts on a cache line. Unlike torch, numpy asks for huge pages, which fault less."""
    size = math.prod(shape)
    room = np.empty(size + LANES, np.float32)
    skip = -(room.ctypes.data // 4) % LANES
    return room[skip : skip + size].reshape(shape)


def _numerators(term: TokenGraphTerm, batch: _Batch) -> Sums:
    weights = _array(term.weights)
    graphs = tuple(term.graphs)
    totals = np.empty(len(batch.x))
    counts = np.zeros(len(weights), np.float32)
    threads = torch.get_num_threads()

    def job(rows: np.ndarray) -> None:
        numerator.forward_backward(
            rows, batch.x, batch.lengths, graphs, weights, term.scale, totals, batch.grad, counts
        )

    for_each(job, [batch.order[first::threads].copy() for first in range(min(threads, len(batch.x)))])
    return Sums(torch.from_numpy(totals), per_arc(torch.from_numpy(counts), np.diff(term.graphs.first_arc)))


def _exact(
    graph: Trellis, weights: np.ndarray, scale: float, batch: _Batch, row: int
) -> tuple[float, np.ndarray]:
    counts = np.zeros(len(weights) if len(batch.grad) else 0)
    arrays = (graph.label, graph.first_arc, graph.source)
    x = batch.x[row, : batch.lengths[row]]
    return exact.forward_backward(x, arrays, weights, scale, batch.grad_of(row), counts), counts


def _redo(
    graph: Trellis,
    weights: np.ndarray,
    scale: float,
    batch: _Batch,
    totals: np.ndarray,
    counting: bool = False,
) -> dict[int, np.ndarray]:
    """Compute exactly the utterances whose total is NaN. With `counting`, return their arcs' counts."""
    counts = {}

    def job(row: int) -> None:
        totals[row], count = _exact(graph, weights, scale, batch, row)
        if counting:
            counts[row] = count

    for_each(job, np.flatnonzero(np.isnan(totals)).tolist())
    return counts


def _clear_untrusted(batch: _Batch, totals: np.ndarray) -> None:
    """Zero the gradient of utterances whose float32 total is NaN. `grad` must hold only this term's posteriors."""
    if len(batch.grad):
        batch.grad[np.isnan(totals)] = 0


def _matrices(term: BigramTerm, width: int) -> tuple[Any, ...]:
    """Return P as `bigram.forward_backward` takes it."""
    matrix = _array(term.weights)
    classes = len(matrix)
    repeat, end = np.zeros((2, width), np.float32)
    repeat[1:classes] = np.exp(matrix.diagonal()[1:])
    end[:classes] = np.exp(matrix[:, 0])
    backoff = term.backoff or _NO_BACKOFF
    sparse = (np.exp(backoff.factors), backoff.first_arc, backoff.other * LANES, np.exp(backoff.weight))
    sides = 0 if term.backoff else 2
    panels = _aligned_empty(sides, width // LANES, classes + classes % 2, LANES)
    for_each(lambda side: bigram.pack(matrix, panels[side], side == 1), range(sides))
    return panels, repeat, end, sparse


def _lanes_per_group(batch_size: int) -> int:
    """Return the size of even groups of utterances that fit a vector and give every thread work."""
    share = math.ceil(batch_size / torch.get_num_threads())
    return math.ceil(share / math.ceil(share / LANES))


def _group_size(term: BigramTerm, batch_size: int) -> int:
    """Return how many utterances share each pass over P. A large P is read once a frame by each thread."""
    if term.backoff:
        return _lanes_per_group(batch_size)
    share = math.ceil(batch_size / torch.get_num_threads())
    return bigram.ROWS * (math.ceil(share / bigram.ROWS) if len(term.weights) > _CACHED_MATRIX else 1)


def _bigram(term: BigramTerm, batch: _Batch) -> Sums:
    matrix = _array(term.weights)
    counting = term.weights.requires_grad and len(batch.grad) > 0
    classes = len(matrix)
    width = math.ceil(classes / LANES) * LANES
    matrices = _matrices(term, width)
    totals = np.empty(len(batch.x))
    tapes: list[tuple[int, np.ndarray]] = []

    def job(rows: np.ndarray) -> None:
        tape = _aligned_empty(len(rows), batch.lengths[rows[0]] + 1, 3, width)
        block = LANES if term.backoff else bigram.ROWS
        scratch = _aligned_empty(5, math.ceil(len(rows) / block) * block, width)
        scratch.fill(0)
        bigram.forward_backward(
            rows, batch.x, batch.lengths, matrices, term.scale, tape, scratch, totals, batch.grad, counting
        )
        if counting:
            tapes.extend(zip(rows, tape))

    for_each(job, batch.groups(_group_size(term, len(batch.x))))
    redone: dict[int, np.ndarray] = {}
    if np.isnan(totals).any():
        _clear_untrusted(batch, totals)
        graph = bigram_trellis(matrix > -np.inf)
        redone = _redo(graph, _array(graph.arc_weights(term.weights)), term.scale, batch, totals, counting)

    def weight_grad(factors: Tensor) -> Tensor:
        # In float64, because s·u alone can leave the range of float32.
        sums = torch.zeros(classes, classes, dtype=torch.float64)
        repeats, ends = torch.zeros(2, classes, dtype=torch.float64)
        for row, tape in sorted(tapes, key=lambda pair: pair[0]):
            if row not in redone:
                s, b, u = torch.from_numpy(tape[: batch.lengths[row] + 1, :, :classes]).double().unbind(1)
                u = u * factors[row]
                sums.addmm_(s[:-1].T, u[:-1])
                repeats += (b[:-1] * u[:-1]).sum(0)
                ends += s[-1] * u[-1]
        sums.diagonal().copy_(repeats)
        sums[:, 0] = ends
        sums *= term.weights.detach().exp()
        for row, counts in sorted(redone.items()):
            real = graph.origin >= 0
            sums.view(-1)[graph.origin[real]] += factors[row] * torch.from_numpy(counts[real])
        return sums

    return Sums(torch.from_numpy(totals), weight_grad)


def _shared(term: TrellisTerm, batch: _Batch) -> Sums:
    """Return the sums over one fixed graph for all: within a beam if there is one, else an utterance in each lane."""
    (graph,) = term.graphs
    weights = _array(term.weights)
    first_out, order = graph.by_source
    probabilities = np.exp(weights)
    totals = np.empty(len(batch.x))

    def beam_job(row: int) -> None:
        x = batch.x[row, : batch.lengths[row]]
        total = pruned.forward_backward(
            x, graph.label, graph.levels, out_of, term.beam, term.scale, batch.grad_of(row)
        )
        totals[row] = total if total > -np.inf else np.nan

    def lanes_job(rows: np.ndarray) -> None:
        tape = _aligned_empty(batch.lengths[rows[0]] + 1, len(graph.label), LANES)
        nodes = _aligned_empty(2, graph.end + 1, LANES)
        into = (graph.first_arc, graph.source, probabilities)
        shared.forward_backward(
            rows,
            batch.x,
            batch.lengths,
            graph.label,
            into,
            out_of,
            term.scale,
            tape,
            nodes,
            totals,
            batch.grad,
        )

    out_of = (first_out, graph.target[order], probabilities[order])
    if term.beam is not None:
        for_each(beam_job, batch.order.tolist())
    else:
        for_each(lanes_job, batch.groups(_lanes_per_group(len(batch.x))))
    _clear_untrusted(batch, totals)
    _redo(graph, weights, term.scale, batch, totals)
    return Sums(torch.from_numpy(totals))


def _trellises(term: TrellisTerm, batch: _Batch) -> Sums:
    arcs = np.array([len(graph.source) for graph in term.graphs])
    weights = np.split(_array(term.weights), np.cumsum(arcs)[:-1])
    totals = np.empty(len(batch.x))
    counts = [np.empty(0)] * len(batch.x)

    def job(row: int) -> None:
        which = row % len(term.graphs)
        totals[row], count = _exact(term.graphs[which], weights[which], term.scale, batch, row)
        if term.weights.requires_grad:
            counts[row] = count

    for_each(job, batch.order.tolist())
    if len(term.graphs) == 1:
        return Sums(torch.from_numpy(totals), lambda factors: factors @ torch.from_numpy(np.stack(counts)))
    return Sums(torch.from_numpy(totals), per_arc(torch.from_numpy(np.concatenate(counts)), arcs))


def _has_moderate_weights(weights: Tensor) -> bool:
    return weights.dtype == torch.float32 and _array(weights).max(initial=0) <= _LARGEST_WEIGHT


def _is_worth_sharing(term: TrellisTerm, batch_size: int) -> bool:
    is_fixed = len(term.graphs) == 1 and not term.weights.requires_grad
    return is_fixed and (batch_size > 1 or term.beam is not None) and _has_moderate_weights(term.weights)


class CpuBackend:
    """float32 input takes the vector kernels, float64 input the exact one."""

    def adapt(self, term: Term, x: Tensor) -> Term:
        if isinstance(term, TokenGraphTerm) and x.dtype == torch.float64:
            return as_trellises(term)
        if isinstance(term, BigramTerm) and not _has_moderate_weights(term.weights):
            graph = bigram_trellis(_array(term.weights) > -np.inf)
            return TrellisTerm([graph], graph.arc_weights(term.weights), term.scale)
        return term

    def run(self, terms: Sequence[Term], x: Tensor, lengths: np.ndarray, grad: Tensor | None) -> list[Sums]:
        """Only the first term may be a graph shared by the batch, since it can have to clear `grad`."""
        values = x.detach().numpy()
        invalid = _find_invalid(values, lengths)
        lengths = np.where(invalid, 0, lengths)
        no_grad = np.empty((0, 0, 0), values.dtype)
        batch = _Batch(
            values, lengths, no_grad if grad is None else grad.numpy(), np.argsort(-lengths, kind="stable")
        )
        results = []
        for term in terms:
            if isinstance(term, TokenGraphTerm):
                sums = _numerators(term, batch)
            elif isinstance(term, BigramTerm):
                assert term is terms[0]
                sums = _bigram(term, batch)
            elif term is terms[0] and _is_worth_sharing(term, len(x)):
                sums = _shared(term, batch)
            else:
                sums = _trellises(term, batch)
            sums.totals.numpy()[invalid] = np.nan
            results.append(sums)
        return results
