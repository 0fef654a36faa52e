"""What all the importers of one corpus share."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path
from typing import Any

from asrkit.core.fingerprint import fingerprint
from asrkit.corpus.importers.clips import Report, split_named
from asrkit.corpus.importers.files import AudioIndex, has_audio_ending
from asrkit.corpus.importers.hints import Hints, is_language
from asrkit.corpus.importers.readings import Readings

UNPACKED = "unpacked"
"""The folder, within the work folder, of audio that lay inside another file."""
COPY_ENDING = ".asrkit-copy"
_AUDIO_FOLDERS = ("wav", "wavs", "audio", "audios", "clips", "sph", "flac")
_SHARD_OR_ENDING = re.compile(r"(\d+-of-\d+.*|\d+\.(tar|parquet|pq|arrow)|(\.\d+|[-_]0\d\d+)?\.\w+(\.gz)?)$")
_LONGEST_NAME = 200
"""Bytes. File systems allow 255."""


class ImportJob:
    def __init__(self, corpus: Path, hints: Hints, report: Report, readings: Readings, work: Path) -> None:
        self.corpus = corpus
        self.root = corpus if corpus.is_dir() else corpus.parent
        self.hints = hints
        self.report = report
        self.readings = readings
        self.used_flags: set[str] = set()
        """Those of --columns, --tiers and --language that some source has had a use for."""
        self.tarred_sets: dict[Path, Any] = {}
        """The index of each folder of NeMo's shards, which several manifests may share."""
        self._work = work

    @functools.cached_property
    def audio_index(self) -> AudioIndex:
        """The audio within the corpus's folder. For one file, also that in a wav/ or the like beside its folder."""
        roots = [self.root]
        if self.corpus.is_file():
            parent = Path(os.path.abspath(self.root)).parent
            roots += [parent / name for name in _AUDIO_FOLDERS if (parent / name).is_dir()]
        return AudioIndex(roots)

    def split_folder(self, file: str) -> str:
        """Return the name of the last folder between the corpus's own and a file that names a split, or ""."""
        folder = os.path.relpath(os.path.dirname(file) or os.curdir, self.root)
        return next(filter(split_named, reversed(folder.split(os.sep))), "")

    def split_of_folder(self, file: str) -> str:
        return split_named(self.split_folder(file))

    def subset_of(self, listing: Path) -> str:
        """Return a listing's path from the corpus's folder, as far as it names a split, without a shard's number."""
        parts = list(listing.relative_to(self.root).parts)
        if listing.is_file():
            parts[-1] = _SHARD_OR_ENDING.sub("", parts[-1])
        while parts and not split_named(parts[-1]):
            parts.pop()
        return "/".join(parts)

    def is_in_language_folder(self, path: Path) -> bool:
        """Return whether the corpus's folder, or one on the way to `path`, is named after --language."""
        if not self.hints.language:
            return False
        names = [os.path.basename(os.path.abspath(self.root)), *path.relative_to(self.root).parts]
        return any(is_language(name.removeprefix("mls_"), self.hints.language) for name in names)

    def copy_path(self, container: Path) -> Path:
        """Return the one file for all of a container's audio that cannot be read where it lies."""
        status = container.stat()
        version = fingerprint(os.path.abspath(container), status.st_size, status.st_mtime_ns)
        return Path(os.path.abspath(self._work), UNPACKED, version + COPY_ENDING)


def member_name(name: str) -> str:
    """Return a plain file name for audio within a container, whatever that calls it.

    >>> member_name("../clips/a.mp3"), member_name("utt.1"), member_name("..")
    ('a.mp3', 'utt.1.audio', 'audio.audio')
    """
    name = name.replace("\\", "/").replace("\0", "").rpartition("/")[2]
    stem, ending = os.path.splitext(name) if has_audio_ending(name) else (name, ".audio")
    stem = stem.encode(errors="replace")[:_LONGEST_NAME].decode(errors="ignore")
    return (stem.lstrip(".") or "audio") + ending
