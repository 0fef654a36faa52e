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
from asrkit.data.importers.lines import raise_if_machine_failure
from asrkit.data.importers.tables.names import role_of
from asrkit.data.importers.tables.table import EmbeddedAudio, Row, Table, flattened

PARQUET_ENDINGS = (".parquet", ".pq", ".arrow", ".feather")
_BATCH_ROWS = 32
"""Few, since each may hold its audio."""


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
    """Return no bytes if these are not the samples of one channel, which is then reported as empty audio."""
    stream = io.BytesIO()
    try:
        array = np.asarray(samples).squeeze()
        if np.issubdtype(array.dtype, np.integer):
            array = array / 2**15
        soundfile.write(stream, array, sampling_rate, "FLOAT", format="WAV")
    except (TypeError, ValueError, IndexError, soundfile.SoundFileError):
        return b""
    return stream.getvalue()


def _with_audio(column: str, value: Any, position: int, default_name: str) -> Any:
    """Return a cell as `EmbeddedAudio` if it holds audio: bare, as {bytes, path}, or as {array, sampling_rate}."""
    if isinstance(value, bytes) and role_of(column) == "audio":
        return EmbeddedAudio(position, default_name, value)
    if isinstance(value, dict):
        name = str(value.get("path") or default_name)
        if isinstance(value.get("bytes"), bytes):
            return EmbeddedAudio(position, name, value["bytes"])
        if value.get("array") is not None and value.get("sampling_rate"):
            content = _wav_bytes(value["array"], value["sampling_rate"])
            return EmbeddedAudio(position, f"{Path(name).stem}.wav", content)
    return value


def _rows(path: Path) -> Iterator[Row]:
    for position, record in enumerate(_records(path)):
        default_name = f"{path.stem.replace('.', '-')}-{position}"
        values = {key: _with_audio(key, value, position, default_name) for key, value in record.items()}
        yield Row(f"{path}, row {position + 1}", flattened(values))


def open_parquet(path: Path) -> Table:
    first = next(_rows(path), None)
    form = "Parquet" if path.suffix.lower() in (".parquet", ".pq") else "Arrow"
    return Table(path, form, list(first.values) if first else [], functools.partial(_rows, path))
