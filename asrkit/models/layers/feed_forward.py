"""The feed-forward module of the Transformer, the Conformer and the attention decoder."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from asrkit.core.kernels import inline, kernel
from asrkit.fsa.cpu.simd import LANES, exp, fma, load, splat, store, where_above
from asrkit.models.layers.cpu_kernels import on_cpu, run_by_rows
from asrkit.models.layers.dropout import Dropout, apply_mask, draw_key
from asrkit.models.layers.layer_norm import LayerNorm

_DROPPED = -64.0
"""From here down the sigmoid counts as 0, and so do SiLU and its slope. Dropout sets an input to this value."""


@inline
def _sigmoid(x: Any) -> Any:
    kept = where_above(x, _DROPPED, 1.0, 0.0)
    return kept / (exp(x * kept * -1.0) + 1.0)


@kernel
def _silu(_: int, x: Any, out: Any) -> None:
    for at in range(0, x.size, LANES):
        value = load(x, at)
        store(out, at, value * _sigmoid(value))


@kernel
def _silu_and_gradient(_: int, x: Any, out: Any, gradient: Any) -> None:
    """Write SiLU(x) to `out`, and multiply `gradient` by its slope."""
    for at in range(0, x.size, LANES):
        value = load(x, at)
        sigmoid = _sigmoid(value)
        silu = value * sigmoid
        store(out, at, silu)
        store(gradient, at, load(gradient, at) * fma(silu, splat(1) - sigmoid, sigmoid))


class _SiluDropoutLinear(torch.autograd.Function):
    """SiLU, dropout and a linear map that save one tensor of the inner width for the backward pass, not three.

    The mask is written into `x`, so nothing else may use that tensor.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, rate: float) -> Tensor:
        ctx.scale = 1 / (1 - rate)
        ctx.save_for_backward(apply_mask(x, rate, draw_key(), _DROPPED), weight)
        activated = torch.empty_like(x)
        run_by_rows(_silu, [x, activated])
        return torch.addmm(bias, activated, weight.T, alpha=ctx.scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        scaled = upstream * ctx.scale
        activated = torch.empty_like(x)
        x_grad = torch.mm(scaled, weight, out=torch.empty_like(x))
        run_by_rows(_silu_and_gradient, [x, activated, x_grad])
        return x_grad, scaled.T @ activated, upstream.sum(0), None


class FeedForward(nn.Sequential):
    """A norm, a linear map, the activation, dropout and a linear map. Checkpoints name them by position."""

    def __init__(self, width: int, inner: int, activation: nn.Module, dropout: float) -> None:
        super().__init__(
            LayerNorm(width),
            nn.Linear(width, inner),
            activation,
            Dropout(dropout),
            nn.Linear(inner, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return [..., width] for [..., width]."""
        wide = self[1](self[0](x))
        if not torch.jit.is_scripting():  # TorchScript skips only a condition that stands alone
            _, _, activation, dropout, project = self
            if (
                self.training
                and isinstance(activation, nn.SiLU)
                and on_cpu(wide)
                and wide.shape[-1] % LANES == 0
            ):
                weight, bias = (parameter.to(wide.dtype) for parameter in project.parameters())
                return _SiluDropoutLinear.apply(wide.flatten(0, -2), weight, bias, dropout.p).view(x.shape)
        return self[4](self[3](self[2](wide)))
