"""Writing a file or folder so that it is either the old one or the complete new one, however the process ends.

`NAME` is written inside the folder `.partial.NAME` beside it, under a lock, and then renamed into place.
"""

from __future__ import annotations

import errno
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
from asrkit.core.locking import locked_file

PARTIAL = ".partial."
"""The prefix of every temporary name."""
LONGEST_NAME = 255
"""Of a file, in bytes, on most file systems."""
_NOT_UTF8 = "backslashreplace"
"""A byte of a file's name that is not UTF-8 is written as \\udcXX, which JSON reads back as that byte."""


def _temporary_path(path: Path, tag: str = "") -> Path:
    """Return a hidden path beside `path`, with the same suffixes. A name that would be too long is shortened."""
    name = PARTIAL + tag + path.name
    if len(os.fsencode(name)) > LONGEST_NAME:
        name = PARTIAL + tag + hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16] + path.name[-40:]
    return path.with_name(name)


def _clean_up(staging: Path, path: Path) -> None:
    """Delete `staging`. If it holds the old folder and the new one never reached `path`, put the old one back."""
    if os.path.isdir(staging / "old") and not os.path.lexists(path):
        os.replace(staging / "old", path)
    shutil.rmtree(staging, ignore_errors=True)
    with suppress(OSError):
        staging.unlink()


@contextmanager
def _errors_named_after(path: Path) -> Iterator[None]:
    """Make the error of a failed write name `path`, where it would name a temporary file or no file."""
    try:
        yield
    except OSError as error:
        if is_short_write(error):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path)) from error
        if error.filename is None:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                error.filename = str(path)
        elif os.path.abspath(str(error.filename)).startswith(os.path.abspath(path.with_name(PARTIAL))):
            error.filename = str(path)
        raise


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or folder, which is renamed to `path` if the block succeeds.

    The temporary name has the suffixes of `path`, since some libraries choose the format by them. It is the same
    every time, since gzip stores it in the file. A second writer of `path` waits for the first. The next write to
    `path` deletes whatever a killed writer left.
    """
    if path.is_symlink() and path.is_dir():  # keep the folder on the disk where the user has put it
        path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with _errors_named_after(path), locked_file(_temporary_path(path, "lock."), delete=True) as is_locked:
        staging = _temporary_path(path, "" if is_locked else f"{uuid.uuid4().hex[:12]}.")
        _clean_up(staging, path)
        try:
            staging.mkdir()
            partial = staging / _temporary_path(path).name
            yield partial
            if not partial.is_dir():
                with partial.open("rb+") as stream:
                    os.fsync(stream.fileno())
            elif os.path.lexists(path):  # a rename cannot replace a folder that has files
                os.replace(path, staging / "old")
            os.replace(partial, path)
        finally:
            _clean_up(staging, path)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with (
        atomic_path(path) as partial,
        partial.open("w", encoding="utf-8", errors=_NOT_UTF8, newline="\n") as stream,
    ):
        stream.writelines(f"{line}\n" for line in lines)


def write_json(path: Path, value: object) -> None:
    write_lines(path, [json.dumps(value, indent=2, ensure_ascii=False)])


def write_json_lines(path: Path, values: Iterable[object]) -> None:
    """Write gzipped JSON lines. The header has no date, so that equal values give an equal file."""
    with (
        atomic_path(path) as partial,
        io.TextIOWrapper(gzip.GzipFile(partial, "wb", 6, mtime=0), "utf-8", _NOT_UTF8) as stream,
    ):
        stream.writelines(json.dumps(value, ensure_ascii=False) + "\n" for value in values)
