"""The transcribed stretches of lhotse manifests: cuts, or recordings with supervisions."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_lines
from asrkit.data.audio.stream import AudioStream
from asrkit.data.features import load_audio
from asrkit.data.utterances import audio_fields

_SUPERVISION_KEYS = {"id", "recording_id", "start", "duration"}
_BEFORE_ITS_CUT = -1.0
"""As a segment's start."""


class Segment(NamedTuple):
    supervision: dict[str, Any]
    """As it stands in its manifest's entry, which a change to it changes."""
    recording: dict[str, Any] | None
    start: float
    """Seconds into the recording."""
    place: str
    cut: dict[str, Any] | None = None
    """The entry that holds the supervision, if that is a cut."""

    def audio(self) -> AudioStream:
        """Return the segment's samples, of its first channel if it has several."""
        from lhotse import MonoCut, Recording

        name = f"{self.place}: {self.supervision['id']}"
        if self.recording is None:
            raise AsrkitError(
                f"{name} has no recording. Give cuts that hold theirs, or recordings and supervisions."
            )
        try:
            recording = Recording.from_dict(copy.deepcopy(self.recording))  # lhotse takes the dict apart
            duration = min(self.supervision["duration"], recording.duration - self.start)
        except (KeyError, TypeError, ValueError, AssertionError):
            raise AsrkitError(
                f"{name}: its recording is not one of lhotse's. Write the manifest again."
            ) from None
        if self.start < 0 or duration <= 0:
            raise AsrkitError(f"{name} lies outside its cut or recording. Correct its start and duration.")
        channel = self.supervision.get("channel", 0)
        if isinstance(channel, list):
            channel = channel[0]
        in_own_file = os.path.isfile(recording.sources[0].source)
        custom = None if in_own_file else audio_fields(self.cut or self.supervision)
        cut = MonoCut(name, self.start, duration, channel, recording=recording, custom=custom)
        return AudioStream.of_samples(load_audio(cut), recording.sampling_rate, name)


def is_manifest(path: Path) -> bool:
    return path.name.lower().endswith((".jsonl", ".jsonl.gz"))


def _has_keys(entry: object, keys: set[str]) -> bool:
    return isinstance(entry, dict) and keys <= entry.keys()


def _entries(path: Path, keys: set[str], kind: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each line's object, which must have `keys`, with its place."""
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
        start = cut["start"] + supervision["start"] if supervision["start"] >= 0 else _BEFORE_ITS_CUT
        segments.append(Segment(supervision, cut.get("recording"), start, place, cut))
    return segments


def read_segments(path: Path, supervisions: Path | None) -> Iterator[tuple[dict[str, Any], list[Segment]]]:
    """Yield each entry of the cuts `path`, or of `supervisions` if `path` holds recordings, with its segments."""
    if supervisions is None:
        for cut, place in _entries(path, {"start", "supervisions"}, "cuts of one recording"):
            yield cut, _segments_of_cut(cut, place)
        return
    recordings = {entry["id"]: entry for entry, _ in _entries(path, {"id", "sources"}, "recordings")}
    for entry, place in _entries(supervisions, _SUPERVISION_KEYS, "supervisions"):
        yield entry, [Segment(entry, recordings.get(entry["recording_id"]), entry["start"], place)]
