"""Weighted sums of log total scores, with their gradients.

A loss is a list of terms, each a batch of graphs with a factor. All terms add their posteriors into
one gradient while the forward pass runs, so the backward pass is a single multiplication.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from asrkit.fsa.terms import Sums, Term


class Backend(Protocol):
    def adapt(self, term: Term, x: Tensor) -> Term:
        """Rewrite `term`, differentiably, into a kind that `run` takes."""

    def run(self, terms: Sequence[Term], x: Tensor, lengths: np.ndarray, grad: Tensor | None) -> list[Sums]:
        """Sum over each term's paths, and add its factor times its posteriors to `grad`.

        An utterance whose frames hold NaN or +inf gets NaN totals.
        """


@functools.cache
def backend_for(device_type: str) -> Backend:
    if device_type == "cpu":
        from asrkit.fsa.cpu.backend import CpuBackend

        return CpuBackend()
    from asrkit.fsa.gpu.backend import device_backend

    return device_backend()


class _PathSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: tuple[Any, ...], x: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
        backend, terms, lengths, no_path, differentiable = job
        ctx.grad = torch.zeros_like(x) if differentiable else None
        ctx.terms, ctx.sums = terms, backend.run(terms, x, lengths, ctx.grad)
        totals = torch.stack([sums.totals for sums in ctx.sums])
        value = torch.stack([term.scale * total for term, total in zip(terms, totals)]).sum(0)
        plain_sum = totals.sum(0)
        ctx.spoilt = ~plain_sum.isfinite()
        if differentiable and (x.device.type != "cpu" or ctx.spoilt.any()):
            ctx.grad.masked_fill_(ctx.spoilt[:, None, None], 0)
        ctx.mark_non_differentiable(totals)
        return value.masked_fill_(plain_sum == -torch.inf, no_path).to(x.dtype), totals

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        upstream = upstream.masked_fill(ctx.spoilt, 0)
        with torch.autocast(upstream.device.type, enabled=False):
            weight_grads = [
                sums.weight_grad(term.scale * upstream.double()).to(term.weights.dtype) if needed else None
                for term, sums, needed in zip(ctx.terms, ctx.sums, ctx.needs_input_grad[2:])
            ]
        return None, ctx.grad * upstream[:, None, None] if ctx.needs_input_grad[1] else None, *weight_grads


def path_sum(
    terms: Sequence[Term],
    log_probs: Tensor,
    lengths: np.ndarray,
    no_path: float,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor]:
    """Return Σ factor·total for each utterance, differentiably, and the totals as [terms, batch].

    An utterance for which some term has no path gets the value `no_path`. One with NaN or +inf within
    its frames gets NaN. Both get a zero gradient. The arguments must have been checked.
    """
    if log_probs.device.type == "mps":  # it has no float64
        value, totals = path_sum(terms, log_probs.cpu(), lengths, no_path, backend)
        return value.to(log_probs.device), totals.float().to(log_probs.device)
    x = (log_probs if log_probs.dtype == torch.float64 else log_probs.float()).contiguous()
    if len(x) == 0:
        return x.sum((1, 2)), x.new_zeros(len(terms), 0, dtype=torch.float64)
    backend = backend or backend_for(x.device.type)
    with torch.autocast(x.device.type, enabled=False):
        terms = [
            backend.adapt(
                term._replace(weights=term.weights.to(x.device, x.dtype, non_blocking=x.is_cuda)), x
            )
            for term in terms
        ]
        weights = [term.weights for term in terms]
        differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *weights))
        return _PathSum.apply((backend, terms, lengths, no_path, differentiable), x, *weights)
