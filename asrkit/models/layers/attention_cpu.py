"""Attention in training on a CPU: torch's matrix products, with one kernel for all that lies between them.

torch's fused attention takes more than twice as long here. With relative positions it is not even used, since the
mask then has a gradient, and its stand-in computes in float32.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from asrkit.core.kernels import kernel
from asrkit.fsa.cpu.simd import LANES, exp, fma, lane_max, lane_sum, load, maximum, splat, store
from asrkit.models.layers.cpu_kernels import run_by_rows

_PADDING_BIAS = -1e9


@kernel
def _softmax(_: int, scores: Any, by_distance: Any, bias: Any) -> None:
    """Replace scores[b, h, i, j] by the softmax over j of it + by_distance[b, h, i, frames − 1 − i + j] + bias."""
    batch, heads, frames, keys = scores.shape
    distances = by_distance.shape[3]
    bias_rows = bias.shape[2]
    row = np.empty(keys, np.float32)
    for index in range(batch * heads * frames):
        i = index % frames
        own_bias = (index // (heads * frames) * bias_rows + min(i, bias_rows - 1)) * keys
        highest = splat(_PADDING_BIAS)
        for j in range(0, keys, LANES):
            score = load(scores, index * keys + j) + load(bias, own_bias + j)
            if distances:
                score = score + load(by_distance, index * distances + frames - 1 - i + j)
            store(row, j, score)
            highest = maximum(score, highest)
        top = lane_max(highest)
        total = splat(0)
        for j in range(0, keys, LANES):
            weight = exp(load(row, j) - top)
            store(row, j, weight)
            total = total + weight
        scale = np.float32(1) / lane_sum(total)
        for j in range(0, keys, LANES):
            store(scores, index * keys + j, load(row, j) * scale)


@kernel
def _softmax_gradient(_: int, weights: Any, upstream: Any, score_grad: Any, distance_grad: Any) -> None:
    """Write weights · (upstream − Σ weights · upstream) to `score_grad`, and to its place in `distance_grad`."""
    batch, heads, frames, keys = weights.shape
    distances = distance_grad.shape[3]
    for index in range(batch * heads * frames):
        first = index * keys
        total = splat(0)
        for j in range(0, keys, LANES):
            total = fma(load(weights, first + j), load(upstream, first + j), total)
        mean = lane_sum(total)
        for j in range(0, keys, LANES):
            gradient = load(weights, first + j) * (load(upstream, first + j) - mean)
            store(score_grad, first + j, gradient)
            if distances:
                store(distance_grad, index * distances + frames - 1 - index % frames + j, gradient)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, by_distance: Tensor, bias: Tensor) -> Tensor:
        run_by_rows(_softmax, [scores, by_distance, bias])
        weights = scores.detach()  # the product that made the scores does not keep them
        ctx.distance_shape = by_distance.shape
        ctx.save_for_backward(weights)
        return weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        (weights,) = ctx.saved_tensors
        score_grad = torch.empty_like(weights)
        distance_grad = weights.new_zeros(ctx.distance_shape)
        run_by_rows(_softmax_gradient, [weights, upstream.contiguous(), score_grad, distance_grad])
        return score_grad, distance_grad, None


def _pad_rows(x: Tensor, rows: int) -> Tensor:
    return F.pad(x, [0, 0, 0, rows - x.shape[2]]).contiguous()


def attend_on_cpu(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, relative: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """Return softmax(query keyᵀ + bias) value. All are [batch, heads, frames or keys, head_dim], but for `bias`.

    Args:
        bias: [batch, 1, frames or 1, keys].
        relative: a second query, and a key for each distance i − j from frames − 1 down. Their score is added.
    """
    batch, heads, frames, _ = query.shape
    padding = -key.shape[2] % LANES
    keys = key.shape[2] + padding
    scores = query @ _pad_rows(key, keys).mT
    by_distance = scores.new_empty(batch, heads, frames, 0)
    if relative is not None:
        by_distance = relative[0] @ _pad_rows(relative[1], frames + -frames % LANES + keys).mT
    bias = F.pad(bias.float().expand(batch, 1, -1, keys - padding), [0, padding], value=_PADDING_BIAS)
    return _Softmax.apply(scores, by_distance.contiguous(), bias.contiguous()) @ _pad_rows(value, keys)
