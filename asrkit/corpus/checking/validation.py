"""Validating each clip against its audio. A clip is kept under a unique id, or left out with a report."""

from __future__ import annotations

import html
import itertools
import os
import re
import unicodedata
from pathlib import Path
from typing import Literal, NamedTuple

from asrkit.core.fingerprint import fingerprint
from asrkit.core.progress import progress
from asrkit.corpus.checking.inventory import CheckedRecording, CheckedUtterance, Inventory, printable
from asrkit.corpus.checking.probing import Probe, assign_channels, probe_all
from asrkit.corpus.checking.texts import TextChecker
from asrkit.corpus.importers.clips import COPY_ENDING, LOUDEST, WHOLE, Audio, Clip
from asrkit.data.speed_copies import origin_name
from asrkit.lang.text.scripts import is_unspaced

EmptyTexts = Literal["marked", "keep", "drop"]
_OVERRUN = 0.5
"""Seconds. A segment that ends this far past its recording is shortened, not left out."""
_FASTEST = 35
"""The highest possible speaking rate, in letters and spaces a second. Fast English has 20."""
_SPARE_LETTERS = 8
_MOST_COPIES = 100
"""Equal samples may have different texts in this many utterances, as when several people transcribed them."""
_TERMINAL_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_HTML_ENTITY = re.compile(r"&(?:nbsp|amp|quot|apos|[lr][sd]quo|#\d+|#x[\da-fA-F]+);")
_MARK = re.compile(r"<\S+>|\[\S+\]")


class _Span(NamedTuple):
    start: float
    duration: float
    """Both are in seconds, rounded to whole samples."""


def _one_line(text: str) -> str:
    """Return the text with single spaces, and without HTML entities or terminal colours."""
    text = _TERMINAL_COLOUR.sub("", text)
    text = _HTML_ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    text = text.encode(errors="replace").decode().replace("\0", " ")
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _one_word(name: str) -> str:
    return _one_line(name).replace(" ", "_")


def _count_letters(words: str) -> int:
    """Count the letters and spaces of normalised text.

    A mark counts as one, and an unspaced character, with the space that was put after it, as one and a half.
    """
    count = len(_MARK.sub("*", words))
    if words.isascii():
        return count
    return count - sum(map(is_unspaced, words.split())) // 2


def _path_of(audio: Audio) -> str:
    """Return the path in which to look for the speaker. Shar's members are named after cuts, and not after files."""
    is_shar = os.path.basename(audio.path).startswith("recording.")
    return str(audio) if audio.size and not is_shar else audio.path


def _unique_name(inventory: Inventory, prefix: str, name: str, audio: Audio, taken_query: str) -> str:
    """Return `name`. If `taken_query` finds it, extend it by the audio's folder or by a number."""
    if not inventory.value(taken_query, name):
        return name
    longer = f"{prefix}{_one_word(Path(_path_of(audio)).parent.name)}-{name.removeprefix(prefix)}"
    numbers = itertools.count(inventory.value("SELECT MAX(rowid) FROM utterances") or 0)
    while inventory.value(taken_query, longer):
        longer = f"{name}-{next(numbers)}"
    return longer


