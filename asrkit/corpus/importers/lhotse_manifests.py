"""lhotse's manifests (cuts, recordings with supervisions, Shar), and corpora that lhotse prepares by name.

Manifests are read as JSON, line by line, so that a fault has a line number. lhotse itself renders mixed and
transformed cuts.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError, some, suggestion
from asrkit.core.fingerprint import fingerprint
from asrkit.core.scratch import DiskMap
from asrkit.corpus.importers.clips import LOUDEST, WHOLE, Audio, Clip, Report, custom_json, parse_seconds
from asrkit.corpus.importers.columns import role_of
from asrkit.corpus.importers.context import ImportContext, NotAManifestError
from asrkit.corpus.importers.files import AudioFinder, raise_if_machine_failure, walk
from asrkit.corpus.importers.table_files import JSON_NAMES, json_rows
from asrkit.corpus.importers.tars import BrokenShardError, tar_members

_Manifest = dict[str, Any]
_SHARD = re.compile(r"cuts(\.\d+)\.jsonl(\.gz)?")
_STORED_ELSEWHERE = {"sources", "storage_type", "array"}
"""A custom field with one of these keys names a recording or an array, and is not kept."""
_DETAILS = {
    "text, speaker, times and channel": "each supervision's",
    "only kept, in custom": "its language, gender and custom values",
}


class _CutAudio(NamedTuple):
    audio: Audio
    channel: int
    """The index of the supervision's channel within `audio`."""
    offset: float = 0.0
    """Seconds from the start of `audio` to the start of the cut."""


@contextmanager
def _report_faults(place: str, report: Report) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        report("unreadable line", place, f"it lacks {error}.")
    except (TypeError, AttributeError, IndexError):
        report("unreadable line", place, "it does not have the form that lhotse writes.")
    except ValueError as error:
        report("unreadable line", place, str(error))


def _audio_to_render(cut: _Manifest, finder: AudioFinder, folder: Path) -> Audio:
    """Return audio that lhotse has to render. Its sources must be files, or commands that run in `folder`."""
    commands = []

    def only_audio(part: Any) -> Any:
        if isinstance(part, list):
            return [only_audio(item) for item in part]
        if not isinstance(part, dict):
            return part
        if part.get("type") == "file":
            return part | {"source": finder.locate(part["source"])}
        if part.get("type") == "command":
            if not part["source"].strip():
                raise ValueError("its command is empty.")
            commands.append(part["source"])
            return part
        if "source" in part and "channels" in part:
            raise ValueError(f"its audio comes from a {part['type']}, which is not read. Write it to a file.")
        # Features and custom fields may name pickles.
        return {key: only_audio(value) for key, value in part.items() if key not in ("features", "custom")}

    manifest = json.dumps(only_audio(cut))
    return Audio(str(folder.absolute()) if commands else "", command="; ".join(commands), cut=manifest)


def _recording_source(recording: _Manifest, channel: Any, finder: AudioFinder, folder: Path) -> _CutAudio:
    """Return the audio of a supervision's `channel`, which is one number or a list."""
    wanted = channel[0] if isinstance(channel, list) else channel
    source = next((source for source in recording["sources"] if wanted in source["channels"]), None)
    if source is None:
        raise ValueError(f"the recording {recording['id']} has no channel {wanted}.")
    if recording.get("transforms"):
        whole_cut = {
            "id": "",
            "start": 0,
            "duration": recording["duration"],
            "channel": wanted,
            "type": "MonoCut",
            "recording": recording,
        }
        return _CutAudio(_audio_to_render(whole_cut, finder, folder), 0)

    within = LOUDEST if isinstance(channel, list) else source["channels"].index(wanted)
    if source["type"] == "command":
        return _CutAudio(Audio(str(folder.absolute()), command=source["source"]), within)
    if source["type"] != "file":
        raise ValueError(f"its audio comes from a {source['type']}, which is not read. Write it to a file.")
    return _CutAudio(Audio(finder.locate(source["source"])), within)


def _custom_fields(manifest: _Manifest) -> _Manifest:
    fields: dict[str, Any] = {key: manifest.get(key) for key in ("language", "gender") if key in manifest}
    for key, value in (manifest.get("custom") or {}).items():
        if not (isinstance(value, dict) and value.keys() & _STORED_ELSEWHERE):
            fields[key] = value
    return fields


