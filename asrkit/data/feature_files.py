"""The files that store features, in formats that plain lhotse reads too.

A shard's features are in one file: a Kaldi archive of float32 matrices, or lhotse's lilcom archive. lhotse's
`numpy_files`, with one `.npy` file for each utterance, can be read but is not written.
"""

from __future__ import annotations

import os
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# lhotse's names for the formats.
_KALDI = "kaldiio"
_NPY_FILES = "numpy_files"

_MATRIX_HEADER = struct.Struct("<5sbibi")
"""Kaldi's header: the mark of a binary float matrix, then the rows and the columns, each after its size in bytes."""
_MATRIX_MARK = b"\0BFM "
_NPY_HEADER_BYTES = 128


class FeatureLocation(NamedTuple):
    """Where one matrix lies, in the terms of lhotse's `Features`. The path is relative to the shard."""

    storage_type: str
    storage_path: str
    storage_key: str


class KaldiArchive:
    """Stores float32 matrices exactly. Each is found by its path, which is `features.ark:OFFSET`."""

    def __init__(self, folder: Path) -> None:
        self._stream = (folder / "features.ark").open("wb")

    def add(self, name: str, values: np.ndarray) -> FeatureLocation:
        """Store [frames, size]."""
        key = re.sub(r"\s", "_", name)
        self._stream.write(f"{key} ".encode())
        offset = self._stream.tell()
        self._stream.write(_MATRIX_HEADER.pack(_MATRIX_MARK, 4, values.shape[0], 4, values.shape[1]))
        self._stream.write(np.ascontiguousarray(values, "<f4").data)
        return FeatureLocation(_KALDI, f"features.ark:{offset}", key)

    def close(self) -> None:
        self._stream.close()


class LilcomArchive:
    """Stores matrices rounded to multiples of 1/32, and compressed."""

    def __init__(self, folder: Path) -> None:
        from lhotse import LilcomChunkyWriter

        self._writer = LilcomChunkyWriter(folder / "features.lca")

    def add(self, name: str, values: np.ndarray) -> FeatureLocation:
        """Store [frames, size]."""
        return FeatureLocation(self._writer.name, "features.lca", self._writer.write(name, values))

    def close(self) -> None:
        self._writer.close()


def _read_kaldi_matrix(storage_path: str) -> np.ndarray:
    """Return the matrix at `PATH:OFFSET`. Kaldi's own readers would run a path that ends in | as a command."""
    path, _, offset = storage_path.rpartition(":")
    with open(path, "rb") as stream:
        stream.seek(int(offset))
        header = stream.read(_MATRIX_HEADER.size)
        if len(header) < _MATRIX_HEADER.size or not header.startswith(_MATRIX_MARK):
            raise ValueError("there is no matrix at this offset")
        _, _, rows, _, columns = _MATRIX_HEADER.unpack(header)
        if stream.tell() + 4 * rows * columns > os.fstat(stream.fileno()).st_size:
            raise EOFError
        values = np.empty((rows, columns), "<f4")
        stream.readinto(values.data)
    return values


def read_features(storage_type: str, storage_path: str, storage_key: str) -> np.ndarray:
    """Return [frames, size]. A damaged file raises ValueError or EOFError."""
    if storage_type == _KALDI:
        return _read_kaldi_matrix(storage_path)
    if storage_type == _NPY_FILES:
        return np.load(f"{storage_path}/{storage_key}", allow_pickle=False)
    from lhotse import LilcomChunkyReader

    return LilcomChunkyReader(storage_path).read(storage_key)


def least_file_size(features: dict[str, Any]) -> tuple[str, int]:
    """Return the file that a cut's `features` name, and the least size at which it holds them completely."""
    matrix_bytes = 4 * features["num_frames"] * features["num_features"]
    if features["storage_type"] == _KALDI:
        path, _, offset = features["storage_path"].rpartition(":")
        return path, int(offset) + _MATRIX_HEADER.size + matrix_bytes
    if features["storage_type"] == _NPY_FILES:
        return f"{features['storage_path']}/{features['storage_key']}", _NPY_HEADER_BYTES + matrix_bytes
    return features["storage_path"], sum(int(size) for size in features["storage_key"].split(","))


def path_after_move(features: dict[str, Any], folder: Path) -> str:
    """Return the `storage_path` of a cut's `features`, now that its set's folder is `folder`."""
    parts = features["storage_path"].split("/")
    within_folder = parts[-1:] if features["storage_type"] == _NPY_FILES else parts[-2:]
    return "/".join([str(folder), *within_folder])
