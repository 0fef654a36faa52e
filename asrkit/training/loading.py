"""Fetching batches, in worker processes if there are any."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Generator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from asrkit.core.compute.processes import exit_with_parent
from asrkit.core.errors import AsrkitError
from asrkit.training.launch.interruptions import SIGNALS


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


def _obey_only_the_rank(_: int) -> None:
    """A signal to the whole job must not take the workers from a rank that has yet to save."""
    parent = os.getppid()

    def listen() -> None:
        while signal.sigwaitinfo(SIGNALS).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    threading.Thread(target=listen, daemon=True).start()
    exit_with_parent(parent)


def load(
    batches: Sequence[Any], start: int, workers: int, device: torch.device
) -> Generator[Any, None, None]:
    """Yield the batches from position `start` on, without touching the earlier ones."""
    loader = DataLoader(
        _Fetcher(batches),
        batch_size=None,
        sampler=range(start, len(batches)),
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=device.type == "cuda",
        multiprocessing_context="fork" if workers else None,
        worker_init_fn=_obey_only_the_rank,
        generator=torch.Generator(),  # or it would draw from the generator that dropout uses
    )
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # the workers inherit it
    try:
        stream = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    for batch in stream:
        if isinstance(batch, AsrkitError):
            raise batch
        yield batch
