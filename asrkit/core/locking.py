"""Keeping two commands from writing the same folder."""

from __future__ import annotations

import errno
import fcntl
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from asrkit.core.errors import AsrkitError

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_log = logging.getLogger(__name__)


class FolderInUse(AsrkitError):
    def __init__(self, folder: Path, holder: str, flag: str | None) -> None:
        other = f"another {flag}" if flag else "another folder"
        super().__init__(
            f"another command is writing {folder} ({holder}). Wait for it, stop it, or give {other}."
        )
        self.holder = holder


def _holder(lock_path: Path) -> str:
    with suppress(OSError):
        return lock_path.read_text(encoding="utf-8", errors="replace").strip() or "process unknown"
    return "process unknown"


@contextmanager
def locked_folder(
    folder: Path, flag: str | None = None, *, wait_seconds: float = 0, beside: bool = False
) -> Iterator[None]:
    """Keep other commands that lock `folder` out of it, or raise `FolderInUse` if one is there.

    `flag`, such as "--data-dir", is named as the way to another folder. The lock is the file `.lock` in the folder,
    which is made. For a folder that `atomic_path` replaces as a whole, give `beside`: the file is then
    `.NAME.lock` in its parent. The file stays, but the system drops the lock however the process ends.
    """
    real = folder.resolve()
    lock_path = real.with_name(f".{real.name}.lock") if beside else real / ".lock"
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    # A soft lock would outlive a killed job, and shut out that job when it continues on another machine.
    lock = filelock.FileLock(lock_path, fallback_to_soft=False)
    try:
        lock.acquire(timeout=wait_seconds)
    except filelock.Timeout:
        raise FolderInUse(folder, _holder(lock_path), flag) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        _log.warning(f"the file system of {folder} has no locks, so a second writer would go unnoticed")
    try:
        with suppress(OSError):  # a full disk is for the command's own writes to report
            lock_path.write_text(f"process {os.getpid()} on {socket.gethostname()}\n", encoding="utf-8")
        yield
    finally:
        with suppress(OSError):  # so that equal runs leave equal folders
            os.truncate(lock_path, 0)
        lock.release()


@contextmanager
def shared_folder(folder: Path, flag: str | None = None) -> Iterator[None]:
    """Keep `locked_folder` out of `folder`, but not other commands that share it.

    filelock has no shared form, so this takes the same `flock` directly.
    """
    lock_path = folder.resolve() / ".lock"
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    with lock_path.open("a+") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FolderInUse(folder, _holder(lock_path), flag) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        yield
