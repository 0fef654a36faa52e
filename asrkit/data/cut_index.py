"""Random access to the utterances of a set, at a cost of 24 bytes of memory for each.

An index file holds the lines of a cut manifest, uncompressed, then a table with one row for each utterance, then
the table's offset and the file's size. The cuts' rows come first, and then those of the speed copies, which point
to their original's line.
"""

from __future__ import annotations

import bisect
import itertools
import json
import logging
import os
import struct
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from asrkit.core.cache import cached
from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.data.utterances import CutReader, Utterance, frames_by_speed, read_manifest_lines

_INDEX_FORMAT = 2
_ROW = struct.Struct("<qiid")
_ROW_TYPE = np.dtype([("start", "<i8"), ("length", "<i4"), ("frames", "<i4"), ("speed", "<f8")])
_FOOTER = struct.Struct("<qq")
_log = logging.getLogger(__name__)


def _write_index(cuts_path: Path, stream: IO[bytes]) -> None:
    rows_by_speed: dict[float, bytearray] = defaultdict(bytearray)
    start = 0
    for number, (line, cut) in enumerate(read_manifest_lines(cuts_path), 1):
        try:
            (_,) = cut["supervisions"]
            frames = frames_by_speed(cut)
        except (KeyError, TypeError, ValueError):
            raise AsrkitError(
                f"{cuts_path}: entry {number} is not a cut with one supervision. "
                "Delete the file and run prepare.sh again."
            ) from None
        length = stream.write(line.encode() + b"\n")
        for speed in frames:
            rows_by_speed[speed] += _ROW.pack(start, length, frames[speed], speed)
        start += length
    table = b"".join(rows_by_speed.values())
    stream.write(table)
    stream.write(_FOOTER.pack(start, start + len(table) + _FOOTER.size))
    stream.flush()


def _read_footer(stream: IO[bytes]) -> tuple[int, int]:
    stream.seek(-_FOOTER.size, os.SEEK_END)
    return _FOOTER.unpack(stream.read())


def _is_whole(path: Path) -> bool:
    size = path.stat().st_size
    with path.open("rb") as stream:
        return size >= _FOOTER.size and _read_footer(stream)[1] == size


def _open_index(cuts_path: Path, version: str, cache_folder: Path | None) -> IO[bytes]:
    """Return the cached index. Without a `cache_folder`, build it in a temporary file."""
    if cache_folder is None:
        stream = tempfile.TemporaryFile()  # noqa: SIM115
        _write_index(cuts_path, stream)
        return stream

    def build(path: Path) -> None:
        _log.info(f"  indexing {cuts_path}, once, so that training starts quickly")
        with path.open("wb") as stream:
            _write_index(cuts_path, stream)

    path = cache_folder / cuts_path.name.replace(".jsonl.gz", ".index")
    return cached(path, {"cuts": version}, build, keep_older=False, is_whole=_is_whole).open("rb")


class CutIndex:
    """One set's cuts. Forked processes can read it at the same time, and it stays readable if it is replaced."""

    def __init__(self, cuts_path: Path, cache_folder: Path | None) -> None:
        self.version = fingerprint(index_format=_INDEX_FORMAT, cuts=cuts_path)
        stream = _open_index(cuts_path, self.version, cache_folder)
        weakref.finalize(self, stream.close)
        self._descriptor = stream.fileno()
        table_start, size = _read_footer(stream)
        self._table = os.pread(self._descriptor, size - _FOOTER.size - table_start, table_start)
        self.rows = np.frombuffer(self._table, _ROW_TYPE)

    @property
    def has_speed_copies(self) -> bool:
        """Whether the set has speed copies that are derived when they are read."""
        return bool((self.rows["speed"] != 1).any())

    def read(self, position: int) -> tuple[dict[str, Any], float, int]:
        """Return an utterance's cut, its speed and its frames."""
        start, length, frames, speed = _ROW.unpack_from(self._table, position * _ROW.size)
        return json.loads(os.pread(self._descriptor, length, start).decode()), speed, frames


class IndexedUtterances(Sequence[Utterance]):
    """The utterances of some sets, one set after the other. Each is read from disk when it is asked for."""

    def __init__(self, sets: Sequence[tuple[CutIndex, CutReader]], cache_folder: Path | None) -> None:
        self._sets = sets
        self._starts = [0, *itertools.accumulate(len(index.rows) for index, _ in sets)]
        self.cache_folder = cache_folder
        """Where to cache what is computed from the utterances, or None if they are too few to need it."""
        self.names = [reader.folder.name for _, reader in sets]
        self.version = fingerprint([index.version for index, _ in sets])
        """A fingerprint of the cut manifests."""

    def _column(self, name: str) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int64), *(index.rows[name] for index, _ in self._sets)])

    @property
    def frames(self) -> np.ndarray:
        """[utterances]"""
        return self._column("frames")

    @property
    def speeds(self) -> np.ndarray:
        """[utterances]: 1, except for derived speed copies."""
        return self._column("speed")

    @property
    def set_numbers(self) -> np.ndarray:
        """[utterances]: the index of each utterance's set in `names`."""
        return np.repeat(np.arange(len(self._sets), dtype=np.int16), np.diff(self._starts))

    @property
    def cut_numbers(self) -> np.ndarray:
        """[utterances]: the index of each utterance's cut, over all sets. A speed copy has its original's."""
        numbers = [np.empty(0, np.int64)]
        earlier_cuts = 0
        for index, _ in self._sets:
            cut_starts = index.rows["start"][index.rows["speed"] == 1]
            numbers.append(earlier_cuts + np.searchsorted(cut_starts, index.rows["start"]))
            earlier_cuts += len(cut_starts)
        return np.concatenate(numbers)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, wanted: Any) -> Any:
        position = range(len(self))[wanted]
        if isinstance(position, range):
            return [self[each] for each in position]
        number = bisect.bisect_right(self._starts, position) - 1
        index, reader = self._sets[number]
        return reader.utterance(*index.read(position - self._starts[number]))
