"""Reading whatever corpus a path holds: finding its manifests, and choosing those that hold it once."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.corpus.importers.clips import Clip, split_named
from asrkit.corpus.importers.context import ImportContext, NotAManifestError
from asrkit.corpus.importers.files import has_audio_ending, split_error, stem_of, walk
from asrkit.corpus.importers.formats import FORMATS, NEVER_READ, TABLE, CorpusFormat, why_unsupported
from asrkit.corpus.importers.sidecars import (
    TEXT_ENDINGS,
    TIMED_ENDINGS,
    has_recording,
    read_recording,
    read_sidecar_folder,
)

_DEPTH = 3
"""Manifests are searched for this many folders down."""
_MOST_NAMESAKES = 20
"""If more of a folder's files are named after recordings, each describes its recording, and none is a manifest."""
_SHARD_OR_ENDING = re.compile(r"(\d+-of-\d+.*|\d+\.(tar|parquet|pq|arrow)|(\.\d+|[-_]0\d\d+)?\.\w+(\.gz)?)$")


class _Manifest(NamedTuple):
    path: Path
    format: CorpusFormat
    split: str
    clips: Iterator[Clip]


def _open_manifest(path: Path, formats: Sequence[CorpusFormat], context: ImportContext) -> _Manifest:
    """Return the manifest in the first of `formats` that takes it. If none does, raise the last one's error."""
    if cause := why_unsupported(path.name):
        raise NotAManifestError(f"{path}: {cause}")
    for format in formats[:-1]:
        with suppress(NotAManifestError):
            return _Manifest(path, format, context.split_of(path), format.read(path, context))
    return _Manifest(path, formats[-1], context.split_of(path), formats[-1].read(path, context))


def _open_folder(folder: Path, names: Sequence[str], context: ImportContext) -> _Manifest | None:
    """Return the manifest of a folder that is read as a whole, such as a Kaldi directory."""
    for format in FORMATS:
        if format.reads_folder and any(map(format.matches, names)):
            with suppress(NotAManifestError):
                return _Manifest(folder, format, context.split_of(folder), format.read(folder, context))
    return None


def _file_formats(name: str) -> list[CorpusFormat]:
    return [format for format in FORMATS if not format.reads_folder and format.matches(name)]


def _is_named_after_audio(name: str, context: ImportContext) -> bool:
    stems = {stem_of(name), stem_of(stem_of(name))}
    return any(context.audio_index.with_stem(stem + ending) for stem in stems for ending in ("", "_mic1"))


def _find_manifests(context: ImportContext) -> tuple[list[_Manifest], dict[Path, AsrkitError]]:
    """Return the manifests under the corpus's folder, and the errors of the files that might have been manifests."""
    manifests, errors = [], {}
    for folder, folders, names in walk(context.root):
        is_shallow = len(folder.relative_to(context.root).parts) <= _DEPTH
        names = [name for name in names if not has_audio_ending(name)]
        if is_shallow and (whole := _open_folder(folder, names, context)):
            manifests.append(whole)
            folders.clear()  # Kaldi keeps copies in split4/ and the like
            continue
        for pattern, reason in NEVER_READ.items():
            for entries in (names, folders):
                for name in list(filter(re.compile(pattern).fullmatch, entries)):
                    context.summary.skip(folder / name, reason)
                    entries.remove(name)

        candidates, namesakes = {}, set()
        for name in names:
            formats = _file_formats(name)
            if any(format.at_any_depth for format in formats):
                candidates[name] = formats
            elif is_shallow and (formats or why_unsupported(name)):
                candidates[name] = formats
                if _is_named_after_audio(name, context):
                    namesakes.add(name)
        for name, formats in candidates.items():
            # a.txt beside a.wav is its transcript, but data.csv may list the segments of data.wav.
            if name in namesakes and (
                len(namesakes) > _MOST_NAMESAKES or name.lower().endswith(TEXT_ENDINGS)
            ):
                continue
            try:
                manifests.append(_open_manifest(folder / name, formats, context))
            except AsrkitError as error:
                if name not in namesakes:
                    errors[folder / name] = error.with_traceback(None)
    return manifests, errors


