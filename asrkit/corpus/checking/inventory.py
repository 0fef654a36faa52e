"""The result of a check: a corpus's usable utterances and its problems, and the lhotse manifests written from them.

Everything is kept in a scratch SQLite database, so that memory does not grow with the corpus.
"""

from __future__ import annotations

import itertools
import json
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.core.atomic import write_json_lines
from asrkit.core.fingerprint import fingerprint
from asrkit.core.scratch import scratch_database
from asrkit.corpus.checking.probing import Probe
from asrkit.corpus.importers.clips import COPY_ENDING, COPY_FOLDER, Audio, Clip
from asrkit.data.audio.cuts import AUDIO_FIELDS, make_cut
from asrkit.data.utterances import MODEL_LABELLED
from asrkit.lang.text.normalization import Normalizer

LEFT_OUT = "left out"
REPAIRED = "repaired"
NOTED = "note"
KINDS = {
    "unreadable line": LEFT_OUT,
    "duplicate": LEFT_OUT,
    "no transcript": LEFT_OUT,
    "empty text": LEFT_OUT,
    "missing value": LEFT_OUT,
    "text too long": LEFT_OUT,
    "missing audio": LEFT_OUT,
    "empty audio": LEFT_OUT,
    "truncated audio": LEFT_OUT,
    "undecodable audio": LEFT_OUT,
    "command": LEFT_OUT,
    "segment outside its recording": LEFT_OUT,
    "no such channel": LEFT_OUT,
    "too long": LEFT_OUT,
    "one sound with many texts": LEFT_OUT,
    "copy of other speech": LEFT_OUT,
    "earlier split": REPAIRED,
    "duplicate id": REPAIRED,
    "label before the text": REPAIRED,
    "mark in other brackets": REPAIRED,
    "segment past the end": REPAIRED,
    "converted": REPAIRED,
    "mixed rates": REPAIRED,
    "mixed channels": REPAIRED,
    "speech in two splits": NOTED,
    "doubtful test utterance": NOTED,
    "doubtful texts": NOTED,
    "speaking rate": NOTED,
    "overlap": NOTED,
    "brackets": NOTED,
    "digits": NOTED,
    "stray symbols": NOTED,
    "not in the lexicon": NOTED,
    "LM and lexicon": NOTED,
    "several tracks": NOTED,
    "channels that differ": NOTED,
    "shared speaker": NOTED,
    "shared sentence": NOTED,
    "test sentence in the LM text": NOTED,
}
"""Each kind of problem, the most serious first, and what the check does about it."""
IS_LABELLED = f"""INSTR(custom, '"{MODEL_LABELLED}": true')"""
"""An SQL condition: a model wrote the utterance's text."""
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"
_SCHEMA = """
CREATE TABLE recordings (number INTEGER PRIMARY KEY, audio TEXT UNIQUE, version TEXT, probe TEXT, name TEXT UNIQUE);
CREATE TABLE clips (recording INTEGER, clip TEXT);
CREATE TABLE utterances (
    id TEXT UNIQUE, recording INTEGER, start REAL, duration REAL, channel INTEGER, speaker TEXT, text TEXT,
    place TEXT, split TEXT, words TEXT, pace REAL, rate INTEGER, channels INTEGER, path TEXT, custom TEXT,
    corpus TEXT, language TEXT, subset TEXT, name TEXT, digest TEXT, origin TEXT, is_copy INTEGER,
    part TEXT, set_name TEXT, is_stored INTEGER
);
CREATE TABLE stored (
    split TEXT, name TEXT, digest TEXT, start REAL, duration REAL, origin TEXT, is_copy INTEGER, words TEXT,
    UNIQUE (digest, start, name, split, origin, words)
);
CREATE TABLE matches (utterance INTEGER, split TEXT, name TEXT, digest TEXT);
CREATE INDEX by_digest ON utterances (digest, start);
CREATE INDEX by_origin ON utterances (origin);
CREATE INDEX stored_by_origin ON stored (origin);
CREATE INDEX stored_by_name ON stored (name);
CREATE INDEX by_utterance ON matches (utterance);
CREATE INDEX by_span ON utterances (recording, start);
CREATE INDEX by_part ON utterances (part, split);
"""


