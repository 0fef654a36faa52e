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

from asrkit.models.layers.image_conv import compute_dtype
from asrkit.models.layers.masking import frame_mask, strided_lengths

_VALUES_AT_ONCE = 2**22
_FIRST_TAPS = 10
"""The first convolution's nine taps, and one of ones that carries its bias, so that a zeroed patch gives zero."""


def _patches(image: Tensor, lengths: Tensor) -> Tensor:
    """Return the 3×3 patches of stride 2, [batch, frames / 2, bins / 2, 9 · channels], with padding as zero.

    `image` is [batch, frames, bins, channels].
    """
    masked = image * frame_mask(lengths, image)[..., None]
    padded = F.pad(masked, [0, 0, 1, 1, 1, 1])
    windows = padded.unfold(1, 3, 2).unfold(2, 3, 2)  # [batch, frames / 2, bins / 2, channels, 3, 3]
    return windows.permute(0, 1, 2, 4, 5, 3).flatten(3)


def _hidden(patches: Tensor, first: Tensor) -> Tensor:
    """Return the first convolution's output under each of the second's taps, [positions, 9 · channels]."""
    hidden = patches.view(-1, _FIRST_TAPS) @ first.T
    return hidden.relu_().view(len(patches), -1)


class _Convolutions(torch.autograd.Function):
    """patches [positions, 9 · 10], first [channels, 10], second [channels, 9 · channels] → [positions, channels]."""

    @staticmethod
    def forward(ctx: Any, patches: Tensor, first: Tensor, second: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(patches, first, second)
        ctx.rows = max(1, _VALUES_AT_ONCE // second.shape[1])
        pieces = [F.linear(_hidden(piece, first), second, bias) for piece in patches.split(ctx.rows)]
        return torch.cat(pieces)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor, Tensor, Tensor]:
        patches, first, second = ctx.saved_tensors
        sum_dtype = torch.promote_types(first.dtype, torch.float32)
        first_grad = torch.zeros(first.T.shape, dtype=sum_dtype)
        second_grad = torch.zeros(second.shape, dtype=sum_dtype)
        for piece, output_grad in zip(patches.split(ctx.rows), upstream.contiguous().split(ctx.rows)):
            hidden = _hidden(piece, first)
            second_grad += output_grad.T @ hidden
            # The ReLU's gradient, written over `hidden`.
            hidden_grad = torch.ops.aten.threshold_backward(
                output_grad @ second, hidden, 0, grad_input=hidden
            )
            first_grad += piece.view(-1, _FIRST_TAPS).T @ hidden_grad.view(-1, len(first))
        return None, first_grad.T, second_grad, upstream.sum(0)


def two_convolutions(features: Tensor, lengths: Tensor, first: nn.Conv2d, second: nn.Conv2d) -> Tensor:
    """Return relu(second(relu(first(features)))) as [batch, frames / 4, bins / 4, channels]."""
    assert first.bias is not None and second.bias is not None
    inner = F.pad(_patches(features[..., None], lengths), [0, 1], value=1.0)
    patches = _patches(inner, strided_lengths(lengths, 2))
    first_matrix = torch.cat([first.weight.flatten(1), first.bias[:, None]], 1)
    second_matrix = second.weight.permute(0, 2, 3, 1).flatten(1)
    dtype = compute_dtype(features)
    output = _Convolutions.apply(
        patches.flatten(0, 2).contiguous().to(dtype),
        first_matrix.to(dtype),
        second_matrix.to(dtype),
        second.bias.to(dtype),
    )
    return output.relu_().view(*patches.shape[:3], -1)
