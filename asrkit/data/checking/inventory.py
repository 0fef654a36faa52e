"""A corpus's usable utterances and its problems, in a scratch database, so that memory does not grow with it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.core.scratch import scratch_database
from asrkit.data.checking.probing import Probe
from asrkit.data.checking.problems import Problems
from asrkit.data.importers.clips import Audio, Clip
from asrkit.lang.text.normalization import Normalizer

_SCHEMA = """
CREATE TABLE recordings (number INTEGER PRIMARY KEY, audio TEXT UNIQUE, version TEXT, probe TEXT, name TEXT UNIQUE);
CREATE TABLE clips (recording INTEGER, clip TEXT);
CREATE TABLE utterances (
    id TEXT UNIQUE, recording INTEGER, start REAL, duration REAL, channel INTEGER, speaker TEXT, text TEXT,
    place TEXT, split TEXT, words TEXT, pace REAL, rate INTEGER, channels INTEGER, path TEXT, custom TEXT
);
CREATE INDEX by_span ON utterances (recording, start);
"""


class Checked(NamedTuple):
    """A row of `utterances`."""

    id: str
    recording: int
    """Its number in `recordings`."""
    start: float
    duration: float
    """In seconds."""
    channel: int
    speaker: str
    text: str
    place: str
    split: str
    words: str
    """The normalised text."""
    pace: float
    """Its letters and spaces a second."""
    rate: int
    channels: int
    path: str
    """These three are its recording's."""
    custom: str
    """The corpus's own further fields as a JSON object, or ""."""


class CheckedRecording(NamedTuple):
    name: str
    audio: Audio
    version: str
    """It changes when the audio does."""
    probe: Probe


class Inventory:
    def __init__(self, conversions: Path) -> None:
        """`conversions` is the folder for audio that cannot be read where it lies."""
        self.conversions = conversions
        self.database = scratch_database()
        self.database.executescript(_SCHEMA)
        self.problems = Problems(self.database)
        self.normalizer = Normalizer()
        self.reading_lines: list[str] = []
        """How each source was read."""

    def list_clips(self, clips: Iterable[Clip]) -> None:
        """Store the clips, and number their recordings from 1 in the order in which they first appear."""
        execute = self.database.execute
        for clip in clips:
            audio = json.dumps(clip.audio)
            rest = json.dumps(clip[1:])
            execute("INSERT OR IGNORE INTO recordings (audio) VALUES (?)", (audio,))
            execute("INSERT INTO clips SELECT number, ? FROM recordings WHERE audio = ?", (rest, audio))
        execute("CREATE INDEX by_recording ON clips (recording)")

    def clips_of(self, number: int) -> list[Clip]:
        audio = self.audio(number)
        rows = self.database.execute("SELECT clip FROM clips WHERE recording = ?", (number,))
        return [Clip(audio, *json.loads(rest)) for (rest,) in rows]

    def sample_texts(self, size: int) -> Iterator[str]:
        """Yield the texts of up to `size` clips, evenly spread."""
        step = 1 + self.count("clips") // size
        for (rest,) in self.database.execute("SELECT clip FROM clips WHERE rowid % ? = 0", (step,)):
            yield Clip(Audio(), *json.loads(rest)).text

    def describe(self, number: int, recording: CheckedRecording) -> None:
        self.database.execute(
            "UPDATE recordings SET version = ?, probe = ?, name = ? WHERE number = ?",
            (recording.version, json.dumps(recording.probe), recording.name, number),
        )

    def keep(self, utterance: Checked) -> None:
        placeholders = ", ".join("?" for _ in utterance)
        self.database.execute(f"INSERT INTO utterances VALUES ({placeholders})", utterance)

    def has_copies(self) -> bool:
        """Return whether any audio is read from `conversions`."""
        probes = self.database.execute("SELECT probe FROM recordings WHERE probe IS NOT NULL")
        return any(Probe(*json.loads(probe)).copy for (probe,) in probes)

    def has_split(self, split: str) -> bool:
        return self.value("SELECT 1 FROM utterances WHERE split = ?", split) is not None

    def has_speakers(self) -> bool:
        return self.value("SELECT 1 FROM utterances WHERE speaker != ''") is not None

    def value(self, query: str, *arguments: Any) -> Any:
        """Return the first value of a query's first row, or None if it has none."""
        row = self.database.execute(query, arguments).fetchone()
        return row[0] if row else None

    def count(self, table: str = "utterances") -> int:
        return self.value(f"SELECT COUNT(*) FROM {table}")

    def utterances(self, condition: str = "1", *arguments: Any) -> Iterator[Checked]:
        """Yield those that meet an SQL condition. Those of one recording come together."""
        query = f"SELECT * FROM utterances WHERE {condition} ORDER BY rowid"
        return map(Checked._make, self.database.execute(query, arguments))

    def recording(self, number: int) -> CheckedRecording:
        query = "SELECT name, audio, version, probe FROM recordings WHERE number = ?"
        name, audio, version, probe = self.database.execute(query, (number,)).fetchone()
        return CheckedRecording(name, Audio(*json.loads(audio)), version, Probe(*json.loads(probe)))

    def audio(self, number: int) -> Audio:
        return Audio(*json.loads(self.value("SELECT audio FROM recordings WHERE number = ?", number)))