class _RecordingValidator:
    """Validates the clips of one recording that could be decoded."""

    def __init__(
        self, inventory: Inventory, number: int, version: str, probe: Probe, clips: list[Clip]
    ) -> None:
        self._inventory = inventory
        self._report = inventory.problems
        self._number = number
        self._probe = probe
        self._audio = clips[0].audio
        self._has_one_clip = len(clips) == 1
        has_own_file = not (self._audio.size or self._audio.command or self._audio.cut)
        file_name = Path(self._audio.member or self._audio.path).stem
        self._prefix = f"{clips[0].corpus}/" if clips[0].corpus else ""
        name = self._prefix + _one_word(file_name if has_own_file else clips[0].id or file_name)
        self._name = _unique_name(
            inventory, self._prefix, name, self._audio, "SELECT 1 FROM recordings WHERE name = ?"
        )
        inventory.store_recording(number, CheckedRecording(self._name, self._audio, version, probe))

    @property
    def _duration(self) -> float:
        return self._probe.samples / self._probe.rate

    def _sample_at(self, time: float) -> int:
        return min(max(round(time * self._probe.rate), 0), self._probe.samples)

    def _rejects(self, kind: str, clip: Clip, cause: str, remedy: str = "") -> bool:
        """Report a doubtful clip, and return whether it is left out. The corpus's own test clips never are."""
        if clip.split == "test":
            self._report("doubtful test utterance", clip.place, f"{cause} It is scored all the same.")
            return False
        self._report(kind, clip.place, f"{cause} {remedy}".strip())
        return True

    def _span(self, clip: Clip, max_seconds: float) -> _Span | None:
        """Return the clip's span within the recording, or report why it has none."""
        rate = self._probe.rate
        end = self._duration if clip.end == WHOLE else clip.end
        first = self._sample_at(clip.start)
        last = self._sample_at(end)
        extent = f"{clip.start:g} to {end:g} s of {self._audio}, which lasts {self._duration:.2f} s"
        if last <= first or clip.start < -_OVERRUN or end > self._duration + _OVERRUN:
            self._report("segment outside its recording", clip.place, f"it runs from {extent}.")
            return None
        if last - first > max_seconds * rate:
            remedy = f"Cut it up with asrkit segment, or raise --max-seconds ({max_seconds:g})."
            if self._rejects("too long", clip, f"it runs from {extent}.", remedy):
                return None
        if end > self._duration + 0.01:
            self._report("segment past the end", clip.place, f"it ran from {extent}, and is cut to that.")
        return _Span(first / rate, (last - first) / rate)

    def _place_of_duplicate(self, clip: Clip, span: _Span) -> str | None:
        """Return the place of an earlier clip of the same speech in the same split."""
        if self._has_one_clip:
            return None
        return self._inventory.value(
            "SELECT place FROM utterances "
            "WHERE (recording, start, duration, channel, speaker, split) = (?, ?, ?, ?, ?, ?)",
            self._number,
            span.start,
            span.duration,
            clip.channel,
            _one_word(clip.speaker),
            clip.split,
        )

    def _id(self, clip: Clip, span: _Span) -> str:
        name = self._prefix + _one_word(clip.id) if _one_word(clip.id) else self._name
        if not clip.id and not self._has_one_clip:
            if span.duration < self._duration:
                name += f"-{round(1000 * span.start):08}"
            if self._probe.channels > 1:
                name += f"-{clip.channel}"
        place_query = "SELECT place FROM utterances WHERE id = ?"
        unique_name = _unique_name(self._inventory, self._prefix, name, self._audio, place_query)
        if clip.id and unique_name != name:
            first_place = self._inventory.value(place_query, name)
            cause = f"{name} is also at {first_place}, so {self._audio} is {unique_name}."
            self._report("duplicate id", clip.place, cause)
        return unique_name

    def validate(self, clip: Clip, texts: TextChecker, max_seconds: float, empty_texts: EmptyTexts) -> None:
        audio = self._audio
        if clip.channel >= self._probe.channels:
            self._report(
                "no such channel", clip.place, f"{audio} has no channel {clip.channel}. The first is 0."
            )
            return
        span = self._span(clip, max_seconds)
        if span is None:
            return
        text = _one_line(clip.text)
        if texts.is_missing_value(clip, span.duration):
            self._report(
                "missing value",
                clip.place,
                f'"{text}" marks a missing value. Write the transcript of {audio}.',
            )
            return
        words = " ".join(self._inventory.normalizer(text))
        if not words and not (empty_texts == "keep" or (empty_texts == "marked" and _MARK.search(text))):
            remedy = "If nothing is said, give --empty-texts keep."
            if self._rejects("empty text", clip, f"there is no word for {audio}.", remedy):
                return
        letters = _count_letters(words)
        if letters > _SPARE_LETTERS + _FASTEST * span.duration:
            cause = f"{letters} letters cannot be said in {span.duration:.2f} s of {audio}."
            if self._rejects("text too long", clip, cause):
                return
        duplicate = self._place_of_duplicate(clip, span)
        if duplicate:
            self._report(
                "duplicate", clip.place, f"this part of {audio} is also at {duplicate}, which is used."
            )
            return

        key = self._id(clip, span)
        given_name = _one_word(clip.id or Path(audio.member or audio.path).stem)
        origin = origin_name(_one_word(clip.origin) or given_name)
        utterance = CheckedUtterance(
            id=key,
            recording=self._number,
            start=span.start,
            duration=span.duration,
            channel=clip.channel,
            speaker=_one_word(clip.speaker),
            text=text,
            place=printable(clip.place),
            split=clip.split,
            words=words,
            pace=letters / span.duration,
            rate=self._probe.rate,
            channels=self._probe.channels,
            path=printable(_path_of(audio)),
            custom=clip.custom,
            corpus=clip.corpus,
            language=_one_line(clip.language),
            subset=_one_line(clip.subset),
            name=key.removeprefix(self._prefix),
            digest=self._probe.digests[clip.channel],
            origin=origin,
            is_copy=origin != given_name,
        )
        self._inventory.store_utterance(utterance)


