"""Pairing each reference with its hypothesis, by id or by time, and normalising both."""

from __future__ import annotations

import bisect
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from asrkit.core.errors import AsrkitError, some
from asrkit.lang.text.trn import Network
from asrkit.scoring.alternatives import closest_readings
from asrkit.scoring.error_rates import Transcripts, unify_unknown
from asrkit.scoring.transcript_files import TranscriptFile, TranscriptLine

Normalize = Callable[[str], Iterable["str | list[Network]"]]
"""From a text to its words, among which may be alternatives."""
_log = logging.getLogger(__name__)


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


def _respell_ids(
    hyps: dict[str, list[TranscriptLine]], ref_ids: Collection[str]
) -> dict[str, list[TranscriptLine]]:
    """Return the hypotheses under the references' ids, where those differ only in case and no other does."""
    spellings = {key.casefold(): key for key in ref_ids}
    counts = Counter(key.casefold() for key in ref_ids) | Counter(key.casefold() for key in hyps)
    return {
        spellings.get(key.casefold(), key) if counts[key.casefold()] == 1 else key: segments
        for key, segments in hyps.items()
    }


def _join(segments: Iterable[TranscriptLine]) -> Network:
    return [item for segment in segments if segment.is_scored for item in segment.words]


def _divide_by_time(refs: list[TranscriptLine], hyps: list[TranscriptLine]) -> list[list[TranscriptLine]]:
    """Return the hypotheses of each reference. As in sclite, a word goes to the first that ends after its middle."""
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
        heard = _divide_by_time(segments, hyps.get(key, []))
        for index, segment in enumerate(segments):
            name = f"{key}-{index + 1:04}"
            if segment.is_scored:
                pairs[name] = (segment, _join(heard[index]))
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
            f"{some(hyps)}. Name the same speech alike in both."
        )
    if missing:
        _log.warning(f"{hyp.path} has no line for {some(missing)}; their words count as deleted")
    extra = [key for key in hyps if key not in refs]
    if extra:
        _log.warning(f"{ref.path} has no line for {some(extra)}; they are not scored")


def match(ref: TranscriptFile, hyp: TranscriptFile, normalize: Normalize = str.split) -> Matched:
    """Return the words of each reference and of its hypothesis, after saying where the files' ids differ.

    An STM's segments are scored one by one if the hypothesis has times. Otherwise a recording is one utterance.
    """
    both_timed = ref.is_timed and hyp.is_timed
    refs = _group(ref, both_timed)
    hyps = _respell_ids(_group(hyp, both_timed), refs)
    _check_ids(ref, hyp, refs, hyps)
    if both_timed and ref.format == "stm":
        pairs = _pair_by_time(ref, refs, hyps)
    else:
        pairs = {key: (TranscriptLine(key, _join(refs[key])), _join(hyps.get(key, []))) for key in refs}

    ref_words, hyp_words = {}, {}
    for key, (segment, heard) in pairs.items():
        both = closest_readings(*(_normalize_network(side, normalize) for side in (segment.words, heard)))
        ref_words[key], hyp_words[key] = map(unify_unknown, both)
    silent = [key for key, words in ref_words.items() if not words and hyp_words[key]]
    if silent:
        _log.warning(f"{ref.path} has no words for {some(silent)}; those recognised there count as inserted")
    return Matched(ref_words, hyp_words, {key: segment.speaker for key, (segment, _) in pairs.items()})
