"""The transducer's kernels for float32 on a CPU. `plain.py` says what each function returns."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asrkit.core.kernels import for_each, kernel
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


@kernel
def _forward_backward(scores: Any, count: int, posteriors: Any) -> float:
    """Return one utterance's total, and fill its `posteriors`, which are zero. Both are [frames, tokens + 1, arcs].

    alpha[t, u] = log Σ exp(alpha[s, v] + scores[s, v, arc]), where s = t − 1 − arc // 2 and v = u − arc % 2
    """
    frames, _, arcs = scores.shape
    alpha = np.full((frames + 1, count + 1), -np.inf)
    alpha[0, 0] = 0
    terms = np.empty(arcs)
    for t in range(1, frames + 1):
        entering = min(arcs, 2 * t)
        for u in range(max(0, count - (frames - t)), min(t, count) + 1):
            top = -np.inf
            for arc in range(entering):
                s, v = t - 1 - (arc >> 1), u - (arc & 1)
                terms[arc] = alpha[s, v] + scores[s, v, arc] if v >= 0 else -np.inf
                top = max(top, terms[arc])
            if top == -np.inf:
                continue
            mass = 0.0
            for arc in range(entering):
                gap = terms[arc] - top
                if gap > _NEGLIGIBLE:
                    mass += math.exp(gap) if gap else 1.0
            alpha[t, u] = top + math.log(mass)
    total = alpha[frames, count]
    if total == -np.inf:
        return total

    # A cell's posterior is divided between the arcs that enter it, so no second sum is needed.
    occupancy = np.zeros_like(alpha)
    occupancy[frames, count] = 1
    for t in range(frames, 0, -1):
        for u in range(count + 1):
            mass = occupancy[t, u]
            if mass < math.exp(_NEGLIGIBLE):
                continue
            for arc in range(min(arcs, 2 * t)):
                s, v = t - 1 - (arc >> 1), u - (arc & 1)
                if v >= 0:
                    share = mass * math.exp(alpha[s, v] + scores[s, v, arc] - alpha[t, u])
                    posteriors[s, v, arc] = share
                    occupancy[s, v] += share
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
