"""`.npz` files whose arrays are memory-mapped, so that only the parts in use take memory.

They are ordinary `.npz` files, but each array begins on a 64-byte boundary. `np.savez` does not align its arrays,
and `np.load` maps only `.npy` files, so the padding and the mapping are done here.
"""

from __future__ import annotations

import math
import mmap
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from asrkit.core.atomic import atomic_path

_ALIGNMENT = 64
_LOCAL_HEADER = struct.Struct("<26xHH")
"""A member's header, which ends with the lengths of its name and of its extra fields."""
_ZIP64_FIELD_BYTES = 20
_PADDING_FIELD = struct.Struct("<HH")
_PADDING_ID = 0xD935
"""The extra field that Android's zipalign pads with."""


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with atomic_path(path) as partial, partial.open("wb") as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            member = zipfile.ZipInfo(f"{name}.npy")
            header_bytes = (
                _LOCAL_HEADER.size + len(member.filename) + _PADDING_FIELD.size + _ZIP64_FIELD_BYTES
            )
            padding = -(stream.tell() + header_bytes) % _ALIGNMENT
            member.extra = _PADDING_FIELD.pack(_PADDING_ID, padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=True) as content:
                np.lib.format.write_array(content, np.asarray(array), allow_pickle=False)


def save_compressed(path: Path, arrays: Mapping[str, Any]) -> None:
    with atomic_path(path) as partial, partial.open("wb") as stream:
        np.savez_compressed(stream, **arrays)


def map_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return each array, read-only. A compressed or unaligned array is read into memory instead.

    A damaged file raises `zipfile.BadZipFile`, `ValueError` or `EOFError`.
    """
    arrays = {}
    with path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
        if archive.testzip():
            raise zipfile.BadZipFile("a checksum is wrong")
        whole = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        for member in archive.infolist():
            with archive.open(member) as content:
                np.lib.format.read_magic(content)
                shape, by_columns, dtype = np.lib.format.read_array_header_1_0(content)
                offset = content.tell()
                offset += member.header_offset + _LOCAL_HEADER.size
                offset += sum(_LOCAL_HEADER.unpack_from(whole, member.header_offset))
                if member.compress_type or by_columns or offset % dtype.alignment:
                    content.seek(0)
                    array = np.lib.format.read_array(content, allow_pickle=False)
                    array.flags.writeable = False
                else:
                    array = np.frombuffer(whole, dtype, math.prod(shape), offset).reshape(shape)
            arrays[member.filename.removesuffix(".npy")] = array
    return arrays


def release_pages(array: np.ndarray) -> None:
    """If `array` is mapped from a file, free that file's pages. They are read again when they are next used."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, memoryview) and isinstance(owner.obj, mmap.mmap):
        owner.obj.madvise(mmap.MADV_DONTNEED)
