"""Finding the files and folders that list a corpus's utterances."""

from __future__ import annotations

import contextlib
import enum
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.corpus.importers.clips import split_named
from asrkit.corpus.importers.corpora.speech_commands import HELD_OUT_LISTS
from asrkit.corpus.importers.files import has_audio_ending, stem_of, walk
from asrkit.corpus.importers.hints import NotAListingError
from asrkit.corpus.importers.job import ImportJob
from asrkit.corpus.importers.tables.delimited import open_delimited
from asrkit.corpus.importers.tables.json_lines import JSON_ENDINGS, first_keys, open_json
from asrkit.corpus.importers.tables.names import role_of
from asrkit.corpus.importers.tables.parquet import PARQUET_ENDINGS, open_parquet
from asrkit.corpus.importers.tables.reader import TableReader
from asrkit.corpus.importers.tables.spreadsheets import SPREADSHEET_ENDINGS, open_sheet, sheet_names
from asrkit.corpus.importers.tables.table import Table
from asrkit.corpus.importers.tables.tars import open_webdataset, with_nemo_shards
from asrkit.corpus.importers.unread import why_unread

_DEPTH = 3
"""Listings are sought so many folders down."""
_AT_ANY_DEPTH = (".trans.txt", ".trans.tsv", ".stm")
_TABLE_ENDINGS = (".csv", ".tsv", ".psv")
_OTHER_LIST_ENDINGS = (".txt", ".trn", ".transcription", ".data", ".list", ".lst")
_MOST_NAMESAKES = 20
"""A folder with more files of one ending that are named after recordings has one for each, and no listings."""
_NEVER_READ = {
    "invalidated.tsv": "Common Voice's listeners rejected these",
    "other.tsv": "Common Voice has not validated these",
    "reported.tsv": "it lists Common Voice's faulty sentences",
    "speaker-adaptation": "TED-LIUM divides the same talks in another way there",
}


class Kind(enum.IntEnum):
    """Where a corpus is there in several forms, the first is read."""

    KALDI = enum.auto()
    CUTS = enum.auto()
    SUPERVISIONS = enum.auto()
    SPEECH_COMMANDS = enum.auto()
    TABLE = enum.auto()
    JSON = enum.auto()
    PARQUET = enum.auto()
    SPREADSHEET = enum.auto()
    STM = enum.auto()
    WEBDATASET = enum.auto()
    RECORDINGS = enum.auto()
    """lhotse's, which only serve its supervisions."""


class Listing(NamedTuple):
    kind: Kind
    path: Path
    split: str
    reader: TableReader | None = None

    @property
    def source(self) -> str:
        return self.reader.table.source if self.reader else str(self.path)


class Refusal(NamedTuple):
    """A file that might have been a listing."""

    path: Path
    error: AsrkitError


def _json_kind(path: Path) -> Kind:
    keys = first_keys(path)
    roles = {role_of(key) for key in keys}
    if keys & {"supervisions", "tracks"}:
        return Kind.CUTS
    if {"audio", "text"} <= roles:
        return Kind.JSON
    if "recording_id" in keys:
        return Kind.SUPERVISIONS
    if {"id", "sources"} <= keys:
        return Kind.RECORDINGS
    return Kind.JSON


def lhotse_manifests_in(folder: Path) -> dict[Path, Kind]:
    """Return the kind of each JSON file in one folder."""
    kinds = {}
    for path in sorted(folder.iterdir()):
        if path.is_file() and path.name.lower().removesuffix(".gz").endswith(JSON_ENDINGS):
            with contextlib.suppress(AsrkitError):
                kinds[path] = _json_kind(path)
    return kinds


def _table_listing(
    kind: Kind, path: Path, split: str, open_table: Callable[[], Table], job: ImportJob
) -> Listing | Refusal:
    try:
        return Listing(kind, path, split, TableReader(open_table(), job))
    except AsrkitError as error:
        return Refusal(path, error)


