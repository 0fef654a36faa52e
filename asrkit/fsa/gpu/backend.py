"""Chooses between Triton and plain torch, and hands either its graphs."""

from __future__ import annotations

import functools
import importlib.util
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from asrkit.fsa.denominator import bigram_trellis
from asrkit.fsa.gpu import plain
from asrkit.fsa.terms import Bigram, Strings, Sums, Term, Trellises, as_trellises, cleaned, per_arc
from asrkit.fsa.trellis import Trellis


@functools.lru_cache(maxsize=2)
def _full_bigram(classes: int) -> Trellis:
    return bigram_trellis(np.ones((classes, classes), bool))


class DeviceBackend:
    """Pruning is ignored: these kernels do the same work for every state, alive or not."""

    def __init__(self, triton: bool) -> None:
        self._triton = triton

    def _fused(self, x: Tensor) -> bool:
        """The Triton kernels take exponentials in float32, which float64 input would notice."""
        return self._triton and x.dtype == torch.float32

    def adapt(self, term: Term, x: Tensor) -> Term:
        if isinstance(term, Strings):
            return as_trellises(term)
        if isinstance(term, Bigram) and not self._fused(x):
            graph = _full_bigram(len(term.weights))
            return Trellises([graph], graph.arc_weights(term.weights), term.scale)
        return term

    def run(self, terms: Sequence[Term], x: Tensor, lengths: np.ndarray, grad: Tensor | None) -> list[Sums]:
        frames = torch.from_numpy(lengths).to(x.device, non_blocking=True)
        x, spoilt = cleaned(x, frames)
        results = []
        for term in terms:
            if isinstance(term, Bigram):
                from asrkit.fsa.gpu import triton_bigram

                sums = triton_bigram.forward_backward(term, x, frames, grad)
            else:
                assert isinstance(term, Trellises)
                sums = self._trellises(term, x, frames, grad)
            results.append(sums._replace(totals=sums.totals.masked_fill(spoilt, torch.nan)))
        return results

    def _trellises(self, term: Trellises, x: Tensor, frames: Tensor, grad: Tensor | None) -> Sums:
        shared, arcs = len(term.graphs) == 1, np.array([len(graph.source) for graph in term.graphs])
        counts = None
        if grad is not None and term.weights.requires_grad:
            counts = x.new_zeros(len(x) if shared else 1, int(arcs.sum()), dtype=torch.float64)
        if self._fused(x):
            from asrkit.fsa.gpu import triton_trellis

            totals = triton_trellis.forward_backward(term, x, frames, grad, counts)
        else:
            totals = plain.forward_backward(term, x, frames, grad, counts)
        if counts is None:
            return Sums(totals)
        return Sums(totals, (lambda factors: factors @ counts) if shared else per_arc(counts[0], arcs))


def device_backend() -> DeviceBackend:
    triton = importlib.util.find_spec("triton") is not None
    if not triton:
        warnings.warn(
            "Triton is not installed, so sequence losses on the GPU use plain torch operations, which are much slower.",
            stacklevel=2,
        )
    return DeviceBackend(triton)
