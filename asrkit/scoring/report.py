"""One system's errors on one set, summed up in the ways that help to find their cause."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from asrkit.scoring.error_rates import (
    GAP,
    ErrorCounts,
    Transcripts,
    align_words,
    characters,
    count_edits,
    sum_counts,
)
from asrkit.scoring.uncertainty import compare, interval

_SHOWN_CONFUSIONS = 20
_FEWEST_SPEAKERS = 10
"""A bootstrap over fewer gives intervals that are far too narrow."""


def _marked(ref: str, hyp: str) -> str:
    if ref == hyp:
        return ref
    return f"({ref.strip() or '*'}->{hyp.strip() or '*'})"


class Report:
    """A reference without a hypothesis counts as deleted."""

    def __init__(self, name: str, refs: Transcripts, hyps: Transcripts, speakers: Mapping[str, str]) -> None:
        self.name = name
        self.pairs = {key: align_words(words, hyps.get(key, ())) for key, words in refs.items()}
        self.counts = {key: count_edits(pairs) for key, pairs in self.pairs.items()}
        self.speaker_of = {key: speakers.get(key, "") for key in refs}
        character_counts = []
        for key, words in refs.items():
            pairs = align_words(characters(words), characters(hyps.get(key, ())))
            character_counts.append(count_edits(pairs))
        self._measures = {"WER": list(self.counts.values()), "CER": character_counts}
        names = set(self.speaker_of.values())
        by_speaker = "" not in names and len(names) >= _FEWEST_SPEAKERS
        # One speaker's utterances are not independent, so speakers are the units where there are enough.
        self._units = list(self.speaker_of.values() if by_speaker else refs)
        self._over = f" over {len(names)} speakers" if by_speaker else ""

    def _sum_by_unit(self, counts: Iterable[ErrorCounts]) -> list[ErrorCounts]:
        groups = defaultdict(list)
        for unit, each in zip(self._units, counts, strict=True):
            groups[unit].append(each)
        return list(map(sum_counts, groups.values()))

    def total(self, measure: str = "WER") -> ErrorCounts:
        return sum_counts(self._measures[measure])

    def line(self, measure: str = "WER") -> str:
        return self.total(measure).line(self.name, measure)

    def interval(self, measure: str = "WER") -> tuple[float, float]:
        """Return the bounds of the rate's 95% interval."""
        counts = self._sum_by_unit(self._measures[measure])
        return interval([each.errors for each in counts], [each.words for each in counts])

    def rates(self) -> Iterator[str]:
        for measure in self._measures:
            low, high = self.interval(measure)
            yield f"{measure} {self.total(measure).rate:.2f} (95% interval {low:.2f} to {high:.2f}{self._over})"

    def speakers(self) -> list[tuple[str, ErrorCounts]]:
        """Return each speaker's counts, the highest rate first; none if no speaker is known."""
        if not any(self.speaker_of.values()):
            return []
        groups = defaultdict(list)
        for key, counts in self.counts.items():
            groups[self.speaker_of[key] or "(unknown)"].append(counts)
        totals = [(name, sum_counts(group)) for name, group in groups.items()]
        return sorted(totals, key=lambda row: -row[1].rate)

    def confusions(self) -> dict[str, list[tuple[str, int]]]:
        """Return the commonest errors of each kind, with how often they occur."""
        kinds: dict[str, Counter[str]] = {name: Counter() for name in ("Substituted", "Deleted", "Inserted")}
        for pairs in self.pairs.values():
            for ref, hyp in pairs:
                if ref == GAP:
                    kinds["Inserted"][hyp] += 1
                elif hyp == GAP:
                    kinds["Deleted"][ref] += 1
                elif ref != hyp:
                    kinds["Substituted"][f"{ref} -> {hyp}"] += 1
        return {name: counts.most_common(_SHOWN_CONFUSIONS) for name, counts in kinds.items() if counts}

    def summary(self) -> Iterator[str]:
        yield from self.rates()
        speakers = self.speakers()
        if speakers:
            yield ""
            yield "By speaker:"
        for name, counts in speakers:
            yield f"  {counts.line(name)}"
        for kind, commonest in self.confusions().items():
            yield ""
            yield f"{kind} most often:"
            for words, count in commonest:
                yield f"  {count:5} {words}"

    def error_lines(self) -> Iterator[str]:
        """Yield the total, then each utterance's counts and its words, with errors as `(REF->HYP)`."""
        yield self.line()
        for key, pairs in self.pairs.items():
            yield f"\n{self.counts[key].line(key)}"
            yield " ".join(_marked(ref, hyp) for ref, hyp in pairs)

    def comparison(self, other: Report) -> str:
        """Return a line on how `other`, on the same references, differs from this."""
        units = self if self._over else other  # either may know the speakers
        own = units._sum_by_unit(self.counts.values())
        own_errors = [counts.errors for counts in own]
        other_errors = [counts.errors for counts in units._sum_by_unit(other.counts.values())]
        sizes = [counts.words for counts in own]
        difference, (low, high), p_value = compare(own_errors, other_errors, sizes)
        better = self if difference > 0 else other
        verdict = "the difference may be chance" if p_value >= 0.05 else f"{better.name} is better"
        return (
            f"{other.name} less {self.name}: {difference:+.2f} points (95% interval {low:+.2f} to {high:+.2f}), "
            f"p = {p_value:.4f} in a paired permutation test{units._over}: {verdict}"
        )
