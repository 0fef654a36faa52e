"""Hands a loss's graphs to the Triton kernels, or to plain torch operations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from asrkit.fsa.denominator import bigram_trellis
from asrkit.fsa.gpu import plain
from asrkit.fsa.terms import (
    BigramTerm,
    Sums,
    Term,
    TokenGraphTerm,
    TrellisTerm,
    as_trellises,
    mask_invalid,
    per_arc,
)
from asrkit.fsa.trellis import Trellis


@functools.lru_cache(maxsize=2)
def _full_bigram(classes: int) -> Trellis:
    return bigram_trellis(np.ones((classes, classes), bool))


@functools.cache
def _side_stream(device: torch.device, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _side_by_side(job: Callable[[Term], Sums], terms: Sequence[Term], device: torch.device) -> list[Sums]:
    """Return `job` of each term, each run on a stream of its own. No term alone fills the GPU.

    The streams start after all that is queued, and all that follows waits for them. So memory that one
    stream has freed is never reused while another still needs it.
    """
    main = torch.cuda.current_stream(device)
    streams = [_side_stream(device, number) for number in range(len(terms))]
    results = []
    try:
        for term, stream in zip(terms, streams):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                results.append(job(term))
    finally:  # also when memory has run out, after which training goes on
        for stream in streams:
            main.wait_stream(stream)
    return results


class DeviceBackend:
    """Pruning is ignored: these kernels do the same work for every state, alive or not."""

    def __init__(self, triton: bool) -> None:
        self._triton = triton

    def is_fused(self, x: Tensor) -> bool:
        """The Triton kernels take exponentials in float32, which float64 input would notice."""
        return self._triton and x.dtype == torch.float32

    def adapt(self, term: Term, x: Tensor) -> Term:
        if self.is_fused(x):
            return term
        if isinstance(term, TokenGraphTerm):
            return as_trellises(term)
        if isinstance(term, BigramTerm):
            graph = _full_bigram(len(term.weights))
            return TrellisTerm([graph], graph.arc_weights(term.weights), term.scale)
        return term

    def run(self, terms: Sequence[Term], x: Tensor, lengths: np.ndarray, grad: Tensor | None) -> list[Sums]:
        frames = torch.from_numpy(lengths).to(x.device, non_blocking=True)
        with torch.cuda.device_of(x):
            x, invalid = self._mask_invalid(x, frames)
            job = functools.partial(self._sum, x=x, frames=frames, longest=int(lengths.max()), grad=grad)
            if x.is_cuda and self.is_fused(x) and len(terms) > 1:
                results = _side_by_side(job, terms, x.device)
            else:
                results = [job(term) for term in terms]
        # The kernels' maxima would pass over NaN among the weights.
        usable = (torch.cat([term.weights.detach().flatten() for term in terms]) < torch.inf).all()
        totals = torch.stack([sums.totals for sums in results]).masked_fill_(invalid | ~usable, torch.nan)
        return [sums._replace(totals=own) for sums, own in zip(results, totals)]

    def _mask_invalid(self, x: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        if not self.is_fused(x):
            return mask_invalid(x, frames)
        from asrkit.fsa.gpu import triton_common

        return triton_common.mask_invalid(x, frames)

    def _sum(self, term: Term, x: Tensor, frames: Tensor, longest: int, grad: Tensor | None) -> Sums:
        if isinstance(term, BigramTerm):
            from asrkit.fsa.gpu import triton_bigram

            return triton_bigram.forward_backward(term, x, frames, longest, grad)
        if isinstance(term, TokenGraphTerm):
            from asrkit.fsa.gpu import triton_numerator

            return triton_numerator.forward_backward(term, x, frames, grad)
        return self._trellises(term, x, frames, grad)

    def _trellises(self, term: TrellisTerm, x: Tensor, frames: Tensor, grad: Tensor | None) -> Sums:
        shared = len(term.graphs) == 1
        arcs = np.array([len(graph.source) for graph in term.graphs])
        counts = None
        if grad is not None and term.weights.requires_grad:
            counts = x.new_zeros(len(x) if shared else 1, int(arcs.sum()), dtype=torch.float64)
        if self.is_fused(x):
            from asrkit.fsa.gpu import triton_trellis

            totals = triton_trellis.forward_backward(term, x, frames, grad, counts)
        else:
            totals = plain.forward_backward(term, x, frames, grad, counts)
        if counts is None:
            return Sums(totals)
        if shared:
            return Sums(totals, lambda factors: factors @ counts)
        return Sums(totals, per_arc(counts[0], arcs))
