"""The feed-forward module of the Transformer, the Conformer and the attention decoder."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from asrkit.models.dropout import Dropout, draw_key, masked, on_cpu


class _SiluDropoutLinear(torch.autograd.Function):
    """Keeps only its input, the widest tensor of a Conformer, where the three apart keep three of that size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, rate: float) -> Tensor:
        ctx.mask, ctx.scale = (rate, draw_key()), 1 / (1 - rate)
        ctx.save_for_backward(x, weight)
        return torch.addmm(bias, masked(F.silu(x.detach()), *ctx.mask), weight.T, alpha=ctx.scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        scaled, wide = upstream * ctx.scale, masked(F.silu(x), *ctx.mask)
        weight_grad = scaled.T @ wide
        masked(torch.mm(scaled, weight, out=wide), *ctx.mask)
        return torch.ops.aten.silu_backward(wide, x, grad_input=wide), weight_grad, upstream.sum(0), None


class FeedForward(nn.Sequential):
    """A norm, a linear map, the activation, dropout and a linear map."""

    def __init__(self, width: int, inner: int, activation: nn.Module, dropout: float) -> None:
        layers = (
            nn.LayerNorm(width),
            nn.Linear(width, inner),
            activation,
            Dropout(dropout),
            nn.Linear(inner, width),
        )
        super().__init__(*layers)

    def forward(self, x: Tensor) -> Tensor:
        wide = self[1](self[0](x))
        if not torch.jit.is_scripting():  # noqa: SIM102
            if self.training and isinstance(self[2], nn.SiLU) and on_cpu(wide):
                weight, bias = (parameter.to(wide.dtype) for parameter in self[4].parameters())
                return _SiluDropoutLinear.apply(wide.flatten(0, -2), weight, bias, self[3].p).view(x.shape)
        return self[4](self[3](self[2](wide)))
