"""The folder that `segment` and `label` write: lhotse's manifests, what was left out, and a page to listen to."""

from __future__ import annotations

import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.core.atomic import atomic_path, write_json_lines, write_lines
from asrkit.core.errors import some
from asrkit.core.outputs import RECORD, OutputFolder
from asrkit.core.textfile import read_text
from asrkit.data.audio.files import AudioFile
from asrkit.data.audio.folders import free_id
from asrkit.data.audio.stream import AudioStream
from asrkit.data.utterances import read_manifest
from asrkit.scoring.listening_page import AudioExcerpt, PageEntry, listening_page, plain_words

PAGE = "report.html"
LEFT_OUT = "left-out.log"
_RECORDINGS = "recordings.jsonl.gz"
_SUPERVISIONS = "supervisions.jsonl.gz"
_OWN_FILES = (_RECORDINGS, _SUPERVISIONS, PAGE, LEFT_OUT)
_OLD_LOG = re.compile(rb"kept [\d,]+ utterances: ")
"""Tells the folder of a release that kept no record."""
_MOST_SHOWN = 5000
_log = logging.getLogger(__name__)


class LabelledSegment(NamedTuple):
    """A part of a recording, in seconds, with its normalised words."""

    start: float
    end: float
    text: str
    confidence: float
    left_out_for: str = ""
    """Empty if it is kept."""
    written: str = ""
    channel: int = 0
    """Its speaker's, counted from 1, if the channels carry different speech."""


class Recording(NamedTuple):
    id: str
    path: str
    rate: int
    channels: int
    num_samples: int
    stretches: list[LabelledSegment]

    @classmethod
    def of(cls, key: str, path: Path, finished: AudioStream, stretches: list[LabelledSegment]) -> Recording:
        channels = 1
        if finished.position:  # a file of no bytes is no audio file
            with AudioFile(path) as file:
                channels = file.channels
        return cls(key, str(path.absolute()), finished.rate, channels, finished.position, stretches)

    @property
    def duration(self) -> float:
        return self.num_samples / self.rate


def check_output_folder(folder: Path) -> OutputFolder:
    """Return the folder, unless a file of the user's has one of the names that are written there."""
    log = folder / LEFT_OUT
    is_old = not (folder / RECORD).exists() and log.is_file() and bool(_OLD_LOG.match(log.read_bytes()))
    output = OutputFolder(folder, "--output-dir", by_earlier_release=lambda path: is_old)
    output.check(*(folder / name for name in _OWN_FILES))
    return output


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


def _numbered(recordings: Sequence[Recording]) -> Iterator[tuple[str, Recording, LabelledSegment]]:
    for recording in recordings:
        for number, stretch in enumerate(recording.stretches):
            yield f"{recording.id}-{number:04}", recording, stretch


