"""The audio that lhotse manifests describe. Entries stay dicts, as JSON has them, and `files.py` decodes."""

from __future__ import annotations

import copy
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_lines
from asrkit.data.audio.files import UnreadableAudio, read_info, read_span
from asrkit.data.audio.shards import read_member, shard_of
from asrkit.data.audio.stream import AudioStream

AUDIO_FIELDS = ("copy", "bytes")
"""In a manifest's `custom`: the name of a converted copy, or the arguments of `read_member` for audio in a shard."""
_LENGTH_TOLERANCE = 0.5
"""Seconds by which audio may be shorter than its manifest says, as in lhotse. The rest is filled with zeros."""
_TRANSFORMS = ("Speed", "Tempo", "Volume")
"""The lhotse transforms that are applied. Others can name further recordings, and so commands."""
_SUPERVISION_KEYS = {"id", "recording_id", "start", "duration"}


def make_recording(recording_id: str, path: Path) -> dict[str, Any]:
    """Return lhotse's entry for an audio file. Raise `UnreadableAudio` if it is none."""
    info = read_info(path)
    channels = list(range(info.channels))
    return {
        "id": recording_id,
        "sources": [{"type": "file", "channels": channels, "source": str(path)}],
        "sampling_rate": info.rate,
        "num_samples": info.samples,
        "duration": info.seconds,
        "channel_ids": channels,
    }


def audio_fields(entry: dict[str, Any]) -> dict[str, Any] | None:
    """Return those `custom` fields of a cut or a supervision that say where its audio is."""
    custom = entry.get("custom") or {}
    return {key: custom[key] for key in AUDIO_FIELDS if key in custom} or None


def make_cut(recording: dict[str, Any], supervision: dict[str, Any], speed: float = 1.0) -> dict[str, Any]:
    """Return lhotse's entry for the cut of one supervision. The supervision's `custom` becomes the cut's."""
    from lhotse import MonoCut, Recording, SupervisionSegment

    # lhotse never sees `custom`: it would take a user's field that has a `width` for an image, for example.
    segment = SupervisionSegment.from_dict(supervision | {"custom": None})
    cut = MonoCut(
        id=segment.id,
        start=segment.start,
        duration=segment.duration,
        channel=segment.channel,
        supervisions=[dataclasses.replace(segment, start=0)],
        recording=Recording.from_dict(dict(recording)),
    )
    entry = (cut if speed == 1 else cut.perturb_speed(speed)).to_dict()
    return entry | {"custom": supervision["custom"]} if supervision.get("custom") else entry


def read_cut(cut: dict[str, Any]) -> tuple[np.ndarray, int]:
    """Return a cut's channel as float32 [samples], and the rate. Commands in a manifest are never run."""
    recording = cut["recording"]
    rate = recording["sampling_rate"]
    source = _source_of_channel(recording, cut["channel"])
    transforms = _parse_transforms(recording)
    start = cut["start"]
    seconds = cut["duration"]
    for transform in reversed(transforms):
        start, seconds = transform.reverse_timestamps(start, seconds, rate)

    path = source["source"]
    place_in_shard = (cut.get("custom") or {}).get("bytes")
    try:
        audio = read_member(shard_of(path), *place_in_shard) if place_in_shard else Path(path)
        channels = read_span(audio, start, seconds, rate)
        samples = np.ascontiguousarray(channels[:, source["channels"].index(cut["channel"])])
    except (
        UnreadableAudio,
        FileNotFoundError,
        NotADirectoryError,
        IsADirectoryError,
        ValueError,
        IndexError,
    ):
        samples = np.empty(0, np.float32)
    if not len(samples) or len(samples) < (seconds - _LENGTH_TOLERANCE) * rate:
        raise AsrkitError(
            f"{path}: the audio is missing, truncated or undecodable. Replace the file, or remove its transcript."
        )

    for transform in transforms:
        samples = transform(samples[None], rate)[0]
    length = count_samples(cut["duration"], rate)
    return samples[:length] if len(samples) >= length else np.pad(samples, (0, length - len(samples))), rate


def count_samples(seconds: float, rate: int) -> int:
    """Return the samples in a duration, with halves rounded up as lhotse rounds them."""
    return int(round(seconds * rate, 8) + 0.5)


def _source_of_channel(recording: dict[str, Any], channel: int) -> dict[str, Any]:
    for source in recording["sources"]:
        if source["type"] != "file":
            raise AsrkitError(
                f"the recording {recording['id']} comes from a {source['type']}, not a file. Write it to a file."
            )
        if channel in source["channels"]:
            return source
    raise AsrkitError(f"the recording {recording['id']} has no channel {channel}. Correct the manifest.")


