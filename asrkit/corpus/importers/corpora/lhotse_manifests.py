"""lhotse's manifests: cuts, recordings with supervisions, and the shards of Shar.

They are read as JSON, line by line, so that a fault has a place. lhotse itself renders whatever is more than a
stretch of one file.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.core.scratch import DiskMap
from asrkit.corpus.importers.clips import LOUDEST, WHOLE, Audio, Clip, Report, custom_json, seconds
from asrkit.corpus.importers.job import ImportJob
from asrkit.corpus.importers.lines import raise_if_machine_failure
from asrkit.corpus.importers.paths import PathFinder
from asrkit.corpus.importers.tables.json_lines import json_records
from asrkit.corpus.importers.tables.tars import BrokenShardError, tar_members

_Manifest = dict[str, Any]
_SHARD = re.compile(r"cuts(\.\d+)\.jsonl(\.gz)?")
_STORED_ELSEWHERE = {"sources", "storage_type", "array"}
"""A custom field with one of these keys names a recording or an array, and is no value of its own."""
_DETAILS = {
    "text, speaker, times and channel": "each supervision's",
    "only kept, in custom": "its language, gender and custom values",
}


class _Source(NamedTuple):
    audio: Audio
    channel: int
    """Within that audio."""
    offset: float = 0.0
    """Seconds from its start to where a supervision's times count from."""


@contextmanager
def _reported(place: str, report: Report) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        report("unreadable line", place, f"it lacks {error}.")
    except (TypeError, AttributeError, IndexError):
        report("unreadable line", place, "it does not have the form that lhotse writes.")
    except ValueError as error:
        report("unreadable line", place, str(error))


def _rendered(cut: _Manifest, finder: PathFinder, folder: Path) -> Audio:
    """Return a cut's audio, which must all come from files, or from commands that run in `folder`."""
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


def _recording_source(recording: _Manifest, channel: Any, finder: PathFinder, folder: Path) -> _Source:
    """`channel` is a supervision's: one number, or a list."""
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
        return _Source(_rendered(whole_cut, finder, folder), 0)

    within = LOUDEST if isinstance(channel, list) else source["channels"].index(wanted)
    if source["type"] == "command":
        return _Source(Audio(str(folder.absolute()), command=source["source"]), within)
    if source["type"] != "file":
        raise ValueError(f"its audio comes from a {source['type']}, which is not read. Write it to a file.")
    return _Source(Audio(finder.locate(source["source"])), within)


def _own_fields(manifest: _Manifest) -> _Manifest:
    fields: dict[str, Any] = {key: manifest.get(key) for key in ("language", "gender") if key in manifest}
    for key, value in (manifest.get("custom") or {}).items():
        if not (isinstance(value, dict) and value.keys() & _STORED_ELSEWHERE):
            fields[key] = value
    return fields


def _clip(supervision: _Manifest, source: _Source, place: str, cut_fields: _Manifest) -> Clip:
    start = source.offset + seconds(supervision["start"])
    duration = seconds(supervision["duration"])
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
        custom=custom_json(cut_fields | _own_fields(supervision)),
        language=str(supervision.get("language") or ""),
    )


def _read_recordings(paths: Sequence[Path], report: Report) -> DiskMap:
    recordings = DiskMap()
    for path in paths:
        for recording, place in json_records(path, report):
            with _reported(place, report):
                key = recording["id"]
                if not recordings.add(key, recording) and recordings.get(key) != recording:
                    report("duplicate", place, f"an earlier recording has the id {key}, and is used.")
    return recordings


def read_supervisions(
    listed: Sequence[tuple[Path, str]], recording_files: Sequence[Path], job: ImportJob
) -> Iterator[Clip]:
    """`listed` gives each file of supervisions with its split. A recording may be in any of `recording_files`."""
    if not recording_files:
        raise AsrkitError(
            f"{listed[0][0]} holds supervisions, and no file beside it recordings. Put those there."
        )
    recordings = _read_recordings(recording_files, job.report)
    finder = PathFinder(recording_files[0])
    for path, split in listed:
        reading = job.readings.add(path, "lhotse's supervisions", _DETAILS)
        subset = job.subset_of(path) if split else ""
        for recording_file in recording_files:
            reading.mention("audio", str(recording_file))
        for supervision, place in json_records(path, job.report):
            with _reported(place, job.report):
                recording = recordings.get(supervision["recording_id"])
                if recording is None:
                    job.report(
                        "missing audio", place, f"there is no recording {supervision['recording_id']}."
                    )
                    continue
                source = _recording_source(recording, supervision.get("channel", 0), finder, path.parent)
                clip = _clip(supervision, source, place, {})
                yield clip._replace(split=split, reading=reading.number, subset=subset)


def _shard_members(path: Path, report: Report) -> dict[str, Audio]:
    """Return where each cut's audio lies in a shard. Only the headers are read."""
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


class _CutFile:
    def __init__(self, path: Path, report: Report) -> None:
        self._path = path
        self._report = report
        self._finder = PathFinder(path)
        shard = _SHARD.fullmatch(path.name)
        self._tar = path.with_name(f"recording{shard[1]}.tar") if shard else None
        self._members: dict[str, Audio] | None = None

    def _member(self, tar: Path, key: str) -> Audio | None:
        if self._members is None:
            self._members = _shard_members(tar, self._report)
        return self._members.get(key)

    def clips(self, cut: _Manifest, place: str) -> Iterator[Clip]:
        supervisions = cut.get("supervisions") or []
        own_audio = None  # the cut's alone, where it is no stretch of a recording's file
        if "tracks" in cut:
            from lhotse.cut.set import deserialize_cut

            own_audio = _rendered(cut, self._finder, self._path.parent)
            mixed = deserialize_cut(json.loads(own_audio.cut))
            supervisions = [supervision.to_dict() for supervision in mixed.supervisions]
        elif not cut.get("recording"):
            raise ValueError("the cut has no recording. Give cuts with their audio.")
        elif self._tar and cut["recording"]["sources"][0]["type"] == "shar":
            own_audio = self._member(self._tar, cut["id"])
            if own_audio is None:
                self._report("missing audio", place, f"{cut['id']} is not in {self._tar}.")
                return
        if not supervisions:
            self._report("no transcript", place, f"the cut {cut['id']} has no supervision.")

        for supervision in supervisions:
            channel = supervision.get("channel", 0)
            if own_audio is None:
                source = _recording_source(cut["recording"], channel, self._finder, self._path.parent)
                source = source._replace(offset=seconds(cut.get("start", 0)))
            elif isinstance(cut.get("channel"), list) and channel in cut["channel"]:
                source = _Source(own_audio, cut["channel"].index(channel))
            else:
                source = _Source(own_audio, LOUDEST)
            yield _clip(supervision, source, place, _own_fields(cut))


def read_cuts(path: Path, split: str, job: ImportJob) -> Iterator[Clip]:
    reading = job.readings.add(path, "lhotse's cuts", _DETAILS)
    cut_file = _CutFile(path, job.report)
    for cut, place in json_records(path, job.report):
        with _reported(place, job.report):
            for clip in cut_file.clips(cut, place):
                yield clip._replace(split=split, reading=reading.number)
