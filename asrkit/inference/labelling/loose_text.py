"""Reading a text that roughly matches a recording, and finding the runs of recognised words that match it exactly."""

from __future__ import annotations

import functools
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_text
from asrkit.corpus.importers.subtitles import (
    SUBTITLE_ENDINGS,
    extract_speakers,
    is_rolling,
    read_subtitles,
    unroll_captions,
)
from asrkit.decoding.alignment.text_alignment import written_words
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.lang.text.numbers import spoken_readings

_SEED_WORDS = 3
"""A run starts from this many recognised words that are consecutive in the text."""
_BROKEN_WORD = re.compile(r"\b([^\W\d]+)([-‐¬\N{SOFT HYPHEN}])([^\S\n]*\n\s*| +)([^\W\d]+)")
_log = logging.getLogger(__name__)

Reading = tuple[str, ...]


class TextWord(NamedTuple):
    written: str
    """The word with the punctuation and spaces around it."""
    readings: tuple[Reading, ...]
    """The normalised words that it may be read as."""


class MatchedRun(NamedTuple):
    """Consecutive words of the text that match consecutive recognised words."""

    first_written: int
    """The index of the run's first word in the text."""
    bounds: list[int]
    """For each written word, the index of its first recognised word; and then the index after the last."""


def _subtitle_text(path: Path) -> str:
    subtitles = read_subtitles(path, lambda _, place, cause: _log.warning(f"{place}: {cause}"))
    if is_rolling(subtitles):
        subtitles = unroll_captions(subtitles)
    subtitles, _ = extract_speakers(subtitles)
    return "\n".join(cue.text for cue in subtitles)


def _dehyphenate(text: str, tokenizer: Tokenizer) -> str:
    """Return the text with words rejoined that were hyphenated at the end of a line.

    The lexicon and the rest of the text distinguish dis-grace from well-known, which keeps its hyphen.
    """
    unbroken = _BROKEN_WORD.sub(" ", text)
    vocabulary = set(tokenizer.normalizer(unbroken))
    compounds = set(re.findall(r"\b\w+-\w+", unbroken.casefold()))

    def is_known(written: str) -> bool:
        return all(word in vocabulary or word in tokenizer.lexicon for word in tokenizer.normalizer(written))

    def mend(found: re.Match[str]) -> str:
        first, hyphen, space, second = found.groups()
        if f"{first}-{second}".casefold() in compounds or (first[-1].islower() and second[0].isupper()):
            return found[0]
        is_compound = "\n" not in space or (is_known(first) and is_known(second))
        is_one_word = hyphen not in "-‐" or is_known(first + second) or not is_compound
        return first + second if is_one_word else found[0]

    return _BROKEN_WORD.sub(mend, text)


def read_loose_text(path: Path, tokenizer: Tokenizer, language: str) -> list[TextWord]:
    """Return the spoken words of a plain text or of subtitles. The subtitles' times are ignored."""
    text = _subtitle_text(path) if path.suffix.lower() in SUBTITLE_ENDINGS else read_text(path)

    @functools.cache
    def readings_of(written: str) -> tuple[Reading, ...]:
        spoken = (tuple(tokenizer.normalizer(reading)) for reading in spoken_readings(written, language))
        return tuple(dict.fromkeys(filter(None, spoken)))

    words = written_words(_dehyphenate(text, tokenizer), tokenizer, lambda piece: bool(readings_of(piece)))
    if not words:
        raise AsrkitError(f"{path} has no words. Give the text of the recording.")
    return [TextWord(word.before + word.text + word.after, readings_of(word.text)) for word in words]


def _spoken_prefixes(text: Sequence[TextWord], position: int, length: int) -> Iterator[Reading]:
    """Yield the first `length` spoken words of each way to read the text from `position` on."""
    if length <= 0:
        yield ()
    elif position < len(text):
        for reading in text[position].readings:
            for rest in _spoken_prefixes(text, position + 1, length - len(reading)):
                yield (*reading, *rest)[:length]


def _extend_forwards(text: Sequence[TextWord], position: int, hyp: Sequence[str], first: int) -> MatchedRun:
    """Return the run that starts with `text[position]` at `hyp[first]`. Each word takes its longest match."""
    bounds = [first]
    for index in range(position, len(text)):
        at = bounds[-1]
        sizes = [len(each) for each in text[index].readings if tuple(hyp[at : at + len(each)]) == each]
        if not sizes:
            break
        bounds.append(at + max(sizes))
    return MatchedRun(position, bounds)


def _greedy_runs(text: Sequence[TextWord], hyp: Sequence[str]) -> Iterator[MatchedRun]:
    positions_of = defaultdict(list)
    for position in range(len(text)):
        for prefix in set(_spoken_prefixes(text, position, _SEED_WORDS)):
            positions_of[prefix].append(position)

    at = 0
    expected = 0
    while at < len(hyp):
        nearest_first = sorted(
            positions_of.get(tuple(hyp[at : at + _SEED_WORDS]), ()), key=lambda i: abs(i - expected)
        )
        runs = (_extend_forwards(text, position, hyp, at) for position in nearest_first)
        best = max(runs, key=lambda run: run.bounds[-1], default=None)
        if best is None or best.bounds[-1] == at:
            at += 1
            continue
        yield best
        at = best.bounds[-1]
        expected = best.first_written + len(best.bounds) - 1


def _extend_backwards(
    text: Sequence[TextWord], run: MatchedRun, hyp: Sequence[str], earliest: int
) -> MatchedRun:
    """Return `run` extended by the matching words before it, back to `hyp[earliest]` at most."""
    position = run.first_written
    starts = [run.bounds[0]]
    while position > 0:
        at = starts[-1]
        fitting = (each for each in text[position - 1].readings if len(each) <= at - earliest)
        sizes = [len(each) for each in fitting if tuple(hyp[at - len(each) : at]) == each]
        if not sizes:
            break
        starts.append(at - max(sizes))
        position -= 1
    return MatchedRun(position, starts[::-1] + run.bounds[1:])


def matching_runs(text: Sequence[TextWord], hyp: Sequence[str]) -> list[MatchedRun]:
    """Return the longest runs, in the order of `hyp`. They may come from anywhere in the text, and may repeat.

    Words that would fit two runs go to the longer one, since a short run may match by chance.
    """
    runs: list[MatchedRun] = []
    for run in _greedy_runs(text, hyp):
        if runs:
            previous = runs[-1]
            longer = _extend_backwards(text, run, hyp, previous.bounds[0])
            if len(longer.bounds) > len(previous.bounds):
                run = longer
                runs[-1] = previous._replace(
                    bounds=[each for each in previous.bounds if each <= run.bounds[0]]
                )
        runs.append(run)
    return runs
