"""Finding where a Parquet file stores each value of a binary column, so that one can be read without its row group.

pyarrow does not tell, so the pages' headers are read here, and each value is sought in its page. A page often
holds a whole row group. Snappy, the usual codec, starts afresh every 64 KiB, so a value needs only its own blocks.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from asrkit.core.compute.kernels import kernel
from asrkit.data.audio.shards import Block, read_member, varint

_CODECS = {"UNCOMPRESSED": "", "LZ4": "lz4_raw"}
"""Those that `pyarrow.decompress` does not know by their names in lower case."""
_SNAPPY_BLOCK = 2**16
_MOST_SPARE_BYTES = 2**22
"""What may be decompressed besides a value, to read it. It takes a few milliseconds."""
# The numbers of the fields of parquet.thrift's PageHeader, DataPageHeader and DataPageHeaderV2.
_DECOMPRESSED_SIZE, _SIZE, _DATA_V1, _DATA_V2 = 2, 3, 5, 8
_V1_ENCODING = 2
_V2_ENCODING, _V2_DEFINITION_BYTES, _V2_REPETITION_BYTES, _V2_IS_COMPRESSED = 4, 5, 6, 7
_DICTIONARY_INDICES = (2, 8)
"""The encodings of a page whose values lie in the dictionary's page."""


class Place(NamedTuple):
    """The arguments of `read_member`."""

    offset: int
    size: int
    block: str = ""


def _read_varint(stream: IO[bytes]) -> int:
    (byte,) = stream.read(1)
    return byte if byte < 128 else byte - 128 + (_read_varint(stream) << 7)


def _read_struct(stream: IO[bytes]) -> dict[int, Any]:
    """Return the fields by number of a struct in Thrift's compact protocol, of the types that a page's header has."""
    fields: dict[int, Any] = {}
    number = 0
    while (head := stream.read(1)) not in (b"", b"\0"):
        step, kind = divmod(head[0], 16)
        number = number + step if step else _read_varint(stream) // 2
        if kind in (1, 2):
            fields[number] = kind == 1
        elif kind in (4, 5, 6):
            fields[number] = _read_varint(stream) // 2  # zigzag, and only checksums are negative
        elif kind == 8:
            stream.seek(_read_varint(stream), 1)
        elif kind == 12:
            fields[number] = _read_struct(stream)
        else:
            raise ValueError(f"a page's header has a field of type {kind}")
    return fields


@kernel
def _snappy_restarts(data: np.ndarray) -> np.ndarray:
    """Return [points, 2]: the offsets in sound Snappy data, and in its output, that no later copy reaches across."""
    points = [(0, 0)]
    position = 0
    written = 0
    while position < len(data):
        kind = data[position] & 3
        length: Any = np.int64(data[position] >> 2) + 1
        extra_bytes = max(0, length - 60) if kind == 0 else 1 << (kind - 1)
        number: Any = 0
        for index in range(extra_bytes):
            number |= np.int64(data[position + 1 + index]) << (8 * index)
        position += 1 + extra_bytes
        if kind == 0:  # a literal
            length = number + 1 if extra_bytes else length
            position += length
        else:  # a copy from `number` bytes back
            if kind == 1:
                number += ((length - 1) >> 3) << 8
                length = ((length - 1) & 7) + 4
            while written - number < points[-1][1]:
                points.pop()
        written += length
        if written - points[-1][1] >= _SNAPPY_BLOCK or position == len(data):
            points.append((position, written))
    return np.array(points)


class _Page:
    """The values of one page, decompressed."""

    def __init__(self, path: Path, block: Block) -> None:
        self._block = block
        self._searched = 0
        self.content = block.read(path) if block.codec else read_member(path, block.offset, block.size)
        self._restarts = [[0, 0], [block.size, block.decompressed_size]]
        if block.codec == "snappy":
            data = np.frombuffer(read_member(path, block.offset, block.size), np.uint8)
            self._restarts = _snappy_restarts(data).tolist()

    def find(self, value: bytes) -> int:
        """Return the offset in `content` of a value that follows those found so far, or -1."""
        start = self.content.find(value, self._searched)
        if start >= 0:
            self._searched = start + len(value)
        return start

    def place(self, start: int, size: int) -> Place | None:
        """Return how to read a part of `content`, or None if too much else has to be decompressed for it."""
        codec, offset, _, _ = self._block
        if not codec:
            return Place(offset + start, size)
        outputs = [output for _, output in self._restarts]
        first, first_output = self._restarts[bisect.bisect_right(outputs, start) - 1]
        last, last_output = self._restarts[bisect.bisect_left(outputs, start + size)]
        if last_output - first_output - size > _MOST_SPARE_BYTES:
            return None
        block = Block(codec, offset + first, last - first, last_output - first_output)
        return Place(start - first_output, size, str(block))


def _value_blocks(path: Path, chunk: Any) -> Iterator[Block]:
    """Yield the compressed part of each page that holds values. `chunk` is pyarrow's ColumnChunkMetaData."""
    position = chunk.dictionary_page_offset or chunk.data_page_offset
    end = position + chunk.total_compressed_size
    while position < end:
        with path.open("rb") as stream:
            stream.seek(position)
            header = _read_struct(stream)
            start = stream.tell()
        position = start + header[_SIZE]
        v2 = header.get(_DATA_V2, {})
        if header.get(_DATA_V1, {}).get(_V1_ENCODING, v2.get(_V2_ENCODING)) in _DICTIONARY_INDICES:
            continue
        levels = v2.get(_V2_DEFINITION_BYTES, 0) + v2.get(_V2_REPETITION_BYTES, 0)
        size = header[_DECOMPRESSED_SIZE] - levels
        codec = _CODECS.get(chunk.compression, chunk.compression.lower())
        codec = codec if v2.get(_V2_IS_COMPRESSED, True) else ""
        start += levels + (len(varint(size)) if codec == "snappy" else 0)
        if size:
            yield Block(codec, start, position - start, size)


class ValueFinder:
    """Finds the values of one column in one row group. They must be asked for in their order."""

    def __init__(self, path: Path, chunk: Any) -> None:
        self._later_pages = (_Page(path, block) for block in _value_blocks(path, chunk))
        self._pages: list[_Page] = []
        """The page of the last value, and perhaps the next."""

    def place(self, value: bytes) -> Place | None:
        """Return None if the value is not stored as it is, or cannot be read cheaply."""
        for index in range(2):
            if index == len(self._pages):
                try:
                    self._pages.append(next(self._later_pages))
                except (StopIteration, ValueError):  # such as Hadoop's own framing of LZ4
                    return None
            page = self._pages[index]
            start = page.find(value)
            if start >= 0:
                del self._pages[:index]
                return page.place(start, len(value))
        return None
