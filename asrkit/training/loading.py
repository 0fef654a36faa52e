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

from asrkit.core.errors import AsrkitError
from asrkit.core.machine import available_cores, exit_with_parent
from asrkit.training.faults import SIGNALS
from asrkit.training.ranks import Ranks

_MAX_WORKERS = 8


def default_workers(ranks: Ranks) -> int:
    """Return 0 on a CPU. With a GPU, return the rank's cores minus one, but from 1 to 8."""
    if not ranks.on_gpu:
        return 0
    # If SLURM has confined each rank to its own cores, they must not be divided among the ranks again.
    # torch then has one thread for each of them.
    cores = max(available_cores() // ranks.local_size, min(available_cores(), torch.get_num_threads()))
    return min(max(1, cores - 1), _MAX_WORKERS)


def _prefetch_factor(workers: int) -> int | None:
    """Return how many batches each worker keeps ready. The batches fill /dev/shm, so with many workers it is 1."""
    if workers == 0:
        return None
    return 2 if workers < 4 else 1


class _Fetcher(Dataset[Any]):
    """Returns an `AsrkitError` in place of raising it, since `DataLoader` would add a traceback to its message."""

    def __init__(self, batches: Sequence[Any]) -> None:
        self._batches = batches

    def __getitem__(self, position: int) -> Any:
        try:
            return self._batches[position]
        except AsrkitError as error:
            return error


def _identity(batch: Any) -> Any:
    return batch


def _ignore_signals_to_the_job(_: int) -> None:
    """Let a worker exit only on a signal from its rank, which still needs its workers to finish the step and save."""
    parent = os.getppid()

    def listen() -> None:
        while signal.sigwaitinfo(SIGNALS).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    threading.Thread(target=listen, daemon=True).start()
    exit_with_parent(parent)


def _fetch(
    batches: Sequence[Any], start: int, workers: int, device: torch.device
) -> Generator[Any, None, None]:
    workers = min(workers, max(0, len(batches) - start))
    loader = DataLoader(
        _Fetcher(batches),
        batch_size=None,
        sampler=range(start, len(batches)),
        num_workers=workers,
        prefetch_factor=_prefetch_factor(workers),
        collate_fn=_identity,
        pin_memory=device.type == "cuda",
        multiprocessing_context="fork" if workers else None,
        worker_init_fn=_ignore_signals_to_the_job,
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
        """With a GPU, fetch the next batch now. If the batch has a method `on(device)`, also copy it to the GPU."""
        if self._device.type != "cuda" or self._ahead:
            return
        self._ahead += itertools.islice(self._fetched, 1)
        if self._ahead and hasattr(self._ahead[0], "on"):
            with suppress(
                torch.OutOfMemoryError
            ):  # the batch's step tries again, and is skipped if that fails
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
    return BatchStream(_fetch(batches, start, workers, device), device)