def examine_file(path: Path, split: str, job: ImportJob) -> list[Listing | Refusal]:
    """Return what one file is. A workbook is as many things as it has sheets."""
    name = path.name.lower().removesuffix(".gz")
    try:
        if why_unread(path.name):
            raise NotAListingError(f"{path}: {why_unread(path.name)}")
        if name.endswith(".stm"):
            return [Listing(Kind.STM, path, split)]
        if name.endswith(".tar"):
            return [_table_listing(Kind.WEBDATASET, path, split, lambda: open_webdataset(path, job), job)]
        if name.endswith(PARQUET_ENDINGS):
            return [_table_listing(Kind.PARQUET, path, split, lambda: open_parquet(path, job), job)]
        if name.endswith(SPREADSHEET_ENDINGS):
            sheets = []
            for sheet in sheet_names(path):
                open_table = functools.partial(open_sheet, path, sheet, job)
                sheets.append(
                    _table_listing(Kind.SPREADSHEET, path, split_named(sheet) or split, open_table, job)
                )
            return sheets
        if not name.endswith(JSON_ENDINGS):
            return [_table_listing(Kind.TABLE, path, split, lambda: open_delimited(path, job), job)]
        kind = _json_kind(path)
        if kind == Kind.JSON:
            return [_table_listing(kind, path, split, lambda: with_nemo_shards(open_json(path), job), job)]
        return [Listing(kind, path, split)]
    except AsrkitError as error:
        return [Refusal(path, error)]


def _may_be_listing(name: str, depth: int) -> bool:
    name = name.lower()
    if name.endswith(_AT_ANY_DEPTH):
        return True
    endings = (*_TABLE_ENDINGS, *_OTHER_LIST_ENDINGS, *JSON_ENDINGS, *PARQUET_ENDINGS, *SPREADSHEET_ENDINGS)
    is_known = (
        name.removesuffix(".gz").endswith(endings)
        or name == "text"
        or name.endswith(".tar")
        or bool(why_unread(name))
    )
    return depth <= _DEPTH and is_known and not name.endswith(".book.tsv")  # LibriTTS's sources


def _is_named_after_audio(name: str, job: ImportJob) -> bool:
    stems = {stem_of(name), stem_of(stem_of(name))}
    return any(job.audio_index.with_stem(stem) or job.audio_index.with_stem(f"{stem}_mic1") for stem in stems)


def _examine_files(folder: Path, names: Sequence[str], job: ImportJob) -> Iterator[Listing | Refusal]:
    parts = folder.relative_to(job.root).parts
    candidates = [name for name in names if _may_be_listing(name, len(parts))]
    namesakes = {name for name in candidates if _is_named_after_audio(name, job)}
    for name in candidates:
        lower = name.lower()
        # Such a file is most often the recording's own text, but data.csv may also list data.wav.
        is_namesake = name in namesakes and not lower.endswith(_AT_ANY_DEPTH)
        if is_namesake and (len(namesakes) > _MOST_NAMESAKES or lower.endswith(_OTHER_LIST_ENDINGS)):
            continue
        split = split_named(name if not is_namesake else "", *reversed(parts))
        for found in examine_file(folder / name, split, job):
            if isinstance(found, Listing) or not is_namesake:
                yield found


def examine_folder(job: ImportJob) -> Iterator[Listing | Refusal]:
    """Yield the listings under the corpus's folder, and the files that might have been some."""
    for folder, folders, names in walk(job.root):
        parts = folder.relative_to(job.root).parts
        split = split_named(*reversed(parts))
        if "wav.scp" in names and len(parts) <= _DEPTH:
            folders.clear()  # Kaldi keeps copies in split4/ and the like
            yield Listing(Kind.KALDI, folder, split)
            continue
        if HELD_OUT_LISTS.keys() <= set(names):
            folders.clear()
            yield Listing(Kind.SPEECH_COMMANDS, folder, split)
            continue
        for name in sorted(_NEVER_READ.keys() & {*names, *folders}):
            job.readings.pass_over(os.path.join(folder, name), _NEVER_READ[name])
        folders[:] = [name for name in folders if name not in _NEVER_READ]
        if "tarred_audio_manifest.json" in names and "sharded_manifests" in folders:
            folders.remove("sharded_manifests")  # NeMo's, which repeat it
        names = [name for name in names if name not in _NEVER_READ and not has_audio_ending(name)]
        yield from _examine_files(folder, names, job)
