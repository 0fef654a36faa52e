"""Tar shards: WebDataset's, which hold each text beside its audio, and NeMo's, which a JSON manifest lists."""

from __future__ import annotations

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
from asrkit.corpus.importers.clips import Audio, Clip, Report
from asrkit.corpus.importers.columns import SAMPLE_ROWS, EmbeddedAudio, Table, TableRow, role_of
from asrkit.corpus.importers.context import ImportContext, NotAManifestError
from asrkit.corpus.importers.files import has_audio_ending, require_access, split_error, stem_of
from asrkit.corpus.importers.table_files import flatten_audio, open_json
from asrkit.corpus.importers.tables import read_table

COMPRESSED_TAR = (
    "a compressed tar file is not read, since one utterance cannot be reached without decompressing all before it. "
    "Decompress it to a .tar, or unpack it."
)
_LARGEST_TEXT = 2**24
"""Bytes."""
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_NEMO_SHARD = re.compile(r"(\d+)\.tar$")
_NEMO_REPEAT = re.compile(r"-sub\d+(?=\.\w+$|$)")
"""NeMo's manifest adds this to a member's name for each further segment of the same recording."""


class BrokenShardError(AsrkitError):
    """A tar file cannot be read to its end."""


def tar_members(path: Path) -> Iterator[Audio]:
    """Yield the place of each whole member, reading only headers. At the end, raise if the file is cut short."""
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


def _as_cell(member: Audio) -> EmbeddedAudio:
    return EmbeddedAudio(member.member, member if member.size else Audio(f"{member.path}/{member.member}"))


def _key_and_field(name: str) -> tuple[str, str]:
    """Return a member's sample and field, which WebDataset splits at the first dot.

    >>> _key_and_field("v1.0/a.meta.json")
    ('v1.0/a', 'meta.json')
    """
    folder, file = posixpath.split(name)
    key, _, field = file.partition(".")
    return posixpath.join(folder, key), field


def _group_members(members: list[Audio]) -> dict[str, dict[str, Audio]]:
    """Return each sample's members by field. Names such as talk.1.wav are split at their last dot."""
    members = [each for each in members if not posixpath.basename(each.member).startswith(".")]
    keys = [_key_and_field(each.member)[0] for each in members if has_audio_ending(each.member)]
    has_dotted_keys = len(set(keys)) < len(keys)
    samples: dict[str, dict[str, Audio]] = defaultdict(dict)
    for member in members:
        key, field = member.member.rpartition(".")[::2] if has_dotted_keys else _key_and_field(member.member)
        samples[key][field.lower()] = member
    return samples


def _read_text(member: Audio) -> str:
    if member.size > _LARGEST_TEXT:
        raise ValueError(f"{member.member} is too long for the text of an utterance.")
    try:
        return member.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{member.member} is not UTF-8 text. Save it as UTF-8.") from None


def _sample_values(fields: dict[str, Audio]) -> dict[str, Any]:
    """Return a sample's cells. Fields of other kinds, such as arrays and pickles, are never opened."""
    from_json: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for field, member in fields.items():
        name, _, ending = field.rpartition(".")
        if has_audio_ending(member.member):
            if "audio" in own:
                raise ValueError(f"it has both {own['audio']} and {member.member}. Keep one.")
            own["audio"] = _as_cell(member)
        elif ending == "json":
            try:
                from_json |= flatten_audio(json.loads(_read_text(member)))
            except (json.JSONDecodeError, AttributeError, RecursionError):
                raise ValueError(f"{member.member} is not one whole JSON object.") from None
        elif ending in ("txt", "lab"):
            own[name or "text"] = _read_text(member)
        elif role_of(field) not in ("", "audio"):
            own[field] = _read_text(member)
    return from_json | own


def _webdataset_rows(path: Path) -> Iterator[TableRow]:
    members: list[Audio] = []
    try:
        members.extend(tar_members(path))
    except BrokenShardError as error:
        if not members:
            raise
        yield TableRow(str(path), {}, split_error(path, error)[1])
    for key, fields in _group_members(members).items():
        try:
            yield TableRow(f"{path}, {key}", _sample_values(fields))
        except ValueError as error:
            yield TableRow(f"{path}, {key}", {}, str(error))


def read_webdataset(path: Path, context: ImportContext) -> Iterator[Clip]:
    first_audio = next((each for each in tar_members(path) if has_audio_ending(each.member)), None)
    if first_audio is None:
        raise NotAManifestError(f"{path}: it holds no audio.")
    if context.corpus.is_dir() and context.audio_index.with_stem(
        stem_of(posixpath.basename(first_audio.member))
    ):
        raise NotAManifestError(f"{path}: its audio is also in the folder, unpacked.")
    rows = functools.partial(_webdataset_rows, path)
    columns = list({name: None for row in itertools.islice(rows(), SAMPLE_ROWS) for name in row.values})
    if "text" not in context.columns and "text" not in map(role_of, columns):
        raise NotAManifestError(
            f"{path}: its audio has no text beside it, as KEY.txt or in KEY.json. Give the folder with its "
            "manifest, or name the field of the text with --columns text=NAME"
        )
    return read_table(Table(path, "a WebDataset shard", rows, columns), context)


class _NemoShards:
    """The members of a tarred set's shards. A shard is indexed on first use."""

    def __init__(self, tars: list[Path], report: Report) -> None:
        self._report = report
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
            self._report("truncated audio", *split_error(tar, error))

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


def read_json(path: Path, context: ImportContext) -> Iterator[Clip]:
    """Read a JSON manifest. In NeMo's tarred sets, its audio is in the shards beside it."""
    table = open_json(path)
    folder = path.absolute().parent
    if folder.name == "sharded_manifests":
        folder = folder.parent
    is_tarred = {"shard_id", "audio_filepath"} <= set(table.columns)
    tars = (
        sorted(tar for tar in folder.glob("[!.]*.tar") if _NEMO_SHARD.search(tar.name)) if is_tarred else []
    )
    if not tars:
        return read_table(table, context)
    is_repeat = path.parent.name == "sharded_manifests" and (folder / "tarred_audio_manifest.json").is_file()
    if is_repeat and path.parent != context.root:
        return iter(())  # tarred_audio_manifest.json has the same lines
    if (_NemoShards, folder) not in context.indexes:
        context.indexes[_NemoShards, folder] = _NemoShards(tars, context.report)
    shards = context.indexes[_NemoShards, folder]

    def rows() -> Iterator[TableRow]:
        for row in table.rows():
            values = {key: value for key, value in row.values.items() if key != "shard_id"}
            if name := row.text("audio_filepath"):
                values["audio_filepath"] = _as_cell(
                    shards.audio(row.text("shard_id").removesuffix(".0"), name)
                )
            yield row._replace(values=values)

    columns = [column for column in table.columns if column != "shard_id"]
    return read_table(Table(path, "NeMo's tarred set", rows, columns), context)
