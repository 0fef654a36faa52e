"""Weighted sums of log total scores, with their gradients.

A loss is a list of terms, each a batch of graphs with a factor. All terms add their posteriors into
one gradient while the forward pass runs, so the backward pass is a single multiplication.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from asrkit.fsa.cpu.backend import CpuBackend
from asrkit.fsa.gpu.backend import DeviceBackend
from asrkit.fsa.gpu.toolchain import why_triton_cannot_run
from asrkit.fsa.terms import Sums, Term

_log = logging.getLogger(__name__)


class Backend(Protocol):
    def adapt(self, term: Term, x: Tensor) -> Term:
        """Return `term`, rewritten differentiably into a kind that `run` takes."""

    def run(self, terms: Sequence[Term], x: Tensor, lengths: np.ndarray, grad: Tensor | None) -> list[Sums]:
        """Return the sums over each term's paths, and add its factor times its posteriors to `grad`.

        An utterance whose frames hold NaN or +inf gets NaN totals.
        """


@functools.cache
def backend_for(device_type: str) -> Backend:
    """Return Triton's kernels for a GPU on which they can run, and otherwise the CPU's."""
    if device_type != "cuda":
        return CpuBackend()
    cause = why_triton_cannot_run()
    if not cause:
        return DeviceBackend(triton=True)
    _log.warning(f"{cause}. Until then, the sequence losses run on the CPU, and the GPU waits for them.")
    return CpuBackend()


def needs_host_copy(backend: Backend, device: torch.device) -> bool:
    """Return whether `backend` cannot read tensors on `device`. Apple's GPUs have no float64."""
    return device.type == "mps" or (device.type != "cpu" and isinstance(backend, CpuBackend))


class _Job(NamedTuple):
    backend: Backend
    terms: Sequence[Term]
    lengths: np.ndarray
    no_path: float
    differentiable: bool


class _PathSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: _Job, x: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
        """The terms hold their `weights` too. They are arguments so that autograd sends them a gradient."""
        ctx.grad = torch.zeros_like(x) if job.differentiable else None
        ctx.terms = job.terms
        ctx.sums = job.backend.run(job.terms, x, job.lengths, ctx.grad)
        totals = torch.stack([sums.totals for sums in ctx.sums])  # [terms, batch]
        value = job.terms[0].scale * totals[0]
        for term, total in zip(job.terms[1:], totals[1:]):
            value.add_(total, alpha=term.scale)
        plain_sum = totals.sum(0)
        ctx.invalid = ~(plain_sum.abs() < torch.inf)  # `isfinite` is four kernels
        if job.differentiable and (
            x.device.type != "cpu" or ctx.invalid.any()
        ):  # testing it would stall a GPU
            ctx.grad.masked_fill_(ctx.invalid[:, None, None], 0)
        ctx.mark_non_differentiable(totals)
        value.masked_fill_(plain_sum == -torch.inf, job.no_path)
        return value.to(x.dtype), totals

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        upstream = upstream.masked_fill(ctx.invalid, 0)
        _, x_needs_grad, *weights_need_grad = ctx.needs_input_grad
        x_grad = ctx.grad * upstream[:, None, None] if x_needs_grad else None
        weight_grads: list[Tensor | None] = [None] * len(ctx.terms)
        with torch.autocast(upstream.device.type, enabled=False):
            for index, (term, sums) in enumerate(zip(ctx.terms, ctx.sums)):
                if weights_need_grad[index]:
                    weight_grads[index] = sums.weight_grad(term.scale * upstream.double()).to(
                        term.weights.dtype
                    )
        return None, x_grad, *weight_grads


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
    device = log_probs.device
    backend = backend or backend_for(device.type)
    if needs_host_copy(backend, device):
        value, totals = path_sum(terms, log_probs.cpu(), lengths, no_path, backend)
        return value.to(device), (totals.float() if device.type == "mps" else totals).to(device)
    x = (log_probs if log_probs.dtype == torch.float64 else log_probs.float()).contiguous()
    if len(x) == 0:
        return x.sum((1, 2)), x.new_zeros(len(terms), 0, dtype=torch.float64)
    with torch.autocast(x.device.type, enabled=False):
        adapted = []
        for term in terms:
            on_device = term.weights.to(x.device, x.dtype, non_blocking=x.is_cuda)
            adapted.append(backend.adapt(term._replace(weights=on_device), x))
        weights = [term.weights for term in adapted]
        differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *weights))
        return _PathSum.apply(_Job(backend, adapted, lengths, no_path, differentiable), x, *weights)
