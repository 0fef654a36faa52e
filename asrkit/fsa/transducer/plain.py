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
    after_blank = beta[:, 1:]
    after_token = F.pad(after_blank[:, :, 1:], [0, 1], value=-torch.inf)
    log_norms = totals.masked_fill(totals == -torch.inf, torch.inf)
    before = alpha[:, :-1] - log_norms[:, None, None]
    return (before[..., None] + scores + torch.stack([after_blank, after_token], 3)).exp().to(scores.dtype)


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
    blank, token = scores.unbind(3)
    span = scores.shape[1]
    for t in range(span):
        alpha[:, t + 1] = alpha[:, t] + blank[:, t]
        alpha[:, t + 1, 1:] = alpha[:, t + 1, 1:].logaddexp(alpha[:, t, :-1] + token[:, t, :-1])
    for t in reversed(range(span)):
        beta[:, t] = beta[:, t].logaddexp(beta[:, t + 1] + blank[:, t])
        beta[:, t, :-1] = beta[:, t, :-1].logaddexp(beta[:, t + 1, 1:] + token[:, t, :-1])
    totals = beta[:, 0, 0]
    return totals, arc_posteriors(scores, alpha, beta, totals)