def _clip(supervision: _Manifest, source: _CutAudio, place: str, cut_fields: _Manifest) -> Clip:
    start = source.offset + parse_seconds(supervision["start"])
    duration = parse_seconds(supervision["duration"])
    text = supervision.get("text")
    speaker = supervision.get("speaker")
    return Clip(
        audio=source.audio,
        text="" if text is None else str(text),
        place=place,
        id=str(supervision["id"]),
        speaker="" if speaker is None else str(speaker),
        start=start,
        end=start + duration if duration >= 0 else WHOLE,
        channel=source.channel,
        custom=custom_json(cut_fields | _custom_fields(supervision)),
        language=str(supervision.get("language") or ""),
    )


def _records(path: Path, report: Report) -> Iterator[tuple[_Manifest, str]]:
    for row in json_rows(path):
        if row.fault:
            report("unreadable line", row.place, row.fault)
        else:
            yield dict(row.values), row.place


def _manifest_type(path: Path) -> str:
    """Return "cuts", "supervisions" or "recordings", by the keys of the first records, or "" for other JSON."""
    keys = {key for row in itertools.islice(json_rows(path), 5) for key in row.values}
    if keys & {"supervisions", "tracks"}:
        return "cuts"
    if {"audio", "text"} <= set(map(role_of, keys)):
        return ""
    if "recording_id" in keys:
        return "supervisions"
    return "recordings" if {"id", "sources"} <= keys else ""


def _index_recordings(root: Path, context: ImportContext) -> tuple[list[Path], DiskMap]:
    """Return the manifests of recordings in `root` and, if the corpus is a folder, below it; and their records."""
    paths = []
    for folder, folders, names in walk(root):
        for name in names:
            with suppress(AsrkitError):
                if re.fullmatch(JSON_NAMES, name.lower()) and _manifest_type(folder / name) == "recordings":
                    paths.append(folder / name)
        if context.corpus.is_file():
            folders.clear()
    recordings = DiskMap()
    for path in paths:
        context.used_files.add(os.path.abspath(path))
        for recording, place in _records(path, context.report):
            with _report_faults(place, context.report):
                key = recording["id"]
                if not recordings.add(key, recording) and recordings.get(key) != recording:
                    context.report("duplicate", place, f"an earlier recording has the id {key}, and is used.")
    return paths, recordings


def _supervision_clips(path: Path, context: ImportContext) -> Iterator[Clip]:
    if "recordings" not in context.indexes:
        context.indexes["recordings"] = _index_recordings(context.root, context)
    recording_files, recordings = context.indexes["recordings"]
    if not recording_files:
        raise AsrkitError(
            f"{path} holds supervisions, but no file beside it holds their recordings. Add that file."
        )
    finder = context.audio_finder(recording_files[0])
    context.summary.begin(path, "lhotse's supervisions", {"audio": some(recording_files)} | _DETAILS)
    for supervision, place in _records(path, context.report):
        with _report_faults(place, context.report):
            recording = recordings.get(supervision["recording_id"])
            if recording is None:
                context.report(
                    "missing audio", place, f"there is no recording {supervision['recording_id']}."
                )
                continue
            source = _recording_source(recording, supervision.get("channel", 0), finder, path.parent)
            yield _clip(supervision, source, place, {})


def read_supervisions(path: Path, context: ImportContext) -> Iterator[Clip]:
    """If the user gave a manifest of recordings, the supervisions of the same name are read."""
    manifest_type = _manifest_type(path)
    if manifest_type == "recordings" and path == context.corpus:
        path = path.with_name(path.name.replace("recordings", "supervisions"))
        if not path.is_file() or _manifest_type(path) != "supervisions":
            raise AsrkitError(
                f"{context.corpus} holds recordings, without text. Give the supervisions, or their folder."
            )
    elif manifest_type != "supervisions":
        raise NotAManifestError(f"{path}: it does not hold lhotse's supervisions.")
    return _supervision_clips(path, context)


