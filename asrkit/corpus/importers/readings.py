"""The account of how each source was read, and of what was not used, which is shown before anything else."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from asrkit.corpus.importers.clips import LOUDEST, WHOLE, Clip

_SAMPLES = 3
_LONGEST_SAMPLE = 120
"""Characters."""


class _Few:
    """The first few of many names, and their number."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._names: list[str] = []
        self._count = 0

    def add(self, name: str) -> None:
        self._count += 1
        if len(self._names) < self._most:
            self._names.append(name)

    def __str__(self) -> str:
        more = self._count - len(self._names)
        return ", ".join(self._names) + (f" and {more:,} more" if more else "")


@dataclass
class Reading:
    """One way of reading, with all the sources that were read so."""

    number: int
    form: str
    """Such as "a table"."""
    details: Mapping[str, str]
    """Where each part of an utterance comes from, such as {"text": 'the column "sentence"'}."""
    text_flag: str = ""
    """The flag that would say outright where the text is, if there is one and it was not given."""
    text_is_guessed: bool = False
    """Nothing in the source calls it the text."""
    sources: _Few = field(default_factory=lambda: _Few(3))
    samples: list[Clip] = field(default_factory=list)
    num_clips: int = 0
    _mentions: dict[str, _Few] = field(default_factory=dict)
    _mentioned: set[tuple[str, str]] = field(default_factory=set)

    def mention(self, topic: str, name: str) -> None:
        """Add to a detail that differs from file to file, such as the names of the tiers."""
        if (topic, name) not in self._mentioned:
            self._mentioned.add((topic, name))
            self._mentions.setdefault(topic, _Few(12)).add(name)

    def lines(self) -> Iterator[str]:
        yield f"read as {self.form} ({self.num_clips:,} utterances): {self.sources}"
        for topic, detail in (*self.details.items(), *self._mentions.items()):
            yield f"  {topic}: {detail}"
        for clip in self.samples:
            yield f"  e.g. {_described(clip)}"


def _described(clip: Clip) -> str:
    parts = [str(clip.audio)]
    if clip.end != WHOLE:
        parts.append(f"{clip.start:.2f} to {clip.end:.2f} s")
    elif clip.start:
        parts.append(f"from {clip.start:.2f} s")
    if clip.channel != LOUDEST:
        parts.append(f"channel {clip.channel}")
    if clip.speaker:
        parts.append(f"speaker {_shortened(clip.speaker, 24)}")
    return f'{", ".join(parts)}: "{_shortened(clip.text, _LONGEST_SAMPLE)}"'


def _shortened(text: str, most: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= most else f"{text[: most - 3]}..."


class Readings:
    def __init__(self) -> None:
        self.all: list[Reading] = []
        self._by_content: dict[object, Reading] = {}
        self._unused: dict[str, _Few] = {}

    def begin_corpus(self) -> None:
        """Let no later source share a reading with an earlier one."""
        self._by_content.clear()

    def add(
        self,
        source: object,
        form: str,
        details: Mapping[str, str],
        text_flag: str = "",
        text_is_guessed: bool = False,
    ) -> Reading:
        """Return the reading of one source, which it shares with all that are read in the same way."""
        content = (form, *details.items())
        if content not in self._by_content:
            self.all.append(Reading(len(self.all), form, details, text_flag, text_is_guessed))
            self._by_content[content] = self.all[-1]
        reading = self._by_content[content]
        reading.sources.add(str(source))
        return reading

    def count(self, clip: Clip) -> None:
        reading = self.all[clip.reading]
        reading.num_clips += 1
        if len(reading.samples) < _SAMPLES and clip.text.strip():
            reading.samples.append(clip)

    def pass_over(self, source: object, reason: str) -> None:
        self._unused.setdefault(reason, _Few(5)).add(str(source))

    def lines(self) -> Iterator[str]:
        for reading in self.all:
            yield from reading.lines()
        for reason, sources in self._unused.items():
            yield f"not used: {sources}: {reason}"
