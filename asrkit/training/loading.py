"""Fetching batches, in worker processes if there are any."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from asrkit.core.errors import AsrkitError


class _Fetcher(Dataset[Any]):
    """Returns errors in place of raising them, since `DataLoader` would wrap them in a traceback."""

    def __init__(self, batches: Sequence[Any]) -> None:
        self._batches = batches

    def __getitem__(self, position: int) -> Any:
        try:
            return self._batches[position]
        except AsrkitError as error:
            return error


def _unchanged(batch: Any) -> Any:
    return batch


def load(batches: Sequence[Any], start: int, workers: int, device: torch.device) -> Iterator[Any]:
    """Yield the batches from position `start` on, without touching the earlier ones."""
    loader = DataLoader(
        _Fetcher(batches),
        batch_size=None,
        sampler=range(start, len(batches)),
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # or it would draw from the generator that dropout uses
    )
    for batch in loader:
        if isinstance(batch, AsrkitError):
            raise batch
        yield batch