def printable(text: str) -> str:
    r"""Return the text with control characters and lone surrogates escaped.

    >>> print(printable("a\x1b[0m"))
    a\x1b[0m
    """
    if text.isprintable():
        return text
    letters = []
    for letter in text:
        is_harmless = letter.isprintable() or letter in _JOINERS
        letters.append(letter if is_harmless else ascii(letter).strip("'"))
    return "".join(letters)


class Problems:
    """The problems found so far. Call it to report one; it is the importers' `Report`."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE problems (kind TEXT, line TEXT)")
        self.counts = dict.fromkeys(KINDS, 0)

    def __call__(self, kind: str, place: str, cause: str) -> None:
        self.counts[kind] += 1
        self._database.execute("INSERT INTO problems VALUES (?, ?)", (kind, printable(f"{place}: {cause}")))

    def total(self, action: str) -> int:
        return sum(count for kind, count in self.counts.items() if KINDS[kind] == action)

    def lines(self, most: int | None = None) -> Iterator[str]:
        """Yield the problems kind by kind, and up to `most` of each."""
        for kind, count in self.counts.items():
            if not count:
                continue
            yield f"{KINDS[kind]}: {kind} ({count:,})"
            rows = self._database.execute("SELECT line FROM problems WHERE kind = ? ORDER BY rowid", (kind,))
            for (line,) in itertools.islice(rows, most):
                yield f"  {line}"
            if most is not None and count > most:
                yield f"  and {count - most:,} more"


class CheckedUtterance(NamedTuple):
    """An utterance that has passed the check: a row of the table `utterances`."""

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
    """The speaking rate, in letters and spaces a second."""
    rate: int
    channels: int
    path: str
    """The recording's sampling rate, number of channels and path."""
    custom: str
    """The corpus's other fields as a JSON object, or ""."""
    corpus: str
    language: str
    subset: str
    """These three are as in `Clip`."""
    name: str
    """The id without the corpus's name."""
    digest: str
    """A digest of all samples of the recording's channel, by which copies are found."""
    origin: str
    """For a perturbed copy, the id of the original. Otherwise the utterance's own id in its corpus."""
    is_copy: bool
    part: str = ""
    """The corpus and the language, such as books-de, if there are several. Each part is split separately."""
    set_name: str = ""
    is_stored: bool = False
    """Whether the split was stored by an earlier run."""


class CheckedRecording(NamedTuple):
    name: str
    audio: Audio
    version: str
    """A digest that changes when the audio file does."""
    probe: Probe

    @property
    def copy(self) -> str:
        """The path of its copy within `Inventory.conversions`, or "" if the original is read."""
        if self.audio.path.endswith(COPY_ENDING) and not self.probe.copy:
            return f"{COPY_FOLDER}/{Path(self.audio.path).name}/{self.audio.member}"
        return self.probe.copy


