"""Filling an inventory: each clip is checked against its audio, and then named and kept, or left out."""

from __future__ import annotations

import html
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from asrkit.core.progress import progress
from asrkit.data.checking.channels import with_channels
from asrkit.data.checking.inventory import Checked, CheckedRecording, Inventory
from asrkit.data.checking.probing import Probe
from asrkit.data.checking.problems import printable
from asrkit.data.checking.recordings import probe_all
from asrkit.data.importers.clips import Audio, Clip
from asrkit.lang.text.normalization import Normalizer
from asrkit.lang.text.scripts import is_unspaced

_OVERRUN = 0.5
"""Seconds that a segment may reach past its recording, and be cut to it."""
_FASTEST, _SPARE_LETTERS = 35, 8
"""Nobody says more letters and spaces a second. Fast English has 20."""
_SAMPLE = 5000
"""Transcripts from which the text rules are chosen."""
_PASTED = re.compile(r"(\x1b\[[\d;]*m)|&(?:nbsp|amp|quot|apos|[lr][sd]quo|#\d+|#x[\da-fA-F]+);")
_MARK = re.compile(r"<\S+>|\[\S+\]")


def _one_line(text: str) -> str:
    """Also undo what copying from a page or a terminal leaves."""
    text = _PASTED.sub(lambda found: "" if found[1] else html.unescape(found[0]), text)
    words = text.encode(errors="replace").decode().replace("\0", " ").split()
    return unicodedata.normalize("NFC", " ".join(words))


def _word(name: str) -> str:
    return _one_line(name).replace(" ", "_")


def _letters(words: str) -> int:
    """A mark counts as one, and an unspaced character, with the space put after it, as one and a half."""
    return len(_MARK.sub("*", words)) - (0 if words.isascii() else sum(map(is_unspaced, words.split())) // 2)


def _free_name(inventory: Inventory, name: str, audio: Audio, taken: str) -> str:
    """Return `name`, or if the query `taken` finds that, one made longer by the audio's folder or a number."""
    if not inventory.value(taken, name):
        return name
    numbers = itertools.count(inventory.value("SELECT MAX(rowid) FROM utterances") or 0)
    longer = itertools.chain(
        [f"{_word(Path(audio.path).parent.name)}-{name}"], (f"{name}-{n}" for n in numbers)
    )
    return next(each for each in longer if not inventory.value(taken, each))


class _Recording:
    """A sound recording, which admits its clips."""

    def __init__(
        self, inventory: Inventory, number: int, version: str, probe: Probe, clips: list[Clip]
    ) -> None:
        self.inventory, self.report, self.number, self.probe = inventory, inventory.problems, number, probe
        self.audio, self.alone = clips[0].audio, len(clips) == 1
        own_file = not (self.audio.size or self.audio.command or self.audio.cut)
        name = _word(Path(self.audio.path).stem if own_file else clips[0].id)
        self.name = _free_name(inventory, name, self.audio, "SELECT 1 FROM recordings WHERE name = ?")
        inventory.describe(number, CheckedRecording(self.name, self.audio, version, probe))

    def _span(self, clip: Clip, longest: float) -> tuple[float, float] | None:
        """Return the start and the duration, in whole samples."""
        rate, samples = self.probe.rate, self.probe.samples
        length = samples / rate
        end = length if clip.end == -1 else clip.end
        where = f"{clip.start:g} to {end:g} s of {self.audio}, which lasts {length:.2f} s"
        first, last = (min(max(round(time * rate), 0), samples) for time in (clip.start, end))
        if clip.channel >= self.probe.channels:
            self.report("no such channel", clip.place, f"{self.audio} has no channel {clip.channel}, from 0.")
        elif last <= first or clip.start < -_OVERRUN or end > length + _OVERRUN:
            self.report("segment outside its recording", clip.place, f"it runs from {where}.")
        elif last - first > longest * rate:
            remedy = f"Cut it up with asrkit align, or raise --max-seconds ({longest:g})."
            self.report("too long", clip.place, f"it runs from {where}. {remedy}")
        else:
            if end > length + 0.01:
                self.report("segment past the end", clip.place, f"it ran from {where}, and is cut to that.")
            return first / rate, (last - first) / rate
        return None

    def _repeated(self, clip: Clip, span: tuple[float, float]) -> str | None:
        """Return the place of an earlier clip of the same speech."""
        query = "SELECT place FROM utterances WHERE (recording, start, duration, channel, speaker) = (?, ?, ?, ?, ?)"
        return (
            None
            if self.alone
            else self.inventory.value(query, self.number, *span, clip.channel, _word(clip.speaker))
        )

    def _id(self, clip: Clip, start: float, duration: float) -> str:
        name = _word(clip.id) or self.name
        if not (clip.id or self.alone):
            name += f"-{round(1000 * start):08}" * (duration < self.probe.samples / self.probe.rate)
            name += f"-{clip.channel}" * (self.probe.channels > 1)
        place_of = "SELECT place FROM utterances WHERE id = ?"
        key = _free_name(self.inventory, name, self.audio, place_of)
        if clip.id and key != name:
            first = self.inventory.value(place_of, name)
            self.report("duplicate id", clip.place, f"{name} is also at {first}, so {self.audio} is {key}.")
        return key

    def admit(self, clip: Clip, longest: float) -> None:
        if not (span := self._span(clip, longest)):
            return
        text = _one_line(clip.text)
        words = " ".join(self.inventory.normalizer(text))
        if not words:
            self.report("empty text", clip.place, f"there is no word for {self.audio}.")
        elif (letters := _letters(words)) > _SPARE_LETTERS + _FASTEST * span[1]:
            cause = f"{letters} letters cannot be said in {span[1]:.2f} s of {self.audio}."
            self.report("text too long", clip.place, cause)
        elif first := self._repeated(clip, span):
            self.report(
                "duplicate", clip.place, f"this part of {self.audio} is also at {first}, which is used."
            )
        else:
            where = (self._id(clip, *span), self.number, *span, clip.channel)
            said = (_word(clip.speaker), text, printable(clip.place), clip.split, words, letters / span[1])
            source = (self.probe.rate, self.probe.channels, printable(self.audio.path))
            self.inventory.keep(Checked._make(where + said + source))


def fill(
    inventory: Inventory,
    clips: Iterable[Clip],
    normalizer: Normalizer | None,
    allow_commands: bool,
    longest: float,
) -> None:
    """Without a `normalizer`, one is chosen for the text."""
    inventory.list_clips(progress(clips, "reading", unit="utterances"))
    every = 1 + inventory.count("clips") // _SAMPLE
    sample = inventory.database.execute("SELECT clip FROM clips WHERE rowid % ? = 0", (every,))
    inventory.normalizer = normalizer or Normalizer.suited_to(json.loads(clip)[0] for (clip,) in sample)
    total = inventory.count("recordings")
    probes = probe_all(map(inventory.audio, range(1, total + 1)), inventory.conversions, allow_commands)
    for number, (version, probe) in enumerate(progress(probes, "audio", total, "files"), 1):
        own = inventory.clips_of(number)
        first = own[0]
        for clip in ([first] if probe.samples else own) if probe.kind else ():
            inventory.problems(probe.kind, clip.place, f"{clip.audio} {probe.cause}")
        if not probe.samples:
            continue
        if probe.apart and len(own) == 1 and first.channel < 0:
            cause = f"only channel {probe.loudest} of {first.audio} is used. Give each its text, or mix them."
            inventory.problems("channels that differ", first.place, cause)
        recording = _Recording(inventory, number, version, probe, own)
        for clip in with_channels(own, probe, inventory.conversions):
            recording.admit(clip, longest)
