"""Tar shards as tables: WebDataset's, which hold each text beside its audio, and NeMo's, which a manifest lists."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import posixpath
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asrkit.core.errors import AsrkitError
from asrkit.core.scratch import DiskMap
from asrkit.corpus.importers.clips import Audio
from asrkit.corpus.importers.files import has_audio_ending, stem_of
from asrkit.corpus.importers.hints import NotAListingError
from asrkit.corpus.importers.job import ImportJob
from asrkit.corpus.importers.lines import require_access
from asrkit.corpus.importers.tables.names import role_of
from asrkit.corpus.importers.tables.table import EmbeddedAudio, Row, Table, flattened
from asrkit.corpus.importers.unread import COMPRESSED_TAR

_SAMPLE_ROWS = 40
_LARGEST_TEXT = 2**24
"""Bytes."""
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_NEMO_SHARD = re.compile(r"(\d+)\.tar$")
_NEMO_REPEAT = re.compile(r"-sub\d+(?=\.\w+$|$)")
"""A manifest adds it to a member's name for each further segment of one recording."""


class BrokenShardError(AsrkitError):
    """A tar file cannot be read to its end."""


def tar_members(path: Path) -> Iterator[Audio]:
    """Yield where each whole file lies in a tar file, from the headers alone. Then raise if there should be more."""
    require_access(path)
    with path.open("rb") as stream:
        if stream.read(6).startswith(_COMPRESSED):
            raise BrokenShardError(f"{path}: {COMPRESSED_TAR}")
        size = stream.seek(0, 2)
        stream.seek(0)
        end = 0
        try:
            with tarfile.open(fileobj=stream, mode="r:", encoding="utf-8", errors="replace") as shard:
                for member in shard:
                    if member.isreg() and not member.issparse() and member.offset_data + member.size <= size:
                        yield Audio(str(path.absolute()), member.offset_data, member.size, member.name)
                    end = shard.offset
        except tarfile.TarError:
            pass
        # tarfile takes a damaged header for the end. The true end is a block of zeros.
        stream.seek(end)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise BrokenShardError(
                f"{path}: the tar file is cut short or damaged after {min(end, size):,} bytes. Copy it again."
            )


def _embedded(member: Audio) -> EmbeddedAudio:
    return EmbeddedAudio(member.member, member if member.size else Audio(f"{member.path}/{member.member}"))


def _key_and_field(name: str) -> tuple[str, str]:
    """Return a member's sample and field, which WebDataset parts at the first dot.

    >>> _key_and_field("v1.0/a.meta.json")
    ('v1.0/a', 'meta.json')
    """
    folder, file = posixpath.split(name)
    key, _, field = file.partition(".")
    return posixpath.join(folder, key), field


def _samples(members: list[Audio]) -> dict[str, dict[str, Audio]]:
    """Return each sample's members by field. If names such as talk.1.wav would share a key, the last dot parts."""
    members = [each for each in members if not posixpath.basename(each.member).startswith(".")]
    keys = [_key_and_field(each.member)[0] for each in members if has_audio_ending(each.member)]
    has_dotted_keys = len(set(keys)) < len(keys)
    samples: dict[str, dict[str, Audio]] = defaultdict(dict)
    for member in members:
        key, field = member.member.rpartition(".")[::2] if has_dotted_keys else _key_and_field(member.member)
        samples[key][field.lower()] = member
    return samples


def _text_of(member: Audio) -> str:
    if member.size > _LARGEST_TEXT:
        raise ValueError(f"{member.member} is too long for the text of an utterance.")
    try:
        return member.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{member.member} is not text in UTF-8. Save it so.") from None


def _sample_values(fields: dict[str, Audio]) -> dict[str, Any]:
    """Return a sample's cells. Fields of other kinds, such as arrays and pickles, are never opened."""
    from_json: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for field, member in fields.items():
        name, _, ending = field.rpartition(".")
        if has_audio_ending(member.member):
            if "audio" in own:
                raise ValueError(f"it has both {own['audio']} and {member.member}. Keep one.")
            own["audio"] = _embedded(member)
        elif ending == "json":
            try:
                from_json |= flattened(json.loads(_text_of(member)))
            except (json.JSONDecodeError, AttributeError, RecursionError):
                raise ValueError(f"{member.member} is not one whole JSON object.") from None
        elif ending in ("txt", "lab"):
            own[name or "text"] = _text_of(member)
        elif role_of(field) not in ("", "audio"):
            own[field] = _text_of(member)
    return from_json | own


