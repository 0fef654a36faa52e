"""Walking a corpus's folders, and finding its audio files by name."""

from __future__ import annotations

import json
import os
import unicodedata
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

from asrkit.core.scratch import scratch_database
from asrkit.corpus.importers.clips import split_named
from asrkit.corpus.importers.lines import raise_if_machine_failure
from asrkit.data.audio.stream import AUDIO_ENDINGS

_CONTAINERS = (".m4a", ".mp4", ".webm", ".aac", ".wma", ".mkv", ".caf", ".w64")
ENDINGS = tuple(dict.fromkeys((*AUDIO_ENDINGS, *_CONTAINERS)))
"""Of several audio files with one name, that with the earliest ending is meant."""
_REPORT_FILES = {"report.txt", "histograms.png", "ranking.txt", ".lock"}


def has_audio_ending(name: str) -> bool:
    return name.lower().endswith(ENDINGS)


def stem_of(name: str) -> str:
    """Return a file's name without its ending, in the composed form that text files are read in."""
    return unicodedata.normalize("NFC", os.path.splitext(name)[0])


def _is_hidden(name: str) -> bool:
    """`~$` begins the lock file of an open spreadsheet."""
    return name.startswith((".", "__MACOSX", "~$", "lost+found"))


def walk(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Yield each folder with its folders and files, sorted. Hidden ones and asrkit's own are passed over."""
    seen = set()
    for folder, folders, files in os.walk(root, onerror=raise_if_machine_failure, followlinks=True):
        real_path = os.path.realpath(folder)
        is_recipe = "prepare.sh" in files and "train.py" in files
        is_report = "histograms.png" in files and not folders and set(files) <= _REPORT_FILES
        if real_path in seen or is_recipe or is_report:
            folders.clear()
            continue
        seen.add(real_path)
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        yield Path(folder), folders, sorted(name for name in files if not _is_hidden(name))


class AudioIndex:
    """The absolute paths of all audio files under some folders, in a scratch database."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self._database = scratch_database()
        weakref.finalize(self, self._database.close)
        # Strings are stored as JSON, since a file's name need not be valid Unicode.
        self._database.execute("CREATE TABLE audio (stem TEXT, path TEXT UNIQUE, used INTEGER DEFAULT 0)")
        self._folders: set[str] = set()
        self.splits: set[str] = set()
        """The splits that the folders with audio are named after."""
        for root in roots:
            self._add(Path(os.path.abspath(root)))
        self._database.execute("CREATE INDEX by_stem ON audio (stem)")

    def _add(self, root: Path) -> None:
        for folder, _, names in walk(root):
            audio = [name for name in names if has_audio_ending(name)]
            if not audio:
                continue
            rows = [(json.dumps(stem_of(name)), json.dumps(os.path.join(folder, name))) for name in audio]
            self._database.executemany("INSERT OR IGNORE INTO audio (stem, path) VALUES (?, ?)", rows)
            self._folders.update(map(str, (folder, *folder.parents)))
            self.splits.add(split_named(*reversed(folder.relative_to(root).parts)))

    def has_audio_under(self, folder: str) -> bool:
        return folder in self._folders

    def with_stem(self, stem: str) -> list[str]:
        rows = self._database.execute("SELECT path FROM audio WHERE stem = ?", (json.dumps(stem),))
        return [json.loads(path) for (path,) in rows]

    def mark_used(self, path: str) -> None:
        self._database.execute("UPDATE audio SET used = 1 WHERE path = ?", (json.dumps(path),))

    def unused(self) -> Iterator[str]:
        for (path,) in self._database.execute("SELECT path FROM audio WHERE NOT used ORDER BY rowid"):
            yield json.loads(path)
