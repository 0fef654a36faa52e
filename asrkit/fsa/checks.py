"""Argument checks. The compiled kernels trust their indices, so everything passes through here first."""

from __future__ import annotations

from collections.abc import Sequence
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


def check_lengths(log_probs: Tensor, lengths: Any) -> np.ndarray:
    """Check a batch of network outputs, and return its lengths as an array."""
    if not isinstance(log_probs, Tensor) or not log_probs.is_floating_point():
        raise ValueError("log_probs must be a floating-point tensor")
    if log_probs.dim() != 3 or log_probs.shape[2] == 0:
        raise ValueError(f"log_probs must have shape [batch, frames, classes], not {list(log_probs.shape)}")
    return lengths_within(lengths, log_probs, "log_probs")


def lengths_within(lengths: Any, outputs: Tensor, name: str) -> np.ndarray:
    """Return `lengths` as an array, if they fit `outputs`, [batch, frames, ...], which messages call `name`."""
    batch, frames = outputs.shape[:2]
    array = whole_numbers(lengths, "lengths")
    check_batch_size("lengths", len(array), batch, name)
    if batch and not 0 <= array.min() <= array.max() <= frames:
        row = int(np.argmax((array < 0) | (array > frames)))
        raise ValueError(f"lengths[{row}] is {array[row]}, but {name} has {frames} frames")
    return array


def check_batch_size(name: str, size: int, batch: int, owner: str = "log_probs") -> None:
    if size != batch:
        raise ValueError(f"{name} has {size} entries, but {owner} has a batch of {batch}")


def check_targets(
    targets: Sequence[Sequence[int]], batch: int, classes: int, owner: str = "log_probs", blank: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the tokens of all targets, end to end, and how many each has."""
    if not hasattr(targets, "__len__"):
        raise ValueError("targets must be a sequence with one sequence of token ids an utterance")
    check_batch_size("targets", len(targets), batch, owner)
    rows = [whole_numbers(target, f"targets[{row}]") for row, target in enumerate(targets)]
    tokens = np.concatenate([*rows, np.empty(0, np.int64)])
    counts = np.array([len(target) for target in rows], np.int64)
    wrong = np.flatnonzero((tokens < 0) | (tokens == blank) | (tokens >= classes))
    if len(wrong):
        row = np.searchsorted(counts.cumsum(), wrong[0], side="right")
        what = f"blank ({blank})" if tokens[wrong[0]] == blank else f"token {tokens[wrong[0]]}"
        first, last = int(blank == 0), classes - 1 - (blank == classes - 1)
        raise ValueError(f"targets[{row}] holds {what}, but tokens run from {first} to {last}")
    return tokens, counts


def check_room(counts: np.ndarray, width: int, owner: str) -> None:
    """Check that a transducer's lattice, `width` cells wide, holds targets of `counts` tokens."""
    if counts.max() >= width:
        row = int(counts.argmax())
        raise ValueError(f"targets[{row}] has {counts[row]} tokens, but {owner} has room for {width - 1}")


def check_log_weights(name: str, weights: Tensor) -> None:
    """Refuse NaN and +inf. On a GPU, a check would make the host wait, so there they give a NaN result."""
    if weights.device.type == "cpu" and weights.numel() and not weights.detach().max() < torch.inf:
        raise ValueError(f"{name} holds NaN or +inf")