def _webdataset_rows(path: Path) -> Iterator[Row]:
    members: list[Audio] = []
    try:
        members.extend(tar_members(path))
    except BrokenShardError as error:
        if not members:
            raise
        yield Row(str(path), {}, str(error).removeprefix(f"{path}: "))
    for key, fields in _samples(members).items():
        try:
            yield Row(f"{path}, {key}", _sample_values(fields))
        except ValueError as error:
            yield Row(f"{path}, {key}", {}, str(error))


def open_webdataset(path: Path, job: ImportJob) -> Table:
    first_audio = next((each for each in tar_members(path) if has_audio_ending(each.member)), None)
    if first_audio is None:
        raise NotAListingError(f"{path}: it holds no audio.")
    if job.corpus.is_dir() and job.audio_index.with_stem(stem_of(posixpath.basename(first_audio.member))):
        raise NotAListingError(f"{path}: its audio lies unpacked in the folder too.")
    rows = functools.partial(_webdataset_rows, path)
    columns = list({name: None for row in itertools.islice(rows(), _SAMPLE_ROWS) for name in row.values})
    if "text" not in job.hints.columns and "text" not in map(role_of, columns):
        raise NotAListingError(
            f"{path}: its audio has no text beside it, as KEY.txt or in KEY.json. Give the folder with its "
            "manifest; or if a field is the text, say so: --columns text=NAME"
        )
    return Table(path, "a WebDataset shard", columns, rows)


class _NemoShards:
    """The members of a tarred set's shards, each of which is indexed when it is first asked for."""

    def __init__(self, tars: list[Path], job: ImportJob) -> None:
        self._job = job
        self._folder = tars[0].parent
        self._members = DiskMap()
        self._indexed: set[Path] = set()
        self._tars: dict[str, Path] = {}
        for tar in tars:
            number = str(int(_NEMO_SHARD.findall(tar.name)[0]))
            if self._tars.setdefault(number, tar) != tar:
                raise AsrkitError(
                    f"{tar} and {self._tars[number]} are both shard {number}. Give each tarred set its own folder."
                )

    def _index(self, tar: Path) -> None:
        self._indexed.add(tar)
        try:
            for member in tar_members(tar):
                self._members.add(f"{tar.name}/{posixpath.normpath(member.member)}", member)
        except BrokenShardError as error:
            self._job.report("truncated audio", str(tar), str(error).removeprefix(f"{tar}: "))

    def audio(self, shard_id: str, name: str) -> Audio:
        """Return the member; or if there is none, the path that it would have."""
        tar = self._tars.get(shard_id)
        if tar is None:
            return Audio(str(self._folder / f"audio_{shard_id}.tar"), member=name)
        if tar not in self._indexed:
            self._index(tar)
        found = self._members.get(f"{tar.name}/{name}", use=False)
        found = found or self._members.get(f"{tar.name}/{_NEMO_REPEAT.sub('', name)}", use=False)
        return Audio(*found) if found else Audio(str(tar), member=name)


def with_nemo_shards(table: Table, job: ImportJob) -> Table:
    """Return a manifest whose audio lies in its shards, if it is that of a tarred set; or else `table` itself."""
    if not {"shard_id", "audio_filepath"} <= set(table.columns):
        return table
    folder = table.path.absolute().parent
    if folder.name == "sharded_manifests":
        folder = folder.parent
    tars = sorted(path for path in folder.glob("[!.]*.tar") if _NEMO_SHARD.search(path.name))
    if not tars:
        return table
    if folder not in job.tarred_sets:
        job.tarred_sets[folder] = _NemoShards(tars, job)
    shards = job.tarred_sets[folder]

    def with_member(row: Row) -> Row:
        name = row.text("audio_filepath")
        if not name:
            return row
        values = {key: value for key, value in row.values.items() if key != "shard_id"}
        member = shards.audio(row.text("shard_id").removesuffix(".0"), name)
        return row._replace(values=values | {"audio_filepath": _embedded(member)})

    return dataclasses.replace(
        table,
        form="NeMo's tarred set",
        columns=[column for column in table.columns if column != "shard_id"],
        rows=lambda: map(with_member, table.rows()),
        unusual_rows=list(map(with_member, table.unusual_rows)),
    )
