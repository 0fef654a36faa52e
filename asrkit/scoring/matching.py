"""Pairing each reference with its hypothesis, by id or by time, normalising both, and choosing among alternatives."""

from __future__ import annotations

import bisect
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from asrkit.core.errors import AsrkitError, some
from asrkit.lang.text.nist import Network, first_reading
from asrkit.scoring.error_rates import Transcripts, unify_unknown
from asrkit.scoring.transcript_files import TranscriptFile, TranscriptLine

Normalize = Callable[[str], Iterable["str | list[Network]"]]
"""From a text to its words, among which may be alternatives."""

_log = logging.getLogger(__name__)


def _advance(errors: np.ndarray, network: Network, words: np.ndarray, direction: int = 1) -> np.ndarray:
    """Return Levenshtein's row after `network`: `errors[j]` is the fewest errors against the first j `words`.

    With `direction` -1 the network is read from its end.
    """
    positions = np.arange(len(errors), dtype=errors.dtype)
    for item in network[::direction]:
        if isinstance(item, str):
            reached = errors + 1
            reached[1:] = np.minimum(reached[1:], errors[:-1] + (words != item))
            errors = np.minimum.accumulate(reached - positions) + positions  # insertions
        else:
            errors = np.min([_advance(errors, option, words, direction) for option in item], axis=0)
    return errors


def _choose(network: Network, words: np.ndarray, before: np.ndarray, after: np.ndarray) -> list[str]:
    """Return the best reading, given Levenshtein's forward row `before` the network and backward row `after` it."""
    rows_after = []
    for item in reversed(network):
        if not isinstance(item, str):
            rows_after.append(after)
        after = _advance(after, [item], words[::-1], -1)

    reading = []
    for item in network:
        if isinstance(item, str):
            chosen = [item]
        else:
            after = rows_after.pop()
            totals = [(_advance(before, option, words) + after[::-1]).min() for option in item]
            chosen = _choose(item[np.argmin(totals)], words, before, after)
        before = _advance(before, [*chosen], words)
        reading += chosen
    return reading


def closest_reading(network: Network, words: Sequence[str]) -> list[str]:
    """Return the reading with the fewest errors against `words`. A tie goes to the earlier alternative.

    >>> closest_reading(["a", [["grey"], ["gray"]], [["um"], []], "cat"], ["a", "gray", "cat"])
    ['a', 'gray', 'cat']
    """
    if all(isinstance(item, str) for item in network):
        return first_reading(network)
    insertions = np.arange(len(words) + 1, dtype=np.int32)
    return _choose(network, np.array(words, dtype=object), insertions, insertions)


def closest_readings(ref: Network, hyp: Network) -> tuple[list[str], list[str]]:
    """Return a reading of each. If both have alternatives, they are chosen in turn, which may miss the best pair."""
    hyp_words = closest_reading(hyp, closest_reading(ref, first_reading(hyp)))
    return closest_reading(ref, hyp_words), hyp_words


class Matched(NamedTuple):
    refs: Transcripts
    hyps: Transcripts
    speakers: dict[str, str]


def _normalize_network(network: Network, normalize: Normalize) -> Network:
    normalized: Network = []
    for is_text, items in itertools.groupby(network, lambda item: isinstance(item, str)):
        if is_text:
            normalized += normalize(" ".join(map(str, items)))
        else:
            for options in items:
                normalized.append([_normalize_network([*option], normalize) for option in options])
    return normalized


def _group(file: TranscriptFile, by_channel: bool) -> dict[str, list[TranscriptLine]]:
    """Return the segments of each id, or of each channel of a recording, in the order of time."""
    groups = defaultdict(list)
    for segment in file.segments:
        groups[f"{segment.id}-{segment.channel}" if by_channel else segment.id].append(segment)
    return {key: sorted(group, key=lambda segment: segment.start) for key, group in groups.items()}


