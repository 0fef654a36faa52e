"""The transcribed stretches of lhotse manifests: cuts, or recordings with supervisions."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_lines
from asrkit.data.audio.stream import AudioStream
from asrkit.data.features import load_audio


class Segment(NamedTuple):
    supervision: dict[str, Any]
    """As it stands in its manifest's entry, which a change to it changes."""
    recording: dict[str, Any] | None
    start: float
    """Seconds into the recording."""
    place: str

    def audio(self) -> AudioStream:
        from lhotse import MonoCut, Recording

        name, channel = f"{self.place}: {self.supervision['id']}", self.supervision.get("channel", 0)
        if self.recording is None:
            raise AsrkitError(
                f"{name} has no recording. Give cuts that hold theirs, or recordings and supervisions."
            )
        try:
            recording = Recording.from_dict(json.loads(json.dumps(self.recording)))
            duration = min(self.supervision["duration"], recording.duration - self.start)
        except (KeyError, TypeError, ValueError, AssertionError):
            raise AsrkitError(
                f"{name}: its recording is not one of lhotse's. Write the manifest again."
            ) from None
        if self.start < 0 or duration <= 0:
            raise AsrkitError(f"{name} lies outside its cut or recording. Correct its start and duration.")
        cut = MonoCut(
            name,
            self.start,
            duration,
            channel[0] if isinstance(channel, list) else channel,
            recording=recording,
        )
        return AudioStream.of_samples(load_audio(cut), recording.sampling_rate, name)


def is_manifest(path: Path) -> bool:
    return path.name.lower().endswith((".jsonl", ".jsonl.gz"))


def _entries(path: Path, keys: set[str], kind: str) -> Iterator[tuple[dict[str, Any], str]]:
    for number, line in read_lines(path):
        try:
            if line.strip():
                entry = json.loads(line)
                if not isinstance(entry, dict) or not keys <= entry.keys():
                    raise ValueError
                yield entry, f"{path}:{number}"
        except ValueError:
            raise AsrkitError(
                f"{path}:{number}: this is not one of lhotse's {kind}. Give cuts, or recordings and then supervisions."
            ) from None


def read_segments(path: Path, supervisions: Path | None) -> Iterator[tuple[dict[str, Any], list[Segment]]]:
    """Yield each entry of the cuts `path`, or of `supervisions` if `path` holds recordings, with its segments."""
    needed = {"id", "recording_id", "start", "duration"}
    if supervisions:
        recordings = {entry["id"]: entry for entry, _ in _entries(path, {"id", "sources"}, "recordings")}
        for entry, place in _entries(supervisions, needed, "supervisions"):
            yield entry, [Segment(entry, recordings.get(entry["recording_id"]), entry["start"], place)]
        return
    for cut, place in _entries(path, {"start", "supervisions"}, "cuts of one recording"):
        if not all(isinstance(each, dict) and needed <= each.keys() for each in cut["supervisions"]):
            raise AsrkitError(f"{place}: a supervision lacks one of {', '.join(sorted(needed))}. Add it.")
        starts = (cut["start"] + each["start"] if each["start"] >= 0 else -1 for each in cut["supervisions"])
        yield (
            cut,
            [Segment(each, cut.get("recording"), at, place) for each, at in zip(cut["supervisions"], starts)],
        )
