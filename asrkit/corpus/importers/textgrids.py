"""Praat's TextGrids, in the long and the short text form, and which of their tiers are speech.

Like Praat, this reads only the numbers and the quoted texts, in order. praatio needs the lines that Praat writes
around them, which scripts often leave out, and it gives no error where a file breaks off.
"""

from __future__ import annotations

import bisect
import fnmatch
import functools
import itertools
import re
import statistics
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_text
from asrkit.corpus.importers.clips import parse_seconds
from asrkit.corpus.importers.context import AmbiguousError, ImportContext
from asrkit.corpus.importers.files import require_access
from asrkit.corpus.importers.subtitles import Cue

_SILENCE = ("", "sil", "sp", "<sil>", "<eps>", "<p:>", "#", "_")
_VALUE = re.compile(
    r"""
    text\s*=\s*"(?P<line>[^=\n]*)(?<!")"[ \t]*$  # a script may not have doubled the quotes within it
    | "(?P<quoted>[^"]*(?:""[^"]*)*)"
    | (?P<number>[-+]?\.?\d[\d.,]*(?:[eE][-+]?\d+)?)
    | !.* | \[[ \d]*\]  # a comment, or the number of an item
    """,
    re.MULTILINE | re.VERBOSE,
)
_ANNOTATION = re.compile(
    r"(.*[\W_])?(phone|phoneme|phonetic|phono|syll|syllable|note|comment|translation|gloss|glosse)s?", re.I
)
"""It must match the whole last word of a name, so that Persephone and "Microphone 2" are speakers."""
_WORDS = re.compile(r"(?:(?P<speaker>.*?)[\s_-]+)?words?", re.I)
_NO_SPEAKER = re.compile(
    r"(text|utt(erance)?|sentence|transcript(ion)?|ortho\w*|speech|segment|phrase|ipu)s?", re.I
)
_PAUSE = 0.3
_LONGEST = 15.0
"""Seconds. Words are joined into one utterance up to a pause, or up to this length."""
_LONGEST_WORD = 0.7
_LONGEST_PHONE = 0.13
"""Seconds, for the median interval of a tier."""
_MOSTLY = 0.8


class Tier(NamedTuple):
    name: str
    cues: list[Cue]
    """The intervals that are not silence. A tier of points has none."""


class _Values:
    """A file's numbers and texts. Taking one raises ValueError if the next is of the other kind, or is missing."""

    def __init__(self, text: str) -> None:
        self._matches = deque(match for match in _VALUE.finditer(text) if match.lastgroup)

    def __bool__(self) -> bool:
        return bool(self._matches)

    def has_number(self) -> bool:
        return bool(self) and self._matches[0].lastgroup == "number"

    def number(self) -> float:
        if not self.has_number():
            raise ValueError
        return parse_seconds(self._matches.popleft()["number"])

    def text(self) -> str:
        if not self or self.has_number():
            raise ValueError
        match = self._matches.popleft()
        return match[match.lastindex or 0].replace('""', '"').strip()


def _read_tier(path: Path, values: _Values) -> Tier:
    kind, name = values.text(), values.text()
    _start, _end, size = values.number(), values.number(), values.number()
    cues = []
    count = 0
    while values.has_number():
        count += 1
        times = [max(0.0, values.number()) for _ in range(2 if kind == "IntervalTier" else 1)]
        label = values.text()
        if kind == "IntervalTier" and label.lower() not in _SILENCE:
            cues.append(Cue(f'{path}, tier "{name}", interval {count}', times[0], times[1], label))
    if count < size:
        raise ValueError
    return Tier(name, cues)


def read_textgrid(path: Path) -> list[Tier]:
    """Return all of the tiers, or raise if the file is not whole."""
    require_access(path)
    with path.open("rb") as stream:
        if stream.read(12) == b"ooBinaryFile":
            raise AsrkitError(f"{path}: binary TextGrids are not read. Save it from Praat as a text file.")
    text = read_text(path)
    if text.startswith('"Praat chronological'):
        raise AsrkitError(f"{path}: chronological TextGrids are not read. Save it from Praat as a text file.")
    values = _Values(text)
    tiers: list[Tier] = []
    try:
        _file_type, _object_class = values.text(), values.text()
        _start, _end, size = values.number(), values.number(), values.number()
        while values or len(tiers) < size:
            tiers.append(_read_tier(path, values))
    except ValueError:
        raise AsrkitError(
            f"{path}: the TextGrid is cut short or damaged, at tier {len(tiers) + 1}. Save it again from Praat."
        ) from None
    return tiers


def _median_duration(tier: Tier) -> float:
    return statistics.median(cue.end - cue.start for cue in tier.cues)


