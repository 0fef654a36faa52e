"""Stage 1 of prepare.sh for a corpus that has its own reader in local/: the manifests, and the list of sets."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from pathlib import Path

from asrkit.core.atomic import write_json
from asrkit.core.errors import AsrkitError
from asrkit.corpus.transcripts import Corpus, Transcript, transcripts_version, write_manifests
from asrkit.data.augmentation.conditions import find_noise
from asrkit.data.data_dir import DataDir, Sets

_LONGEST_SET_NAME = 160
"""Bytes. A set's name is part of its files' names, which may have 255."""
_log = logging.getLogger(__name__)


def _check_sets(corpus: Corpus, folder: Path) -> dict[str, list[Transcript]]:
    """Return all sets by name, or raise if one is empty or its name cannot be used."""
    splits = {"training": corpus.train, "tuning": corpus.tuning, "test": corpus.test}
    all_sets: dict[str, list[Transcript]] = {}
    for split, sets in splits.items():
        if not sets or not all(sets.values()):
            raise AsrkitError(
                f"{folder}: the corpus has nothing for a {split} set. Check that it is complete."
            )
        for name, transcripts in sets.items():
            if not name.strip(".") or "/" in name or len(name.encode()) > _LONGEST_SET_NAME:
                raise AsrkitError(
                    f'{folder}: the set "{name}" cannot name a file. '
                    f"Give it a name of up to {_LONGEST_SET_NAME} bytes, without a slash."
                )
            if all_sets.setdefault(name, transcripts) != transcripts:
                raise AsrkitError(f'{folder}: two different sets are called "{name}". Rename one.')
    _log.info("  " + "; ".join(f"{split}: {', '.join(sets)}" for split, sets in splits.items()))
    return all_sets


def _write_set(data: DataDir, name: str, transcripts: Sequence[Transcript]) -> str:
    hours = write_manifests(transcripts, data.recordings_path(name), data.supervisions_path(name))
    speakers = {transcript.speaker for transcript in transcripts}
    return f"{len(transcripts):,} utterances, {len(speakers)} speakers, {hours:.2f} h"


def _as_text(path: Path | None) -> str | None:
    return str(path) if path else None


def build_manifests(corpus: Corpus, folder: Path, data: DataDir) -> Sets:
    """Bring the manifests of `corpus`, which was read from `folder`, up to date, and return its sets."""
    for name, transcripts in _check_sets(corpus, folder).items():
        data.refresh(
            f"manifests/{name}",
            transcripts_version(transcripts),
            [data.recordings_path(name), data.supervisions_path(name)],
            functools.partial(_write_set, data, name, transcripts),
        )
    return Sets(
        train=list(corpus.train),
        tuning=list(corpus.tuning),
        test=list(corpus.test),
        lexicon=_as_text(corpus.lexicon),
        phones=_as_text(corpus.phones),
        lm_arpa=_as_text(corpus.lm_arpa),
    )


def write_description(sets: Sets, noise: Path | None, data: DataDir) -> None:
    """Write corpus.json, and noise.json with the recordings in the folder `noise`."""
    if noise:
        paths = find_noise(noise)
        with data.writing(data.noise_path):
            write_json(data.noise_path, [str(path) for path in paths])
        _log.info(f"  noise: {len(paths):,} files in {noise}")
    data.write_sets(sets, data.format_version())
