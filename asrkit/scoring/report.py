"""One system's errors on one set, summed up in the ways that help to find their cause."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from asrkit.scoring.error_rates import GAP, ErrorCounts, Transcripts, aligned, by_character, counted, summed
from asrkit.scoring.uncertainty import compare, interval

_CONFUSIONS = 20


class Report:
    """A reference without a hypothesis counts as deleted."""

    def __init__(
        self, name: str, references: Transcripts, hypotheses: Transcripts, speakers: Mapping[str, str]
    ) -> None:
        self.name = name
        self.pairs = {key: aligned(words, hypotheses.get(key, ())) for key, words in references.items()}
        self.counts = {key: counted(pairs) for key, pairs in self.pairs.items()}
        self.speaker_of = {key: speakers.get(key, "") for key in references}
        heard = by_character(hypotheses)
        letters = [
            counted(aligned(said, heard.get(key, ()))) for key, said in by_character(references).items()
        ]
        self._measures = {"WER": list(self.counts.values()), "CER": letters}

    def total(self, measure: str = "WER") -> ErrorCounts:
        return summed(self._measures[measure])

    def line(self, measure: str = "WER") -> str:
        return self.total(measure).line(self.name, measure)

    def rates(self) -> Iterator[str]:
        for measure, counts in self._measures.items():
            low, high = interval([each.errors for each in counts], [each.words for each in counts])
            yield f"{measure} {self.total(measure).rate:.2f} (95% interval {low:.2f} to {high:.2f})"

    def speakers(self) -> list[tuple[str, ErrorCounts]]:
        """Return each speaker's counts, the highest rate first; none if no speaker is known."""
        groups = defaultdict(list)
        for key, counts in self.counts.items() if any(self.speaker_of.values()) else ():
            groups[self.speaker_of[key] or "(unknown)"].append(counts)
        return sorted(((name, summed(group)) for name, group in groups.items()), key=lambda row: -row[1].rate)

    def confusions(self) -> dict[str, list[tuple[str, int]]]:
        """Return the commonest errors of each kind, with how often they occur."""
        kinds: dict[str, Counter[str]] = {name: Counter() for name in ("Substituted", "Deleted", "Inserted")}
        for said, heard in (pair for pairs in self.pairs.values() for pair in pairs if pair[0] != pair[1]):
            if GAP in (said, heard):
                kinds["Inserted" if said == GAP else "Deleted"][(said + heard).strip()] += 1
            else:
                kinds["Substituted"][f"{said} -> {heard}"] += 1
        return {name: counts.most_common(_CONFUSIONS) for name, counts in kinds.items() if counts}

    def summary(self) -> Iterator[str]:
        yield from self.rates()
        if speakers := self.speakers():
            yield from ("", "By speaker:", *(f"  {counts.line(name)}" for name, counts in speakers))
        for name, commonest in self.confusions().items():
            yield from ("", f"{name} most often:", *(f"  {count:5} {what}" for what, count in commonest))

    def error_lines(self) -> Iterator[str]:
        """Yield the total, then each utterance's counts and its words, with errors as `(SAID->HEARD)`."""
        yield self.line()
        for key, pairs in self.pairs.items():
            yield f"\n{self.counts[key].line(key)}"
            yield " ".join(a if a == b else f"({a.strip() or '*'}->{b.strip() or '*'})" for a, b in pairs)

    def comparison(self, other: Report) -> str:
        """Say how `other`, on the same references, differs from this."""
        first, second = ([counts.errors for counts in each.counts.values()] for each in (self, other))
        difference, (low, high), p = compare(first, second, [counts.words for counts in self.counts.values()])
        verdict = (
            "the difference may be chance"
            if p >= 0.05
            else f"{(self if difference > 0 else other).name} is better"
        )
        return (
            f"{other.name} less {self.name}: {difference:+.2f} points (95% interval {low:+.2f} to {high:+.2f}), "
            f"p = {p:.4f} in a paired permutation test: {verdict}"
        )
