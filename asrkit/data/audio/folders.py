"""Finding the recordings in the files and folders that a user names."""

from __future__ import annotations

import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from asrkit.core.errors import some
from asrkit.data.audio.files import AUDIO_ENDINGS, holds_audio

REPORT_AUDIO = "report-audio"
"""The folder of the copies that a report's page plays. They are no recordings."""
_log = logging.getLogger(__name__)


def find_recordings(paths: Sequence[Path]) -> dict[str, Path]:
    """Return the named files, and the audio files anywhere in the named folders, each under a unique id.

    The id is the first of these that is unique: the file's stem, its path, and its percent-encoded path. A folder
    without audio is returned as if it were a file, so that reading it reports an error.
    """
    files: list[Path] = []
    for path in paths:
        within = _audio_within(path) if path.is_dir() else []
        files += within or [path]
    choices = {path: (_as_id(path.stem), _as_id(path.as_posix()), quote(os.fsencode(path))) for path in files}
    counts = Counter(choice for own in choices.values() for choice in enumerate(own))
    by_id: dict[str, Path] = {}
    for path, own in choices.items():
        key = next(key for rank, key in enumerate(own) if counts[rank, key] == 1)
        by_id[free_id(key, by_id)] = path
    return by_id


def _as_id(name: str) -> str:
    """Return the name with _ for white space, and with ? for each byte that is not UTF-8."""
    return re.sub(r"\s", "_", name).encode(errors="replace").decode()


def free_id(key: str, taken: Container[str]) -> str:
    """Return `key`, with a number after it if it is taken.

    >>> free_id("talk", {"talk", "talk_2"})
    'talk_3'
    """
    numbered = (f"{key}_{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([key], numbered) if each not in taken)


def _audio_within(folder: Path) -> list[Path]:
    """Return the files whose ending or content is that of audio, and log the others."""
    audio = []
    others = []
    for path in sorted(_files_within(folder, set())):
        is_hidden = path.name.startswith(".")
        if not is_hidden and (path.suffix.lower() in AUDIO_ENDINGS or (path.is_file() and holds_audio(path))):
            audio.append(path)
        else:
            others.append(path)
    if others:
        # The rarest endings come first: beside a thousand transcripts, the one odd file matters.
        counts = Counter(path.suffix for path in others)
        others.sort(key=lambda path: counts[path.suffix])
        names = some(path.relative_to(folder) for path in others)
        _log.info(f"{folder}: passed over what is hidden or is not audio: {names}")
    return audio


def _files_within(folder: Path, visited: set[str]) -> Iterator[Path]:
    """Yield everything under `folder` that is not a folder. Links to folders are followed, each folder once."""
    visited.add(os.path.realpath(folder))
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            yield path
        elif path.name != REPORT_AUDIO and os.path.realpath(path) not in visited:
            yield from _files_within(path, visited)
