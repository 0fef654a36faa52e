"""Recognising what has gone wrong around a run, and saying so."""

from __future__ import annotations

import errno
import faulthandler
import fcntl
import logging
import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed as dist

from asrkit.core.errors import AsrkitError, some
from asrkit.training.ranks import Ranks

GRACE_SECONDS = 10
"""How long a rank whose parent has died may take to save. A new run waits as long for the folder."""
_ROLL_CALL_SECONDS = 3
_log = logging.getLogger(__name__)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


@contextmanager
def sole_use(folder: Path, ranks: Ranks) -> Iterator[None]:
    """Keep other runs out of `folder`. The system drops the lock however rank 0 ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a+", encoding="utf-8") as lock:
        taken = ranks.rank == 0 and not _acquire(lock.fileno())
        if ranks.least(not taken) == 0:
            lock.seek(0)
            raise AsrkitError(
                f"another run is training in {folder} ({lock.read().strip()}). Stop it, or give another --exp-dir."
            )
        if ranks.rank == 0:
            lock.truncate(0)
            print(f"process {os.getpid()} on {socket.gethostname()}", file=lock, flush=True)
        yield


def _acquire(descriptor: int) -> bool:
    deadline = time.monotonic() + GRACE_SECONDS
    while True:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                _log.warning(
                    "this file system has no locks, so a second run in the same folder would go unnoticed"
                )
                return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)


@contextmanager
def stack_on_stall(log: Path, seconds: float) -> Iterator[Callable[[], None]]:
    """Yield a function to call on every sign of life. After `seconds` without one, `log` gets the stack."""
    log.parent.mkdir(exist_ok=True)
    with log.open("a") as stream:
        try:
            yield lambda: faulthandler.dump_traceback_later(seconds, file=stream)
        finally:
            faulthandler.cancel_dump_traceback_later()


@contextmanager
def lost_ranks_named(folder: Path, ranks: Ranks) -> Iterator[None]:
    """Turn a failed exchange into an error that names the ranks that did not take part in it."""
    name = ranks.fresh_name()
    try:
        yield
    except RuntimeError as error:
        text = str(error)
        in_transport = isinstance(error, dist.DistError) or re.search(r"gloo[/\\]transport", text)
        if not in_transport:
            raise
        marks = [folder / "log" / f".waited-{name}-{rank}" for rank in range(ranks.world_size)]
        with suppress(OSError):
            marks[ranks.rank].touch()
        time.sleep(_ROLL_CALL_SECONDS)
        absent = [rank for rank, mark in enumerate(marks) if not mark.exists()]
        who, logs = f"rank {some(absent)}", f"See {folder / 'log'}/log-train-{absent[0] if absent else '*'}"
        if not absent:
            cause = f"the ranks are alive, but cannot reach each other ({text.splitlines()[0]}). Check the network"
        elif "timed out" in text.lower():
            cause = f"{who} has stalled for {ranks.timeout:g} s. {logs} for where, or raise --timeout"
        else:
            cause = f"{who} has died, or its machine has. {logs}"
        raise AsrkitError(f"{cause}. The same command continues from the last checkpoint.") from None
