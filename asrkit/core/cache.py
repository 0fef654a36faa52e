"""The cache for what is slow to compute: indexes, rescoring LMs, graphs and tuned scales.

A cached file has the fingerprint of its inputs in its name and is written atomically. So a file that exists is
complete and up to date, and any cached file may be deleted.
"""

from __future__ import annotations

import functools
import glob
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from asrkit.core.atomic import atomic_path
from asrkit.core.fingerprint import fingerprint
from asrkit.core.locking import locked_file

_log = logging.getLogger(__name__)


def user_cache_folder() -> Path:
    """Return the cache folder for results that belong to no data or experiment folder."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "asrkit")


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="asrkit-")


def cached(
    path: Path,
    inputs: Mapping[str, Any],
    build: Callable[[Path], object],
    keep_older: bool = True,
    is_whole: Callable[[Path], bool] = lambda path: True,
) -> Path:
    """Return the file or folder that `build` writes from `inputs`, and call `build` only if it does not exist.

    For the `path` cache/LG.npz, the result is cache/LG-FINGERPRINT.npz. `build` gets a temporary path to write to.
    Of several processes, one builds and the others wait. If the folder of `path` is read-only, the result goes to
    the user's cache folder, or failing that to a temporary one. With `keep_older=False`, a new file replaces those
    that were built for `path` from other inputs. A file that fails `is_whole`, such as an interrupted copy, is built
    again.
    """
    name = f"{path.stem}-{fingerprint(**inputs)}{path.suffix}"
    folders = list(dict.fromkeys([path.parent, user_cache_folder()]))
    for folder in folders:
        if os.path.exists(folder / name) and is_whole(folder / name):
            return folder / name
    with ExitStack() as stack:
        for folder in folders:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked_file(folder / f".{name}.lock", delete=True))
                break
            except OSError as error:
                _log.info(f"  cannot cache {name} in {folder}: {error.strerror}")
        else:
            folder = Path(_temporary_folder().name)
        result = folder / name
        if not (result.exists() and is_whole(result)):  # another process may have built it meanwhile
            with atomic_path(result) as partial:
                build(partial)
    if not keep_older and folder == path.parent:
        for older in _all_versions(path):
            if older != result:
                older.unlink(missing_ok=True)
    return result


def _all_versions(path: Path) -> Iterator[Path]:
    return path.parent.glob(f"{glob.escape(path.stem)}-{'[0-9a-f]' * 16}{path.suffix}")