def _holds_words(tier: Tier) -> bool:
    """Return whether a tier is named "words", or its intervals are single short words with no gaps between."""
    if _WORDS.fullmatch(tier.name):
        return True
    single = sum(len(cue.text.split()) == 1 for cue in tier.cues)
    touching = sum(cue.start - previous.end < 0.01 for previous, cue in zip(tier.cues, tier.cues[1:]))
    count = len(tier.cues)
    return single >= _MOSTLY * count and 2 * touching >= count and _median_duration(tier) < _LONGEST_WORD


def _holds_phones(tier: Tier) -> bool:
    return len(tier.cues) >= 5 and _median_duration(tier) < _LONGEST_PHONE


def _cue_around(cue: Cue, tier: Tier) -> Cue | None:
    """Return the tier's interval that holds the middle of a cue."""
    middle = (cue.start + cue.end) / 2
    index = bisect.bisect(tier.cues, middle, key=lambda each: each.start) - 1
    return tier.cues[index] if index >= 0 and middle <= tier.cues[index].end else None


def _lies_within(inner: Tier, outer: Tier) -> bool:
    return sum(_cue_around(cue, outer) is not None for cue in inner.cues) >= _MOSTLY * len(inner.cues)


@functools.lru_cache(16)
def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


def _repeats(tier: Tier, others: Sequence[Tier]) -> bool:
    """Return whether most of a tier's texts are part of the text that another tier has at that time."""
    repeated = 0
    for cue in tier.cues:
        around = filter(None, (_cue_around(cue, other) for other in others))
        repeated += any(_letters(cue.text) in _letters(each.text) for each in around)
    return 2 * repeated > len(tier.cues)


def _tiers_flag(tiers: Sequence[Tier]) -> str:
    """Return the flag that names these tiers, ready to paste into a shell."""
    names = re.sub(r'["$`\\]', r"\\\g<0>", ",".join(tier.name for tier in tiers))
    return f'--tiers "{names}"'


def _find_speech_tiers(path: Path, tiers: Sequence[Tier]) -> list[Tier]:
    """Return the tiers but for annotations and repeats. Raise if two of them cover the same speech."""
    speech = [tier for tier in tiers if not _ANNOTATION.fullmatch(tier.name) and not _holds_phones(tier)]
    utterances = [tier for tier in speech if not _holds_words(tier)]
    speech = [tier for tier in speech if tier in utterances or not _repeats(tier, utterances)]
    for tier, other in itertools.permutations(speech, 2):
        if _lies_within(tier, other):
            raise AmbiguousError(
                f'{path}: the tiers "{tier.name}" and "{other.name}" cover the same times, so one of them may '
                f"not be what is said. Name the tiers of speech, such as: {_tiers_flag([tier])}"
            )
    return speech


def _matches(name: str, pattern: str) -> bool:
    return name.lower() == pattern.lower() or fnmatch.fnmatchcase(name.lower(), pattern.lower())


def _join_words(words: list[Cue]) -> list[Cue]:
    cues = words[:1]
    for word in words[1:]:
        last = cues[-1]
        if word.start - last.end < _PAUSE and word.end - last.start < _LONGEST:
            cues[-1] = last._replace(end=word.end, text=f"{last.text} {word.text}")
        else:
            cues.append(word)
    return cues


def _speaker_of(tier: Tier) -> str:
    words = _WORDS.fullmatch(tier.name)
    name = (words["speaker"] or "") if words else tier.name
    return "" if _NO_SPEAKER.fullmatch(name) else name


def read_speech_tiers(path: Path, context: ImportContext) -> list[Cue]:
    """Return the cues of the tiers that --tiers names, or else of those that can only be speech."""
    tiers = read_textgrid(path)
    speech = [tier for tier in tiers if tier.cues]
    if context.tiers:
        speech = [tier for tier in speech if any(_matches(tier.name, pattern) for pattern in context.tiers)]
    else:
        speech = _find_speech_tiers(path, speech)
    context.used_flags.add("--tiers")
    details = {"audio": "the file of the same name", "speaker": "the tier's name, or else the recording's"}
    text_flag = "" if context.tiers else _tiers_flag(speech)
    context.summary.begin(path, "TextGrids", details, text_flag)

    cues = []
    for tier in tiers:
        if tier not in speech:
            context.summary.mention("tiers not used (--tiers chooses)", f'"{tier.name}"')
            continue
        holds_words = _holds_words(tier)
        topic = "tiers of words, joined at their pauses" if holds_words else "tiers of utterances"
        context.summary.mention(topic, f'"{tier.name}"')
        utterances = _join_words(tier.cues) if holds_words else tier.cues
        cues += [cue._replace(speaker=_speaker_of(tier)) for cue in utterances]
    return cues
