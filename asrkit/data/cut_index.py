"""Reading any utterance of a set by its position, at a cost of 24 bytes of memory for each.

An index holds the lines of a manifest of cuts, uncompressed, then a table with a row for each utterance, then
the number of rows. The cuts come first, and then the copies at each speed, which share their original's line.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import json
import struct
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.data.cache import Cache
from asrkit.data.utterances import CutReader, Utterance, frames_by_speed, read_manifest_lines

_INDEX_FORMAT = 1
_ROW = struct.Struct("<qiid")
_ROW_TYPE = np.dtype([("start", "<i8"), ("length", "<i4"), ("frames", "<i4"), ("speed", "<f8")])
_COUNT = struct.Struct("<q")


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
    stream.write(_COUNT.pack(len(table) // _ROW.size))


class CutIndex:
    """One set's cuts. The index is made if `cache` has none for the manifest as it now is."""

    def __init__(self, cuts_path: Path, cache: Cache) -> None:
        self.version = fingerprint(_INDEX_FORMAT, cuts_path)
        name = cuts_path.name.removesuffix(".jsonl.gz") + ".index"
        self._file = cache.open(name, self.version, functools.partial(_write_index, cuts_path))
        table_end = self._file.size - _COUNT.size
        (count,) = _COUNT.unpack(self._file.read(table_end, self._file.size))
        self._table = self._file.read(table_end - count * _ROW.size, table_end)
        self.rows = np.frombuffer(self._table, _ROW_TYPE)

    @property
    def has_speed_copies(self) -> bool:
        """Whether some utterances are not stored, but made from their originals."""
        return bool((self.rows["speed"] != 1).any())

    def read(self, position: int) -> tuple[dict[str, Any], float, int]:
        """Return an utterance's cut, its speed and its frames."""
        start, length, frames, speed = _ROW.unpack_from(self._table, position * _ROW.size)
        return json.loads(self._file.read(start, start + length).decode()), speed, frames


class IndexedUtterances(Sequence[Utterance]):
    """The utterances of some sets, one set after the other. Each is read from disk when it is asked for."""

    def __init__(self, sets: Sequence[tuple[CutIndex, CutReader]], cache: Cache) -> None:
        self._sets = sets
        self._starts = [0, *itertools.accumulate(len(index.rows) for index, _ in sets)]
        self.cache = cache
        """Where to keep what takes long to compute from them."""
        self.names = [reader.folder.name for _, reader in sets]
        self.version = fingerprint([index.version for index, _ in sets])
        """It changes whenever a manifest does."""

    def _column(self, name: str) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int64), *(index.rows[name] for index, _ in self._sets)])

    @property
    def frames(self) -> np.ndarray:
        """[utterances]"""
        return self._column("frames")

    @property
    def speeds(self) -> np.ndarray:
        """[utterances]: 1, except for the copies that are made from their originals."""
        return self._column("speed")

    @property
    def set_numbers(self) -> np.ndarray:
        """[utterances]: the place of each one's set in `names`."""
        return np.repeat(np.arange(len(self._sets), dtype=np.int16), np.diff(self._starts))

    @property
    def cut_numbers(self) -> np.ndarray:
        """[utterances]: which cut each is or is a copy of, counting through all the sets."""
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
