"""torch's layer norm, with passes of its own for training on a CPU."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from asrkit.core.kernels import kernel
from asrkit.fsa.cpu.simd import LANES, fma, lane_sum, load, splat, store
from asrkit.models.layers.cpu_kernels import as_array, count_pieces, on_cpu, run_by_rows


@kernel
def _normalize(_: int, x: Any, out: Any, statistics: Any, weight: Any, bias: Any, eps: float) -> None:
    """Write out = (x − mean) / deviation · weight + bias, and each row's mean and 1 / deviation."""
    rows, width = x.shape
    for row in range(rows):
        first = row * width
        total = splat(0)
        for c in range(0, width, LANES):
            total = total + load(x, first + c)
        mean = lane_sum(total) / np.float32(width)
        squares = splat(0)
        for c in range(0, width, LANES):
            centred = load(x, first + c) - mean
            squares = fma(centred, centred, squares)
        statistics[row, 0] = mean
        statistics[row, 1] = lane_sum(squares) / np.float32(width) + np.float32(eps)
    for row in range(rows):  # a loop of its own, so that no row waits for its square root
        first = row * width
        mean = statistics[row, 0]
        scale = statistics[row, 1] = np.float32(1) / np.sqrt(statistics[row, 1])
        for c in range(0, width, LANES):
            store(out, first + c, fma((load(x, first + c) - mean) * scale, load(weight, c), load(bias, c)))


@kernel
def _gradients(
    piece: int, x: Any, upstream: Any, x_grad: Any, statistics: Any, weight: Any, sums: Any
) -> None:
    """Write `x_grad`, and add the gradients of the weight and the bias to sums[piece], [2, width].

    With n the normalised row and g = upstream · weight: x_grad = (g − mean(g) − n · mean(g · n)) / deviation.
    """
    rows, width = x.shape
    own = sums[piece]
    for row in range(rows):
        first = row * width
        mean, scale = statistics[row, 0], statistics[row, 1]
        total = along = splat(0)
        for c in range(0, width, LANES):
            normalised = (load(x, first + c) - mean) * scale
            given = load(upstream, first + c)
            store(own, c, fma(given, normalised, load(own, c)))
            store(own, width + c, given + load(own, width + c))
            g = given * load(weight, c)
            total = total + g
            along = fma(g, normalised, along)
        offset = lane_sum(total) / np.float32(width)
        slope = lane_sum(along) / np.float32(width) * scale
        for c in range(0, width, LANES):
            g = load(upstream, first + c) * load(weight, c)
            store(x_grad, first + c, (g - fma(load(x, first + c) - mean, slope, offset)) * scale)


class _CpuLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        rows = x.contiguous().view(-1, len(weight))
        out = x.new_empty(x.shape)
        statistics = torch.empty(len(rows), 2, dtype=torch.float32)
        run_by_rows(_normalize, [rows, out.view_as(rows), statistics], as_array(weight), as_array(bias), eps)
        ctx.save_for_backward(rows, weight, statistics)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        rows, weight, statistics = ctx.saved_tensors
        x_grad = torch.empty_like(rows)
        sums = statistics.new_zeros(count_pieces(rows), 2, len(weight))
        tensors = [rows, upstream.contiguous().view_as(rows), x_grad, statistics]
        run_by_rows(_gradients, tensors, as_array(weight), sums.numpy())
        return x_grad.view_as(upstream), sums[:, 0].sum(0), sums[:, 1].sum(0), None


class LayerNorm(nn.LayerNorm):
    """Normalises the last axis of [..., width]."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.fills_vectors = width % LANES == 0

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a condition that stands alone)
            if self.training and on_cpu(x) and self.fills_vectors and x.shape[-1:] == self.weight.shape:
                return _CpuLayerNorm.apply(x, self.weight, self.bias, self.eps)
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)
