"""A corpus's files: walking its folders, reading lines, and finding the audio file that a manifest means."""

from __future__ import annotations

import errno
import functools
import json
import os
import re
import sqlite3
import unicodedata
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from asrkit.core.atomic import PARTIAL
from asrkit.core.errors import AsrkitError, machine_failure
from asrkit.core.scratch import scratch_database
from asrkit.core.textfile import read_lines
from asrkit.corpus.importers.clips import Report, split_named
from asrkit.data.audio.files import AUDIO_ENDINGS

_REPORT_FILES = {"report.txt", "histograms.png", "ranking.txt", ".lock"}
_HIDDEN = (".", "__MACOSX", "~$", "lost+found")
"""Prefixes of names. `~$` is the lock file of an open spreadsheet."""
_AUDIO_FOLDERS = ("clips", "wavs", "wav", "audio", "audios", "sph", "flac")
_SEARCHED_PARENTS = 3
_ABSOLUTE = re.compile(r"([A-Za-z]:)?/")
_PLACEHOLDER = re.compile(r"^(\$?\{\w+\}|\$\w+)[/\\]")
"""Such as SpeechBrain's {data_root}/."""
_LONGEST_NAME = 200
"""Bytes. File systems allow 255."""


def has_audio_ending(name: str) -> bool:
    return name.lower().endswith(AUDIO_ENDINGS)


def stem_of(name: str) -> str:
    """Return a file's name without its ending, in Unicode's NFC, as text files are read."""
    return unicodedata.normalize("NFC", os.path.splitext(name)[0])


def member_name(name: str) -> str:
    """Return a safe file name for audio that lies inside another file.

    >>> member_name("../clips/a.mp3"), member_name("utt.1"), member_name("..")
    ('a.mp3', 'utt.1.audio', 'audio.audio')
    """
    name = name.replace("\\", "/").replace("\0", "").rpartition("/")[2]
    stem, ending = os.path.splitext(name) if has_audio_ending(name) else (name, ".audio")
    stem = stem.encode(errors="replace")[:_LONGEST_NAME].decode(errors="ignore")
    return (stem.lstrip(".") or "audio") + ending


def split_folder(file: str | Path, root: Path) -> str:
    """Return the innermost folder between `root` and `file` that is named after a split, or ""."""
    folder = os.path.relpath(os.path.dirname(file) or os.curdir, root)
    return next(filter(split_named, reversed(folder.split(os.sep))), "")


def raise_if_machine_failure(error: BaseException) -> None:
    """Raise `error` if the machine caused it (disk, memory, permissions), so that the data is not blamed."""
    if machine_failure(error) or (isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE)):
        raise error


def require_access(path: Path) -> None:
    """Raise OSError if the file is unreadable because of the machine, before a reader blames its content."""
    try:
        path.open("rb").close()
    except OSError as error:
        raise_if_machine_failure(error)


