"""The strided front end's training pass on a CPU, as matrix products over pieces that fit the cache.

The first convolution is so cheap that it is computed afresh for each of the second's nine taps, and again in
the backward pass. Its output, the largest tensor of a step, then never exists, and oneDNN's slow gradient of a
strided convolution is not needed.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from asrkit.models.masking import frame_mask, strided_lengths

_VALUES_AT_ONCE = 2**20


def _patches(image: Tensor, lengths: Tensor) -> Tensor:
    """From [batch, frames, bins, channels] to the 3×3 patches of stride 2, with the padding zeroed."""
    padded = F.pad(image * frame_mask(lengths, image)[..., None], [0, 0, 1, 1, 1, 1])
    return padded.unfold(1, 3, 2).unfold(2, 3, 2).permute(0, 1, 2, 4, 5, 3).flatten(3)


def _hidden(patches: Tensor, first: Tensor) -> Tensor:
    return (patches.view(-1, 10) @ first.T).relu_().view(len(patches), -1)


class _Convolutions(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, patches: Tensor, first: Tensor, second: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(patches, first, second)
        ctx.rows = max(1, _VALUES_AT_ONCE // second.shape[1])
        return torch.cat([F.linear(_hidden(piece, first), second, bias) for piece in patches.split(ctx.rows)])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor, Tensor, Tensor]:
        patches, first, second = ctx.saved_tensors
        wide = torch.promote_types(first.dtype, torch.float32)
        first_grad, second_grad = (torch.zeros(each.shape, dtype=wide) for each in (first.T, second))
        for piece, above in zip(patches.split(ctx.rows), upstream.contiguous().split(ctx.rows)):
            hidden = _hidden(piece, first)
            second_grad += above.T @ hidden
            below = torch.ops.aten.threshold_backward(above @ second, hidden, 0, grad_input=hidden)
            first_grad += piece.view(-1, 10).T @ below.view(-1, len(first))
        return None, first_grad.T, second_grad, upstream.sum(0)


def two_convolutions(features: Tensor, lengths: Tensor, first: nn.Conv2d, second: nn.Conv2d) -> Tensor:
    """Return relu(second(relu(first(features)))) as [batch, frames, bins, channels]."""
    assert first.bias is not None and second.bias is not None
    # A tenth tap of ones carries the first bias, so that a zeroed patch gives a zero.
    inner = F.pad(_patches(features[..., None], lengths), [0, 1], value=1.0)
    patches = _patches(inner, strided_lengths(lengths, 2))
    matrices = (
        torch.cat([first.weight.flatten(1), first.bias[:, None]], 1),
        second.weight.permute(0, 2, 3, 1).flatten(1),
    )
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else features.dtype
    arguments = (each.to(dtype) for each in (patches.flatten(0, 2).contiguous(), *matrices, second.bias))
    return _Convolutions.apply(*arguments).relu_().view(*patches.shape[:3], -1)
