"""Shared memory, through which loader workers pass their batches and NCCL some of its messages.

Docker gives a container only 64 MB of it, and torch reports running out as a worker's death or a failed write.
"""

from __future__ import annotations

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from asrkit.core.errors import AsrkitError

_FOLDER = "/dev/shm"
_BYTES_A_RANK = 512 * 2**20
"""Room for about a dozen batches of 600 s of samples."""
_RAN_OUT = re.compile(
    r"killed by signal: Bus error|unable to allocate shared memory|unable to (write to|resize) file </torch_"
    r"|shared memory segment /dev/shm/nccl"
)
_WORKER_KILLED = re.compile(r"DataLoader worker \(pid \d+\) is killed by signal: Killed")
_WAY_OUT = (
    "Give it more (docker run --shm-size 8g, or in Kubernetes an emptyDir with medium Memory), "
    "or lower --num-workers: 0 needs none."
)
_log = logging.getLogger(__name__)


def _free_bytes() -> int | None:
    try:
        usage = shutil.disk_usage(_FOLDER)
    except OSError:
        return None
    return usage.free if usage.total else None  # one without a limit reports no size


def warn_if_small(local_size: int) -> None:
    """Warn if there is too little for `local_size` ranks that each have loader workers."""
    free = _free_bytes()
    wanted = local_size * _BYTES_A_RANK
    if free is not None and free < wanted:
        _log.warning(
            f"{_FOLDER} has only {free // 2**20} MB free, and the loader workers of {local_size} rank(s) may need "
            f"{wanted // 2**20} MB. {_WAY_OUT}"
        )


def loader_failure(error: BaseException) -> str | None:
    """Return the cause and the way out if `error` comes of too little shared memory, or of a killed worker."""
    text = f"{error} {error.__cause__} {error.__context__}"
    if _RAN_OUT.search(text):
        return f"shared memory ({_FOLDER}) has run out. {_WAY_OUT}"
    if _WORKER_KILLED.search(text):
        return "a loader worker was killed, probably for lack of memory. Lower --num-workers."
    return None


@contextmanager
def explain_loader_failures() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = loader_failure(error)
        if cause is None:
            raise
        raise AsrkitError(f"{cause} The same command continues from the last checkpoint.") from None
