"""Fetching batches, in worker processes if there are any."""

from __future__ import annotations

import itertools
import os
import signal
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from asrkit.core.compute.machine import available_cores
from asrkit.core.compute.processes import exit_with_parent
from asrkit.core.errors import AsrkitError
from asrkit.training.launch.interruptions import SIGNALS
from asrkit.training.ranks import Ranks

_MOST_WORKERS = 8


def default_workers(ranks: Ranks) -> int:
    """Return none on the CPU. Beside a GPU, return the rank's cores less one for itself, from 1 to 8."""
    if ranks.device.type != "cuda":
        return 0
    # SLURM may confine each rank to cores of its own. These are then not to be shared out, and torch has
    # been given a thread for each.
    cores = max(available_cores() // ranks.local_size, min(available_cores(), torch.get_num_threads()))
    return min(max(1, cores - 1), _MOST_WORKERS)


def _batches_ahead(workers: int) -> int | None:
    """Return how many batches each worker keeps ready. They lie in /dev/shm, so many workers keep few."""
    if workers == 0:
        return None
    return 2 if workers < 4 else 1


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


def _fetched(
    batches: Sequence[Any], start: int, workers: int, device: torch.device
) -> Generator[Any, None, None]:
    workers = min(workers, max(0, len(batches) - start))
    loader = DataLoader(
        _Fetcher(batches),
        batch_size=None,
        sampler=range(start, len(batches)),
        num_workers=workers,
        prefetch_factor=_batches_ahead(workers),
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
    yield from stream


class BatchStream(Iterator[Any]):
    def __init__(self, fetched: Generator[Any, None, None], device: torch.device) -> None:
        self._fetched = fetched
        self._device = device
        self._ahead: list[Any] = []

    def prefetch(self) -> None:
        """Beside a GPU, fetch the next batch now. One with a method `on(device)` is also sent there."""
        if self._device.type != "cuda" or self._ahead:
            return
        self._ahead += itertools.islice(self._fetched, 1)
        if self._ahead and hasattr(self._ahead[0], "on"):
            with suppress(torch.OutOfMemoryError):  # its own step will try again, and can be skipped
                self._ahead[0] = self._ahead[0].on(self._device)

    def __next__(self) -> Any:
        batch = self._ahead.pop() if self._ahead else next(self._fetched)
        if isinstance(batch, AsrkitError):
            raise batch
        return batch

    def close(self) -> None:
        self._fetched.close()


def load(batches: Sequence[Any], start: int, workers: int, device: torch.device) -> BatchStream:
    """Return the batches from position `start` on, without touching the earlier ones."""
    return BatchStream(_fetched(batches, start, workers, device), device)
