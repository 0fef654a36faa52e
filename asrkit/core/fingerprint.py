"""Digests that tell whether the inputs of something stored have changed."""

from __future__ import annotations

import hashlib
import json
import site
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

_BLOCK_BYTES = 2**20


def checksum(content: Path | Iterable[bytes | np.ndarray]) -> str:
    """Return the first 16 digits of the SHA-256 of one file, or of blocks of bytes such as a model's weights."""
    if isinstance(content, Path):
        with content.open("rb") as stream:
            return checksum(iter(lambda: stream.read(_BLOCK_BYTES), b""))
    digest = hashlib.sha256()
    for block in content:
        digest.update(np.ascontiguousarray(block).data if isinstance(block, np.ndarray) else block)
    return digest.hexdigest()[:16]


def json_blocks(value: Any) -> Iterator[bytes]:
    """Yield `value` as JSON. An iterator gives the list of its items, which need not fit in memory."""
    if not isinstance(value, Iterator):
        yield json.dumps(value).encode()
        return
    yield b"["
    for index, item in enumerate(value):
        yield (b", " if index else b"") + json.dumps(item).encode()
    yield b"]"


def _describe(value: Any) -> list[Any]:
    """Return the kind of `value` and the checksum of its content."""
    if isinstance(value, np.ndarray):
        return ["array", value.dtype.str, value.shape, checksum([value])]
    if isinstance(value, Path) and value.is_dir():
        return ["folder", [[path.name, _describe(path)] for path in sorted(value.iterdir())]]
    if isinstance(value, Path):
        return ["file", checksum(value)]
    return ["value", checksum(json_blocks(value))]


def _encode(inputs: Iterable[Any]) -> Iterator[bytes]:
    """Yield bytes from which the inputs can be told apart. In JSON, only two numbers need a separator for that."""
    after_number = False
    for value in inputs:
        is_number = isinstance(value, int | float)
        if is_number and after_number:
            yield b","
        after_number = is_number
        if isinstance(value, np.ndarray | Path):
            yield b"@"  # no JSON value begins with this, so a list cannot pass for the description
            value = _describe(value)
        yield from json_blocks(value)


def fingerprint(*inputs: Any, **named: Any) -> str:
    """Return a digest of JSON values, iterators of them, arrays, files and folders.

    Files and folders count by their content, not by their name or date. The order of `named` does not count.
    Checkpoints and data folders store these digests, so the encoding cannot change without an upgrade.

    >>> fingerprint(1, 23) == fingerprint(12, 3)
    False
    """
    if named:
        inputs += ({name: _describe(named[name]) for name in sorted(named)},)
    return checksum(_encode(inputs))


def _is_bare_script(module: ModuleType) -> bool:
    """Return whether this is the running script, and it defines no function and no class."""
    return vars(module).get("__name__") == "__main__" and not any(
        getattr(value, "__module__", None) == "__main__" for value in vars(module).values()
    )


def code_checksum() -> str:
    """Return a digest of asrkit's source, and of the user's loaded modules: the script, plugins and their imports.

    A script that only calls asrkit, as most decode.py do, is left out. So it shares its caches with `asrkit export`.
    """
    package = Path(__file__).parents[1]
    not_users = (str(package), sys.prefix, sys.base_prefix, site.getusersitepackages())
    loaded = {
        vars(module).get("__file__")
        for module in list(sys.modules.values())
        if isinstance(module, ModuleType) and not _is_bare_script(module)
    }
    users = [
        Path(file) for file in loaded if file and not file.startswith(tuple(f"{each}/" for each in not_users))
    ]
    return fingerprint(*sorted(package.rglob("*.py")), *sorted(filter(Path.is_file, users)))
