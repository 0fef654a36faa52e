"""Word error rates, and files of `id word word ...` lines."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError, some
from asrkit.core.textfile import read_fields
from asrkit.lang.symbols import UNKNOWN, WORD_START
from asrkit.lang.text.scripts import is_unspaced

Transcripts = Mapping[str, Sequence[str]]
GAP = " "
"""No word holds a space, so none can be mistaken for this."""
_log = logging.getLogger(__name__)


class ErrorCounts(NamedTuple):
    words: int
    insertions: int
    deletions: int
    substitutions: int

    @property
    def errors(self) -> int:
        return self.insertions + self.deletions + self.substitutions

    @property
    def rate(self) -> float:
        return 100 * self.errors / self.words if self.words else float("inf" if self.errors else 0)

    def line(self, name: str, measure: str = "WER") -> str:
        """Return Kaldi's summary.

        >>> ErrorCounts(773, 6, 11, 40).line("test")
        '%WER 7.37 [ 57 / 773, 6 ins, 11 del, 40 sub ] test'
        """
        return (
            f"%{measure} {self.rate:.2f} [ {self.errors} / {self.words}, "
            f"{self.insertions} ins, {self.deletions} del, {self.substitutions} sub ] {name}"
        ).rstrip()


def aligned(reference: Sequence[str], hypothesis: Sequence[str]) -> list[tuple[str, str]]:
    """Return pairs of what was said and what was heard, with the fewest errors.

    >>> aligned(["A", "B", "C"], ["B", "D"])
    [('A', ' '), ('B', 'B'), ('C', 'D')]
    """
    ids: dict[str, int] = {}
    numbered = ([ids.setdefault(word, len(ids)) for word in side] for side in (reference, hypothesis))
    return [
        pair
        for step in Levenshtein.opcodes(next(numbered), next(numbered))
        for pair in itertools.zip_longest(
            reference[step.src_start : step.src_end],
            hypothesis[step.dest_start : step.dest_end],
            fillvalue=GAP,
        )
    ]


def counted(pairs: Sequence[tuple[str, str]]) -> ErrorCounts:
    insertions, deletions = (sum(pair[side] == GAP for pair in pairs) for side in (0, 1))
    wrong = sum(said != heard for said, heard in pairs)
    return ErrorCounts(len(pairs) - insertions, insertions, deletions, wrong - insertions - deletions)


def summed(counts: Iterable[ErrorCounts]) -> ErrorCounts:
    return ErrorCounts(*map(sum, zip((0, 0, 0, 0), *counts)))


def _characters(words: Sequence[str]) -> list[str]:
    spaced = (not (is_unspaced(before) or is_unspaced(word)) for before, word in zip(words, words[1:]))
    return list("".join(WORD_START * space + word for space, word in zip([False, *spaced], words)))


def by_character(transcripts: Transcripts) -> dict[str, list[str]]:
    """Return transcripts whose "words" are characters, with one for a space where the script writes spaces."""
    return {key: _characters(words) for key, words in transcripts.items()}


def count_errors(references: Transcripts, hypotheses: Transcripts) -> ErrorCounts:
    """Count over all references. One without a hypothesis counts as deleted."""
    return summed(counted(aligned(words, hypotheses.get(key, ()))) for key, words in references.items())


def write_transcripts(path: Path, transcripts: Transcripts) -> None:
    write_lines(path, (" ".join([key, *words]) for key, words in transcripts.items()))


def read_transcripts(path: Path, normalize: Callable[[str], list[str]] = str.split) -> dict[str, list[str]]:
    transcripts: dict[str, list[str]] = {}
    lines: dict[str, int] = {}
    for number, (key, *words) in read_fields(path):
        if key in lines:
            raise AsrkitError(
                f"{path}:{number}: the id {key} is also on line {lines[key]}. Keep one line for each id."
            )
        transcripts[key], lines[key] = (
            [UNKNOWN if w.upper() == UNKNOWN else w for w in normalize(" ".join(words))],
            number,
        )
    return transcripts


def read_matched(
    reference: Path, hypothesis: Path, normalize: Callable[[str], list[str]] = str.split
) -> tuple[Transcripts, Transcripts]:
    """Read both files, and say where their ids differ."""
    references, hypotheses = read_transcripts(reference, normalize), read_transcripts(hypothesis, normalize)
    if not references:
        raise AsrkitError(f"{reference}: the file has no transcripts. Write each as: ID WORD WORD ...")
    if hypotheses and references.keys().isdisjoint(hypotheses):
        raise AsrkitError(
            f"{reference} and {hypothesis} have no id in common. Begin each line with its utterance's id."
        )
    if missing := [key for key in references if key not in hypotheses]:
        _log.warning(f"{hypothesis} has no line for {some(missing)}; their words count as deleted")
    if extra := [key for key in hypotheses if key not in references]:
        _log.warning(f"{reference} has no line for {some(extra)}; they are not scored")
    if silent := [key for key, words in references.items() if not words and hypotheses.get(key)]:
        _log.warning(f"{reference} has no words for {some(silent)}; those heard there count as inserted")
    return references, hypotheses
