"""Parquet and Arrow files, read by pyarrow. Hugging Face's datasets keep their audio inside them.

Training must read one utterance without its whole row group, and pyarrow does not say where a value is stored. So
the page headers are parsed here, and each value is searched for in its page. A page often holds a whole row group,
but Snappy, the usual codec, restarts every 64 KiB, so a value needs only its own blocks.
"""

from __future__ import annotations

import bisect
import functools
import io
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import soundfile

from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import checksum
from asrkit.corpus.importers.clips import COPY_ENDING, COPY_FOLDER, Audio, Clip
from asrkit.corpus.importers.columns import EmbeddedAudio, Table, TableRow, role_of
from asrkit.corpus.importers.context import ImportContext
from asrkit.corpus.importers.files import member_name, raise_if_machine_failure
from asrkit.corpus.importers.table_files import flatten_audio
from asrkit.corpus.importers.tables import read_table
from asrkit.data.audio.shards import Block, read_member, varint

_BATCH_ROWS = 32
"""Few, since each row may hold its audio."""
_CODECS = {"UNCOMPRESSED": "", "LZ4": "lz4_raw"}
"""pyarrow's name for a codec, where it is not Parquet's in lower case."""
_SNAPPY_BLOCK = 2**16
_MOST_SPARE_BYTES = 2**22
"""Extra bytes that reading one value may decompress. They take a few milliseconds."""
# The numbers of the fields of parquet.thrift's PageHeader, DataPageHeader and DataPageHeaderV2.
_DECOMPRESSED_SIZE, _SIZE, _DATA_V1, _DATA_V2 = 2, 3, 5, 8
_V1_ENCODING = 2
_V2_ENCODING, _V2_DEFINITION_BYTES, _V2_REPETITION_BYTES, _V2_IS_COMPRESSED = 4, 5, 6, 7
_DICTIONARY_INDICES = (2, 8)
"""The encodings of a page whose values lie in the dictionary's page."""


class _ValuePlace(NamedTuple):
    """The arguments of `read_member`."""

    offset: int
    size: int
    block: str = ""


def _read_varint(stream: IO[bytes]) -> int:
    (byte,) = stream.read(1)
    return byte if byte < 128 else byte - 128 + (_read_varint(stream) << 7)


def _read_struct(stream: IO[bytes]) -> dict[int, Any]:
    """Return a struct's fields by number. Of Thrift's compact protocol, only a page header's types are known."""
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


def _snappy_restarts(data: np.ndarray) -> np.ndarray:
    """Return [points, 2]: (input, output) offsets of valid Snappy data at which decompression can start."""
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


@functools.cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    from asrkit.core.kernels import kernel  # numba takes 80 MB, and no other format needs it

    return kernel(function)


class _Page:
    """The values of one page, decompressed."""

    def __init__(self, path: Path, block: Block) -> None:
        self._block = block
        self._searched = 0
        self.content = block.read(path) if block.codec else read_member(path, block.offset, block.size)
        self._restarts = [[0, 0], [block.size, block.decompressed_size]]
        if block.codec == "snappy":
            data = np.frombuffer(read_member(path, block.offset, block.size), np.uint8)
            self._restarts = _compile(_snappy_restarts)(data).tolist()

    def find(self, value: bytes) -> int:
        """Return the offset in `content` of a value that follows those found so far, or -1."""
        start = self.content.find(value, self._searched)
        if start >= 0:
            self._searched = start + len(value)
        return start

    def place(self, start: int, size: int) -> _ValuePlace | None:
        """Return how to read a part of `content`, or None if too much else has to be decompressed for it."""
        codec, offset, _, _ = self._block
        if not codec:
            return _ValuePlace(offset + start, size)
        outputs = [output for _, output in self._restarts]
        first, first_output = self._restarts[bisect.bisect_right(outputs, start) - 1]
        last, last_output = self._restarts[bisect.bisect_left(outputs, start + size)]
        if last_output - first_output - size > _MOST_SPARE_BYTES:
            return None
        block = Block(codec, offset + first, last - first, last_output - first_output)
        return _ValuePlace(start - first_output, size, str(block))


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


class _ValueFinder:
    """Finds the values of one column in one row group. Ask for them in row order."""

    def __init__(self, path: Path, chunk: Any) -> None:
        self._later_pages = (_Page(path, block) for block in _value_blocks(path, chunk))
        self._pages: list[_Page] = []
        """The page of the last value, and perhaps the next."""

    def place(self, value: bytes) -> _ValuePlace | None:
        """Return where the value is stored, or None if it is encoded or cannot be read cheaply."""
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


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(4) == b"PAR1"


