"""Signals, stalls, lost ranks and a lack of memory: detecting each, and naming its cause."""

from __future__ import annotations

import faulthandler
import logging
import math
import re
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import torch
import torch.distributed as dist

from asrkit.core.errors import AsrkitError, some
from asrkit.core.locking import FolderInUse, locked_folder
from asrkit.training.ranks import Ranks

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
GRACE_SECONDS = 10
"""How long a rank whose parent has died may take to save. A new run waits as long for the folder's lock."""
RESUME_ADVICE = "The same command continues from the last checkpoint."
_ROLL_CALL_SECONDS = 3
_SHM = "/dev/shm"
"""Loader workers pass their batches through it, and NCCL some messages. Docker's default size is only 64 MB."""
_SHM_BYTES_PER_RANK = 512 * 2**20
"""Room for about a dozen batches of 600 s of samples."""
_SHM_RAN_OUT = re.compile(
    r"killed by signal: Bus error|unable to allocate shared memory|unable to (write to|resize) file </torch_"
    r"|shared memory segment /dev/shm/nccl"
)
_SHM_ADVICE = (
    "Enlarge it (docker run --shm-size 8g, or in Kubernetes an emptyDir with medium Memory), "
    "or lower --num-workers: 0 needs none."
)
_WORKER_KILLED = re.compile(r"DataLoader worker \(pid \d+\) is killed by signal: Killed")
_log = logging.getLogger(__name__)


@dataclass
class Requests:
    """Requests to save or stop. A signal or a callback makes one on any rank, and all ranks act on it together."""

    save: bool = False
    stop: bool = False
    signal: int = 0
    """The signal that asked to stop, if any. These three fields are this rank's own."""
    any_save: bool = False
    any_stop: bool = False
    any_signal: bool = False
    """These three say whether any rank had made the request at the last all-reduce."""

    def flags(self) -> dict[str, float]:
        """Return this rank's requests as numbers, to be summed over the ranks and passed to `set_from_sums`."""
        return {"request: save": self.save, "request: stop": self.stop, "request: signal": self.signal}

    def set_from_sums(self, sums: Mapping[str, float]) -> None:
        self.any_save = sums["request: save"] > 0
        self.any_signal = sums["request: signal"] > 0
        self.any_stop = sums["request: stop"] > 0 or self.any_signal

    def all_reduce(self, ranks: Ranks) -> None:
        self.set_from_sums(ranks.sum(self.flags()))

    def _handle_signal(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGUSR1:
            self.save = True
        elif number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        else:
            self.signal = number

    @contextmanager
    def from_signals(self) -> Iterator[None]:
        """SIGUSR1 requests a checkpoint, and SIGTERM or Ctrl-C a stop as well. A second Ctrl-C stops at once."""
        numbers = SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._handle_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def log_path(exp_dir: Path, rank: int) -> Path:
    return exp_dir / "log" / f"log-train-{rank}"


@contextmanager
def stall_watchdog(log: Path, seconds: float) -> Iterator[Callable[[], None]]:
    """Yield a function that resets a timer. If the timer reaches `seconds`, warn, and write the stack to `log`."""
    warning = (
        f"warning: a rank has made no progress for {seconds:g} s: it has stalled, or waits for a rank that has. "
        f"{log} shows where. With several ranks the job ends at --timeout; raise that if steps really take so long."
    )
    deadline = math.inf
    finished = threading.Event()

    def reset() -> None:
        nonlocal deadline
        deadline = time.monotonic() + seconds
        faulthandler.dump_traceback_later(seconds, file=stream)  # it needs no GIL, which may be stuck

    def warn_when_overdue() -> None:
        nonlocal deadline
        while not finished.wait(seconds / 50):
            if time.monotonic() > deadline:
                deadline = math.inf
                print(warning, file=sys.stderr, flush=True)

    log.parent.mkdir(exist_ok=True)
    with log.open("a") as stream:
        threading.Thread(target=warn_when_overdue, daemon=True).start()
        try:
            yield reset
        finally:
            finished.set()
            faulthandler.cancel_dump_traceback_later()


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


def check_shared_memory(local_size: int) -> None:
    """Warn if /dev/shm is too small for the loader workers of `local_size` ranks."""
    needed = local_size * _SHM_BYTES_PER_RANK
    with suppress(OSError):
        usage = shutil.disk_usage(_SHM)
        if usage.total and usage.free < needed:  # one without a limit reports a total of 0
            _log.warning(
                f"{_SHM} has only {usage.free // 2**20} MB free, and the loader workers of {local_size} rank(s) "
                f"may need {needed // 2**20} MB. {_SHM_ADVICE}"
            )


def memory_failure(error: BaseException) -> str | None:
    """Return the cause and the remedy if `error` comes from too little shared memory, or from a killed worker."""
    text = f"{error} {error.__cause__} {error.__context__}"
    if _SHM_RAN_OUT.search(text):
        return f"shared memory ({_SHM}) has run out. {_SHM_ADVICE}"
    if _WORKER_KILLED.search(text):
        return "a loader worker was killed, probably for lack of memory. Lower --num-workers."
    return None


@contextmanager
def lock_exp_dir(exp_dir: Path, ranks: Ranks) -> Iterator[None]:
    """Keep other runs out of `exp_dir`. Rank 0 takes the lock, and all ranks raise an error if it cannot."""
    exp_dir.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        holder = ""
        if ranks.rank == 0:
            try:
                stack.enter_context(locked_folder(exp_dir, wait_seconds=GRACE_SECONDS))
            except FolderInUse as error:
                holder = f" ({error.holder})"
        if ranks.minimum(0 if holder else 1) == 0:
            if ranks.rank > 0:  # rank 0's message names the other process, so it should come first
                time.sleep(1)
            raise AsrkitError(
                f"another run is training in {exp_dir}{holder}. Stop it, or give another --exp-dir."
            )
        yield


@contextmanager
def name_lost_ranks(exp_dir: Path, ranks: Ranks) -> Iterator[None]:
    """Turn a failed collective operation into an error that names the ranks that did not take part."""
    roll_call = ranks.fresh_name()
    try:
        yield
    except RuntimeError as error:
        is_network_error = isinstance(error, dist.DistError) or re.search(r"gloo[/\\]transport", str(error))
        if not is_network_error or memory_failure(error):
            raise
        # The ranks can no longer exchange messages, so each one that gets here leaves a file.
        marks = [exp_dir / "log" / f".waited-{roll_call}-{rank}" for rank in range(ranks.world_size)]
        with suppress(OSError):
            marks[ranks.rank].touch()
        time.sleep(_ROLL_CALL_SECONDS)
        absent = [rank for rank, mark in enumerate(marks) if not mark.exists()]
        if not absent:
            first_line = str(error).partition("\n")[0]
            cause = f"the ranks are alive, but cannot reach each other ({first_line}). Check the network"
        elif "timed out" in str(error).lower():
            cause = (
                f"rank {some(absent)} has stalled for {ranks.timeout:g} s. "
                f"See {log_path(exp_dir, absent[0])} for where, or raise --timeout"
            )
        else:
            cause = f"rank {some(absent)} has died, or its machine has. See {log_path(exp_dir, absent[0])}"
        raise AsrkitError(f"{cause}. {RESUME_ADVICE}") from None