class Inventory:
    def __init__(self, conversions: Path, probes_name: str = "probes") -> None:
        """`conversions` is the folder for copies of audio that cannot be read in place, and for the stored probes."""
        self.probes_name = probes_name
        self.conversions = conversions
        self.database = scratch_database()
        self.database.executescript(_SCHEMA)
        self.problems = Problems(self.database)
        self.normalizer = Normalizer()
        self.import_summary: list[str] = []
        """Lines that say how each file was read."""

    def store_clips(self, clips: Iterable[Clip]) -> None:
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

    def store_recording(self, number: int, recording: CheckedRecording) -> None:
        self.database.execute(
            "UPDATE recordings SET version = ?, probe = ?, name = ? WHERE number = ?",
            (recording.version, json.dumps(recording.probe), recording.name, number),
        )

    def store_utterance(self, utterance: CheckedUtterance) -> None:
        placeholders = ", ".join("?" for _ in utterance)
        self.database.execute(f"INSERT INTO utterances VALUES ({placeholders})", utterance)

    def has_copies(self) -> bool:
        """Return whether any audio is read from `conversions`."""
        return any(recording.copy for recording in self.recordings())

    def recordings(self) -> Iterator[CheckedRecording]:
        """Yield the recordings that could be decoded."""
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

    def utterances(self, condition: str = "1", *arguments: Any) -> Iterator[CheckedUtterance]:
        """Yield the utterances that meet an SQL condition, grouped by recording."""
        query = f"SELECT * FROM utterances WHERE {condition} ORDER BY rowid"
        return map(CheckedUtterance._make, self.database.execute(query, arguments))

    def recording(self, number: int) -> CheckedRecording:
        query = "SELECT name, audio, version, probe FROM recordings WHERE number = ?"
        name, audio, version, probe = self.database.execute(query, (number,)).fetchone()
        return CheckedRecording(name, Audio(*json.loads(audio)), version, Probe(*json.loads(probe)))

    def cut(self, utterance: CheckedUtterance) -> dict[str, Any]:
        """Return the lhotse cut from which an utterance's audio can be read."""
        recording = self.recording(utterance.recording)
        return make_cut(recording_entry(recording, self.conversions), supervision_entry(utterance, recording))

    def audio(self, number: int) -> Audio:
        return Audio(*json.loads(self.value("SELECT audio FROM recordings WHERE number = ?", number)))


def recording_entry(recording: CheckedRecording, conversions: Path) -> dict[str, Any]:
    probe = recording.probe
    source = str(conversions / recording.copy) if recording.copy else str(recording.audio)
    channels = list(range(probe.channels))
    return {
        "id": recording.name,
        "sources": [{"type": "file", "channels": channels, "source": source}],
        "sampling_rate": probe.rate,
        "num_samples": probe.samples,
        "duration": probe.samples / probe.rate,
        "channel_ids": channels,
    }


def _custom(utterance: CheckedUtterance, recording: CheckedRecording) -> dict[str, Any]:
    """Return the corpus's fields, and `AUDIO_FIELDS`. A corpus's field with one of those names gets a prefix."""
    custom = {}
    # A lone surrogate, which JSON can spell, could not be written as UTF-8.
    own_fields = json.dumps(json.loads(utterance.custom or "{}"), ensure_ascii=False).encode(errors="replace")
    for name, value in json.loads(own_fields).items():
        custom[f"own_{name}" if name in AUDIO_FIELDS else name] = value
    if recording.copy:
        custom["copy"] = recording.copy
    if recording.audio.size and not recording.probe.copy:
        custom["bytes"] = recording.audio.place_in_shard
    return custom


def supervision_entry(utterance: CheckedUtterance, recording: CheckedRecording) -> dict[str, Any]:
    entry = {
        "id": utterance.id,
        "recording_id": recording.name,
        "start": utterance.start,
        "duration": utterance.duration,
        "channel": utterance.channel,
        "text": utterance.text,
        "speaker": utterance.speaker,
    }
    custom = _custom(utterance, recording)
    if custom:
        entry["custom"] = custom
    return entry


def _supervisions(inventory: Inventory, name: str) -> Iterator[tuple[dict[str, Any], CheckedRecording]]:
    for utterance in inventory.utterances("set_name = ?", name):
        recording = inventory.recording(utterance.recording)
        yield supervision_entry(utterance, recording), recording


def set_version(inventory: Inventory, name: str) -> str:
    """Return a digest of a set's audio and supervisions. It does not change when the data folder moves."""
    return fingerprint([entry, recording.version] for entry, recording in _supervisions(inventory, name))


def write_set(inventory: Inventory, name: str, recordings_path: Path, supervisions_path: Path) -> None:
    query = "SELECT DISTINCT recording FROM utterances WHERE set_name = ? ORDER BY 1"
    recordings = (inventory.recording(number) for (number,) in inventory.database.execute(query, (name,)))
    write_json_lines(recordings_path, (recording_entry(each, inventory.conversions) for each in recordings))
    write_json_lines(supervisions_path, (entry for entry, _ in _supervisions(inventory, name)))
