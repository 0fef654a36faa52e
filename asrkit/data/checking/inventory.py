"""A corpus's usable utterances and its problems, in a scratch database, so that memory does not grow with it."""

from __future__ import annotations

import html
import itertools
import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

from asrkit.core.progress import progress
from asrkit.core.scratch import scratch_database
from asrkit.data.checking.probing import Probe, loudest
from asrkit.data.checking.problems import Problems, printable
from asrkit.data.checking.recordings import probe_all
from asrkit.data.importers.clips import Audio, Clip
from asrkit.lang.normalization import Normalizer
from asrkit.lang.scripts import is_unspaced

_OVERRUN = 0.5
"""Seconds that a segment may reach past its recording, and be cut to it."""
_FASTEST, _SPARE_LETTERS = 35, 8
"""Nobody says more letters and spaces a second. Fast English has 20."""
_SAMPLE = 5000
_PASTED = re.compile(r"(\x1b\[[\d;]*m)|&(?:nbsp|amp|quot|apos|[lr][sd]quo|#\d+|#x[\da-fA-F]+);")
_SCHEMA = """
CREATE TABLE recordings (number INTEGER PRIMARY KEY, audio TEXT UNIQUE, version TEXT, probe TEXT, name TEXT UNIQUE);
CREATE TABLE clips (recording INTEGER, clip TEXT);
CREATE TABLE utterances (
    id TEXT UNIQUE, recording INTEGER, start REAL, duration REAL, channel INTEGER, speaker TEXT, text TEXT,
    place TEXT, split TEXT, words TEXT, pace REAL, rate INTEGER, channels INTEGER, path TEXT
);
CREATE INDEX by_span ON utterances (recording, start);
"""


class Checked(NamedTuple):
    """A row of `utterances`."""

    id: str
    recording: int
    start: float
    duration: float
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


class CheckedRecording(NamedTuple):
    name: str
    audio: Audio
    version: str
    probe: Probe


def _one_line(text: str) -> str:
    """Also undo what copying from a page or a terminal leaves."""
    text = _PASTED.sub(lambda found: "" if found[1] else html.unescape(found[0]), text)
    return unicodedata.normalize(
        "NFC", " ".join(text.encode(errors="replace").decode().replace("\0", " ").split())
    )


def _word(name: str) -> str:
    return _one_line(name).replace(" ", "_")


