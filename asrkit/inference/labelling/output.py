"""The folder that `segment` and `label` write: lhotse manifests, a log of what was left out, and a page to listen to.

`label` also keeps a journal there, so that it can resume.
"""

from __future__ import annotations

import itertools
import json
import logging
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.core.atomic import atomic_path, write_json_lines, write_lines
from asrkit.core.errors import some
from asrkit.core.outputs import OutputFolder
from asrkit.core.textfile import read_text
from asrkit.core.upgrade import is_unrecorded_labelling_output
from asrkit.data.audio.files import AudioFile
from asrkit.data.audio.folders import REPORT_AUDIO, free_id
from asrkit.data.audio.seekable import write_seekable_copies
from asrkit.data.audio.stream import AudioStream
from asrkit.data.utterances import read_manifest
from asrkit.scoring.pages import LEFT_OUT_GROUP, AudioExcerpt, PageEntry, listening_page

PAGE = "report.html"
LEFT_OUT = "left-out.log"
_RECORDINGS = "recordings.jsonl.gz"
_SUPERVISIONS = "supervisions.jsonl.gz"
_OWN_FILES = (_RECORDINGS, _SUPERVISIONS, PAGE, LEFT_OUT)
_MOST_SHOWN = 100_000

_JOURNAL = ".journal"

_log = logging.getLogger(__name__)


class LabelledSegment(NamedTuple):
    """A segment of a recording, with its times in seconds and its normalised words."""

    start: float
    end: float
    text: str
    confidence: float
    left_out_for: str = ""
    """The reason why it is left out, or empty if it is kept."""
    written: str = ""
    channel: int = 0
    """The speaker's channel, counted from 1, if the channels carry different speech; otherwise 0."""


class UnheardPassage(NamedTuple):
    """Consecutive words of a recording's text that were not found in its audio."""

    place: str
    """Such as "words 12 to 30"."""
    written: str
    time: float
    """When the text's word before it was heard, in seconds."""


class Recording(NamedTuple):
    id: str
    path: str
    rate: int
    channels: int
    num_samples: int
    segments: list[LabelledSegment]
    unheard: Sequence[UnheardPassage] = ()

    @classmethod
    def of(cls, key: str, path: Path, finished: AudioStream, segments: list[LabelledSegment]) -> Recording:
        channels = 1
        if finished.position:  # an empty file cannot be opened as audio
            with AudioFile(path) as file:
                channels = file.channels
        return cls(key, str(path.absolute()), finished.rate, channels, finished.position, segments)

    @property
    def duration(self) -> float:
        return self.num_samples / self.rate


def check_output_folder(folder: Path) -> OutputFolder:
    """Return the output folder. Raise an error if writing it would replace a file of the user's."""
    is_old = is_unrecorded_labelling_output(folder / LEFT_OUT)
    output = OutputFolder(folder, "--output-dir", by_earlier_release=lambda path: is_old)
    output.check(*(folder / name for name in (*_OWN_FILES, REPORT_AUDIO)))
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


def _number_segments(recordings: Sequence[Recording]) -> Iterator[tuple[str, Recording, LabelledSegment]]:
    for recording in recordings:
        for number, segment in enumerate(recording.segments):
            yield f"{recording.id}-{number:04}", recording, segment


