"""lhotse's manifests: cuts, recordings with supervisions, and the shards of Shar.

They are read as JSON, line by line, so that a fault has a place. lhotse itself renders whatever is more than a
stretch of one file.
"""

from __future__ import annotations

import json
import re
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from asrkit.core.errors import AsrkitError
from asrkit.core.scratch import DiskMap
from asrkit.data.importers.clips import Audio, Clip, Report, seconds
from asrkit.data.importers.paths import PathFinder
from asrkit.data.importers.tables.json_lines import entries

_SHARD = re.compile(r"cuts(\.\d+)\.jsonl(\.gz)?")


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


def _rendered(cut: dict[str, Any], find: PathFinder) -> Audio:
    def located(part: Any) -> Any:
        if isinstance(part, list):
            return [located(each) for each in part]
        if not isinstance(part, dict):
            return part
        if part.get("type") == "file":
            return part | {"source": find(part["source"])}
        if "source" in part and "channels" in part:
            raise ValueError(
                f"audio from a {part['type']} cannot be mixed or transformed here. Write it to a file."
            )
        # Features and custom fields may name pickles, and only the audio is wanted.
        return {key: located(value) for key, value in part.items() if key not in ("features", "custom")}

    return Audio(cut=json.dumps(located(cut)))


def _audio(recording: dict[str, Any], channel: Any, find: PathFinder, folder: Path) -> tuple[Audio, int]:
    """Return the audio, and the channel within it."""
    wanted = channel[0] if isinstance(channel, list) else channel
    source = next((each for each in recording["sources"] if wanted in each["channels"]), None)
    if source is None:
        raise ValueError(f"the recording {recording['id']} has no channel {wanted}.")
    if recording.get("transforms"):
        whole = {
            "id": "",
            "start": 0,
            "duration": recording["duration"],
            "channel": wanted,
            "type": "MonoCut",
        }
        return _rendered(whole | {"recording": recording}, find), 0
    within = source["channels"].index(wanted) if wanted == channel else -1
    if source["type"] == "command":
        return Audio(str(folder.absolute()), command=source["source"]), within
    if source["type"] != "file":
        raise ValueError(f"its audio comes from a {source['type']}, which is not read. Write it to a file.")
    return Audio(find(source["source"])), within


def _clip(
    supervision: dict[str, Any], audio: Audio, channel: int, shift: float, place: str, split: str
) -> Clip:
    start, duration = shift + seconds(supervision["start"]), seconds(supervision["duration"])
    text, speaker = (
        str(value) if (value := supervision.get(k)) is not None else "" for k in ("text", "speaker")
    )
    end = start + duration if duration >= 0 else -1
    return Clip(audio, text, place, str(supervision["id"]), speaker, start, end, channel, split)


def read_supervisions(
    listed: Sequence[tuple[Path, str]], recording_files: Sequence[Path], report: Report
) -> Iterator[Clip]:
    """`listed` gives each file of supervisions with its split. A recording may be in any of `recording_files`."""
    if not recording_files:
        raise AsrkitError(
            f"{listed[0][0]} holds supervisions, and no file beside it recordings. Put those there."
        )
    recordings, find = DiskMap(), PathFinder(recording_files[0])
    for path in recording_files:
        for recording, place in entries(path, report):
            with _reported(place, report):
                if (
                    not recordings.add(recording["id"], recording)
                    and recordings.get(recording["id"]) != recording
                ):
                    report(
                        "duplicate", place, f"an earlier recording has the id {recording['id']}, and is used."
                    )
    for path, split in listed:
        for supervision, place in entries(path, report):
            with _reported(place, report):
                if recording := recordings.get(supervision["recording_id"]):
                    audio, channel = _audio(recording, supervision.get("channel", 0), find, path.parent)
                    yield _clip(supervision, audio, channel, 0, place, split)
                else:
                    report("missing audio", place, f"there is no recording {supervision['recording_id']}.")


def _members(path: Path, report: Report) -> dict[str, Audio]:
    """Return where each cut's audio lies in a shard. Only the headers are read."""
    found, size = {}, path.stat().st_size if path.is_file() else 0
    try:
        with tarfile.open(path, "r:") as shard:
            for member in shard:
                key, _, ending = member.name.rpartition(".")
                if ending not in ("json", "nodata", "nometa") and member.offset_data + member.size <= size:
                    found[key] = Audio(str(path.absolute()), member.offset_data, member.size, member.name)
    except (OSError, tarfile.TarError) as error:
        report("undecodable audio", str(path), f"the shard is missing or damaged ({error}).")
    return found


def read_cuts(path: Path, split: str, report: Report) -> Iterator[Clip]:
    find, shard = PathFinder(path), _SHARD.fullmatch(path.name)
    tar = path.with_name(f"recording{shard[1]}.tar") if shard else None
    members: dict[str, Audio] | None = None
    for cut, place in entries(path, report):
        with _reported(place, report):
            fixed, shift, said = None, seconds(cut.get("start", 0)), cut.get("supervisions") or []
            if "tracks" in cut:
                from lhotse.cut.set import deserialize_cut

                fixed = _rendered(cut, find)
                said = [each.to_dict() for each in deserialize_cut(json.loads(fixed.cut)).supervisions]
            elif not cut.get("recording"):
                raise ValueError("the cut has no recording. Give cuts with their audio.")
            elif tar and cut["recording"]["sources"][0]["type"] == "shar":
                members = _members(tar, report) if members is None else members
                if (fixed := members.get(cut["id"])) is None:
                    report("missing audio", place, f"{cut['id']} is not in {tar}.")
                    continue
            if not said:
                report("no transcript", place, f"the cut {cut['id']} has no supervision.")
            for supervision in said:
                channel = supervision.get("channel", 0)
                if fixed is None:
                    yield _clip(
                        supervision,
                        *_audio(cut["recording"], channel, find, path.parent),
                        shift,
                        place,
                        split,
                    )
                else:
                    channels = cut.get("channel")
                    at = channels.index(channel) if isinstance(channels, list) and channel in channels else -1
                    yield _clip(supervision, fixed, at, 0, place, split)