def _movable_version(audio: Audio, version: str) -> str:
    """Return a version that does not change when the data folder moves, with the copied audio in it."""
    if audio.path.endswith(COPY_ENDING):
        return fingerprint(os.path.basename(audio.path), audio.offset)
    return version


def _leave_out_placeholders(inventory: Inventory) -> None:
    """Drop a sound that stands for many texts, such as a site's message in place of each failed download."""
    execute = inventory.database.execute
    same = "(digest, start, duration) = (?, ?, ?)"
    placeholders = execute(
        """SELECT COUNT(*), digest, start, duration FROM utterances GROUP BY digest, start, duration
        HAVING COUNT(*) > ? AND MIN(words) != MAX(words)""",
        (_MOST_COPIES,),
    )
    for count, *sound in placeholders.fetchall():
        for each in inventory.utterances(same, *sound):
            cause = (
                f"{each.id} has the same samples as {count - 1:,} other utterances, but their texts differ."
            )
            inventory.problems("one sound with many texts", each.place, cause)
        execute(f"DELETE FROM utterances WHERE {same}", sound)


def validate_clips(
    inventory: Inventory,
    texts: TextChecker,
    allow_commands: bool,
    max_seconds: float,
    empty_texts: EmptyTexts,
) -> None:
    """Decode each listed recording, and store those of its clips that are valid."""
    report = inventory.problems
    total = inventory.count("recordings")
    recordings = map(inventory.audio, range(1, total + 1))
    probes = probe_all(recordings, inventory.conversions, allow_commands, inventory.probes_name)
    for number, (version, probe) in enumerate(progress(probes, "audio", total, "files"), 1):
        clips = inventory.clips_of(number)
        first = clips[0]
        if not probe.samples:
            for clip in clips:
                report(probe.kind, clip.place, f"{clip.audio} {probe.cause}")
            continue
        if probe.kind:
            report(probe.kind, first.place, f"{first.audio} {probe.cause}")
        if probe.channels_differ and len(clips) == 1 and first.channel == LOUDEST:
            cause = f"only channel {probe.loudest} of {first.audio} is used. Give each channel a text, or mix them."
            report("channels that differ", first.place, cause)

        version = _movable_version(first.audio, version)
        clips = [texts.clean(clip) for clip in clips]
        recording = _RecordingValidator(inventory, number, version, probe, clips)
        for clip in assign_channels(clips, probe, inventory.conversions):
            recording.validate(clip, texts, max_seconds, empty_texts)
    _leave_out_placeholders(inventory)
