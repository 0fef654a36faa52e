"""Reading an audio file that lies within a shard: a tar file, or Parquet."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple


class Block(NamedTuple):
    """A compressed part of a shard that can be decompressed by itself. A manifest holds its `str`."""

    codec: str
    """pyarrow's name for the codec. Snappy data lacks its header, so that it can begin within a Parquet page."""
    offset: int
    size: int
    """In the shard, in bytes."""
    decompressed_size: int

    def __str__(self) -> str:
        return " ".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> Block:
        codec, *numbers = text.split()
        return cls(codec, *map(int, numbers))

    def read(self, path: str | Path) -> bytes:
        """Return the decompressed bytes. Raise ValueError if the shard does not hold them."""
        import pyarrow

        data = _read(path, self.offset, self.size)
        if self.codec == "snappy":
            data = varint(self.decompressed_size) + data
        try:
            return pyarrow.decompress(data, self.decompressed_size, self.codec, asbytes=True)
        except OSError as error:
            raise ValueError(str(error)) from None


def varint(number: int) -> bytes:
    r"""Return a number in groups of seven bits, the lowest first.

    >>> varint(300)
    b'\xac\x02'
    """
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def _read(path: str | Path, offset: int, size: int) -> bytes:
    # No file stays open, so forked workers share nothing, and thousands of shards need no descriptors.
    with open(path, "rb") as shard:
        return os.pread(shard.fileno(), size, offset)


def read_member(path: str | Path, offset: int, size: int, block: str = "") -> bytes:
    """Return `size` bytes at `offset`, of the shard itself or of what a `Block` of it decompresses to."""
    if block:
        return Block.parse(block).read(path)[offset : offset + size]
    return _read(path, offset, size)


def shard_of(source: str) -> str:
    """Return SHARD of `SHARD/MEMBER`, or `source` itself if none of its parents is a file."""
    return next((str(parent) for parent in Path(source).parents if parent.is_file()), source)
