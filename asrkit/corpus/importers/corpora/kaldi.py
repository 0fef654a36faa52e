"""A Kaldi data directory: wav.scp and text, and perhaps segments, utt2spk, utt2uniq and reco2file_and_channel.

lhotse's reader would run the commands in wav.scp, hold everything in memory and stop at the first fault.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.core.scratch import DiskMap
from asrkit.corpus.importers.clips import (
    LOUDEST,
    WHOLE,
    Audio,
    Clip,
    Report,
    channel_named,
    custom_json,
    seconds,
)
from asrkit.corpus.importers.corpora.kaldi_archives import archived_audio, split_archive_entry
from asrkit.corpus.importers.job import ImportJob
from asrkit.corpus.importers.lines import readable_lines
from asrkit.corpus.importers.paths import PathFinder

_SIDES = {"A": 0, "1": 0, "B": 1, "2": 1}
_DERIVED_FILES = ("utt2spk", "spk2utt", "utt2dur", "utt2num_frames", "utt2num_samples", "utt2uniq")
"""They say nothing that is the corpus's own."""


class _Entry(NamedTuple):
    value: str
    place: str


class _Segment(NamedTuple):
    recording: str
    start: float = 0.0
    end: float = WHOLE
    channel: int = LOUDEST


def _entries(path: Path, report: Report) -> Iterator[tuple[str, _Entry]]:
    """Yield each line's key and the rest of it."""
    for line in readable_lines(path, report):
        key, *rest = line.text.split(maxsplit=1)
        yield key, _Entry("".join(rest).strip(), f"{path}:{line.number}")


class _KeyedFile:
    """One of the directory's files, by key. One that is absent is empty."""

    def __init__(self, path: Path, report: Report) -> None:
        self.path = path
        self.exists = path.is_file()
        self._entries = DiskMap()
        if not self.exists:
            return
        for key, entry in _entries(path, report):
            if not self._entries.add(key, entry):
                first = _Entry(*self._entries.get(key, use=False))
                report("duplicate", entry.place, f"the id {key} is also at {first.place}, which is used.")

    def get(self, key: str) -> _Entry | None:
        stored = self._entries.get(key)
        return _Entry(*stored) if stored else None

    def value(self, key: str) -> str:
        entry = self.get(key)
        return entry.value if entry else ""

    def unused(self) -> Iterator[tuple[str, _Entry]]:
        for key, stored in self._entries.unused():
            yield key, _Entry(*stored)


def _parse_segment(line: str) -> _Segment:
    fields = line.split()
    if len(fields) not in (3, 4):
        raise ValueError("write each line as: UTTERANCE RECORDING START END")
    channel = channel_named(fields[3]) if len(fields) == 4 else LOUDEST
    return _Segment(fields[0], seconds(fields[1]), seconds(fields[2]), channel)


def _recipe_folder(folder: Path) -> Path:
    """Return where commands are written to run: the folder that holds data/."""
    for parent in folder.absolute().parents[:2]:
        if parent.name == "data":
            return parent.parent
    return folder.absolute()


class _Directory:
    def __init__(self, folder: Path, job: ImportJob) -> None:
        self._folder = folder
        self._job = job
        self._finder = PathFinder(folder / "wav.scp")
        self._recordings = _KeyedFile(folder / "wav.scp", job.report)
        self._segments = _KeyedFile(folder / "segments", job.report)
        self._speakers = _KeyedFile(folder / "utt2spk", job.report)
        self._origins = _KeyedFile(folder / "utt2uniq", job.report)
        self._sides = _KeyedFile(folder / "reco2file_and_channel", job.report)
        self._own_files = []
        for path in sorted([*folder.glob("utt2*"), *folder.glob("spk2*")]):
            if path.name not in _DERIVED_FILES and not path.suffix:
                self._own_files.append(_KeyedFile(path, job.report))

    def _details(self) -> dict[str, str]:
        details = {"audio": "wav.scp", "text": "text"}
        details["times"] = (
            "segments, in seconds" if self._segments.exists else "none, so each is a whole file"
        )
        if self._speakers.exists:
            details["speaker"] = "utt2spk"
        if self._sides.exists:
            details["channel"] = "reco2file_and_channel"
        if self._own_files:
            details["only kept, in custom"] = ", ".join(file.path.name for file in self._own_files)
        return details

    def _audio(self, recording: str, source: str) -> Audio:
        if source.endswith("|"):
            return Audio(str(_recipe_folder(self._folder)), command=source[:-1].strip())
        archive_entry = split_archive_entry(source)
        if archive_entry is None:
            return Audio(self._finder.locate(source.strip('"')))
        archive, offset = archive_entry
        return archived_audio(Path(self._finder.locate(archive)), offset, recording)

    def _custom(self, key: str, speaker: str) -> str:
        fields = {}
        for file in self._own_files:
            owner, _, name = file.path.name.partition("2")
            fields[name] = file.value(key if owner == "utt" else speaker)
        return custom_json(fields)

    def _clip(self, key: str, text: _Entry) -> Clip | None:
        """Return None after reporting why there is none."""
        report = self._job.report
        segment = _Segment(key)
        place = text.place
        if self._segments.exists:
            entry = self._segments.get(key)
            if entry is None:
                report("missing audio", place, f"{key} is not in {self._segments.path}.")
                return None
            try:
                segment = _parse_segment(entry.value)
            except ValueError as error:
                report("unreadable line", entry.place, str(error))
                return None
            place = f"{place} and {entry.place}"

        source = self._recordings.value(segment.recording)
        if not source:
            report("missing audio", place, f"{segment.recording} has no file in {self._recordings.path}.")
            return None
        try:
            audio = self._audio(segment.recording, source)
        except ValueError as error:
            report("undecodable audio", place, f"{source} {error}")
            return None

        channel = segment.channel
        if channel == LOUDEST and not audio.command:  # a command picks its own
            side = self._sides.value(segment.recording)[-1:].upper()
            channel = _SIDES.get(side, LOUDEST)
        speaker = self._speakers.value(key)
        return Clip(
            audio=audio,
            text=text.value,
            place=place,
            id=key,
            speaker=speaker,
            start=segment.start,
            end=segment.end,
            channel=channel,
            custom=self._custom(key, speaker),
            origin=self._origins.value(key),
        )

    def clips(self, split: str) -> Iterator[Clip]:
        reading = self._job.readings.add(self._folder, "a Kaldi directory", self._details())
        text_path = self._folder / "text"
        for key, text in _entries(text_path, self._job.report):
            clip = self._clip(key, text)
            if clip:
                yield clip._replace(split=split, reading=reading.number)
        utterances = self._segments if self._segments.exists else self._recordings
        for key, entry in utterances.unused():
            self._job.report("no transcript", entry.place, f"{key} is not in {text_path}.")


def read_kaldi(folder: Path, split: str, job: ImportJob) -> Iterator[Clip]:
    if not (folder / "text").is_file():
        raise AsrkitError(
            f"{folder} has a wav.scp but no file called text. Add it, with lines of: ID WORD WORD ..."
        )
    return _Directory(folder, job).clips(split)