def _supervisions(recordings: Sequence[Recording], custom: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for key, recording, stretch in _numbered(recordings):
        if not stretch.left_out_for:
            written = {"written": stretch.written} if stretch.written else {}
            channel: int | list[int] = 0 if recording.channels == 1 else list(range(recording.channels))
            speaker = {"speaker": f"{recording.id}-{stretch.channel}"} if stretch.channel else {}
            yield {
                "id": key,
                "recording_id": recording.id,
                "start": stretch.start,
                "duration": round(stretch.end - stretch.start, 3),
                "channel": stretch.channel - 1 if stretch.channel else channel,
                **speaker,
                "text": stretch.text,
                "custom": {**custom, **written, "confidence": round(stretch.confidence, 4)},
            }


def _entries(recordings: Sequence[Recording]) -> Iterator[PageEntry]:
    for key, recording, stretch in _numbered(recordings):
        yield PageEntry(
            key,
            [plain_words(stretch.written or stretch.text)],
            speaker=recording.id,
            remark=f"channel {stretch.channel}" if stretch.channel else "",
            confidence=stretch.confidence,
            status=stretch.left_out_for or "kept",
            clip=AudioExcerpt(Path(recording.path), stretch.start, stretch.end),
        )


class _Earlier(NamedTuple):
    """The entries of the manifests that earlier runs wrote of other audio files."""

    recordings: dict[str, dict[str, Any]]
    supervisions: list[dict[str, Any]]

    @classmethod
    def read(cls, folder: Path, renewed: Sequence[Recording]) -> _Earlier:
        if not ((folder / _RECORDINGS).exists() and (folder / _SUPERVISIONS).exists()):
            return cls({}, [])
        renewed_paths = {os.path.realpath(recording.path) for recording in renewed}
        recordings = {}
        gone = []
        for entry in read_manifest(folder / _RECORDINGS):
            path = entry["sources"][0]["source"]
            if not os.path.exists(path):
                gone.append(path)
            elif os.path.realpath(path) not in renewed_paths:
                recordings[entry["id"]] = entry
        if gone:
            _log.warning(f"{folder}: dropped the earlier utterances of audio that is gone: {some(gone)}")
        supervisions = read_manifest(folder / _SUPERVISIONS)
        return cls(recordings, [each for each in supervisions if each["recording_id"] in recordings])

    def entries(self) -> Iterator[PageEntry]:
        for each in self.supervisions:
            path = Path(self.recordings[each["recording_id"]]["sources"][0]["source"])
            yield PageEntry(
                each["id"],
                [plain_words(each["custom"].get("written") or each["text"])],
                speaker=each["recording_id"],
                confidence=each["custom"]["confidence"],
                status="kept by an earlier run",
                clip=AudioExcerpt(path, each["start"], each["start"] + each["duration"]),
            )


def _with_free_ids(recordings: Sequence[Recording], taken: set[str]) -> Iterator[Recording]:
    for recording in recordings:
        key = free_id(recording.id, taken)
        taken.add(key)
        yield recording._replace(id=key)


def _summary(recordings: Sequence[Recording]) -> list[str]:
    seconds: Counter[str] = Counter()
    for _, _, stretch in _numbered(recordings):
        seconds[stretch.left_out_for] += stretch.end - stretch.start  # type: ignore[assignment]
    total = sum(recording.duration for recording in recordings)
    count = sum(not stretch.left_out_for for _, _, stretch in _numbered(recordings))
    kept = f"kept {count:,} utterances: {seconds.pop('', 0) / 60:,.1f} of {total / 60:,.1f} minutes"
    return [kept, *(f"left out {each / 60:,.1f} minutes: {cause}" for cause, each in seconds.most_common())]


def _left_out_lines(recordings: Sequence[Recording]) -> Iterator[str]:
    for _, recording, stretch in _numbered(recordings):
        if stretch.left_out_for:
            yield f"{recording.path}: {stretch.start:.1f} to {stretch.end:.1f} s: {stretch.left_out_for}"


def _page(
    folder: Path,
    recordings: Sequence[Recording],
    earlier: _Earlier,
    summary: list[str],
    facts: Mapping[str, object],
) -> Iterator[str]:
    count = len(earlier.supervisions) + sum(len(recording.stretches) for recording in recordings)
    stride = 1 + count // _MOST_SHOWN
    entries = itertools.islice(itertools.chain(_entries(recordings), earlier.entries()), 0, None, stride)
    shown = [f"one stretch in {stride} is shown"] if stride > 1 else []
    return listening_page(folder, "Utterances", [*summary, *shown], facts, list(entries), "Recording")


def write_output(
    folder: Path,
    recordings: Sequence[Recording],
    facts: Mapping[str, object],
    notes: Sequence[str] = (),
    custom: Mapping[str, Any] | None = None,
) -> None:
    """Put the recordings into `folder`, in place of earlier results of the same files and beside those of others.

    `facts` say how the recordings were recognised, and `notes` what else was left out.
    """
    if not recordings:
        return
    output = check_output_folder(folder)
    earlier = _Earlier.read(folder, recordings)
    recordings = list(_with_free_ids(recordings, set(earlier.recordings)))
    used = [each for each in recordings if not all(stretch.left_out_for for stretch in each.stretches)]
    summary = _summary(recordings)
    earlier_log = []
    if earlier.recordings:
        summary.append(f"{len(earlier.supervisions):,} utterances of other files stay from earlier runs")
        if (folder / LEFT_OUT).exists():
            earlier_log = ["", "The run before:", read_text(folder / LEFT_OUT)]

    with output.writing(*(folder / name for name in _OWN_FILES)), ExitStack() as stack:
        # No file is replaced before all are written.
        partial = {name: stack.enter_context(atomic_path(folder / name)) for name in _OWN_FILES}
        write_json_lines(partial[_RECORDINGS], [*earlier.recordings.values(), *map(_recording_entry, used)])
        supervisions = itertools.chain(earlier.supervisions, _supervisions(used, custom or {}))
        write_json_lines(partial[_SUPERVISIONS], supervisions)
        write_lines(partial[PAGE], _page(folder, recordings, earlier, summary, facts))
        write_lines(partial[LEFT_OUT], [*summary, "", *_left_out_lines(recordings), *notes, *earlier_log])
    _log.info("\n".join([*summary, f"{folder / LEFT_OUT} has each place, and {folder / PAGE} plays them"]))