def _parse_transforms(recording: dict[str, Any]) -> list[Any]:
    """Return the recording's lhotse transforms, without Resample: the reader itself gives the manifest's rate."""
    entries = [entry for entry in recording.get("transforms") or () if entry["name"] != "Resample"]
    if not entries:
        return []
    for entry in entries:
        if entry["name"] not in _TRANSFORMS:
            raise AsrkitError(
                f"the recording {recording['id']} has lhotse's transform {entry['name']}, which is not applied here. "
                "Write its audio to a file, as with lhotse's save_audios."
            )
    from lhotse.augmentation import AudioTransform

    return [AudioTransform.from_dict(entry) for entry in entries]


class Segment(NamedTuple):
    """A supervision of a user's manifest, with what it takes to read its audio."""

    supervision: dict[str, Any]
    """The manifest entry's own dict, so changing it changes the entry."""
    recording: dict[str, Any] | None
    start: float
    """Seconds into the recording. Negative if the supervision begins before its cut."""
    place: str
    """FILE:LINE"""
    cut: dict[str, Any] | None = None
    """The entry that holds the supervision, if that is a cut."""

    def audio(self) -> AudioStream:
        """Return the segment's samples, of its first channel if it has several."""
        from lhotse import Recording

        name = f"{self.place}: {self.supervision['id']}"
        if self.recording is None:
            raise AsrkitError(
                f"{name} has no recording. Give cuts that hold theirs, or recordings and supervisions."
            )
        try:
            recording = Recording.from_dict(copy.deepcopy(self.recording))  # lhotse alters the dict
            duration = min(self.supervision["duration"], recording.duration - self.start)
        except (KeyError, TypeError, ValueError, AssertionError):
            raise AsrkitError(
                f"{name}: its recording is not one of lhotse's. Write the manifest again."
            ) from None
        if self.start < 0 or duration <= 0:
            raise AsrkitError(f"{name} lies outside its cut or recording. Correct its start and duration.")
        channel = self.supervision.get("channel", 0)
        has_own_file = os.path.isfile(recording.sources[0].source)
        cut = {
            "recording": self.recording,
            "start": self.start,
            "duration": duration,
            "channel": channel[0] if isinstance(channel, list) else channel,
            "custom": None if has_own_file else audio_fields(self.cut or self.supervision),
        }
        return AudioStream.of_samples(*read_cut(cut), name)


def is_manifest(path: Path) -> bool:
    return path.name.lower().endswith((".jsonl", ".jsonl.gz"))


def _has_keys(entry: object, keys: set[str]) -> bool:
    return isinstance(entry, dict) and keys <= entry.keys()


def _read_entries(path: Path, keys: set[str], kind: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each line's object, which must have `keys`, and FILE:LINE."""
    for number, line in read_lines(path):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
        except ValueError:
            entry = None
        if not _has_keys(entry, keys):
            raise AsrkitError(
                f"{path}:{number}: this is not one of lhotse's {kind}. Give cuts, or recordings and then supervisions."
            )
        yield entry, f"{path}:{number}"


def _segments_of_cut(cut: dict[str, Any], place: str) -> list[Segment]:
    segments = []
    for supervision in cut["supervisions"]:
        if not _has_keys(supervision, _SUPERVISION_KEYS):
            needed = ", ".join(sorted(_SUPERVISION_KEYS))
            raise AsrkitError(f"{place}: a supervision lacks one of {needed}. Add it.")
        offset = supervision["start"]
        start = cut["start"] + offset if offset >= 0 else offset
        segments.append(Segment(supervision, cut.get("recording"), start, place, cut))
    return segments


def read_segments(path: Path, supervisions: Path | None) -> Iterator[tuple[dict[str, Any], list[Segment]]]:
    """Yield each entry of the cuts in `path`, or of `supervisions` if `path` holds recordings, with its segments."""
    if supervisions is None:
        for cut, place in _read_entries(path, {"start", "supervisions"}, "cuts of one recording"):
            yield cut, _segments_of_cut(cut, place)
        return
    recordings = {entry["id"]: entry for entry, _ in _read_entries(path, {"id", "sources"}, "recordings")}
    for entry, place in _read_entries(supervisions, _SUPERVISION_KEYS, "supervisions"):
        yield entry, [Segment(entry, recordings.get(entry["recording_id"]), entry["start"], place)]
