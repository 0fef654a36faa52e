"""The two differentiable steps of every transducer loss: from logits to arcs, and from arcs to a total.

A cell (t, u) of the lattice stands for frame t after u tokens. The scores of its arcs are always the last dimension:
blank, which leads to (t + 1, u), and the next token, which leads to (t + 1, u + 1). A transducer with durations has
further pairs of arcs, which lead to frame t + 2, t + 3 and so on.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from asrkit.fsa import path_sum
from asrkit.fsa.gpu.backend import DeviceBackend
from asrkit.fsa.transducer import cpu, plain

UNUSED = -1
"""In place of a cell's next token: the cell is padding, and its logits are never read."""


def _kernels(x: Tensor) -> ModuleType:
    """Return the module that has `normalize`, `logit_gradient` and `forward_backward` for this tensor."""
    backend = path_sum.backend_for(x.device.type)
    if x.dtype != torch.float32:
        return plain
    if not isinstance(backend, DeviceBackend):
        return cpu if x.device.type == "cpu" else plain
    if not backend.is_fused(x):
        return plain
    from asrkit.fsa.transducer import triton_kernels

    return triton_kernels


class _ArcScores(torch.autograd.Function):
    """Keeps one number a cell beside the logits, where log_softmax would keep a copy of them."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, blank: int) -> Tensor:
        with torch.cuda.device_of(logits):
            norms = _kernels(logits).normalize(logits, tokens)
        ctx.save_for_backward(logits, tokens, norms)
        ctx.blank = blank
        labels = torch.stack([torch.full_like(tokens, blank), tokens.clamp(min=0)], 1)
        exists = torch.stack([tokens != UNUSED, (tokens != UNUSED) & (tokens != blank)], 1)
        return (logits.gather(1, labels) - norms[:, None]).masked_fill_(~exists, -torch.inf)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        logits, tokens, norms = ctx.saved_tensors
        with torch.cuda.device_of(logits):
            grad = _kernels(logits).logit_gradient(logits, norms, -upstream.sum(1))
        grad[:, ctx.blank] += upstream[:, 0]
        grad.scatter_add_(1, tokens.clamp(min=0)[:, None], upstream[:, 1:])
        return grad, None, None


def arc_scores(logits: Tensor, tokens: Tensor, blank: int = 0) -> Tensor:
    """Return the log probabilities of each cell's two arcs, [..., 2].

    Args:
        logits: [..., classes], unnormalised.
        tokens: [...], each cell's next token: `blank` if there is none, or `UNUSED`.
    """
    x = logits if logits.dtype == torch.float64 else logits.float()
    scores = _ArcScores.apply(x.reshape(-1, x.shape[-1]).contiguous(), tokens.reshape(-1).contiguous(), blank)
    return scores.view(*tokens.shape, 2)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, frames: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        invalid = scores.isnan().flatten(1).any(1)
        cleaned = scores.nan_to_num(-torch.inf, neginf=-torch.inf).contiguous()
        with torch.cuda.device_of(scores):
            totals, posteriors = _kernels(scores).forward_backward(cleaned, frames, counts)
        totals = totals.masked_fill(invalid, torch.nan)
        ctx.save_for_backward(posteriors, totals)
        ctx.mark_non_differentiable(posteriors)
        return totals.to(scores.dtype), posteriors

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        posteriors, totals = ctx.saved_tensors
        return posteriors * upstream.masked_fill(~totals.isfinite(), 0)[:, None, None, None], None, None


def lattice_total(scores: Tensor, frames: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log sum over each utterance's paths, [batch], and each arc's posterior, like `scores`.

    A path leads from (0, 0) to (frames, count). Without a path the total is -inf, and with NaN among the scores
    it is NaN. Both have a zero gradient.

    Args:
        scores: [batch, frames, tokens + 1, arcs].
        frames, counts: [batch], each utterance's frames and tokens, on the same device.
    """
    device = scores.device
    if path_sum.needs_host_copy(path_sum.backend_for(device.type), device):
        totals, posteriors = _Total.apply(scores.cpu(), frames.cpu(), counts.cpu())
        return totals.to(device), posteriors.to(device)
    return _Total.apply(scores, frames, counts)
