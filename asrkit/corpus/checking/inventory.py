"""A corpus's usable utterances and its problems, in a scratch database, so that memory does not grow with it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.core.scratch import scratch_database
from asrkit.corpus.checking.probing import Probe
from asrkit.corpus.checking.problems import Problems
from asrkit.corpus.importers.clips import Audio, Clip
from asrkit.corpus.importers.job import COPY_ENDING, UNPACKED
from asrkit.lang.text.normalization import Normalizer

_SCHEMA = """
CREATE TABLE recordings (number INTEGER PRIMARY KEY, audio TEXT UNIQUE, version TEXT, probe TEXT, name TEXT UNIQUE);
CREATE TABLE clips (recording INTEGER, clip TEXT);
CREATE TABLE utterances (
    id TEXT UNIQUE, recording INTEGER, start REAL, duration REAL, channel INTEGER, speaker TEXT, text TEXT,
    place TEXT, split TEXT, words TEXT, pace REAL, rate INTEGER, channels INTEGER, path TEXT, custom TEXT,
    corpus TEXT, language TEXT, subset TEXT, name TEXT, sound TEXT, origin TEXT, is_copy INTEGER,
    part TEXT, set_name TEXT, is_stored INTEGER
);
CREATE TABLE roles (
    split TEXT, name TEXT, sound TEXT, start REAL, duration REAL, origin TEXT, is_copy INTEGER, words TEXT,
    UNIQUE (sound, start, name, split, origin, words)
);
CREATE TABLE matches (utterance INTEGER, split TEXT, name TEXT, sound TEXT);
CREATE INDEX by_sound ON utterances (sound, start);
CREATE INDEX by_origin ON utterances (origin);
CREATE INDEX role_by_origin ON roles (origin);
CREATE INDEX role_by_name ON roles (name);
CREATE INDEX by_utterance ON matches (utterance);
CREATE INDEX by_span ON utterances (recording, start);
CREATE INDEX by_part ON utterances (part, split);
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
    corpus: str
    language: str
    subset: str
    """These three are its clip's."""
    name: str
    """Its id without the corpus's name."""
    sound: str
    """A digest of the samples of its recording's channel."""
    origin: str
    is_copy: bool
    """Whether it is a perturbed copy. `origin` is the name that the corpus gives its original, or else itself."""
    part: str = ""
    """The corpus and the language that are split by themselves, or "" where all is one."""
    set_name: str = ""
    is_stored: bool = False
    """Whether its split is from an earlier run."""


class CheckedRecording(NamedTuple):
    name: str
    audio: Audio
    version: str
    """It changes when the audio does."""
    probe: Probe

    @property
    def copy(self) -> str:
        """Its path within the folder of conversions, if it is read from there."""
        if self.audio.path.endswith(COPY_ENDING) and not self.probe.copy:
            return f"{UNPACKED}/{Path(self.audio.path).name}/{self.audio.member}"
        return self.probe.copy


class Inventory:
    def __init__(self, conversions: Path, probes_name: str = "probes") -> None:
        """`conversions` is the folder for audio that cannot be read where it lies, and for the stored probes."""
        self.probes_name = probes_name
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
        return any(recording.copy for recording in self.recordings())

    def recordings(self) -> Iterator[CheckedRecording]:
        """Yield those that are sound."""
        numbers = self.database.execute("SELECT number FROM recordings WHERE probe IS NOT NULL")
        return (self.recording(number) for (number,) in numbers)

    def has(self, condition: str, *arguments: Any) -> bool:
        """Return whether some utterance meets an SQL condition."""
        return self.value(f"SELECT 1 FROM utterances WHERE {condition}", *arguments) is not None

    def distinct(self, column: str, condition: str = "1", *arguments: Any) -> list[Any]:
        """Return a column's values in the utterances that meet an SQL condition, in the order of first use."""
        query = f"SELECT {column} FROM utterances WHERE {condition} GROUP BY 1 ORDER BY MIN(rowid)"
        return [value for (value,) in self.database.execute(query, arguments)]

    def sets(self, split: str) -> list[str]:
        """Return the names of the sets for training, tuning or the test."""
        return self.distinct("set_name", "split = ?", split)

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
