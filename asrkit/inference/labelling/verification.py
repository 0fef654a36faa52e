"""Checking words that were heard under an LM of the text against those that the model hears without it.

That LM swallows a short word that the text lacks, and supplies one that was not said. Where the two readings differ,
both are aligned with the same frames, and the text's words there get

    doubt = the free reading's acoustic score − theirs − 0.5 · their tokens.

The last term spares long and rare words, which the free reading breaks into short ones that fit a little better.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from rapidfuzz.distance import Levenshtein

from asrkit.decoding.alignment.forced import SpeltWord, acoustic_score
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.timed.words import Word
from asrkit.inference.labelling.loose_text import MatchedRun
from asrkit.inference.loading.source import Source

_TOKEN_ALLOWANCE = 0.5
_HIGHEST_LIMIT = 7.0
"""In natural-log units, as are all doubts."""
_HIGH_EDIT_RATE = 0.025
"""With so many edits a word, about one in every other sentence, no doubt is allowed."""
_LIMIT_SLOPE = 2.4
_PRIOR_EDITS = 0.5
_PRIOR_WORDS = 100
"""These are added to the counts, since a short text cannot show that it is faithful."""


@dataclasses.dataclass(frozen=True)
class VerifiedWord(Word):
    doubt: float = -math.inf
    """It is -inf where the two readings agree."""


def _differences(expected: Sequence[str], free: Sequence[str]) -> Iterator[tuple[range, range]]:
    """Yield the places in both readings of each run of words that differ. One of the two may be empty."""
    done = 0
    done_free = 0
    for block in Levenshtein.editops(expected, free).as_matching_blocks():
        if block.a > done or block.b > done_free:
            yield range(done, block.a), range(done_free, block.b)
        done = block.a + block.size
        done_free = block.b + block.size


def _with_neighbours(places: range) -> slice:
    return slice(max(0, places.start - 1), places.stop + 1)


def verify(words: list[Word], output: NetworkOutput, free: Pipeline, source: Source) -> list[Word]:
    """Return the words as `VerifiedWord`s. Those on both sides of a word that they lack take its doubt."""
    speller = source.speller
    groups = free.graph.group(free.decode(output).labels)
    free_words = [SpeltWord(group.text, group.spellings or speller(group.text)) for group in groups]
    expected = [SpeltWord(word.text, speller.leniently(word.text)) for word in words]
    doubts = [-math.inf] * len(words)
    for own, other in _differences([word.text for word in words], [word.text for word in free_words]):
        first = round(words[own.start - 1].start / source.frame_seconds) if own.start else 0
        stop = round(words[own.stop].end / source.frame_seconds) if own.stop < len(words) else None
        x = output.log_probs[first:stop]
        doubt = acoustic_score(x, free_words[_with_neighbours(other)], speller)
        doubt -= acoustic_score(x, expected[_with_neighbours(own)], speller)
        doubt -= _TOKEN_ALLOWANCE * sum(len(words[index].tokens) for index in own)
        for index in own or range(len(words))[_with_neighbours(own)]:
            doubts[index] = max(doubts[index], doubt)
    return [VerifiedWord(**vars(word), doubt=doubt) for word, doubt in zip(words, doubts)]


def doubt_of(word: Word) -> float:
    assert isinstance(word, VerifiedWord)
    return word.doubt


def doubt_limit(runs: Sequence[MatchedRun]) -> float:
    """Return the most doubt that a kept word of a recording may have.

    Where one run follows another in the text but for a word, the text is so clearly wrong that its own LM gave way.
    The more such edits a text has, the likelier it is that a small doubt is another.
    """
    edits = sum(
        0 <= after.first_written - (before.first_written + len(before.bounds) - 1) <= 1
        for before, after in itertools.pairwise(runs)
    )
    words = sum(len(run.bounds) - 1 for run in runs)
    rate = (edits + _PRIOR_EDITS) / (words + _PRIOR_WORDS)
    return min(max(_LIMIT_SLOPE * math.log(_HIGH_EDIT_RATE / rate), 0.0), _HIGHEST_LIMIT)
