"""Writes that leave either the old file or the whole new one, however the process ends."""

from __future__ import annotations

import gzip
import io
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes `path` if the block succeeds.

    The name keeps the suffixes of `path`, since some writers choose their format by them. It is the
    same on every call, so that what a killed process left is cleared by the next attempt.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial.{path.name}")
    _remove(partial)
    try:
        yield partial
        if partial.is_dir():
            _remove(path)
        else:
            with partial.open("rb+") as stream:
                os.fsync(stream.fileno())
        os.replace(partial, path)
    finally:
        _remove(partial)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8", newline="\n") as stream:
        stream.writelines(f"{line}\n" for line in lines)


def write_json(path: Path, value: object) -> None:
    write_lines(path, [json.dumps(value, indent=2, ensure_ascii=False)])


def write_json_lines(path: Path, values: Iterable[object]) -> None:
    """Write them gzipped, and without a date, so that equal values give an equal file."""
    with (
        atomic_path(path) as partial,
        io.TextIOWrapper(gzip.GzipFile(partial, "wb", 6, mtime=0), "utf-8") as stream,
    ):
        stream.writelines(json.dumps(value, ensure_ascii=False) + "\n" for value in values)
