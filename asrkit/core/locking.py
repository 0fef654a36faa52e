"""Locks that keep two processes from writing the same folder. The system releases them however a process ends."""

from __future__ import annotations

import errno
import logging
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from asrkit.core.errors import AsrkitError

LOCK = ".lock"
_SHARED_PREFIX = f"{LOCK}.shared-"
_SHARED_WAIT_SECONDS = 5
"""Each task of a job array holds the folder's lock for a moment as it starts, so the others may have to wait."""
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_log = logging.getLogger(__name__)


class FolderInUse(AsrkitError):
    def __init__(self, folder: Path, lock_path: Path, flag: str | None) -> None:
        self.holder = "process unknown"
        with suppress(OSError):
            self.holder = lock_path.read_text(encoding="utf-8", errors="replace").strip() or self.holder
        super().__init__(
            f"another command is writing {folder} ({self.holder}). "
            f"Wait for it, stop it, or give another {flag or 'folder'}."
        )


@contextmanager
def locked_file(path: Path, wait_seconds: float = -1, *, delete: bool = False) -> Iterator[bool]:
    """Hold a lock on the file `path`, and yield True. On a file system without locks, yield False.

    It raises `TimeoutError` after `wait_seconds`, and with -1 waits for ever. `delete` removes the file at the end.
    """
    import filelock  # it takes 25 ms, which a command that writes nothing can save

    # A soft lock would outlive a killed job, and block that job when it resumes on another machine.
    lock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout=wait_seconds)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    try:
        yield lock.is_locked
    finally:
        if delete:
            with suppress(OSError):  # filelock starts again if the file that it has just locked was deleted
                path.unlink()
        lock.release()


def _write_holder(lock_path: Path) -> None:
    with suppress(OSError):  # the command's own writes will report a full disk
        lock_path.write_text(f"process {os.getpid()} on {socket.gethostname()}\n", encoding="utf-8")


@contextmanager
def locked_folder(
    folder: Path, flag: str | None = None, *, wait_seconds: float = 0, beside: bool = False
) -> Iterator[None]:
    """Keep other commands that lock `folder` out of it, or raise `FolderInUse` if one is there.

    The error names `flag`, such as "--data-dir", as the way to choose another folder. The lock is the file `.lock`
    in the folder, which is created. For a folder that `atomic_path` replaces as a whole, give `beside`: the lock
    is then `.NAME.lock` in the folder's parent.
    """
    real = folder.resolve()
    lock_path = real.with_name(f".{real.name}{LOCK}") if beside else real / LOCK
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        tried = lock_path
        try:
            if not stack.enter_context(locked_file(lock_path, wait_seconds)):
                _log.warning(
                    f"the file system of {folder} has no locks, so a second writer would go unnoticed"
                )
            for tried in () if beside else real.glob(f"{_SHARED_PREFIX}*"):
                with locked_file(tried, 0, delete=True):  # it is free if its owner was killed
                    pass
        except TimeoutError:
            raise FolderInUse(folder, tried, flag) from None
        _write_holder(lock_path)
        try:
            yield
        finally:
            with suppress(OSError):  # so that equal runs leave equal folders
                os.truncate(lock_path, 0)


@contextmanager
def shared_folder(folder: Path, flag: str | None = None) -> Iterator[None]:
    """Keep `locked_folder` out of `folder`, but admit other commands that share it.

    Each such command holds a lock file of its own. `locked_folder` checks that none of those is held.
    """
    real = folder.resolve()
    real.mkdir(parents=True, exist_ok=True)
    own_lock = real / f"{_SHARED_PREFIX}{uuid.uuid4().hex}"
    with ExitStack() as stack:
        try:
            with locked_file(real / LOCK, _SHARED_WAIT_SECONDS):
                stack.enter_context(locked_file(own_lock, delete=True))
        except TimeoutError:
            raise FolderInUse(folder, real / LOCK, flag) from None
        _write_holder(own_lock)
        yield
