"""Files that take long to derive from prepared data: made once, and shared by all ranks and later runs."""

from __future__ import annotations

import fcntl
import logging
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from asrkit.core.atomic import atomic_path
from asrkit.core.fingerprint import fingerprint

_SEAL_BYTES = 16
_log = logging.getLogger(__name__)


class CachedFile:
    """An open file. It stays readable if it is replaced, and forked processes can read it at the same time."""

    def __init__(self, stream: IO[bytes]) -> None:
        weakref.finalize(self, stream.close)
        self._descriptor = stream.fileno()
        self.size = os.fstat(self._descriptor).st_size - _SEAL_BYTES
        """Of the content, in bytes. The seal follows it."""

    def read(self, start: int, stop: int) -> bytes:
        return os.pread(self._descriptor, stop - start, start)

    def is_whole(self, version: str) -> bool:
        """Return whether it was made for `version`, and has kept its length."""
        return self.size >= 0 and self.read(self.size, self.size + _SEAL_BYTES) == _seal(version, self.size)


def _seal(version: str, size: int) -> bytes:
    return fingerprint(version, size).encode()


def _write_sealed(stream: IO[bytes], version: str, write: Callable[[IO[bytes]], None]) -> None:
    write(stream)
    stream.write(_seal(version, stream.tell()))
    stream.flush()


def _open_if_current(path: Path, version: str) -> CachedFile | None:
    with suppress(OSError):
        file = CachedFile(path.open("rb"))
        if file.is_whole(version):
            return file
    return None


@contextmanager
def _one_writer(path: Path) -> Iterator[None]:
    """Wait for whoever is writing `path`. Where the file system has no locks, each writes an equal file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".lock.{path.name}").open("a") as lock:
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _make(path: Path, version: str, write: Callable[[IO[bytes]], None]) -> CachedFile:
    with _one_writer(path):
        made_meanwhile = _open_if_current(path, version)
        if made_meanwhile:
            return made_meanwhile
        _log.info(f"  writing {path}, once, so that training starts quickly")
        with atomic_path(path) as partial:
            with partial.open("wb") as stream:
                _write_sealed(stream, version, write)
            return CachedFile(partial.open("rb"))


def users_cache_for(folder: Path) -> Path:
    """Return the folder in the user's cache that stands in for `folder`."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "asrkit", "data", fingerprint(str(folder.resolve())))


@dataclass(frozen=True)
class Cache:
    folders: tuple[Path, ...] = ()
    """Files are sought in all, and written to the first that takes them. With none, nothing is kept."""
    must_keep: bool = False
    """Raise the error if the first folder does not take a file."""

    def open(self, name: str, version: str, write: Callable[[IO[bytes]], None]) -> CachedFile:
        """Return the file `name`, which `write` fills unless it has been made for `version` before."""
        for folder in self.folders:
            found = _open_if_current(folder / name, version)
            if found:
                return found
        for folder in self.folders:
            try:
                return _make(folder / name, version, write)
            except OSError as error:
                if self.must_keep:
                    raise
                _log.info(f"  cannot keep {name} in {folder}: {error.strerror}")
        stream = tempfile.TemporaryFile()  # noqa: SIM115
        _write_sealed(stream, version, write)
        return CachedFile(stream)
