"""A stretch of a long recording with its text, and the habits of captions that are not speech."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from asrkit.corpus.importers.labels import habitual_labels, is_like_a_name, labels_in, without_labels

_ROLLING_GAP = 0.5
"""Seconds. After a longer gap the screen has been cleared, so the same words are said again."""
_FLASH = 0.05
"""Seconds. So short a cue only holds a line on the screen while the next one rolls in."""


class Cue(NamedTuple):
    place: str
    start: float
    end: float
    """In seconds."""
    text: str
    """With its line breaks."""
    speaker: str = ""


def _carried_words(previous: Cue, cue: Cue) -> int:
    """Return how many of a cue's first words are the last whole lines of the cue before."""
    if cue.start - previous.end > _ROLLING_GAP:
        return 0
    words = cue.text.split()
    lines = previous.text.splitlines()
    for first in range(len(lines)):
        carried = " ".join(lines[first:]).split()
        if words[: len(carried)] == carried:
            return len(carried)
    return 0


def is_rolling(cues: list[Cue]) -> bool:
    """Return whether the cues habitually show the text of the one before, and add to it."""
    rolled = 0
    for previous, cue in zip(cues, cues[1:]):
        carried = _carried_words(previous, cue)
        adds_words = carried < len(cue.text.split())
        adds_a_line = adds_words and "\n" in cue.text
        is_flash = cue.end - cue.start < _FLASH
        # "No" and then "No way" is speech, so one carried word alone shows nothing.
        if carried and (is_flash or adds_a_line or (adds_words and carried > 1)):
            rolled += 1
    return rolled >= max(1, min(2, len(cues) - 1), len(cues) / 4)


def unroll_captions(cues: list[Cue]) -> list[Cue]:
    """Return rolling captions with each word only in the cue that first shows it."""
    fresh_cues = cues[:1]
    for previous, cue in zip(cues, cues[1:]):
        carried = _carried_words(previous, cue)
        fresh = cue.text.split(maxsplit=carried)[carried:]
        if fresh:
            fresh_cues.append(cue._replace(text=fresh[0]))
    return fresh_cues


def speaker_labels(cues: list[Cue]) -> set[str]:
    """Return the labels that name speakers: all, if most cues have one; else those in capitals or that recur."""
    counts = Counter(label for cue in cues for label in labels_in(cue.text))
    labels = habitual_labels(counts, len(cues))
    for label, count in counts.items():
        if is_like_a_name(label) and (label.isupper() or count >= 3 or len(cues) == 1):
            labels.add(label)
    return labels


def with_labels_as_speakers(cues: list[Cue], labels: set[str]) -> list[Cue]:
    changed = []
    for cue in cues:
        text, label = without_labels(cue.text, labels)
        changed.append(cue._replace(text=text, speaker=cue.speaker or label))
    return changed