def _batches(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    with path.open("rb") as stream:
        magic = stream.read(6)
        stream.seek(0)
        if magic == b"ARROW1":
            file = pyarrow.ipc.open_file(stream)
            yield from map(file.get_batch, range(file.num_record_batches))
        elif path.suffix.lower() == ".arrow":
            yield from pyarrow.ipc.open_stream(stream)
        else:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            yield from file.iter_batches(_BATCH_ROWS, use_threads=False)


def _records(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow

    try:
        for batch in _batches(path):
            for first in range(0, len(batch), _BATCH_ROWS):
                yield from batch.slice(first, _BATCH_ROWS).to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise_if_machine_failure(error)
        raise AsrkitError(
            f"{path}: the file is cut short or damaged, or is only Git LFS's pointer to it ({error}). "
            "Download it again."
        ) from None


def _wav_bytes(samples: list[float], sampling_rate: int) -> bytes:
    """Return a WAV file, or b"" if these are not samples. The row is then reported as missing its audio."""
    stream = io.BytesIO()
    try:
        array = np.asarray(samples).squeeze()
        if np.issubdtype(array.dtype, np.integer):
            array = array / 2**15
        soundfile.write(stream, array, sampling_rate, "FLOAT", format="WAV")
    except (TypeError, ValueError, IndexError, soundfile.SoundFileError):
        return b""
    return stream.getvalue()


class _AudioCells:
    """Locates the audio in a file's cells. Audio that cannot be read in place is appended to one copy."""

    def __init__(self, path: Path, work: Path) -> None:
        self._path = path
        status = path.stat()
        # Stored manifests name the copy, so this digest must not change.
        version = checksum(
            [f"{json.dumps(os.path.abspath(path))}{status.st_size}{status.st_mtime_ns}".encode()]
        )
        self._copy = Path(os.path.abspath(work), COPY_FOLDER, version + COPY_ENDING)
        self._copied_bytes = 0
        self._row = 0
        self._group = -1
        self._group_end = 0
        self._finders: dict[str, _ValueFinder] = {}

    @functools.cached_property
    def _metadata(self) -> Any:
        import pyarrow.parquet

        if not _is_parquet(self._path):
            return None
        with self._path.open("rb") as stream:
            return pyarrow.parquet.read_metadata(stream)

    def _place(self, leaf: str, content: bytes) -> _ValuePlace | None:
        if self._metadata is None:
            return None
        while self._row >= self._group_end:
            self._group += 1
            group = self._metadata.row_group(self._group)
            self._group_end += group.num_rows
            chunks = map(group.column, range(group.num_columns))
            self._finders = {chunk.path_in_schema: _ValueFinder(self._path, chunk) for chunk in chunks}
        return self._finders[leaf].place(content)

    def _append_to_copy(self, content: bytes) -> Audio:
        """Return the audio's place in the copy. Bytes that an earlier pass has written are not written again."""
        audio = Audio(str(self._copy), self._copied_bytes, len(content))
        self._copied_bytes += len(content)
        self._copy.parent.mkdir(parents=True, exist_ok=True)
        with self._copy.open("ab") as stream:
            stream.write(content[stream.tell() - audio.offset :])
        return audio

    def _locate(self, name: str, content: bytes, leaf: str = "") -> EmbeddedAudio:
        """`leaf` is the schema path of the column that stores `content` unchanged, or "" if none does."""
        if not content:
            return EmbeddedAudio(name, Audio(f"{self._path}/{member_name(name)}"))
        place = self._place(leaf, content) if leaf else None
        audio = (
            Audio(str(self._path.absolute()), **place._asdict()) if place else self._append_to_copy(content)
        )
        return EmbeddedAudio(name, audio._replace(member=member_name(name)))

    def convert(self, row: int, column: str, value: Any) -> Any:
        """Return `EmbeddedAudio` if the cell holds audio: bare, as {bytes, path}, or as {array, sampling_rate}."""
        self._row = row
        name = f"{self._path.stem.replace('.', '-')}-{row}"
        if isinstance(value, bytes) and role_of(column) == "audio":
            return self._locate(name, value, column)
        if isinstance(value, dict):
            name = str(value.get("path") or name)
            if isinstance(value.get("bytes"), bytes):
                return self._locate(name, value["bytes"], f"{column}.bytes")
            if value.get("array") is not None and value.get("sampling_rate"):
                content = _wav_bytes(value["array"], value["sampling_rate"])
                return self._locate(f"{Path(name).stem}.wav", content)
        return value


def read_parquet(path: Path, context: ImportContext) -> Iterator[Clip]:
    def rows() -> Iterator[TableRow]:
        cells = _AudioCells(path, context.work)
        for row, record in enumerate(_records(path)):
            values = {column: cells.convert(row, column, value) for column, value in record.items()}
            yield TableRow(f"{path}, row {row + 1}", flatten_audio(values))

    return read_table(Table(path, "Parquet" if _is_parquet(path) else "Arrow", rows), context)
