"""Telling whether the inputs of something stored have changed."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np


def fingerprint(*inputs: Any) -> str:
    """Digest plain values, arrays, and files by their content, so that moving or touching one changes nothing.

    An iterator has the digest of the list of its items, which need not fit in memory.
    """
    digest = hashlib.sha256()
    for value in inputs:
        if isinstance(value, np.ndarray):
            digest.update(value.tobytes())
            continue
        if isinstance(value, Iterator):
            digest.update(b"[")
            for index, item in enumerate(value):
                digest.update(b", " * (index > 0) + json.dumps(item).encode())
            digest.update(b"]")
            continue
        if not isinstance(value, Path):
            digest.update(json.dumps(value).encode())
            continue
        with value.open("rb") as stream:
            while block := stream.read(2**20):
                digest.update(block)
    return digest.hexdigest()[:16]
