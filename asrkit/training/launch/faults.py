"""Recognising what has gone wrong around a run, and saying so."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed as dist

from asrkit.core.errors import AsrkitError, some
from asrkit.core.locking import FolderInUse, locked_folder
from asrkit.training.launch.shared_memory import loader_failure
from asrkit.training.ranks import Ranks

GRACE_SECONDS = 10
"""How long a rank whose parent has died may take to save. A new run waits as long for the folder."""
_ROLL_CALL_SECONDS = 3


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


@contextmanager
def sole_use(folder: Path, ranks: Ranks) -> Iterator[None]:
    """Keep other runs out of `folder`. Rank 0 holds the lock, and all ranks learn whether it got it."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        holder = ""
        if ranks.rank == 0:
            try:
                stack.enter_context(locked_folder(folder, wait_seconds=GRACE_SECONDS))
            except FolderInUse as error:
                holder = f" ({error.holder})"
        refused = ranks.minimum(0 if holder else 1) == 0
        if refused:
            if ranks.rank > 0:  # let rank 0, which can name the other run, speak first
                time.sleep(1)
            raise AsrkitError(
                f"another run is training in {folder}{holder}. Stop it, or give another --exp-dir."
            )
        yield


def _is_failed_exchange(error: RuntimeError) -> bool:
    if loader_failure(error):
        return False
    return isinstance(error, dist.DistError) or re.search(r"gloo[/\\]transport", str(error)) is not None


def _absent_ranks(logs: Path, roll_call: str, ranks: Ranks) -> list[int]:
    """Return the ranks that do not get here too. They cannot exchange messages, so each leaves a file."""
    marks = [logs / f".waited-{roll_call}-{rank}" for rank in range(ranks.world_size)]
    with suppress(OSError):
        marks[ranks.rank].touch()
    time.sleep(_ROLL_CALL_SECONDS)
    return [rank for rank, mark in enumerate(marks) if not mark.exists()]


def _cause(error: RuntimeError, absent: list[int], logs: Path, timeout: float) -> str:
    if not absent:
        first_line = str(error).partition("\n")[0]
        return f"the ranks are alive, but cannot reach each other ({first_line}). Check the network"
    log = logs / f"log-train-{absent[0]}"
    if "timed out" in str(error).lower():
        return f"rank {some(absent)} has stalled for {timeout:g} s. See {log} for where, or raise --timeout"
    return f"rank {some(absent)} has died, or its machine has. See {log}"


@contextmanager
def name_lost_ranks(folder: Path, ranks: Ranks) -> Iterator[None]:
    """Turn a failed exchange into an error that names the ranks that did not take part in it."""
    roll_call = ranks.fresh_name()
    try:
        yield
    except RuntimeError as error:
        if not _is_failed_exchange(error):
            raise
        logs = folder / "log"
        cause = _cause(error, _absent_ranks(logs, roll_call, ranks), logs, ranks.timeout)
        raise AsrkitError(f"{cause}. The same command continues from the last checkpoint.") from None
