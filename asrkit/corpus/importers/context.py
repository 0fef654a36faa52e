"""What the readers of a corpus share: the user's flags, and the summary of how each file was read."""

from __future__ import annotations

import locale
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asrkit.core.errors import AsrkitError, some, suggestion
from asrkit.corpus.importers.clips import LOUDEST, WHOLE, Clip, Report, split_named
from asrkit.corpus.importers.files import AudioFinder, AudioIndex

ROLES = ("audio", "text", "speaker", "id", "start", "end", "duration", "channel", "split", "language")
"""What a table's column may hold."""
UNITS = {"s": "seconds", "ms": "milliseconds", "cs": "centiseconds", "min": "minutes", "samples": "samples"}
_COLUMNS_EXAMPLE = "Write it as: --columns audio=path,text=3,start=from,end=to,unit=ms"
_LANGUAGES = {name.partition("_")[0] for name in locale.locale_alias} - {"c", "posix", "universal"}
_NUM_EXAMPLES = 3


class AmbiguousError(AsrkitError):
    """A file can be read in more than one way. The message names the flag that settles it."""


class NotAManifestError(AsrkitError):
    """A file does not list audio with its text, or is not in the format that was tried."""


def parse_columns(flag: str) -> dict[str, str]:
    """Return the value of --columns as a dict from each role, and from "unit", to its value.

    >>> parse_columns("Audio=File Name, speaker=None, unit=milliseconds")
    {'audio': 'File Name', 'speaker': 'none', 'unit': 'ms'}
    """
    known = (*ROLES, "unit")
    columns: dict[str, str] = {}
    # A column's name may hold a comma, so split only before the next role.
    for item in filter(None, re.split(r",(?=[^,=]*=)", flag.strip().rstrip(","))):
        role, equals, column = map(str.strip, item.partition("="))
        role = role.lower()
        if not equals:
            raise AsrkitError(f'--columns: "{item}" is not ROLE=COLUMN. {_COLUMNS_EXAMPLE}')
        if role not in known:
            raise AsrkitError(
                f'--columns: there is no role "{role}".{suggestion(role, known)} There are: {", ".join(known)}.'
            )
        if role in columns:
            raise AsrkitError(f"--columns gives {role} twice. Keep one.")
        columns[role] = "none" if column.lower() in ("none", "") else column
        if role in ("audio", "text") and columns[role] == "none":
            raise AsrkitError(f"--columns: the {role} needs a column. {_COLUMNS_EXAMPLE}")
    if unit := columns.get("unit"):
        columns["unit"] = next((short for short, long in UNITS.items() if unit.lower() in (short, long)), "")
        if not columns["unit"]:
            raise AsrkitError(f'--columns: the unit must be one of {", ".join(UNITS)}, not "{unit}".')
    return columns


def is_language_name(name: str) -> bool:
    """Return whether a folder's name or a file's tag is a language's code or its English name.

    >>> is_language_name("en_us"), is_language_name("mls_german"), is_language_name("id_001")
    (True, True, False)
    """
    tag = re.fullmatch(r"(?:mls_)?([a-z]+)(?:[-_][a-z]{4})?(?:[-_](?:[a-z]{2}|419))?", name.lower())
    return tag is not None and tag[1] in _LANGUAGES


def matches_language(tag: str, wanted: str) -> bool:
    """Return whether `tag` is the wanted language, or a variety of it.

    >>> matches_language("en_US", "en"), matches_language("en", "en-US"), matches_language("eng", "en")
    (True, False, False)
    """
    wanted_parts = re.split(r"[-_.]", wanted.lower())
    return re.split(r"[-_.]", tag.lower())[: len(wanted_parts)] == wanted_parts


class _Examples:
    """Counts names, and keeps only the first few."""

    def __init__(self, limit: int = 5) -> None:
        self._limit = limit
        self._names: list[str] = []
        self._count = 0

    def add(self, name: object) -> None:
        self._count += 1
        if len(self._names) < self._limit:
            self._names.append(str(name))

    def __str__(self) -> str:
        more = self._count - len(self._names)
        return ", ".join(self._names) + (f" and {more:,} more" if more else "")


@dataclass
class SourceSummary:
    """The files that were read in one format, with the same columns."""

    index: int
    format: str
    details: Mapping[str, str]
    """Where each part of an utterance comes from, such as {"text": '"sentence"'}."""
    text_flag: str
    """If nothing in the files says which column or tier is the text: the flag that confirms the choice."""
    files: _Examples = field(default_factory=lambda: _Examples(_NUM_EXAMPLES))
    examples: list[Clip] = field(default_factory=list)
    num_clips: int = 0
    mentions: dict[str, dict[str, None]] = field(default_factory=dict)
    """Details that differ between the files, such as the names of tiers: for each topic, an ordered set."""


