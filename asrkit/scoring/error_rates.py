"""Word error rates, their confidence intervals and significance tests, and files of `id word word ...` lines."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from asrkit.core.atomic import write_lines
from asrkit.lang.symbols import UNKNOWN, WORD_START
from asrkit.lang.text.nist import first_reading
from asrkit.lang.text.scripts import is_unspaced
from asrkit.scoring.transcript_files import read_transcript_file

Transcripts = Mapping[str, Sequence[str]]
GAP = " "
"""The missing side of an insertion or a deletion. No word contains a space, so none can be mistaken for it."""

_DRAWS = 10_000
_DRAWS_AT_ONCE = 500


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
        """In percent."""
        if not self.words:
            return math.inf if self.errors else 0.0
        return 100 * self.errors / self.words

    def line(self, name: str, measure: str = "WER") -> str:
        """Return Kaldi's summary.

        >>> ErrorCounts(773, 6, 11, 40).line("test")
        '%WER 7.37 [ 57 / 773, 6 ins, 11 del, 40 sub ] test'
        """
        return (
            f"%{measure} {self.rate:.2f} [ {self.errors} / {self.words}, "
            f"{self.insertions} ins, {self.deletions} del, {self.substitutions} sub ] {name}"
        ).rstrip()


def pair_words(ref: Sequence[str], hyp: Sequence[str]) -> list[tuple[str, str]]:
    """Return pairs of a reference word and a hypothesis word, with the fewest errors.

    >>> pair_words(["A", "B", "C"], ["B", "D"])
    [('A', ' '), ('B', 'B'), ('C', 'D')]
    """
    ids: dict[str, int] = {}
    ref_ids = [ids.setdefault(word, len(ids)) for word in ref]
    hyp_ids = [ids.setdefault(word, len(ids)) for word in hyp]
    pairs: list[tuple[str, str]] = []
    for step in Levenshtein.opcodes(ref_ids, hyp_ids):
        ref_words = ref[step.src_start : step.src_end]
        hyp_words = hyp[step.dest_start : step.dest_end]
        pairs += itertools.zip_longest(ref_words, hyp_words, fillvalue=GAP)
    return pairs


def count_edits(pairs: Sequence[tuple[str, str]]) -> ErrorCounts:
    insertions = sum(ref == GAP for ref, _ in pairs)
    deletions = sum(hyp == GAP for _, hyp in pairs)
    errors = sum(ref != hyp for ref, hyp in pairs)
    return ErrorCounts(len(pairs) - insertions, insertions, deletions, errors - insertions - deletions)


def sum_counts(counts: Iterable[ErrorCounts]) -> ErrorCounts:
    columns = zip(ErrorCounts(0, 0, 0, 0), *counts)
    return ErrorCounts(*map(sum, columns))


def characters(words: Sequence[str]) -> list[str]:
    """Return the characters of `words`, with one for each space where the script writes spaces."""
    letters: list[str] = []
    for index, word in enumerate(words):
        if index and not is_unspaced(words[index - 1]) and not is_unspaced(word):
            letters.append(WORD_START)
        letters += word
    return letters


def count_pairs(refs: Iterable[Sequence[str]], hyps: Iterable[Sequence[str]]) -> ErrorCounts:
    """Return the errors of the hypotheses, each against the reference in the same place."""
    return sum_counts(count_edits(pair_words(ref, hyp)) for ref, hyp in zip(refs, hyps, strict=True))


def write_transcripts(path: Path, transcripts: Transcripts) -> None:
    write_lines(path, (" ".join([key, *words]) for key, words in transcripts.items()))


def unify_unknown(words: Iterable[str]) -> list[str]:
    """Return the words with one spelling for <unk> and <UNK>."""
    return [UNKNOWN if word.upper() == UNKNOWN else word for word in words]


def read_transcripts(path: Path) -> dict[str, list[str]]:
    """Return the words of each id, from a file with one line for each."""
    segments = read_transcript_file(path).segments
    return {segment.id: unify_unknown(first_reading(segment.words)) for segment in segments}


def interval(errors: Sequence[int] | np.ndarray, sizes: Sequence[int]) -> tuple[float, float]:
    """Return the bootstrap 95% interval of 100 · Σ errors / Σ sizes (Bisani and Ney 2004).

    Each element counts one independent unit: a speaker or an utterance.

    >>> interval([1, 1], [10, 10])
    (10.0, 10.0)
    """
    kinds, counts = np.unique(np.stack([errors, sizes], axis=1), axis=0, return_counts=True)
    rng = np.random.default_rng(0)
    # Units with the same errors and size are one kind, so a resample is only a count for each kind.
    rates = []
    for _ in range(_DRAWS // _DRAWS_AT_ONCE):
        times_drawn = rng.multinomial(len(sizes), counts / len(sizes), _DRAWS_AT_ONCE)  # [draws, kinds]
        total_errors, total_sizes = (times_drawn @ kinds).T
        rates.append(100 * total_errors / np.maximum(total_sizes, 1))
    low, high = np.percentile(np.concatenate(rates), [2.5, 97.5])
    return float(low), float(high)


class Comparison(NamedTuple):
    difference: float
    """The second system's rate minus the first's, in percentage points."""
    interval: tuple[float, float]
    p_value: float


def compare(first: Sequence[int], second: Sequence[int], sizes: Sequence[int]) -> Comparison:
    """Return how two systems' errors on the same units compare, by a two-sided paired permutation test."""
    differences = np.subtract(second, first)
    gaps, counts = np.unique(np.abs(differences), return_counts=True)
    kept_signs = np.random.default_rng(0).binomial(counts, 0.5, (_DRAWS, len(gaps)))
    as_large = np.abs((2 * kept_signs - counts) @ gaps) >= abs(differences.sum())
    return Comparison(
        100 * int(differences.sum()) / max(1, sum(sizes)),
        interval(differences, sizes),
        (int(as_large.sum()) + 1) / (_DRAWS + 1),
    )


def first_among_best(systems: Iterable[Iterable[ErrorCounts]], margin: float) -> int:
    """Return the index of the first system whose errors are within `margin` standard errors of the fewest.

    All have the counts of the same utterances. The standard error is that of two equally good systems' difference.
    """
    errors = np.array([[counts.errors for counts in system] for system in systems])
    differences = errors - errors[errors.sum(1).argmin()]  # [systems, utterances]
    standard_errors = np.sqrt(np.square(differences).sum(1))
    return int(np.argmax(differences.sum(1) <= margin * standard_errors))
