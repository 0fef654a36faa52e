"""Working through long arrays a chunk at a time, so that temporary arrays stay small."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

CHUNK_SIZE = 2**18
"""Elements. Enough to hide the cost of calling numpy, and few enough to take only megabytes."""


def chunks(first: int, last: int) -> Iterator[slice]:
    """Yield slices that cover the indices from `first` up to `last`."""
    for start in range(first, last, CHUNK_SIZE):
        yield slice(start, min(start + CHUNK_SIZE, last))


def weighted_chunks(sizes: np.ndarray, limit: int = 0) -> Iterator[slice]:
    """Yield slices that cover `sizes`. Each is one item, or sums to at most max(`limit`, `CHUNK_SIZE`).

    >>> list(weighted_chunks(np.array([1, CHUNK_SIZE, 1, 1])))
    [slice(0, 1, None), slice(1, 2, None), slice(2, 4, None)]
    """
    ends = np.cumsum(sizes, dtype=np.int64)
    start = 0
    while start < len(sizes):
        reach = ends[start] - sizes[start] + max(limit, CHUNK_SIZE)
        stop = max(start + 1, int(np.searchsorted(ends, reach, side="right")))
        yield slice(start, stop)
        start = stop


def expand_ranges(first: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for every element of some ranges, the index of its range and its own value.

    >>> expand_ranges(np.array([10, 0, 20]), np.array([2, 0, 1]))
    (array([0, 0, 2]), array([10, 11, 20]))
    """
    owner = np.repeat(np.arange(len(count)), count)
    offset = first - (np.cumsum(count) - count)
    return owner, offset[owner] + np.arange(len(owner))


class Column:
    """An array that can be extended. Unlike concatenating a list of arrays, it never holds its data twice."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = np.dtype(dtype)
        self._bytes = bytearray()

    def __len__(self) -> int:
        return len(self._bytes) // self._dtype.itemsize

    def extend(self, values: np.ndarray) -> None:
        self._bytes += np.ascontiguousarray(values, self._dtype).data

    def take(self) -> np.ndarray:
        """Return the values, and leave the column empty."""
        values = np.frombuffer(self._bytes, self._dtype)
        self._bytes = bytearray()
        return values