class Inventory:
    def __init__(self, conversions: Path) -> None:
        self.database, self.conversions = scratch_database(), conversions
        self.database.executescript(_SCHEMA)
        self.problems, self.normalizer = Problems(self.database), Normalizer()

    def fill(
        self, clips: Iterable[Clip], normalizer: Normalizer | None, allow_commands: bool, longest: float
    ) -> None:
        """Without a `normalizer`, one is chosen for the text."""
        execute = self.database.execute
        for clip in progress(clips, "reading", unit="utterances"):
            key = json.dumps(clip.audio)
            execute("INSERT OR IGNORE INTO recordings (audio) VALUES (?)", (key,))
            execute(
                "INSERT INTO clips SELECT number, ? FROM recordings WHERE audio = ?",
                (json.dumps(clip[1:]), key),
            )
        sample = execute("SELECT clip FROM clips WHERE rowid % ? = 0", (1 + self.count("clips") // _SAMPLE,))
        self.normalizer = normalizer or Normalizer.suited_to(json.loads(clip)[0] for (clip,) in sample)
        execute("CREATE INDEX by_recording ON clips (recording)")
        total = self.count("recordings")
        listed = (self._audio(number) for number in range(1, total + 1))
        probes = progress(probe_all(listed, self.conversions, allow_commands), "audio", total, "files")
        for number, (version, probe) in enumerate(probes, 1):
            audio = self._audio(number)
            own = [
                Clip(audio, *json.loads(c))
                for (c,) in execute("SELECT clip FROM clips WHERE recording = ?", (number,))
            ]
            for clip in own[: 1 if probe.samples else None] if probe.kind else ():
                self.problems(probe.kind, clip.place, f"{audio} {probe.cause}")
            if probe.samples:
                recording = CheckedRecording(self._name(audio, own[0]), audio, version, probe)
                update = "UPDATE recordings SET version = ?, probe = ?, name = ? WHERE number = ?"
                execute(update, (version, json.dumps(probe), recording.name, number))
                for clip in self._with_channels(own, recording):
                    self._add(clip, number, recording, len(own) == 1, longest)

    def value(self, query: str, *arguments: Any) -> Any:
        row = self.database.execute(query, arguments).fetchone()
        return row and row[0]

    def count(self, table: str = "utterances") -> int:
        return self.value(f"SELECT COUNT(*) FROM {table}")

    def utterances(self, condition: str = "1", *arguments: Any) -> Iterator[Checked]:
        """Those of one recording come together."""
        query = f"SELECT * FROM utterances WHERE {condition} ORDER BY rowid"
        return map(Checked._make, self.database.execute(query, arguments))

    def recording(self, number: int) -> CheckedRecording:
        query = "SELECT name, audio, version, probe FROM recordings WHERE number = ?"
        name, audio, version, probe = self.database.execute(query, (number,)).fetchone()
        return CheckedRecording(name, Audio(*json.loads(audio)), version, Probe(*json.loads(probe)))

    def _audio(self, number: int) -> Audio:
        return Audio(*json.loads(self.value("SELECT audio FROM recordings WHERE number = ?", number)))

    def _free(self, name: str, folder: str, query: str) -> str:
        """Return `name`, or if `query` finds that taken, one made longer by its folder or a number."""
        if not self.value(query, name):
            return name
        number = self.value("SELECT MAX(rowid) FROM utterances") or 0
        longer = itertools.chain([f"{folder}-{name}"], (f"{name}-{each}" for each in itertools.count(number)))
        return next(each for each in longer if not self.value(query, each))

    def _name(self, audio: Audio, first: Clip) -> str:
        path, own_file = Path(audio.path), not (audio.size or audio.command or audio.cut)
        name = _word(path.stem if own_file else first.id)
        return self._free(name, _word(path.parent.name), "SELECT 1 FROM recordings WHERE name = ?")

    def _with_channels(self, clips: list[Clip], recording: CheckedRecording) -> list[Clip]:
        """Give a clip without a channel the one on which its speaker is loudest, as in a telephone call."""
        probe, audio = recording.probe, recording.audio
        open_ones = [clip for clip in clips if clip.channel < 0]
        if probe.channels == 1 or len(open_ones) < 2 or audio.size:
            return [clip._replace(channel=probe.loudest) if clip.channel < 0 else clip for clip in clips]
        several = len({clip.speaker for clip in open_ones}) > 1
        energy: dict[Any, Any] = defaultdict(lambda: np.zeros(probe.channels))
        with soundfile.SoundFile(self.conversions / probe.copy if probe.copy else audio.path) as file:
            for clip in (clip for clip in open_ones if 0 <= clip.start * probe.rate < probe.samples - 1):
                file.seek(int(clip.start * probe.rate))
                seconds = min(clip.end - clip.start, 30) if clip.end > clip.start else 30
                energy[clip.speaker if several else clip] += np.square(
                    file.read(int(seconds * probe.rate))
                ).sum(0)
        return [
            c._replace(channel=loudest(energy[c.speaker if several else c])) if c.channel < 0 else c
            for c in clips
        ]

    def _span(self, clip: Clip, probe: Probe, longest: float) -> tuple[float, float] | None:
        """Return the start and the duration, in whole samples."""
        length = probe.samples / probe.rate
        end = length if clip.end == -1 else clip.end
        where = f"{clip.start:g} to {end:g} s of {clip.audio}, which lasts {length:.2f} s"
        first, last = (min(max(round(time * probe.rate), 0), probe.samples) for time in (clip.start, end))
        if clip.channel >= probe.channels:
            self.problems(
                "no such channel", clip.place, f"{clip.audio} has no channel {clip.channel}, counted from 0."
            )
        elif last <= first or clip.start < -_OVERRUN or end > length + _OVERRUN:
            self.problems("segment outside its recording", clip.place, f"it runs from {where}.")
        elif last - first > longest * probe.rate:
            cause = (
                f"it runs from {where}. Cut it up with asrkit align, or raise --max-seconds ({longest:g})."
            )
            self.problems("too long", clip.place, cause)
        else:
            if end > length + 0.01:
                self.problems("segment past the end", clip.place, f"it ran from {where}, and is cut to that.")
            return first / probe.rate, (last - first) / probe.rate
        return None

    def _add(self, clip: Clip, number: int, recording: CheckedRecording, alone: bool, longest: float) -> None:
        probe, text = recording.probe, _one_line(clip.text)
        if not (span := self._span(clip, probe, longest)):
            return
        words = " ".join(self.normalizer(text))
        letters = len(words) if not re.search(r"[<\[]", words) else len(re.sub(r"<\S+>|\[\S+\]", "*", words))
        letters -= 0 if words.isascii() else sum(is_unspaced(word) for word in words.split()) // 2
        same_span = (
            "SELECT place FROM utterances WHERE recording = ? AND start = ? AND duration = ? AND channel = ?"
        )
        if not words:
            self.problems("empty text", clip.place, f"there is no word for {clip.audio}.")
        elif letters > _SPARE_LETTERS + _FASTEST * span[1]:
            self.problems(
                "text too long",
                clip.place,
                f"{letters} letters cannot be said in {span[1]:.2f} s of {clip.audio}.",
            )
        elif not alone and (
            first := self.value(
                f"{same_span} AND speaker = ?", number, *span, clip.channel, _word(clip.speaker)
            )
        ):
            self.problems(
                "duplicate", clip.place, f"this part of {clip.audio} is also at {first}, which is used."
            )
        else:
            whole = span[1] == probe.samples / probe.rate and probe.channels * (not alone) < 2
            name = _word(clip.id) or recording.name + f"-{round(1000 * span[0]):08}" * (not (alone or whole))
            name += f"-{clip.channel}" * (not (clip.id or alone) and probe.channels > 1)
            folder = _word(os.path.basename(os.path.dirname(clip.audio.path)))
            key = self._free(name, folder, "SELECT 1 FROM utterances WHERE id = ?")
            if clip.id and key != name:
                first = self.value("SELECT place FROM utterances WHERE id = ?", name)
                self.problems(
                    "duplicate id", clip.place, f"{name} is also at {first}, so {clip.audio} is called {key}."
                )
            row = Checked(
                key,
                number,
                span[0],
                span[1],
                clip.channel,
                _word(clip.speaker),
                text,
                printable(clip.place),
                clip.split,
                words,
                letters / span[1],
                probe.rate,
                probe.channels,
                printable(clip.audio.path),
            )
            self.database.execute(f"INSERT INTO utterances VALUES ({', '.join('?' * len(row))})", row)