def _match_id_case(
    hyps: dict[str, list[TranscriptLine]], ref_ids: Collection[str]
) -> dict[str, list[TranscriptLine]]:
    """Return the hypotheses under the references' ids, where an id differs only in case and that is unambiguous."""
    spellings = {key.casefold(): key for key in ref_ids}
    counts = Counter(key.casefold() for key in ref_ids) | Counter(key.casefold() for key in hyps)
    return {
        spellings.get(key.casefold(), key) if counts[key.casefold()] == 1 else key: segments
        for key, segments in hyps.items()
    }


def _join(segments: Iterable[TranscriptLine]) -> Network:
    return [item for segment in segments if segment.is_scored for item in segment.words]


def _divide_by_time(refs: list[TranscriptLine], hyps: list[TranscriptLine]) -> list[list[TranscriptLine]]:
    """Return each reference's hypothesis words. As in sclite, a word goes to the first that ends after its middle."""
    ends = list(itertools.accumulate((ref.end for ref in refs), max))
    parts: list[list[TranscriptLine]] = [[] for _ in refs]
    for hyp in hyps:
        index = bisect.bisect(ends, (hyp.start + hyp.end) / 2)
        parts[min(index, len(refs) - 1)].append(hyp)
    return parts


def _pair_by_time(
    file: TranscriptFile, refs: dict[str, list[TranscriptLine]], hyps: dict[str, list[TranscriptLine]]
) -> dict[str, tuple[TranscriptLine, Network]]:
    pairs = {}
    overlapping = []
    for key, segments in refs.items():
        hyp_network = _divide_by_time(segments, hyps.get(key, []))
        for index, segment in enumerate(segments):
            name = f"{key}-{index + 1:04}"
            if segment.is_scored:
                pairs[name] = (segment, _join(hyp_network[index]))
            if index and segment.start < segments[index - 1].end:
                overlapping.append(f"{segment.id} at {segment.start:g} s")
    if overlapping:
        _log.warning(
            f"{file.path} has segments that overlap on one channel: {some(overlapping)}; "
            "words recognised in an overlap are scored against the earlier segment"
        )
    return pairs


def _check_ids(
    ref: TranscriptFile, hyp: TranscriptFile, refs: Collection[str], hyps: Collection[str]
) -> None:
    if not refs:
        raise AsrkitError(f"{ref.path}: the file has no transcripts. Write each as: ID WORD WORD ...")
    missing = [key for key in refs if key not in hyps]
    if hyps and len(missing) == len(refs):
        kind = "recording and channel" if ref.is_timed and hyp.is_timed else "id"
        raise AsrkitError(
            f"{ref.path} and {hyp.path} have no {kind} in common: one has {some(refs)}, and the other "
            f"{some(hyps)}. Use the same ids in both files."
        )
    if missing:
        _log.warning(f"{hyp.path} has no line for {some(missing)}; their words count as deleted")
    extra = [key for key in hyps if key not in refs]
    if extra:
        _log.warning(f"{ref.path} has no line for {some(extra)}; they are not scored")


def match(ref: TranscriptFile, hyp: TranscriptFile, normalize: Normalize = str.split) -> Matched:
    """Return the words of each reference and of its hypothesis, and warn of ids that only one file has.

    An STM's segments are scored one by one if the hypothesis has times. Otherwise a recording is one utterance.
    """
    both_timed = ref.is_timed and hyp.is_timed
    refs = _group(ref, both_timed)
    hyps = _match_id_case(_group(hyp, both_timed), refs)
    _check_ids(ref, hyp, refs, hyps)
    if both_timed and ref.format == "stm":
        pairs = _pair_by_time(ref, refs, hyps)
    else:
        pairs = {key: (TranscriptLine(key, _join(refs[key])), _join(hyps.get(key, []))) for key in refs}

    ref_words, hyp_words = {}, {}
    for key, (segment, hyp_network) in pairs.items():
        both = closest_readings(
            *(_normalize_network(side, normalize) for side in (segment.words, hyp_network))
        )
        ref_words[key], hyp_words[key] = map(unify_unknown, both)
    silent = [key for key, words in ref_words.items() if not words and hyp_words[key]]
    if silent:
        _log.warning(f"{ref.path} has no words for {some(silent)}; those recognised there count as inserted")
    return Matched(ref_words, hyp_words, {key: segment.speaker for key, (segment, _) in pairs.items()})
