"""Checking the free disk space before a long download or extraction."""

from __future__ import annotations

import os
import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.core.progress import readable_size


class Need(NamedTuple):
    folder: Path
    """The folder need not exist yet."""
    size: int
    """Bytes that are still to be written."""
    purpose: str


def bytes_in(path: Path) -> int:
    """Return the size of a file, or of all the files under a folder; 0 if there is neither."""
    if path.is_file():
        return path.stat().st_size
    total = 0
    for folder, _, names in os.walk(path):
        total += sum(os.lstat(os.path.join(folder, name)).st_size for name in names)
    return total


def _nearest_existing(folder: Path) -> Path:
    folder = folder.absolute()
    return next(path for path in (folder, *folder.parents) if path.exists())


def require_space(needs: Iterable[Need], way_out: str) -> None:
    """Raise unless each disk has room for the sum of the needs on it. `way_out` is advice for the message."""
    by_disk: dict[int, list[Need]] = defaultdict(list)
    for need in needs:
        if need.size > 0:
            by_disk[_nearest_existing(need.folder).stat().st_dev].append(need)
    for sharing in by_disk.values():
        usage = shutil.disk_usage(_nearest_existing(sharing[0].folder))
        # Some network file systems report no size at all.
        if not usage.total or sum(need.size for need in sharing) <= usage.free:
            continue
        wanted = ", ".join(f"{readable_size(need.size)} for {need.purpose}" for need in sharing)
        raise AsrkitError(
            f"{sharing[0].folder}: no space left on its disk, which has {readable_size(usage.free)} free. "
            f"It takes {wanted}. Make room, {way_out}, or try anyway with --check-disk false."
        )
