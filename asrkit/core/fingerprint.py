"""Telling whether the inputs of something stored have changed."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

_BLOCK_BYTES = 2**20


def _as_bytes(value: Any) -> Iterator[bytes]:
    if isinstance(value, np.ndarray):
        yield value.tobytes()
    elif isinstance(value, Path):
        with value.open("rb") as stream:
            while block := stream.read(_BLOCK_BYTES):
                yield block
    elif isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            if index:
                yield b", "
            yield json.dumps(item).encode()
        yield b"]"
    else:
        yield json.dumps(value).encode()


def fingerprint(*inputs: Any) -> str:
    """Return a digest of plain values, arrays and files. A file counts by its content, not its name or date.

    An iterator has the digest of the list of its items, which need not fit in memory.

    The inputs are joined with nothing in between, so `(1, 23)` and `(12, 3)` are alike. Checkpoints and stamps
    hold these digests, so that cannot change. Anything new should use `named_fingerprint`.
    """
    digest = hashlib.sha256()
    for value in inputs:
        for block in _as_bytes(value):
            digest.update(block)
    return digest.hexdigest()[:16]


def _described(value: Any) -> list[Any]:
    """Return plain values that tell `value` from any other, of whatever kind."""
    if isinstance(value, np.ndarray):
        return ["array", value.dtype.str, value.shape, fingerprint(value)]
    if isinstance(value, Path) and value.is_dir():
        return ["folder", [[path.name, _described(path)] for path in sorted(value.iterdir())]]
    if isinstance(value, Path):
        return ["file", fingerprint(value)]
    return ["value", fingerprint(value)]


def named_fingerprint(**inputs: Any) -> str:
    """Return a digest in which no input can pass for another, or for part of one. Folders count by content too.

    >>> named_fingerprint(order=1, size=23) == named_fingerprint(order=12, size=3)
    False
    """
    return fingerprint({name: _described(inputs[name]) for name in sorted(inputs)})
