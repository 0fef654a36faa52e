"""The transducer's kernels for float32 on a CPU. `plain.py` says what each function returns."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asrkit.core.kernels import for_each, inline, kernel
from asrkit.fsa.cpu.simd import LANES, exp, lane_max, lane_sum, load, maximum, splat, store

_CELLS_A_JOB = 4096
_LOWEST = -1e30
_NEGLIGIBLE = -40.0
"""A term this far below another changes no bit of their sum, and a posterior this small counts as zero."""


@kernel
def _normalize(logits: Any, tokens: Any, norms: Any) -> None:
    classes = logits.shape[1]
    vectorised = classes - classes % LANES
    for cell in range(len(logits)):
        if tokens[cell] < 0:
            continue
        row = logits[cell]
        tops = splat(_LOWEST)
        faults = splat(0.0)  # NaN once it has met NaN or +inf
        for start in range(0, vectorised, LANES):
            values = maximum(splat(_LOWEST), load(row, start))
            tops = maximum(tops, values)
            faults = faults + values * 0.0
        top = lane_max(tops)
        for value in row[vectorised:]:
            top = max(top, value)

        sums = faults
        for start in range(0, vectorised, LANES):
            sums = sums + exp(load(row, start) - top)
        total = lane_sum(sums)
        for value in row[vectorised:]:
            total += np.exp(value - top)
        norms[cell] = top + np.log(total) if total > 0 else np.nan


@kernel
def _logit_gradient(logits: Any, norms: Any, factors: Any, grad: Any) -> None:
    classes = logits.shape[1]
    vectorised = classes - classes % LANES
    for cell in range(len(logits)):
        row = logits[cell]
        out = grad[cell]
        factor = factors[cell]
        if factor == 0:
            out[:] = 0
            continue
        for start in range(0, vectorised, LANES):
            store(out, start, exp(load(row, start) - norms[cell]) * factor)
        for index in range(vectorised, classes):
            out[index] = np.exp(row[index] - norms[cell]) * factor


def _in_jobs(function: Any, *tensors: Tensor) -> None:
    arrays = [tensor.detach().numpy() for tensor in tensors]

    def job(start: int) -> None:
        function(*(array[start : start + _CELLS_A_JOB] for array in arrays))

    for_each(job, range(0, len(arrays[0]), _CELLS_A_JOB))


def normalize(logits: Tensor, tokens: Tensor) -> Tensor:
    norms = logits.new_zeros(len(logits))
    _in_jobs(_normalize, logits, tokens, norms)
    return norms


def logit_gradient(logits: Tensor, norms: Tensor, factors: Tensor) -> Tensor:
    grad = torch.empty_like(logits)
    _in_jobs(_logit_gradient, logits, norms, factors, grad)
    return grad


@inline
def _log_add(a: float, b: float) -> float:
    top = max(a, b)
    gap = min(a, b) - top
    return top + math.log(1 + math.exp(gap)) if gap > _NEGLIGIBLE else top


@kernel
def _forward_backward(scores: Any, count: int, posteriors: Any) -> float:
    """Return one utterance's total, and fill its `posteriors`, which are zero. Both are [frames, tokens + 1, 2].

    alpha[t + 1, u] = log(exp(alpha[t, u] + blank[t, u]) + exp(alpha[t, u − 1] + token[t, u − 1]))
    """
    frames = len(scores)
    alpha = np.full((frames + 1, count + 1), -np.inf)
    alpha[0, 0] = 0
    for t in range(frames):
        for u in range(max(0, count - (frames - t - 1)), min(t + 1, count) + 1):
            by_token = alpha[t, u - 1] + scores[t, u - 1, 1] if u else -np.inf
            alpha[t + 1, u] = _log_add(alpha[t, u] + scores[t, u, 0], by_token)
    total = alpha[frames, count]
    if total == -np.inf:
        return total

    # A cell's posterior is divided between the two arcs that enter it, so no second sum is needed.
    later = np.zeros(count + 1)
    later[count] = 1
    for t in range(frames - 1, -1, -1):
        for u in range(count + 1):
            mass = later[u]
            if mass < math.exp(_NEGLIGIBLE):
                later[u] = 0
                continue
            by_blank = mass * math.exp(alpha[t, u] + scores[t, u, 0] - alpha[t + 1, u])
            posteriors[t, u, 0] = by_blank
            later[u] = by_blank
            if u:
                by_token = mass * math.exp(alpha[t, u - 1] + scores[t, u - 1, 1] - alpha[t + 1, u])
                posteriors[t, u - 1, 1] = by_token
                later[u - 1] += by_token
    return total


def forward_backward(scores: Tensor, frames: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    posteriors = torch.zeros_like(scores)
    totals = np.empty(len(scores))
    score_rows = scores.detach().numpy()
    posterior_rows = posteriors.numpy()
    lengths = frames.tolist()
    sizes = counts.tolist()

    def job(row: int) -> None:
        totals[row] = _forward_backward(score_rows[row, : lengths[row]], sizes[row], posterior_rows[row])

    for_each(job, range(len(scores)))
    return torch.from_numpy(totals), posteriors