def _shorten(text: str, length: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= length else f"{text[: length - 3]}..."


def _format_example(clip: Clip) -> str:
    parts = [str(clip.audio)]
    if clip.end != WHOLE:
        parts.append(f"{clip.start:.2f} to {clip.end:.2f} s")
    elif clip.start:
        parts.append(f"from {clip.start:.2f} s")
    if clip.channel != LOUDEST:
        parts.append(f"channel {clip.channel}")
    if clip.speaker:
        parts.append(f"speaker {_shorten(clip.speaker, 24)}")
    return f'{", ".join(parts)}: "{_shorten(clip.text, 120)}"'


class ImportSummary:
    """How each file was read, and which files were not used. It is printed before any audio is decoded."""

    def __init__(self) -> None:
        self.sources: list[SourceSummary] = []
        self.corpus = ""
        """The name of the corpus that is being read. Two corpora never share a `SourceSummary`."""
        self._by_details: dict[object, SourceSummary] = {}
        self._skipped: dict[str, _Examples] = defaultdict(_Examples)

    def begin(self, file: object, format: str, details: Mapping[str, str], text_flag: str = "") -> None:
        """Say how `file` is read. The clips and mentions that follow belong to it."""
        key = (self.corpus, format, *details.items())
        if key not in self._by_details:
            self.sources.append(SourceSummary(len(self.sources), format, details, text_flag))
            self._by_details[key] = self.sources[-1]
        self._current = self._by_details[key]
        self._current.files.add(file)

    def mention(self, topic: str, name: str) -> None:
        self._current.mentions.setdefault(topic, {})[name] = None

    def add(self, clip: Clip) -> Clip:
        """Count a clip of the current file, and return it with its `source` set."""
        self._current.num_clips += 1
        if len(self._current.examples) < _NUM_EXAMPLES and clip.text.strip():
            self._current.examples.append(clip)
        return clip._replace(source=self._current.index)

    def skip(self, place: object, reason: str) -> None:
        self._skipped[reason].add(place)

    def lines(self) -> Iterator[str]:
        for source in self.sources:
            if not (source.details or source.num_clips):
                continue
            yield f"read as {source.format} ({source.num_clips:,} utterances): {source.files}"
            yield from (f"  {topic}: {detail}" for topic, detail in source.details.items())
            yield from (f"  {topic}: {some(names, limit=12)}" for topic, names in source.mentions.items())
            yield from (f"  e.g. {_format_example(clip)}" for clip in source.examples)
        for reason, places in self._skipped.items():
            yield f"not used: {places}: {reason}"


@dataclass
class ImportContext:
    """The second argument of every reader."""

    corpus: Path
    """The file or folder that the user gave."""
    columns: dict[str, str]
    """From `parse_columns`."""
    tiers: list[str]
    """Shell patterns for the names of the TextGrid tiers that are speech."""
    language: str
    report: Report
    summary: ImportSummary
    work: Path
    """The folder for audio that has to be copied."""
    used_flags: set[str] = field(default_factory=set)
    """Those of --columns, --tiers and --language that some file has had a use for."""
    used_files: set[str] = field(default_factory=set)
    """The absolute paths of files that a manifest has drawn on, such as shards."""
    indexes: dict[object, Any] = field(default_factory=dict)
    """Readers keep here what several manifests share, such as the index of a folder of shards."""

    def __post_init__(self) -> None:
        self.audio_index = AudioIndex(self.corpus)
        self.root = self.audio_index.root

    def audio_finder(self, manifest: Path) -> AudioFinder:
        return AudioFinder(manifest, self.audio_index)

    def split_of(self, manifest: Path) -> str:
        """Return the split that a manifest or a folder around it is named after. The corpus itself has none."""
        return (
            "" if manifest == self.corpus else split_named(*reversed(manifest.relative_to(self.root).parts))
        )

    def is_in_language_folder(self, path: Path) -> bool:
        """Return whether the corpus's folder, or one on the way to `path`, is named after --language."""
        names = [os.path.basename(os.path.abspath(self.root)), *path.relative_to(self.root).parts]
        return any(
            matches_language(name.removeprefix("mls_"), self.language) for name in names if self.language
        )
