"""Sending only the entries that matter."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from asrkit.training.ranks import Ranks

_BLOCK = 255
"""Entries are numbered within blocks, so that both a block's count and a place in it fit one byte."""


def _packed(indices: Tensor, values: Tensor, blocks: int, size: int) -> Tensor:
    """Return `size` bytes: the values, their places, each block's count, and padding."""
    counts = torch.bincount(indices // _BLOCK, minlength=blocks)
    message = torch.cat([values.view(torch.uint8), (indices % _BLOCK).byte(), counts.byte()])
    return torch.nn.functional.pad(message, [0, size - len(message)])


def _add_unpacked(total: Tensor, message: Tensor, count: int, blocks: int) -> None:
    """Add the `count` values of a message from `_packed` to their places in `total`."""
    sizes = [count * total.element_size(), count, blocks]
    values, places, counts = message[: sum(sizes)].split(sizes)
    block = torch.repeat_interleave(counts.long(), output_size=count)
    total.index_add_(0, block * _BLOCK + places, values.clone().view(total.dtype))


def send_significant(pending: Tensor, weights: Tensor, threshold: float, ranks: Ranks) -> Tensor:
    """Return the ranks' mean of the entries of `pending` above `threshold` · |weight|, which it zeroes there.

    A float32 entry costs 5 bytes to each other rank, and a ring all-reduce 8 / ranks bytes a weight. The
    cheaper is used, and the result is the same on all ranks.
    """
    significant = pending.abs() > weights.abs().mul_(threshold)
    (indices,) = significant.nonzero(as_tuple=True)
    values = pending[indices]
    total = torch.zeros_like(pending)
    pending[indices] = 0
    counts = ranks.all_gather(torch.tensor([len(indices)], device=pending.device))[:, 0].tolist()
    blocks = math.ceil(len(pending) / _BLOCK)
    size = max(counts) * (pending.element_size() + 1) + blocks  # bytes of the longest message
    if size * ranks.world_size >= 2 * pending.nbytes:
        total[indices] = values
        ranks.all_reduce(total)
    elif max(counts):
        messages = ranks.all_gather(_packed(indices, values, blocks, size))
        for count, message in zip(counts, messages):
            _add_unpacked(total, message, count, blocks)
    return total.div_(ranks.world_size)
