"""Finding the recordings in the files and folders that a user names."""

from __future__ import annotations

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from asrkit.core.errors import some
from asrkit.data.audio.files import AUDIO_ENDINGS, holds_audio

_log = logging.getLogger(__name__)


def find_recordings(paths: Sequence[Path]) -> dict[str, Path]:
    """Return the files, and the audio anywhere within the folders, by id: the stem, or the path if two share one.

    A folder that holds no audio is returned itself.
    """
    files: list[Path] = []
    for path in paths:
        within = _audio_within(path) if path.is_dir() else []
        files += within or [path]
    files = list(dict.fromkeys(files))
    stems = {path: re.sub(r"\s", "_", path.stem) for path in files}
    counts = Counter(stems.values())
    return {path.stem if counts[stems[path]] == 1 else path.as_posix(): path for path in files}


def _audio_within(folder: Path) -> list[Path]:
    """Return the files that are named as audio or that begin as audio, and name the others."""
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
    """Yield all that is no folder. Links to folders are followed, each folder once."""
    visited.add(os.path.realpath(folder))
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            yield path
        elif os.path.realpath(path) not in visited:
            yield from _files_within(path, visited)
