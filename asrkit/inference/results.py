"""Where the results of `transcribe` and `align` go. One bad item does not stop the rest."""

from __future__ import annotations

import gzip
import hashlib
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from asrkit.core.atomic import atomic_path, write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.outputs import OutputFolder, check_output_file
from asrkit.decoding.timed.formats import FORMATS, ONE_RECORDING_A_FILE
from asrkit.decoding.timed.words import Transcription

_LONGEST_NAME = 180
"""Bytes. With an ending, and while it is being written, a name must stay within a file system's 255."""
_log = logging.getLogger(__name__)


class Results:
    """Writes one file a recording into `folder`, or else all of them into `path` or to standard output.

    Args:
        format: a key of `FORMATS`, or "lhotse".
        several: whether the inputs may be more than one recording.
        inputs: the files that must not be overwritten.
    """

    def __init__(
        self, format: str, path: Path | None, folder: Path | None, several: bool, inputs: Iterable[Path]
    ) -> None:
        if path and folder:
            raise AsrkitError("--output and --output-dir both say where to write. Keep one.")
        if several and format in ONE_RECORDING_A_FILE and not folder:
            raise AsrkitError(f"{format} holds one recording a file. Give --output-dir.")
        if format == "lhotse" and folder:
            raise AsrkitError(
                "lhotse's alignments go into one manifest. Give --output, such as aligned.jsonl.gz."
            )
        if path:
            check_output_file(path, "--output", inputs)
        self.format = format
        self.is_plain_output = format == "text" and not (path or folder)
        self._path = path
        self._folder = OutputFolder(folder, "--output-dir", inputs) if folder else None
        self._several = several
        self._stream: IO[str] = sys.stdout
        self._taken_names: set[str] = set()
        self._attempts = 0
        self._faults: dict[int, Exception] = {}
        """By the number of the attempt."""
        self._has_written = False

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Open the output for a block, and raise after it if any item had a fault.

        If nothing but faults came of the block, an earlier file stays.
        """
        with ExitStack() as stack:
            if self._path:
                partial = stack.enter_context(atomic_path(self._path))
                open_file = gzip.open if self._path.suffix == ".gz" else open
                self._stream = stack.enter_context(open_file(partial, "wt", encoding="utf-8"))
            yield
            if not self._has_written:
                self._raise_faults()
        self._raise_faults()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Note bad input in a block, and go on."""
        self._attempts += 1
        try:
            yield
        except (AsrkitError, PermissionError) as error:
            self.note_fault(error)

    def note_fault(self, error: Exception) -> None:
        """Count the present item as failed, though a part of it may still be written."""
        self._faults[self._attempts] = error
        if self._several:
            _log.error(f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error))

    def _raise_faults(self) -> None:
        if self._faults and self._several:
            raise AsrkitError(f"{len(self._faults)} of {self._attempts} failed, as listed above.")
        if self._faults:
            raise self._faults[self._attempts]

    def check_free(self, key: str) -> None:
        """Raise if the file of `key` could not be written, for a recording that cannot be read again."""
        if self._folder:
            self._folder.check(self._folder.folder / f"{key}{FORMATS[self.format].ending}")

    def write_line(self, line: str) -> None:
        print(line, file=self._stream, flush=not self._path)
        self._has_written = True

    def write(self, key: str, transcription: Transcription) -> None:
        """Write the words of the recording whose id is `key`."""
        format = FORMATS[self.format]
        key = re.sub(r"\s", "_", key).encode(errors="replace").decode()
        stands_alone = self._folder is not None or not self._several
        lines = format.lines("" if self.format == "text" and stands_alone else key, transcription)
        if not self._folder:
            for line in lines:
                self.write_line(line)
            return
        path = self._folder.folder / f"{self._free_name(key)}{format.ending}"
        lines = list(lines)
        # Earlier releases kept no record. A file of theirs is known by holding just these lines.
        if path.is_file() and path.read_bytes() == "".join(f"{line}\n" for line in lines).encode():
            self._folder.record(path)
        with self._folder.writing(path):
            write_lines(path, lines)

    def _free_name(self, key: str) -> str:
        """Return a file name for an id that stays within the folder, and is new even where case is ignored."""
        name = re.sub(r"^\.+|[/\\\0]", "_", key)
        if len(name.encode()) > _LONGEST_NAME:
            digest = hashlib.sha256(name.encode()).hexdigest()[:8]
            name = f"{name.encode()[:_LONGEST_NAME].decode(errors='ignore')}-{digest}"
            _log.warning(f"{key} is too long for a file's name, so its file is named {name}")
        while name.casefold() in self._taken_names:
            name += "_"
        self._taken_names.add(name.casefold())
        return name
