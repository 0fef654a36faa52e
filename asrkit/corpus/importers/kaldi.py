"""A Kaldi data directory: wav.scp and text, and perhaps segments, utt2spk, utt2uniq and reco2file_and_channel.

lhotse's reader would run the commands in wav.scp, hold everything in memory and stop at the first fault. kaldiio
would unpickle an archive's entry.
"""

from __future__ import annotations

import re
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
    custom_json,
    parse_channel,
    parse_seconds,
)
from asrkit.corpus.importers.context import ImportContext
from asrkit.corpus.importers.files import member_name, readable_lines

_SIDES = {"A": 0, "1": 0, "B": 1, "2": 1}
_STANDARD_FILES = ("utt2spk", "spk2utt", "utt2dur", "utt2num_frames", "utt2num_samples", "utt2uniq")
"""Any other utt2* or spk2* file goes into each clip's `custom`."""
_ARCHIVE_ENTRY = re.compile(r"(?:ark:)?(?P<archive>.+):(?P<offset>\d{1,18})")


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
    for place, line in readable_lines(path, report):
        key, *rest = line.split(maxsplit=1)
        yield key, _Entry("".join(rest).strip(), place)


class _KeyedFile:
    """A file of lines KEY VALUE. A missing file has no keys."""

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
    channel = parse_channel(fields[3]) if len(fields) == 4 else LOUDEST
    return _Segment(fields[0], parse_seconds(fields[1]), parse_seconds(fields[2]), channel)


def _recipe_folder(folder: Path) -> Path:
    """Return the folder that wav.scp's commands expect to run in: the one that holds data/."""
    for parent in folder.absolute().parents[:2]:
        if parent.name == "data":
            return parent.parent
    return folder.absolute()


def _archived_audio(archive: Path, offset: int, key: str) -> Audio:
    """Return the audio file at an offset of an archive. A ValueError's message follows the entry's name."""
    if not archive.is_file():
        return Audio(str(archive))
    with archive.open("rb") as stream:
        stream.seek(offset)
        head = stream.read(20)
    if head.startswith(b"RIFF"):  # the next four bytes are the size of what follows them
        size = 8 + int.from_bytes(head[4:8], "little")
        key += ".wav"
    elif (
        head.startswith(b"AUDIO") and len(head) > 6
    ):  # ESPnet: the length of the size, the size, any audio file
        size = int.from_bytes(head[6 : 6 + head[5]], "little")
        offset += 6 + head[5]
    elif head.startswith(b"\0B"):
        raise ValueError("is a Kaldi matrix, such as features, and not audio. Give archives of WAV files.")
    elif head:
        raise ValueError("is not an audio file. Is this the archive that the wav.scp was written for?")
    else:
        raise ValueError("lies past the end of its archive. Copy the archive again.")
    if offset + size > archive.stat().st_size:
        raise ValueError("breaks off at the end of its archive. Copy the archive again.")
    return Audio(str(archive.absolute()), offset, size, member_name(key))


class _Directory:
    def __init__(self, folder: Path, context: ImportContext) -> None:
        self._folder = folder
        self._context = context
        self._finder = context.audio_finder(folder / "wav.scp")
        self._recordings = _KeyedFile(folder / "wav.scp", context.report)
        self._segments = _KeyedFile(folder / "segments", context.report)
        self._speakers = _KeyedFile(folder / "utt2spk", context.report)
        self._origins = _KeyedFile(folder / "utt2uniq", context.report)
        self._sides = _KeyedFile(folder / "reco2file_and_channel", context.report)
        self._custom_files = []
        for path in sorted([*folder.glob("utt2*"), *folder.glob("spk2*")]):
            if path.name not in _STANDARD_FILES and not path.suffix:
                self._custom_files.append(_KeyedFile(path, context.report))

    def _details(self) -> dict[str, str]:
        details = {"audio": "wav.scp", "text": "text"}
        details["times"] = (
            "segments, in seconds" if self._segments.exists else "none, so each is a whole file"
        )
        if self._speakers.exists:
            details["speaker"] = "utt2spk"
        if self._sides.exists:
            details["channel"] = "reco2file_and_channel"
        if self._custom_files:
            details["only kept, in custom"] = ", ".join(file.path.name for file in self._custom_files)
        return details

    def _audio(self, recording: str, source: str) -> Audio:
        if source.endswith("|"):
            return Audio(str(_recipe_folder(self._folder)), command=source[:-1].strip())
        if entry := _ARCHIVE_ENTRY.fullmatch(source):
            return _archived_audio(
                Path(self._finder.locate(entry["archive"])), int(entry["offset"]), recording
            )
        return Audio(self._finder.locate(source.strip('"')))

    def _custom(self, key: str, speaker: str) -> str:
        fields = {}
        for file in self._custom_files:
            owner, _, name = file.path.name.partition("2")
            fields[name] = file.value(key if owner == "utt" else speaker)
        return custom_json(fields)

    def _clip(self, key: str, text: _Entry) -> Clip | None:
        """Return an utterance's clip, or report why it has none."""
        report = self._context.report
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
        if channel == LOUDEST and not audio.command:  # a command extracts its channel itself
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

    def clips(self) -> Iterator[Clip]:
        self._context.summary.begin(self._folder, "a Kaldi directory", self._details())
        text_path = self._folder / "text"
        for key, text in _entries(text_path, self._context.report):
            if clip := self._clip(key, text):
                yield clip
        utterances = self._segments if self._segments.exists else self._recordings
        for key, entry in utterances.unused():
            self._context.report("no transcript", entry.place, f"{key} is not in {text_path}.")


def read_kaldi(folder: Path, context: ImportContext) -> Iterator[Clip]:
    if not (folder / "text").is_file():
        raise AsrkitError(
            f"{folder} has a wav.scp but no file called text. Add it, with lines of: ID WORD WORD ..."
        )
    yield from _Directory(folder, context).clips()