def _choose(manifests: list[_Manifest], context: ImportContext) -> list[_Manifest]:
    """Return the manifests that together hold the corpus once."""

    def narrow(kept: list[_Manifest], reason: str) -> list[_Manifest]:
        kept_paths = {manifest.path for manifest in kept}
        for manifest in manifests if kept else ():
            if manifest.path not in kept_paths:
                context.summary.skip(manifest.path, reason)
        return kept or manifests

    in_language = [manifest for manifest in manifests if context.is_in_language_folder(manifest.path)]
    if in_language:
        context.used_flags.add("--language")
    manifests = narrow(in_language, f"the language is not {context.language}")

    chosen: list[_Manifest] = []
    for format in FORMATS:  # a later format only adds splits, as test.jsonl does to train.csv
        splits = {manifest.split for manifest in chosen}
        if "" not in splits:
            known = splits | {""} if chosen else set()
            chosen += [
                manifest
                for manifest in manifests
                if manifest.format is format and manifest.split not in known
            ]
    manifests = narrow(
        chosen, "the corpus is read in another format. To read this file, give it as the corpus"
    )

    if any(manifest.split == "train" for manifest in manifests):
        reason = "it names no split, so it probably repeats the splits. To read it, put train in its name"
        manifests = narrow([manifest for manifest in manifests if manifest.split], reason)
    return manifests


def _raise_for_lost_parts(errors: dict[Path, AsrkitError], manifests: Sequence[_Manifest]) -> None:
    """Raise the error of a file that plainly belongs to the corpus: a split, a shard, or a manifest's namesake."""
    names = {manifest.path.name for manifest in manifests}
    endings = {manifest.path.suffix for manifest in manifests}
    shards = {re.sub(r"\d", "", name) for name in names if name.endswith(".tar")}
    for path, error in errors.items():
        is_compressed_shard = re.sub(r"\d", "", path.stem) in shards and path.stem not in names
        is_split_or_shard = path.suffix in endings and (
            split_named(path.name) or path.suffix in (".parquet", ".arrow", ".tar")
        )
        is_part = (is_split_or_shard or path.name in names) and not isinstance(error, NotAManifestError)
        if is_compressed_shard or is_part:
            raise error


def _subset_of(manifest: _Manifest, root: Path) -> str:
    """Return a manifest's path from `root`, up to its last part that names a split, without a shard's number."""
    parts = list(manifest.path.relative_to(root).parts)
    if manifest.path.is_file():
        parts[-1] = _SHARD_OR_ENDING.sub("", parts[-1])
    while parts and not split_named(parts[-1]):
        parts.pop()
    return "/".join(parts)


def _read_manifest(manifest: _Manifest, context: ImportContext) -> Iterator[Clip]:
    context.summary.begin(manifest.path, manifest.format.name, {})  # a reader may begin again, with details
    subset = _subset_of(manifest, context.root) if manifest.split else ""
    for clip in manifest.clips:
        yield clip._replace(split=clip.split or manifest.split, subset=clip.subset or subset)


def _read_folder(context: ImportContext) -> Iterator[Clip]:
    manifests, errors = _find_manifests(context)
    lists_every_file = bool(manifests)
    if manifests:
        manifests = _choose(manifests, context)
        _raise_for_lost_parts(errors, manifests)
        for manifest in manifests:
            for clip in _read_manifest(manifest, context):
                lists_every_file &= not (clip.audio.command or clip.audio.cut)
                mark_used = context.used_files.add if clip.audio.size else context.audio_index.mark_used
                mark_used(os.path.abspath(clip.audio.path))
                yield clip
    else:
        is_empty = True
        for clip in read_sidecar_folder(context):
            is_empty = False
            yield clip
        refused = [path for path, error in errors.items() if not isinstance(error, NotAManifestError)]
        if refused and is_empty:
            raise errors[min(refused, key=lambda path: not split_named(path.name))]
        errors = {
            path: error for path, error in errors.items() if path in refused or path.suffix.lower() != ".txt"
        }

    for path, error in errors.items():
        if os.path.abspath(path) not in context.used_files:
            context.summary.skip(*split_error(path, error))
    for unused in context.audio_index.unused() if lists_every_file else ():
        context.summary.skip(unused, "no utterance that was read has this audio")


def _read_file(path: Path, context: ImportContext) -> Iterator[Clip]:
    if has_audio_ending(path.name) or path.name.lower().endswith(TIMED_ENDINGS):
        return read_recording(path, context)
    names = os.listdir(path.parent) if path.name in ("text", "segments") else [path.name]
    if whole := _open_folder(path.parent, names, context):
        return _read_manifest(whole, context)
    try:
        return _read_manifest(_open_manifest(path, _file_formats(path.name) or [TABLE], context), context)
    except NotAManifestError:
        if has_recording(path):
            return read_recording(path, context)
        raise


def read_corpus(context: ImportContext) -> Iterator[Clip]:
    """Yield the clips of a folder or of one file. Afterwards `context.summary` says how they were read."""
    clips = _read_folder(context) if context.corpus.is_dir() else _read_file(context.corpus, context)
    yield from map(context.summary.add, clips)
    if context.language and "--language" not in context.used_flags:
        cause = f"no subtitle file, folder or column of {context.corpus} has that name, so everything is read"
        context.summary.skip(f"--language {context.language}", cause)
