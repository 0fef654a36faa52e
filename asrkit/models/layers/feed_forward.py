"""The feed-forward module of the Transformer, the Conformer and the attention decoder."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from asrkit.models.layers.dropout import Dropout, apply_mask, draw_key, on_cpu


class _SiluDropoutLinear(torch.autograd.Function):
    """SiLU, dropout and a linear map that save one tensor of the inner width for the backward pass, not three."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, rate: float) -> Tensor:
        ctx.rate = rate
        ctx.key = draw_key()
        ctx.scale = 1 / (1 - rate)
        ctx.save_for_backward(x, weight)
        activated = apply_mask(F.silu(x.detach()), rate, ctx.key)
        return torch.addmm(bias, activated, weight.T, alpha=ctx.scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        scaled = upstream * ctx.scale
        activated = apply_mask(F.silu(x), ctx.rate, ctx.key)
        weight_grad = scaled.T @ activated
        # From here on, each wide tensor is written over the one before.
        activated_grad = apply_mask(torch.mm(scaled, weight, out=activated), ctx.rate, ctx.key)
        x_grad = torch.ops.aten.silu_backward(activated_grad, x, grad_input=activated_grad)
        return x_grad, weight_grad, upstream.sum(0), None


class FeedForward(nn.Sequential):
    """A norm, a linear map, the activation, dropout and a linear map. Checkpoints name them by position."""

    def __init__(self, width: int, inner: int, activation: nn.Module, dropout: float) -> None:
        super().__init__(
            nn.LayerNorm(width),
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
            if self.training and isinstance(activation, nn.SiLU) and on_cpu(wide):
                weight, bias = (parameter.to(wide.dtype) for parameter in project.parameters())
                return _SiluDropoutLinear.apply(wide.flatten(0, -2), weight, bias, dropout.p).view(x.shape)
        return self[4](self[3](self[2](wide)))
