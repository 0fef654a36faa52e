"""Output paths: deciding whether one may be written, so that no file of the user's is lost, and naming them.

A file that the user names, as with `--output`, is replaced unless it is an input:

    check_output_file(args.html, "--html", inputs=[args.ref, args.hyp])

In a folder, asrkit replaces only what it wrote itself and nobody has changed. The hidden file `.asrkit-files` there
records the digest of each such file. Check all paths before the work, and write each within `writing`:

    output = OutputFolder(args.output_dir, "--output-dir", inputs)
    output.check(*paths)
    for path in paths:
        lines = slow_work(path)
        with output.writing(path):
            write_lines(path, lines)
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from asrkit.core.atomic import LONGEST_NAME, PARTIAL
from asrkit.core.errors import AsrkitError, some
from asrkit.core.fingerprint import checksum
from asrkit.core.locking import LOCK

RECORD = ".asrkit-files"
"""JSON lines of a relative path and its digest. If a path has several lines, the last one counts."""
_BEING_WRITTEN = "being written"
"""Recorded in place of a digest during a write. It remains after a kill, so the next run may replace the file."""
_log = logging.getLogger(__name__)


def _file_ids(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """Return the device and inode of each path that exists. They identify a file through any link."""
    return {(status.st_dev, status.st_ino) for status in map(os.stat, filter(os.path.exists, paths))}


def _files_at(path: Path) -> Iterator[Path]:
    """Yield `path` if it is a file or a broken link. If it is a folder, yield all files and links within it."""
    if not path.is_dir():
        if os.path.lexists(path):
            yield path
        return
    for entry in sorted(path.iterdir()):
        if entry.name not in (RECORD, LOCK) and not entry.name.startswith((PARTIAL, f"{LOCK}.")):
            yield from [entry] if entry.is_symlink() else _files_at(entry)


def check_output_file(path: Path, flag: str, inputs: Iterable[Path] = ()) -> None:
    """Raise unless the file that the user has named with `flag` may be written."""
    if path.is_dir():
        raise AsrkitError(f"{flag} {path} is a folder. Give the name of a file.")
    if path.exists() and not path.is_file():
        raise AsrkitError(f"{flag} {path} is a device or a pipe. Give the name of a file.")
    if path.exists() and _file_ids([path]) <= _file_ids(inputs):
        raise AsrkitError(f"{flag} {path} is an input, which would be lost. Give another file.")


class OutputFolder:
    """A folder that a command writes into. The paths given to its methods are `folder / NAME`, or `folder` itself.

    A path that is a folder stands for every file within it: give one only if it is replaced or deleted whole.

    Args:
        flag: the flag that chooses another folder, for messages, such as "--output-dir".
        inputs: files that the command reads. They are never replaced, whoever wrote them.
        by_earlier_release: whether a file that is not in the record is from a release that kept none.
    """

    def __init__(
        self,
        folder: Path,
        flag: str = "folder",
        inputs: Iterable[Path] = (),
        by_earlier_release: Callable[[Path], bool] = lambda path: False,
    ) -> None:
        if folder.exists() and not folder.is_dir():
            raise AsrkitError(f"{folder} is a file, not a folder. Give another {flag}.")
        self.folder = folder
        self._flag = flag
        self._inputs = _file_ids(inputs)
        self._by_earlier_release = by_earlier_release
        self._digests: dict[str, str | None] = {}
        with suppress(FileNotFoundError), (folder / RECORD).open("rb") as stream:
            for line in stream:
                with suppress(ValueError, TypeError):  # a line that a kill left incomplete
                    name, digest = json.loads(line)
                    self._digests[name] = digest

    def objection(self, file: Path) -> str | None:
        """Return why an existing file must be kept, or None if it may be replaced."""
        name = file.relative_to(self.folder)
        if _file_ids([file]) & self._inputs:
            return "is an input"
        if any(self._digests.get(str(each)) == _BEING_WRITTEN for each in (name, *name.parents)):
            return None
        digest = self._digests.get(str(name))
        if digest is None:
            return None if self._by_earlier_release(file) else "is not recorded as written by asrkit"
        is_unchanged = file.is_file() and checksum(file) == digest
        return None if is_unchanged else "was changed after asrkit wrote it"

    def owns(self, path: Path) -> bool:
        """Return whether every file at `path` may be replaced."""
        return not any(map(self.objection, _files_at(path)))

    def check(self, *paths: Path) -> None:
        """Raise if replacing `paths` would lose a file of the user's."""
        kept = {file: why for path in paths for file in _files_at(path) if (why := self.objection(file))}
        if kept:
            first, *others = kept
            also = f" So would {some(others)}." if others else ""
            raise AsrkitError(
                f"{first} {kept[first]}, and would be lost.{also} "
                f"Give another {self._flag}, or move {'them' if others else 'it'} away."
            )

    @contextmanager
    def writing(self, *paths: Path) -> Iterator[None]:
        """Check `paths`, and after the block record their files as written by asrkit, even if the block fails."""
        self.check(*paths)
        self._append(dict.fromkeys(paths, _BEING_WRITTEN))
        try:
            yield
        finally:
            self.record(*paths)

    def record(self, *paths: Path) -> None:
        """Record the files at `paths` as written by asrkit. For a new folder, this can take the place of `writing`."""
        digests = {file: checksum(file) for path in paths for file in _files_at(path) if file.is_file()}
        self._append({**dict.fromkeys(paths), **digests})

    def _append(self, digests: dict[Path, str | None]) -> None:
        by_name = {str(path.relative_to(self.folder)): digest for path, digest in digests.items()}
        self._digests.update(by_name)
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / RECORD).open("a", encoding="ascii") as stream:
            stream.write("".join(f"\n{json.dumps(entry)}" for entry in by_name.items()))


def file_name_for(key: str, ending: str) -> str:
    """Return a file name for the utterance id `key` that no other id gets, and that is short enough.

    The id is percent-encoded. If that is too long, non-ASCII letters are left unencoded. If that is too long as
    well, the end of the id is replaced by a hash, with a warning.

    >>> file_name_for("a/é", ".txt")
    'a%2F%C3%A9.txt'
    """
    room = LONGEST_NAME - len(ending.encode())
    escaped = quote(key, safe="")
    if len(escaped) <= room:
        return escaped + ending
    readable = "".join(quote(letter, safe="") if letter.isascii() else letter for letter in key)
    if len(readable.encode()) <= room:
        return readable + ending
    digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    beginning = readable.encode()[: room - len(digest) - 1].decode(errors="ignore")
    name = f"{beginning}-{digest}{ending}"
    _log.warning(f"{key} is too long for a file's name, so its file is named {name}")
    return name
