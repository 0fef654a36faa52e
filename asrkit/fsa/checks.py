"""Argument checks. The compiled kernels trust their indices, so everything passes through here first."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor


def whole_numbers(values: Any, name: str) -> np.ndarray:
    """Return `values` as a one-dimensional int64 array of its own."""
    try:
        array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a one-dimensional sequence of integers")
    return array.astype(np.int64)


def checked_lengths(log_probs: Tensor, lengths: Any) -> np.ndarray:
    """Check a batch of network outputs, and return its lengths as an array."""
    if not isinstance(log_probs, Tensor) or not log_probs.is_floating_point():
        raise ValueError("log_probs must be a floating-point tensor")
    if log_probs.dim() != 3 or log_probs.shape[2] == 0:
        raise ValueError(f"log_probs must have shape [batch, frames, classes], not {list(log_probs.shape)}")
    batch, frames, _ = log_probs.shape
    array = whole_numbers(lengths, "lengths")
    check_batch_size("lengths", len(array), batch)
    if batch and not 0 <= array.min() <= array.max() <= frames:
        row = int(np.argmax((array < 0) | (array > frames)))
        raise ValueError(f"lengths[{row}] is {array[row]}, but log_probs has {frames} frames")
    return array


def check_batch_size(name: str, size: int, batch: int) -> None:
    if size != batch:
        raise ValueError(f"{name} has {size} entries, but log_probs has a batch of {batch}")


def check_log_weights(name: str, weights: Tensor) -> None:
    """Refuse NaN and +inf. On a GPU, where looking would stall the host, they make the result NaN."""
    if weights.device.type == "cpu" and weights.numel() and not weights.detach().max() < torch.inf:
        raise ValueError(f"{name} holds NaN or +inf")