def _supervisions(recordings: Sequence[Recording], custom: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for key, recording, segment in _number_segments(recordings):
        if not segment.left_out_for:
            written = {"written": segment.written} if segment.written else {}
            channel: int | list[int] = 0 if recording.channels == 1 else list(range(recording.channels))
            speaker = {"speaker": f"{recording.id}-{segment.channel}"} if segment.channel else {}
            yield {
                "id": key,
                "recording_id": recording.id,
                "start": segment.start,
                "duration": round(segment.end - segment.start, 3),
                "channel": segment.channel - 1 if segment.channel else channel,
                **speaker,
                "text": segment.text,
                "custom": {**custom, **written, "confidence": round(segment.confidence, 4)},
            }


def _times(start: float, end: float) -> str:
    """Return a span as a player shows it.

    >>> _times(59.96, 3725.5)
    '1:00.0 to 1:02:05.5'
    """

    def clock(seconds: float) -> str:
        minutes, tenths = divmod(round(10 * seconds), 600)
        return (
            f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else f"{minutes}"
        ) + f":{tenths / 10:04.1f}"

    return f"{clock(start)} to {clock(end)}"


def _page_entry(key: str, recording_id: str, path: str, segment: LabelledSegment, kept: str) -> PageEntry:
    """`kept` is the status of a segment that is not left out."""
    channel = f", channel {segment.channel}" if segment.channel else ""
    return PageEntry(
        key,
        [escape(segment.written or segment.text)],
        [segment.written, segment.text],
        speaker=recording_id,
        remark=_times(segment.start, segment.end) + channel,
        confidence=segment.confidence,
        status=segment.left_out_for or kept,
        group=LEFT_OUT_GROUP if segment.left_out_for else "",
        clip=AudioExcerpt(Path(path), segment.start, segment.end),
    )


def _entries(recording: Recording) -> Iterator[PageEntry]:
    """Yield a recording's segments and unheard passages, in the order of time."""
    timed = [
        (segment.start, _page_entry(key, recording.id, recording.path, segment, "kept"))
        for key, _, segment in _number_segments([recording])
    ]
    for place, written, time in recording.unheard:
        entry = PageEntry(f"{place} of the text", [escape(written)], [written], recording.id)
        timed.append((time, entry._replace(status="in the text, but not heard", group=LEFT_OUT_GROUP)))
    return (entry for _, entry in sorted(timed, key=lambda pair: pair[0]))


class _EarlierRuns(NamedTuple):
    """The manifest entries that earlier runs wrote for other audio files."""

    recordings: dict[str, dict[str, Any]]
    supervisions: list[dict[str, Any]]

    @classmethod
    def read(cls, folder: Path, renewed: Sequence[Recording]) -> _EarlierRuns:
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
            path = self.recordings[each["recording_id"]]["sources"][0]["source"]
            start, end = each["start"], each["start"] + each["duration"]
            custom = each["custom"]
            segment = LabelledSegment(
                start, end, each["text"], custom["confidence"], "", custom.get("written", "")
            )
            yield _page_entry(each["id"], each["recording_id"], path, segment, "kept by an earlier run")


def _assign_free_ids(recordings: Sequence[Recording], taken: set[str]) -> Iterator[Recording]:
    for recording in recordings:
        key = free_id(recording.id, taken)
        taken.add(key)
        yield recording._replace(id=key)


def _summary(recordings: Sequence[Recording]) -> list[str]:
    seconds: Counter[str] = Counter()
    for _, _, segment in _number_segments(recordings):
        seconds[segment.left_out_for] += segment.end - segment.start  # type: ignore[assignment]
    total = sum(recording.duration for recording in recordings)
    count = sum(not segment.left_out_for for _, _, segment in _number_segments(recordings))
    kept = f"kept {count:,} utterances: {seconds.pop('', 0) / 60:,.1f} of {total / 60:,.1f} minutes"
    return [kept, *(f"left out {each / 60:,.1f} minutes: {cause}" for cause, each in seconds.most_common())]


def _left_out_lines(recordings: Sequence[Recording]) -> Iterator[str]:
    for _, recording, segment in _number_segments(recordings):
        if segment.left_out_for:
            yield f"{recording.path}: {segment.start:.1f} to {segment.end:.1f} s: {segment.left_out_for}"


def _page(
    folder: Path,
    recordings: Sequence[Recording],
    earlier: _EarlierRuns,
    summary: list[str],
    facts: Mapping[str, object],
) -> Iterator[str]:
    """Write the copies of audio that the page needs, and return its lines."""
    count = len(earlier.supervisions) + sum(len(each.segments) + len(each.unheard) for each in recordings)
    stride = 1 + count // _MOST_SHOWN
    entries = list(
        itertools.islice(itertools.chain(*map(_entries, recordings), earlier.entries()), 0, None, stride)
    )
    shutil.rmtree(folder / REPORT_AUDIO, ignore_errors=True)
    copies = write_seekable_copies(
        (each.clip.path for each in entries if each.clip and each.clip.start), folder / REPORT_AUDIO
    )
    entries = [
        each._replace(clip=each.clip._replace(copy=copies.get(each.clip.path))) if each.clip else each
        for each in entries
    ]
    shown = [f"one entry in {stride} is shown"] if stride > 1 else []
    return listening_page(folder, "Utterances", [*summary, *shown], facts, entries, "Recording")


def write_output(
    folder: Path,
    recordings: Sequence[Recording],
    facts: Mapping[str, object],
    notes: Sequence[str] = (),
    custom: Mapping[str, Any] | None = None,
) -> None:
    """Write the recordings' results to `folder`. They replace earlier results for the same files, and others are kept.

    `facts` are the model and its settings, for the page. `notes` are further lines for the log.
    """
    if not recordings:
        return
    output = check_output_folder(folder)
    earlier = _EarlierRuns.read(folder, recordings)
    recordings = list(_assign_free_ids(recordings, set(earlier.recordings)))
    used = [each for each in recordings if not all(segment.left_out_for for segment in each.segments)]
    summary = _summary(recordings)
    earlier_log = []
    if earlier.recordings:
        summary.append(f"{len(earlier.supervisions):,} utterances of other files stay from earlier runs")
        if (folder / LEFT_OUT).exists():
            earlier_log = ["", "The run before:", read_text(folder / LEFT_OUT)]

    with output.writing(*(folder / name for name in (*_OWN_FILES, REPORT_AUDIO))), ExitStack() as stack:
        # No file is replaced before all are written.
        partial = {name: stack.enter_context(atomic_path(folder / name)) for name in _OWN_FILES}
        write_json_lines(partial[_RECORDINGS], [*earlier.recordings.values(), *map(_recording_entry, used)])
        supervisions = itertools.chain(earlier.supervisions, _supervisions(used, custom or {}))
        write_json_lines(partial[_SUPERVISIONS], supervisions)
        write_lines(partial[PAGE], _page(folder, recordings, earlier, summary, facts))
        write_lines(partial[LEFT_OUT], [*summary, "", *_left_out_lines(recordings), *notes, *earlier_log])
    _log.info("\n".join([*summary, f"{folder / LEFT_OUT} has each place, and {folder / PAGE} plays them"]))


def version_of(path: Path) -> str:
    """Return a string that identifies a file and changes when the file does."""
    try:
        status = path.stat()
    except OSError:
        return str(path.absolute())
    return f"{path.absolute()} {status.st_size} {status.st_mtime_ns}"


class Journal:
    """The recordings that `label` has transcribed so far. Each rank appends to its own file, one recording a line."""

    def __init__(self, output_dir: Path, model_version: str, rank: int) -> None:
        self._folder = output_dir / _JOURNAL / model_version
        self._own_path = self._folder / f"{rank}.jsonl"

    def add(self, version: str, result: Recording | str) -> None:
        """Append a file's result, which is an error message if the file failed."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._own_path.open("a", encoding="ascii") as stream:
            # The newline ends a line that a kill cut short.
            stream.write("\n" + json.dumps([version, result]))

    def _entries(self) -> Iterator[tuple[str, Recording | str]]:
        for path in self._folder.glob("*.jsonl"):
            with path.open("rb") as stream:
                for line in stream:
                    try:
                        version, result = json.loads(line)
                    except ValueError:
                        continue
                    if not isinstance(result, str):
                        recording = Recording(*result)
                        result = recording._replace(
                            segments=[LabelledSegment(*each) for each in recording.segments]
                        )
                    yield version, result

    def read(self) -> dict[str, Recording | str]:
        """Return the results of all ranks, by `version_of` their files. A success replaces an earlier failure."""
        return dict(sorted(self._entries(), key=lambda entry: isinstance(entry[1], Recording)))