def _shard_members(path: Path, report: Report) -> dict[str, Audio]:
    """Return the audio in a Shar shard, by cut id."""
    members = {}
    try:
        for audio in tar_members(path):
            key, _, ending = audio.member.rpartition(".")
            if ending not in ("json", "nodata", "nometa"):
                members[key] = audio
    except (OSError, BrokenShardError) as error:
        raise_if_machine_failure(error)
        report("undecodable audio", str(path), f"the shard is missing or damaged ({error}).")
    return members


def _cut_clips(path: Path, context: ImportContext) -> Iterator[Clip]:
    context.summary.begin(path, "lhotse's cuts", _DETAILS)
    report, finder = context.report, context.audio_finder(path)
    shard = _SHARD.fullmatch(path.name)
    tar = path.with_name(f"recording{shard[1]}.tar") if shard else None
    shard_members = functools.cache(_shard_members)
    for cut, place in _records(path, report):
        with _report_faults(place, report):
            supervisions = cut.get("supervisions") or []
            audio = None  # set if the cut has audio of its own, and is not a segment of a recording's file
            if "tracks" in cut:
                from lhotse.cut.set import deserialize_cut

                audio = _audio_to_render(cut, finder, path.parent)
                supervisions = [
                    each.to_dict() for each in deserialize_cut(json.loads(audio.cut)).supervisions
                ]
            elif not cut.get("recording"):
                raise ValueError("the cut has no recording. Give cuts with their audio.")
            elif tar and cut["recording"]["sources"][0]["type"] == "shar":
                audio = shard_members(tar, report).get(cut["id"])
                if audio is None:
                    report("missing audio", place, f"{cut['id']} is not in {tar}.")
                    continue
            if not supervisions:
                report("no transcript", place, f"the cut {cut['id']} has no supervision.")

            for supervision in supervisions:
                channel = supervision.get("channel", 0)
                if audio is None:
                    source = _recording_source(cut["recording"], channel, finder, path.parent)
                    source = source._replace(offset=parse_seconds(cut.get("start", 0)))
                elif isinstance(cut.get("channel"), list) and channel in cut["channel"]:
                    source = _CutAudio(audio, cut["channel"].index(channel))
                else:
                    source = _CutAudio(audio, LOUDEST)
                yield _clip(supervision, source, place, _custom_fields(cut))


def read_cuts(path: Path, context: ImportContext) -> Iterator[Clip]:
    if _manifest_type(path) != "cuts":
        raise NotAManifestError(f"{path}: it does not hold lhotse's cuts.")
    return _cut_clips(path, context)


def prepare_with_lhotse(name: str, corpus: Path, work: Path) -> Path:
    """Return a folder of manifests from lhotse's recipe of this name. They are made once, under `work`."""
    folder = work / f"{name}-{fingerprint(str(corpus.absolute()))}"
    if folder.is_dir():
        return folder
    from lhotse import recipes

    known = [each.removeprefix("prepare_") for each in dir(recipes) if each.startswith("prepare_")]
    recipe = name.lower().replace("-", "_")
    if recipe not in known:
        raise AsrkitError(
            f'lhotse has no corpus "{name}".{suggestion(recipe, known)} It has: {", ".join(known)}.'
        )
    prepare = getattr(recipes, f"prepare_{recipe}")
    by_hand = (
        f"Run `lhotse prepare {recipe.replace('_', '-')}` yourself, and give the folder of its manifests."
    )
    parameters = inspect.signature(prepare).parameters
    paths = [key for key, each in parameters.items() if each.default is each.empty and key != "output_dir"]
    if len(paths) > 1 or "output_dir" not in parameters:
        raise AsrkitError(f"lhotse needs more than one path for {name}: {', '.join(paths)}. {by_hand}")

    with atomic_path(folder) as partial:
        partial.mkdir()
        try:
            prepare(corpus.absolute(), output_dir=partial)
        except Exception as error:  # each of lhotse's recipes fails in its own way
            raise_if_machine_failure(error)
            raise AsrkitError(
                f"{corpus}: lhotse cannot prepare it as {name} ({error!r}). {by_hand}"
            ) from None
        if not any(partial.iterdir()):
            raise AsrkitError(
                f"{corpus}: lhotse finds nothing of {name} there. Give the corpus's own folder."
            )
    return folder
