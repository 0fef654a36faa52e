"""What all the importers of one corpus share."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path

from asrkit.core.fingerprint import fingerprint
from asrkit.data.importers.clips import Audio, Report, split_named
from asrkit.data.importers.files import AudioIndex, has_audio_ending
from asrkit.data.importers.hints import Hints, is_language
from asrkit.data.importers.readings import Readings

UNPACKED = "unpacked"
"""The folder, within the work folder, of audio that lay inside another file."""
_AUDIO_FOLDERS = ("wav", "wavs", "audio", "audios", "clips", "sph", "flac")
_LONGEST_NAME = 200
"""Bytes. File systems allow 255."""


class ImportJob:
    def __init__(self, corpus: Path, hints: Hints, report: Report, work: Path) -> None:
        self.corpus = corpus
        self.root = corpus if corpus.is_dir() else corpus.parent
        self.hints = hints
        self.report = report
        self.readings = Readings()
        self.used_flags: set[str] = set()
        """Those of --columns, --tiers and --language that some source has had a use for."""
        self._work = work

    @functools.cached_property
    def audio_index(self) -> AudioIndex:
        """The audio within the corpus's folder. For one file, also that in a wav/ or the like beside its folder."""
        roots = [self.root]
        if self.corpus.is_file():
            parent = Path(os.path.abspath(self.root)).parent
            roots += [parent / name for name in _AUDIO_FOLDERS if (parent / name).is_dir()]
        return AudioIndex(roots)

    def split_of_folder(self, file: str) -> str:
        """Return the split that the folders between the corpus's own and a file are named after."""
        folder = os.path.relpath(os.path.dirname(file) or os.curdir, self.root)
        return split_named(*reversed(folder.split(os.sep)))

    def is_in_language_folder(self, path: Path) -> bool:
        """Return whether the corpus's folder, or one on the way to `path`, is named after --language."""
        if not self.hints.language:
            return False
        names = [os.path.basename(os.path.abspath(self.root)), *path.relative_to(self.root).parts]
        return any(is_language(name.removeprefix("mls_"), self.hints.language) for name in names)

    def unpack(
        self, container: Path, position: int, name: str, size: int, read: Callable[[], bytes]
    ) -> Audio:
        """Return a file with the audio at one position of a container, such as a row or an offset.

        `read` gives its `size` bytes, and is not called if an earlier run has written them all.
        """
        status = container.stat()
        version = fingerprint(os.path.abspath(container), status.st_size, status.st_mtime_ns)
        path = Path(os.path.abspath(self._work), UNPACKED, version, str(position), _file_name(name))
        if not path.is_file() or path.stat().st_size != size:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(read())
        return Audio(str(path))


def _file_name(name: str) -> str:
    """Return a name for one file that stays within its folder, whatever a container calls it.

    >>> _file_name("../clips/a.mp3"), _file_name("utt.1"), _file_name("..")
    ('a.mp3', 'utt.1.audio', 'audio.audio')
    """
    name = name.replace("\\", "/").replace("\0", "").rpartition("/")[2]
    stem, ending = os.path.splitext(name) if has_audio_ending(name) else (name, ".audio")
    stem = stem.encode(errors="replace")[:_LONGEST_NAME].decode(errors="ignore")
    return (stem.lstrip(".") or "audio") + ending
