"""Which of a TextGrid's tiers are speech, and whose."""

from __future__ import annotations

import bisect
import fnmatch
import functools
import itertools
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from asrkit.corpus.importers.hints import AmbiguousError
from asrkit.corpus.importers.readings import Reading
from asrkit.corpus.importers.timed.cues import Cue
from asrkit.corpus.importers.timed.textgrids import Tier

_ANNOTATION = re.compile(
    r"(.*[\W_])?(phone|phoneme|phonetic|phono|syll|syllable|note|comment|translation|gloss|glosse)s?", re.I
)
"""The whole of the name's last word, so that Persephone and "Microphone 2" are speakers."""
_WORDS = re.compile(r"(?:(?P<speaker>.*?)[\s_-]+)?words?", re.I)
_NO_SPEAKER = re.compile(
    r"(text|utt(erance)?|sentence|transcript(ion)?|ortho\w*|speech|segment|phrase|ipu)s?", re.I
)
_PAUSE = 0.3
_LONGEST = 15.0
"""Seconds: words join into an utterance until such a pause, or such a length."""
_LONGEST_WORD = 0.7
_LONGEST_PHONE = 0.13
"""Seconds, for the median interval of a tier."""
_MOSTLY = 0.8


def _median_duration(tier: Tier) -> float:
    return statistics.median(cue.end - cue.start for cue in tier.cues)


def _holds_words(tier: Tier) -> bool:
    """Return whether the name says so, or the intervals are single short words that follow without a pause."""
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


def _guess_speech_tiers(path: Path, tiers: Sequence[Tier]) -> list[Tier]:
    """Return the tiers that are no annotation and repeat no other. Raise unless they take turns, as speakers do."""
    speech = [tier for tier in tiers if not _ANNOTATION.fullmatch(tier.name) and not _holds_phones(tier)]
    utterances = [tier for tier in speech if not _holds_words(tier)]
    speech = [tier for tier in speech if tier in utterances or not _repeats(tier, utterances)]
    for tier, other in itertools.permutations(speech, 2):
        if _lies_within(tier, other):
            raise AmbiguousError(
                f'{path}: the tiers "{tier.name}" and "{other.name}" mark the same stretches, so one of them may '
                f'not be what is said. Name the tiers of speech, such as: --tiers "{tier.name}"'
            )
    return speech


def _matches(name: str, pattern: str) -> bool:
    return name.lower() == pattern.lower() or fnmatch.fnmatchcase(name.lower(), pattern.lower())


def _joined(words: list[Cue]) -> list[Cue]:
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


def speech_cues(path: Path, tiers: Sequence[Tier], patterns: Sequence[str], reading: Reading) -> list[Cue]:
    """Return the cues of the tiers that `patterns` name, or else of those that seem to be speech."""
    filled = [tier for tier in tiers if tier.cues]
    if patterns:
        speech = [tier for tier in filled if any(_matches(tier.name, pattern) for pattern in patterns)]
    else:
        speech = _guess_speech_tiers(path, filled)

    cues = []
    for tier in tiers:
        if tier not in speech:
            reading.mention("tiers not used (--tiers chooses)", f'"{tier.name}"')
            continue
        if _holds_words(tier):
            reading.mention("tiers of words, joined at their pauses", f'"{tier.name}"')
            utterances = _joined(tier.cues)
        else:
            reading.mention("tiers of utterances", f'"{tier.name}"')
            utterances = tier.cues
        cues += [cue._replace(speaker=_speaker_of(tier)) for cue in utterances]
    return cues
