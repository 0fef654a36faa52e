"""Parquet and Arrow files, through pyarrow. Hugging Face's datasets keep their audio inside them."""

from __future__ import annotations

import functools
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from asrkit.core.errors import AsrkitError
from asrkit.corpus.importers.clips import Audio
from asrkit.corpus.importers.job import ImportJob, member_name
from asrkit.corpus.importers.lines import raise_if_machine_failure
from asrkit.corpus.importers.tables.names import role_of
from asrkit.corpus.importers.tables.parquet_pages import Place, ValueFinder
from asrkit.corpus.importers.tables.table import EmbeddedAudio, Row, Table, flattened

PARQUET_ENDINGS = (".parquet", ".pq", ".arrow", ".feather")
_BATCH_ROWS = 32
"""Few, since each may hold its audio."""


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
    """Return no bytes if these are not the samples of one channel, which is then reported as missing audio."""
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
    """Says where the audio of a file's cells lies. What cannot be read in place goes into one copy."""

    def __init__(self, path: Path, job: ImportJob) -> None:
        self._path = path
        self._copy = job.copy_path(path)
        self._copied_bytes = 0
        self._row = 0
        self._group = -1
        self._group_end = 0
        self._finders: dict[str, ValueFinder] = {}

    @functools.cached_property
    def _metadata(self) -> Any:
        import pyarrow.parquet

        if not _is_parquet(self._path):
            return None
        with self._path.open("rb") as stream:
            return pyarrow.parquet.read_metadata(stream)

    def _place(self, leaf: str, content: bytes) -> Place | None:
        if self._metadata is None:
            return None
        while self._row >= self._group_end:
            self._group += 1
            group = self._metadata.row_group(self._group)
            self._group_end += group.num_rows
            chunks = map(group.column, range(group.num_columns))
            self._finders = {chunk.path_in_schema: ValueFinder(self._path, chunk) for chunk in chunks}
        return self._finders[leaf].place(content)

    def _copied(self, content: bytes) -> Audio:
        """Return the audio's place in the copy, which is not touched if an earlier pass has written it."""
        audio = Audio(str(self._copy), self._copied_bytes, len(content))
        self._copied_bytes += len(content)
        self._copy.parent.mkdir(parents=True, exist_ok=True)
        with self._copy.open("ab") as stream:
            stream.write(content[stream.tell() - audio.offset :])
        return audio

    def _embedded(self, name: str, content: bytes, leaf: str = "") -> EmbeddedAudio:
        """`leaf` is the path in the schema of the column that holds `content` as it is, if one does."""
        if not content:
            return EmbeddedAudio(name, Audio(f"{self._path}/{member_name(name)}"))
        place = self._place(leaf, content) if leaf else None
        audio = Audio(str(self._path.absolute()), **place._asdict()) if place else self._copied(content)
        return EmbeddedAudio(name, audio._replace(member=member_name(name)))

    def cell(self, row: int, column: str, value: Any) -> Any:
        """Return `EmbeddedAudio` if the cell holds audio: bare, as {bytes, path}, or as {array, sampling_rate}."""
        self._row = row
        name = f"{self._path.stem.replace('.', '-')}-{row}"
        if isinstance(value, bytes) and role_of(column) == "audio":
            return self._embedded(name, value, column)
        if isinstance(value, dict):
            name = str(value.get("path") or name)
            if isinstance(value.get("bytes"), bytes):
                return self._embedded(name, value["bytes"], f"{column}.bytes")
            if value.get("array") is not None and value.get("sampling_rate"):
                content = _wav_bytes(value["array"], value["sampling_rate"])
                return self._embedded(f"{Path(name).stem}.wav", content)
        return value


def _rows(path: Path, job: ImportJob) -> Iterator[Row]:
    cells = _AudioCells(path, job)
    for row, record in enumerate(_records(path)):
        values = {column: cells.cell(row, column, value) for column, value in record.items()}
        yield Row(f"{path}, row {row + 1}", flattened(values))


def open_parquet(path: Path, job: ImportJob) -> Table:
    rows = functools.partial(_rows, path, job)
    first = next(rows(), None)
    return Table(path, "Parquet" if _is_parquet(path) else "Arrow", list(first.values) if first else [], rows)
