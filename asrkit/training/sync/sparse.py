"""Sending only the entries that matter."""

from __future__ import annotations

import torch
from torch import Tensor

from asrkit.training.ranks import Ranks


def send_significant(pending: Tensor, weights: Tensor, threshold: float, ranks: Ranks) -> Tensor:
    """Take the entries above `threshold` · |weight| out of `pending`; return the mean of what the ranks took.

    An entry costs 8 bytes to each other rank, and a ring all-reduce 8 / ranks bytes a weight. The cheaper is
    used, and the result is the same on all ranks.
    """
    (indices,) = (pending.abs() > weights.abs().mul_(threshold)).nonzero(as_tuple=True)
    values, total = pending[indices], torch.zeros_like(pending)
    pending[indices] = 0
    counts = ranks.gather(torch.tensor([len(indices)], device=pending.device))[:, 0].tolist()
    if max(counts) * ranks.world_size >= len(pending) or len(pending) >= 2**31:
        total[indices] = values
        ranks.add(total)
    elif max(counts):
        whole = torch.int64 if pending.dtype == torch.float64 else torch.int32
        message = torch.zeros(2, max(counts), dtype=whole, device=pending.device)
        message[0, : len(indices)], message[1, : len(indices)] = indices, values.view(whole)
        for count, (where, bits) in zip(counts, ranks.gather(message)):
            total.index_add_(0, where[:count], bits[:count].view(total.dtype))
    return total.div_(ranks.world_size)
