"""The folder that `segment` and `label` write: lhotse's manifests, what was left out, and a page to listen to."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.core.atomic import write_json_lines, write_lines
from asrkit.core.errors import AsrkitError
from asrkit.data.audio.files import AudioFile
from asrkit.data.audio.stream import AudioStream
from asrkit.scoring.listening_page import Clip, Entry, listening_page, plain_words

PAGE = "report.html"
LEFT_OUT = "left-out.log"
_OWN_FILES = ("recordings.jsonl.gz", "supervisions.jsonl.gz", PAGE, LEFT_OUT)
_MOST_SHOWN = 5000
_log = logging.getLogger(__name__)


class Stretch(NamedTuple):
    """A part of a recording, in seconds, with its normalised words."""

    start: float
    end: float
    text: str
    confidence: float
    left_out_for: str = ""
    """Empty if it is kept."""
    written: str = ""


class Recording(NamedTuple):
    id: str
    path: str
    rate: int
    channels: int
    num_samples: int
    stretches: list[Stretch]

    @classmethod
    def of(cls, key: str, path: Path, finished: AudioStream, stretches: list[Stretch]) -> Recording:
        with AudioFile(path) as file:
            channels = file.channels
        return cls(
            re.sub(r"\s", "_", key),
            str(path.absolute()),
            finished.rate,
            channels,
            finished.position,
            stretches,
        )

    @property
    def duration(self) -> float:
        return self.num_samples / self.rate


def check_output_folder(folder: Path) -> None:
    """Refuse a folder with a file of these commands' names that they did not write."""
    taken = [name for name in _OWN_FILES if (folder / name).exists()]
    if taken and not (folder / LEFT_OUT).exists():
        raise AsrkitError(f"{folder / taken[0]} would be lost. Give another --output-dir.")


def _recording_entry(recording: Recording) -> dict[str, Any]:
    channels = list(range(recording.channels))
    return {
        "id": recording.id,
        "sources": [{"type": "file", "channels": channels, "source": recording.path}],
        "sampling_rate": recording.rate,
        "num_samples": recording.num_samples,
        "duration": recording.duration,
        "channel_ids": channels,
    }


def _numbered(recordings: Sequence[Recording]) -> Iterator[tuple[str, Recording, Stretch]]:
    for recording in recordings:
        for number, stretch in enumerate(recording.stretches):
            yield f"{recording.id}-{number:04}", recording, stretch


def _supervisions(recordings: Sequence[Recording], custom: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for key, recording, stretch in _numbered(recordings):
        if not stretch.left_out_for:
            written = {"written": stretch.written} if stretch.written else {}
            yield {
                "id": key,
                "recording_id": recording.id,
                "start": stretch.start,
                "duration": round(stretch.end - stretch.start, 3),
                "channel": 0 if recording.channels == 1 else list(range(recording.channels)),
                "text": stretch.text,
                "custom": {**custom, **written, "confidence": round(stretch.confidence, 4)},
            }


def _entries(recordings: Sequence[Recording]) -> Iterator[Entry]:
    for key, recording, stretch in _numbered(recordings):
        yield Entry(
            key,
            [plain_words(stretch.written or stretch.text)],
            speaker=recording.id,
            confidence=stretch.confidence,
            status=stretch.left_out_for or "kept",
            clip=Clip(Path(recording.path), stretch.start, stretch.end),
        )


def write_output(
    folder: Path,
    recordings: Sequence[Recording],
    facts: Mapping[str, object],
    notes: Sequence[str] = (),
    custom: Mapping[str, Any] | None = None,
) -> None:
    """`facts` say how the recordings were recognised, and `notes` what else was left out."""
    seconds: Counter[str] = Counter()
    left_out = []
    for _, recording, stretch in _numbered(recordings):
        seconds[stretch.left_out_for] += stretch.end - stretch.start  # type: ignore[assignment]
        if stretch.left_out_for:
            left_out.append(
                f"{recording.path}: {stretch.start:.1f} to {stretch.end:.1f} s: {stretch.left_out_for}"
            )
    total = sum(recording.duration for recording in recordings)
    count = sum(not stretch.left_out_for for _, _, stretch in _numbered(recordings))
    summary = [f"kept {count:,} utterances: {seconds.pop('', 0) / 60:,.1f} of {total / 60:,.1f} minutes"]
    summary += [f"left out {each / 60:,.1f} minutes: {cause}" for cause, each in seconds.most_common()]
    write_lines(folder / LEFT_OUT, [*summary, "", *left_out, *notes])

    used = [each for each in recordings if not all(stretch.left_out_for for stretch in each.stretches)]
    write_json_lines(folder / "recordings.jsonl.gz", map(_recording_entry, used))
    write_json_lines(folder / "supervisions.jsonl.gz", _supervisions(used, custom or {}))

    stride = 1 + (count + len(left_out)) // _MOST_SHOWN
    entries = [entry for number, entry in enumerate(_entries(recordings)) if number % stride == 0]
    shown = [f"one stretch in {stride} is shown"] if stride > 1 else []
    write_lines(
        folder / PAGE, listening_page(folder, "Utterances", [*summary, *shown], facts, entries, "Recording")
    )
    _log.info("\n".join([*summary, f"{folder / LEFT_OUT} has each place, and {folder / PAGE} plays them"]))