def walk(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Like `os.walk`, but sorted, and without hidden files or asrkit's own recipes and reports."""
    seen = set()
    for folder, folders, files in os.walk(root, onerror=raise_if_machine_failure, followlinks=True):
        real_path = os.path.realpath(folder)
        is_recipe = "prepare.sh" in files and "train.py" in files
        is_new_recipe = "labels" in folders and any(name.startswith(PARTIAL) for name in folders)
        is_report = "histograms.png" in files and not folders and set(files) <= _REPORT_FILES
        if real_path in seen or is_recipe or is_new_recipe or is_report:
            folders.clear()
            continue
        seen.add(real_path)
        folders[:] = sorted(name for name in folders if not name.startswith(_HIDDEN))
        yield Path(folder), folders, sorted(name for name in files if not name.startswith(_HIDDEN))


class Line(NamedTuple):
    number: int
    text: str
    fault: str = ""
    """Why the line cannot be decoded. `text` is then empty."""


def all_lines(path: Path) -> Iterator[Line]:
    """Yield every line. One that cannot be decoded has a `fault`, and does not stop the others."""
    require_access(path)
    faulty: list[Line] = []
    for number, text in read_lines(path, lambda number, cause: faulty.append(Line(number, "", cause))):
        yield from faulty
        faulty.clear()
        yield Line(number, text)
    yield from faulty


def nonblank_lines(path: Path) -> Iterator[Line]:
    return (line for line in all_lines(path) if line.fault or line.text.strip())


def readable_lines(path: Path, report: Report) -> Iterator[tuple[str, str]]:
    """Yield the place and the text of each line that is not blank. Report those that cannot be decoded."""
    for line in nonblank_lines(path):
        if line.fault:
            report("unreadable line", f"{path}:{line.number}", line.fault)
        else:
            yield f"{path}:{line.number}", line.text


def split_error(path: Path, error: AsrkitError) -> tuple[str, str]:
    """Return the place and the cause in an error about a file.

    >>> split_error(Path("a: b.txt"), AsrkitError("a: b.txt:3: it is bad: very"))
    ('a: b.txt:3', 'it is bad: very')
    """
    message = str(error)
    if not message.startswith(str(path)):
        return str(path), message
    position, _, cause = message.removeprefix(str(path)).partition(": ")
    return f"{path}{position}", cause


class AudioIndex:
    """The absolute paths of a corpus's audio files. They are listed on first use, into a scratch database."""

    def __init__(self, corpus: Path) -> None:
        """If `corpus` is a file, its folder is listed, and a wav/ or the like beside that folder."""
        self.root = corpus if corpus.is_dir() else corpus.parent
        self._searched = [Path(os.path.abspath(self.root))]
        if corpus.is_file():
            self._searched += filter(Path.is_dir, map(self._searched[0].parent.joinpath, _AUDIO_FOLDERS))
        self._folders_with_audio: set[str] = set()
        self._splits_with_audio: set[str] = set()

    @functools.cached_property
    def _database(self) -> sqlite3.Connection:
        database = scratch_database()
        weakref.finalize(self, database.close)
        # Strings are stored as JSON, since a file's name need not be valid Unicode.
        database.execute("CREATE TABLE audio (stem TEXT, path TEXT UNIQUE, used INTEGER DEFAULT 0)")
        for root in self._searched:
            for folder, _, names in walk(root):
                audio = filter(has_audio_ending, names)
                rows = [(json.dumps(stem_of(name)), json.dumps(f"{folder}/{name}")) for name in audio]
                if rows:
                    database.executemany("INSERT OR IGNORE INTO audio (stem, path) VALUES (?, ?)", rows)
                    self._folders_with_audio.update(map(str, (folder, *folder.parents)))
                    self._splits_with_audio.add(split_named(*reversed(folder.relative_to(root).parts)))
        database.execute("CREATE INDEX by_stem ON audio (stem)")
        return database

    def with_stem(self, stem: str) -> list[str]:
        rows = self._database.execute("SELECT path FROM audio WHERE stem = ?", (json.dumps(stem),))
        return [json.loads(path) for (path,) in rows]

    def search(self, name: str, folder: str, split: str) -> list[str]:
        """Return the files whose paths end in `name`, with or without an ending, and lie nearest to `folder`.

        If `folder` has audio below it, or folders are named after `split`, other audio does not count.
        """
        tail = "/" + _PLACEHOLDER.sub("", name.strip()).replace("\\", "/").removeprefix("./")
        name = tail.rpartition("/")[2]
        if has_audio_ending(name):
            paths = self.with_stem(stem_of(name))
            paths = [path for path in paths if unicodedata.normalize("NFC", path).endswith(tail)]
        else:
            paths = [path for path in self.with_stem(name) if stem_of(path).endswith(tail)]
        if folder in self._folders_with_audio:
            paths = [path for path in paths if path.startswith(os.path.join(folder, ""))]
        if split and split in self._splits_with_audio:
            paths = [path for path in paths if split_named(split_folder(path, self.root)) in (split, "")]
        nearness = {path: len(os.path.commonpath([path, folder])) for path in paths}
        nearest = max(nearness.values(), default=0)
        return [path for path in paths if nearness[path] == nearest]

    def mark_used(self, path: str) -> None:
        self._database.execute("UPDATE audio SET used = 1 WHERE path = ?", (json.dumps(path),))

    def unused(self) -> Iterator[str]:
        for (path,) in self._database.execute("SELECT path FROM audio WHERE NOT used ORDER BY rowid"):
            yield json.loads(path)


class AudioFinder:
    """Resolves the paths in one manifest.

    A relative path starts from the manifest's folder, a clips/ or the like in it, or one of its parents. An absolute
    path whose folder does not exist is from another machine, and its last parts are tried in the same places.
    """

    def __init__(self, manifest: Path, index: AudioIndex) -> None:
        folder = manifest.absolute().parent
        bases = [folder, *map(folder.joinpath, _AUDIO_FOLDERS), *folder.parents[:_SEARCHED_PARENTS]]
        self._bases = [str(base) for base in bases if base.is_dir()]
        self._last_base = self._bases[0]
        split = split_named(manifest.name, split_folder(manifest, index.root))
        self._search = functools.partial(index.search, folder=os.path.abspath(folder), split=split)
        self.by_name = False
        """Whether the manifest gives only names, which `locate` searches for in the whole corpus."""

    def choose_lookup(self, sample: Sequence[str]) -> None:
        """Set `by_name` once for the manifest, so that a missing file is never replaced by one in another folder."""
        by_path = sum(self.find(written) is not None for written in sample)
        if 2 * by_path < len(sample):
            self.by_name = sum(bool(self._search(written)) for written in sample) > by_path

    def _candidates(self, written: str) -> Iterator[tuple[str, str]]:
        """Yield each base and path to try. Windows, editors and macOS change slashes, spaces and accents."""
        spellings = [written, written.replace("\\", "/")]
        spellings += [" ".join(spelling.split()) for spelling in spellings]
        spellings += [unicodedata.normalize("NFD", spelling) for spelling in spellings]
        for spelling in dict.fromkeys(spellings):
            path = os.path.expanduser(spelling) if "\0" not in spelling else spelling
            tails = [path]
            if _ABSOLUTE.match(path) and not os.path.isdir(os.path.dirname(path)):
                parts = path.split("/")
                tails += ["/".join(parts[first:]) for first in range(1, len(parts))]
            endings = [""] if has_audio_ending(path) else ["", *AUDIO_ENDINGS]
            for tail in tails:
                for base in (self._last_base, *self._bases):
                    for ending in endings:
                        yield base, os.path.join(base, tail) + ending

    def find(self, written: str) -> str | None:
        """Return the file that a path means, or None if there is none."""
        for base, path in self._candidates(_PLACEHOLDER.sub("", written.strip())):
            if os.path.isfile(path):
                self._last_base = base
                return os.path.normpath(path)
        return None

    def exists(self, written: str) -> bool:
        """Return whether `written` is the path or the name of an existing audio file."""
        path = self.find(written) if has_audio_ending(written) or "/" in written else None
        return has_audio_ending(path) if path else bool(self._search(written))

    def locate(self, written: str) -> str:
        """Return the audio file, or where it should be if it is missing. Raise ValueError if several match."""
        expected = os.path.join(self._last_base, written.strip().replace("\\", "/"))
        if not self.by_name:
            return self.find(written) or expected
        paths = self._search(written)
        if len({os.path.dirname(path) for path in paths}) > 1:
            raise ValueError(f'"{written}" could be {paths[0]} or {paths[-1]}. Write its folder too.')
        return min(paths, key=lambda path: AUDIO_ENDINGS.index(Path(path).suffix.lower()), default=expected)
