"""Speakers' names where transcripts put them: before the text, as in "Anna Smith: hello"."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection

_LABEL = re.compile(r"^[ \t>-]*(?P<label>[^\W\d][^:：\n!?;\"]{0,39}?)[ \t]*(?::(?=\s|$)|：)[ \t]*", re.M)
_MOST_WORDS = 5
_ANONYMOUS = re.compile(
    r"(speaker|spk|spkr|channel|ch|s)?[\s_-]*\w?\d?|left|right|agent|caller|customer", re.I
)


def labels_in(text: str) -> list[str]:
    """Return what stands before a colon at the start of each line.

    >>> labels_in(">> Anna Smith: hello\\nat 10:30")
    ['Anna Smith']
    """
    labels = (match["label"] for match in _LABEL.finditer(text))
    return [label for label in labels if len(label.split()) <= _MOST_WORDS]


def is_like_a_name(label: str) -> bool:
    return not any(word[0].islower() for word in label.split())


def habitual_labels(counts: Counter[str], num_texts: int) -> set[str]:
    """Return the labels of a source that puts one before half of its texts or more. Speech does not do that."""
    if num_texts < 2 or 2 * counts.total() < num_texts:
        return set()
    every_text = counts.total() >= num_texts
    return {label for label, count in counts.items() if every_text or count > 1 or is_like_a_name(label)}


def without_labels(text: str, labels: Collection[str]) -> tuple[str, str]:
    """Return the text without these labels, and the first that it had, or "".

    >>> without_labels("Anna: he said: go", {"Anna"})
    ('he said: go', 'Anna')
    """
    found = [label for label in labels_in(text) if label in labels]
    if not found:
        return text, ""
    return _LABEL.sub(lambda match: "" if match["label"] in labels else match[0], text), found[0]


def speaker_within(recording: str, name: str) -> str:
    """Return a name that holds throughout the corpus. One such as "Speaker 1" holds for its recording only.

    >>> speaker_within("talk", "Speaker 1"), speaker_within("talk", "Anna"), speaker_within("talk", "")
    ('talk/Speaker 1', 'Anna', 'talk')
    """
    if not name:
        return recording
    if _ANONYMOUS.fullmatch(name):
        return f"{recording}/{name}"
    return name
