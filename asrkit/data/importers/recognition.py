"""Telling what kind of corpus a path holds."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from asrkit.core.errors import AsrkitError, some
from asrkit.data.importers.clips import Clip, Report, split_named
from asrkit.data.importers.corpora.kaldi import read_kaldi
from asrkit.data.importers.corpora.lhotse_manifests import read_cuts, read_supervisions
from asrkit.data.importers.folders import TIMED, read_folder, walk
from asrkit.data.importers.paths import ENDINGS
from asrkit.data.importers.tables.delimited import find_layout, read_table
from asrkit.data.importers.tables.json_lines import first_keys, read_json_lines
from asrkit.data.importers.tables.names import meanings

_KALDI, _CUTS, _SUPERVISIONS, _RECORDINGS = "a Kaldi directory", "lhotse's cuts", "lhotse's supervisions", ""
_TABLE, _JSON = "a table", "JSON Lines"
_READERS = {
    _KALDI: read_kaldi,
    _CUTS: read_cuts,
    _SUPERVISIONS: None,
    _TABLE: read_table,
    _JSON: read_json_lines,
}
"""Where a corpus is there in several forms, the first is read."""
_DEPTH = 2
_MOST_TEXT_FILES = 20
"""A folder with more .txt files has one for each recording, and they are not searched for tables."""
_NOT_FOR_TRAINING = ("invalidated.tsv", "other.tsv", "reported.tsv")
"""Common Voice's."""
_log = logging.getLogger(__name__)


class _Listing(NamedTuple):
    kind: str
    path: Path
    split: str


def _kind(path: Path, any_text: bool) -> str | None:
    name = path.name.lower().removesuffix(".gz")
    if name.endswith((".jsonl", ".json", ".ndjson", ".manifest")):
        keys = first_keys(path)
        kinds = {_CUTS: {"supervisions", "tracks"}, _SUPERVISIONS: {"recording_id"}, _RECORDINGS: {"sources"}}
        if {"audio", "text"} <= meanings(keys).keys() and "supervisions" not in keys:
            return _JSON
        return next((kind for kind, telling in kinds.items() if keys & telling), None)
    return _TABLE if (any_text or name.endswith((".csv", ".tsv", ".psv"))) and find_layout(path) else None


def _listings(root: Path) -> Iterator[_Listing]:
    for folder, folders, names in walk(root):
        parts = folder.relative_to(root).parts
        if "wav.scp" in names:
            yield _Listing(_KALDI, folder, split_named(*reversed(parts)))
            folders.clear()
            continue
        few = sum(name.lower().endswith(".txt") for name in names) <= _MOST_TEXT_FILES
        stems = (
            {name.rpartition(".")[0] for name in names if name.lower().endswith(ENDINGS)} if few else set()
        )
        for name in (name for name in names if name not in _NOT_FOR_TRAINING):
            try:
                kind = _kind(folder / name, few and name.lower().endswith(".txt") and name[:-4] not in stems)
            except AsrkitError as error:
                _log.warning(f"passing over {error}")
                continue
            if kind is not None:
                yield _Listing(kind, folder / name, split_named(name, *reversed(parts)))
        if len(parts) >= _DEPTH:
            folders.clear()


def _of_file(path: Path) -> list[_Listing]:
    if (path.parent / "wav.scp").is_file() and path.name in ("wav.scp", "text", "segments"):
        return [_Listing(_KALDI, path.parent, "")]
    if (kind := _kind(path, any_text=True)) is None:
        raise AsrkitError(
            f"{path} is no table, JSON Lines or manifest of audio and text. A table needs a header that names both, "
            "such as: path,text. JSON needs such names too."
        )
    if kind in (_SUPERVISIONS, _RECORDINGS):
        beside = [
            each for each in _listings(path.parent) if each.path.parent == path.parent and each.kind != kind
        ]
        twin = path.name.replace("recordings", "supervisions")
        wanted = [
            each._replace(split="") for each in beside if each.kind == _RECORDINGS or each.path.name == twin
        ]
        if kind == _RECORDINGS and not wanted:
            raise AsrkitError(
                f"{path} holds recordings, without text. Give the supervisions, or their folder."
            )
        return [_Listing(kind, path, ""), *wanted]
    return [_Listing(kind, path, "")]


def read_corpus(path: Path, report: Report) -> Iterator[Clip]:
    """Return the clips of a folder or of one file."""
    if not path.exists():
        raise AsrkitError(f"{path}: there is no such file or folder.")
    if path.is_file() and path.name.lower().endswith((*ENDINGS, *TIMED)):
        return read_folder(path.parent, report, only=path.stem)
    listings = _of_file(path) if path.is_file() else list(_listings(path))
    counts = Counter(each.kind for each in listings)
    if (kind := next((kind for kind in _READERS if counts[kind]), None)) is None:
        _log.info(f"  reading {path} as audio files with their text")
        return read_folder(path, report)
    chosen = [each for each in listings if each.kind == kind]
    if any(each.split == "train" for each in chosen):  # the others, like validated.tsv, hold the same again
        chosen = [each for each in chosen if each.split]
    _log.info(f"  reading {some(each.path for each in chosen)} as {kind}")
    if others := [each.path for each in listings if each.kind != _RECORDINGS and each not in chosen]:
        _log.info(f"  passing over {some(others)}; to read one, give it in place of the folder")
    if reader := _READERS[kind]:
        return (clip for each in chosen for clip in reader(each.path, each.split, report))
    recordings = [each.path for each in listings if each.kind == _RECORDINGS]
    return read_supervisions([(each.path, each.split) for each in chosen], recordings, report)
