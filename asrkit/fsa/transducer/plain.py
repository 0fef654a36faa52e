"""The transducer's kernels in plain torch: for float64, and for the logits on a GPU without Triton."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def normalize(logits: Tensor, tokens: Tensor) -> Tensor:
    """Return log Σ exp of each row of [cells, classes]; NaN if it is not finite. Unused cells may get anything."""
    norms = logits.logsumexp(1)
    return norms.masked_fill_(~norms.isfinite(), torch.nan)


def logit_gradient(logits: Tensor, norms: Tensor, factors: Tensor) -> Tensor:
    """Return each row's softmax times its factor, [cells, classes]. A factor of 0 gives zeros, even for NaN."""
    grad = (logits - norms[:, None]).exp_().mul_(factors[:, None])
    return grad.masked_fill_(factors[:, None] == 0, 0)


def arc_posteriors(scores: Tensor, alpha: Tensor, beta: Tensor, totals: Tensor) -> Tensor:
    """Return the posteriors from the forward and backward sums, each [batch, frames + 1, tokens + 1]."""
    arcs = scores.shape[3]
    padded = F.pad(beta[:, 1:], [0, 1, 0, arcs // 2 - 1], value=-torch.inf)
    after = padded.unfold(1, arcs // 2, 1).unfold(2, 2, 1).flatten(3)
    log_norms = totals.masked_fill(totals == -torch.inf, torch.inf)
    before = alpha[:, :-1] - log_norms[:, None, None]
    return (before[..., None] + scores + after).exp().to(scores.dtype)


def boundaries(scores: Tensor, frames: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return the forward and backward sums with only the first and the last cell filled in."""
    batch, span, width, _ = scores.shape
    alpha, beta = scores.new_full((2, batch, span + 1, width), -torch.inf, dtype=torch.float64)
    alpha[:, 0, 0] = 0
    beta.view(batch, -1).scatter_(1, (frames * width + counts)[:, None], 0.0)
    return alpha, beta


def forward_backward(scores: Tensor, frames: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return what `lattice_total` does, with the totals in float64."""
    alpha, beta = boundaries(scores, frames, counts)
    span = scores.shape[1]
    blank, token = (
        scores.unflatten(3, (-1, 2)).transpose(2, 3).unbind(4)
    )  # [batch, frames, steps, tokens + 1]
    for t in range(span):
        ahead = alpha[:, t + 1 : t + 1 + blank.shape[2]]
        steps = ahead.shape[1]
        ahead[:] = ahead.logaddexp(alpha[:, t, None] + blank[:, t, :steps])
        ahead[..., 1:] = ahead[..., 1:].logaddexp(alpha[:, t, None, :-1] + token[:, t, :steps, :-1])
    for t in reversed(range(span)):
        ahead = beta[:, t + 1 : t + 1 + blank.shape[2]]
        steps = ahead.shape[1]
        by_token = (ahead[..., 1:] + token[:, t, :steps, :-1]).logsumexp(1)
        beta[:, t] = beta[:, t].logaddexp((ahead + blank[:, t, :steps]).logsumexp(1))
        beta[:, t, :-1] = beta[:, t, :-1].logaddexp(by_token)
    totals = beta[:, 0, 0]
    return totals, arc_posteriors(scores, alpha, beta, totals)
