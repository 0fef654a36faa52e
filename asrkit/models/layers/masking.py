"""Masks for padding, and random masks over time."""

import torch
from torch import Tensor


def valid_frames(lengths: Tensor, x: Tensor) -> Tensor:
    """Return [batch, frames], true where a frame of `x` is not padding.

    Lengths may stay on the CPU, where the loss can read them without waiting for a GPU.
    """
    return torch.arange(x.shape[1], device=x.device) < lengths.to(x.device, non_blocking=True)[:, None]


def frame_mask(lengths: Tensor, x: Tensor) -> Tensor:
    """Return the factor, [batch, frames, 1], that zeroes the padding of `x`."""
    return valid_frames(lengths, x)[:, :, None].to(x.dtype)


def strided_lengths(lengths: Tensor, stride: int) -> Tensor:
    """Return the lengths of `x[:, ::stride]`. Even one frame gives one frame."""
    return (lengths + stride - 1) // stride


def hidden_spans(x: Tensor, share: float, span: int) -> Tensor:
    """Return [batch, frames, 1] for [batch, frames, width]: 1 on random spans of `span` frames, and 0 elsewhere.

    About `share` of the frames are hidden. `span` is odd.
    """
    starts = torch.rand(len(x), 1, x.shape[1], device=x.device) < share / span
    return torch.max_pool1d(starts.to(x.dtype), span, stride=1, padding=span // 2).mT
