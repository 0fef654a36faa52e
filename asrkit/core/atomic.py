"""Writes that leave either the old file or folder or the whole new one, however the process ends.

Whoever writes `name` works in a folder of their own inside `.partial.name`, beside it. Each holds a shared lock
there. A writer that can have the lock to itself knows that anything else in that folder was left by a killed one.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import gzip
import hashlib
import io
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from asrkit.core.errors import is_short_write

_PREFIX = ".partial."
_WRITERS_LOCK = "writers"
_LONGEST_NAME = 255
"""Bytes, on most file systems."""
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_NOT_UTF8 = "backslashreplace"
"""A byte of a file's name that is not UTF-8 is written as \\udcXX, which JSON reads back as it was."""


def _partial_name(name: str) -> str:
    """Return a hidden name that ends as `name` does, and that is not too long if `name` is not."""
    if len(os.fsencode(_PREFIX + name)) <= _LONGEST_NAME:
        return _PREFIX + name
    digest = hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
    return f"{_PREFIX}{digest}{name[-40:]}"


def _remove(path: Path) -> None:
    """Delete what can be deleted of a leftover. Another user's must not stop this write."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def _join_writers(staging: Path) -> int:
    """Return the descriptor of a shared lock on `staging`, which is made if need be."""
    lock_path = staging / _WRITERS_LOCK
    while True:
        if staging.is_symlink() or staging.is_file():  # release 0.1 wrote to this name itself
            staging.unlink(missing_ok=True)
        with suppress(FileExistsError):
            staging.mkdir()
        try:
            lock = os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:  # the last writer has just left, and taken the folder away
            continue
        _clear_if_alone(staging, lock)
        with suppress(OSError):  # a file system without locks
            fcntl.flock(lock, fcntl.LOCK_SH)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(lock), lock_path.stat()):
                return lock
        os.close(lock)


def _clear_if_alone(staging: Path, lock: int) -> bool:
    """Return whether no other writer is at work, and if so delete what killed ones have left."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # without locks, nothing tells a killed writer from a live one
        return os.listdir(staging) == [_WRITERS_LOCK]
    try:
        if not os.path.samestat(os.fstat(lock), (staging / _WRITERS_LOCK).stat()):
            return False
    except FileNotFoundError:
        return False
    for entry in staging.iterdir():
        if entry.name != _WRITERS_LOCK:
            _remove(entry)
    return True


@contextmanager
def _own_folder(staging: Path) -> Iterator[Path]:
    """Yield a new folder inside `staging`. The last writer to leave deletes `staging`."""
    folder = staging / uuid.uuid4().hex[:12]
    lock = None
    try:
        lock = _join_writers(staging)
        folder.mkdir()
        yield folder
    finally:
        if lock is not None:
            _remove(folder)
            with suppress(OSError):
                if _clear_if_alone(staging, lock):
                    (staging / _WRITERS_LOCK).unlink()
            os.close(lock)
        with suppress(OSError):
            staging.rmdir()


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, and return whether the system could. Linux can on local file systems."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return renameat2(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0


def _install_folder(partial: Path, path: Path) -> None:
    """Give `partial` the name `path`. What had that name ends up in the folder that `partial` was in."""
    try:
        partial.rename(path)
        return
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
            raise
    if _exchange(partial, path):
        return
    # The name is free between two renames, but the old folder stays whole until the new one is in place.
    old = partial.with_name("old")
    path.rename(old)
    try:
        partial.rename(path)
    except BaseException:
        with suppress(OSError):
            old.rename(path)
        raise


def _install_file(partial: Path, path: Path) -> None:
    with partial.open("rb+") as stream:
        os.fsync(stream.fileno())
    os.replace(partial, path)


@contextmanager
def _errors_named_after(path: Path, staging: Path) -> Iterator[None]:
    """Make a failed write name `path`, and not a temporary file or no file at all."""
    try:
        yield
    except OSError as error:
        if is_short_write(error):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path)) from error
        if error.filename is None:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                error.filename = str(path)
        elif Path(str(error.filename)).is_relative_to(staging):
            error.filename = str(path)
        raise


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes `path` if the block succeeds.

    The name keeps the suffixes of `path`, since some writers choose their format by them, and its last part is
    always the same, since some write it into the file. Of several writers, the last to finish wins. What a killed
    writer leaves is deleted by the next write to `path`.
    """
    if path.is_symlink() and path.is_dir():  # the folder stays on the disk where the user has put it
        path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = path.with_name(_partial_name(path.name))
    with _errors_named_after(path, staging), _own_folder(staging) as folder:
        partial = folder / staging.name
        yield partial
        if partial.is_dir():
            _install_folder(partial, path)
        else:
            _install_file(partial, path)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with (
        atomic_path(path) as partial,
        partial.open("w", encoding="utf-8", errors=_NOT_UTF8, newline="\n") as stream,
    ):
        stream.writelines(f"{line}\n" for line in lines)


def write_json(path: Path, value: object) -> None:
    write_lines(path, [json.dumps(value, indent=2, ensure_ascii=False)])


def write_json_lines(path: Path, values: Iterable[object]) -> None:
    """Write them gzipped, and without a date, so that equal values give an equal file."""
    with (
        atomic_path(path) as partial,
        io.TextIOWrapper(gzip.GzipFile(partial, "wb", 6, mtime=0), "utf-8", _NOT_UTF8) as stream,
    ):
        stream.writelines(json.dumps(value, ensure_ascii=False) + "\n" for value in values)
