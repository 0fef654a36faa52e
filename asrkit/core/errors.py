"""Errors that the user can fix, and how programs report them."""

from __future__ import annotations

import difflib
import errno
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_FREE_SPACE = "Free some space, or write to another disk, and run the command again."
_FREE_MEMORY = "Close other programs, or use fewer jobs or smaller batches, and run the command again."
_GET_ACCESS = "Change its permissions, or give another path."
_ADVICE_BY_ERRNO = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or write to another disk.",
    errno.EACCES: _GET_ACCESS,
    errno.EPERM: _GET_ACCESS,
    errno.EROFS: "Give a path on a disk that can be written.",
    errno.ENOMEM: _FREE_MEMORY,
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
}
_ALLOCATION_FAILED = re.compile(
    "DefaultCPUAllocator|CUDA out of memory|CUDA error: out of memory|std::bad_alloc|Failed to allocate memory"
)
"""The out-of-memory messages of torch, ONNX Runtime and other C++ libraries."""


class AsrkitError(Exception):
    """A fault in the input. The message names the place, the cause and how to fix it."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that names the nearest of `known`, or nothing if none is near.

    >>> suggestion("num_epoch", ["num_epochs", "seed"])
    ' Did you mean num_epochs?'
    """
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def some(items: Iterable[object], limit: int = 5) -> str:
    """Return a list of the first few items, with a count of the rest.

    >>> some("abcd", limit=2)
    'a, b and 2 more'
    """
    names = [str(item) for item in items]
    listed = ", ".join(names[:limit])
    if len(names) <= limit:
        return listed
    return f"{listed} and {len(names) - limit} more"


def is_short_write(error: BaseException) -> bool:
    """Return whether `error` is numpy's report of a full disk, which has no errno."""
    return isinstance(error, OSError) and re.match(r"\d+ requested and \d+ written", str(error)) is not None


def _with_file_name(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else f"{error.strerror}"


def _describe_failure(error: BaseException) -> str | None:
    if isinstance(error, OSError) and error.errno in _ADVICE_BY_ERRNO:
        return f"{_with_file_name(error)}. {_ADVICE_BY_ERRNO[error.errno]}"
    if is_short_write(error):
        return f"No space left on device. {_FREE_SPACE}"
    if "database or disk is full" in str(error):  # SQLite, which holds the temporary tables
        return "No space left on device for temporary files. Free some space, or set TMPDIR to another disk."
    if str(error) in ("disk I/O error", "unable to open database file"):  # SQLite too
        return "the temporary files cannot be written. Free some space, or set TMPDIR to another disk."
    if isinstance(error, MemoryError) or _ALLOCATION_FAILED.search(str(error)):
        device = "the GPU's" if "CUDA" in str(error) else "the machine's"
        return f"{device} memory ran out. {_FREE_MEMORY}"
    return None


def machine_failure(error: BaseException) -> str | None:
    """Return one line with the cause and a fix if `error` is a lack of disk space, permission or memory.

    Libraries wrap such errors in their own, so the whole chain of causes is checked. Code that skips bad data
    should call this first, and re-raise the error unless the result is None.
    """
    seen = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        line = _describe_failure(link)
        if line:
            return line
        link = link.__cause__ or link.__context__
    return None


def explanation(error: BaseException) -> str | None:
    """Return the line to show the user, or None if `error` is a bug and needs its traceback."""
    if isinstance(error, AsrkitError):
        return str(error)
    line = machine_failure(error)
    if line is None and isinstance(error, OSError) and error.strerror:
        return _with_file_name(error)
    return line


@contextmanager
def reported_errors() -> Iterator[None]:
    """End the program with one line, not a traceback, on bad input, a failure of the machine or Ctrl-C."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        line = explanation(error)
        if line is None:
            raise
        sys.exit(f"error: {line}")
