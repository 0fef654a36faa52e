"""Error reports: one system's errors by speaker and by word, two systems compared, and WER by acoustic condition."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from asrkit.core.atomic import atomic_path
from asrkit.scoring.error_rates import (
    GAP,
    ErrorCounts,
    Transcripts,
    characters,
    compare,
    count_edits,
    interval,
    pair_words,
    sum_counts,
)

_SHOWN_CONFUSIONS = 20
_FEWEST_SPEAKERS = 10
"""A bootstrap over fewer speakers gives intervals that are far too narrow."""
_TEACHER_LABELS = {"WER": "disagreement with the teacher", "CER": "character disagreement with the teacher"}


def _mark_error(ref: str, hyp: str) -> str:
    if ref == hyp:
        return ref
    return f"({ref.strip() or '*'}->{hyp.strip() or '*'})"


class Report:
    """One system's errors on one set. The words of a reference without a hypothesis count as deleted.

    `system` names the system in a comparison, if `name` is the set's. With `by_teacher` the references are a model's
    labels, and no rate is called a WER or a CER.
    """

    def __init__(
        self,
        name: str,
        refs: Transcripts,
        hyps: Transcripts,
        speakers: Mapping[str, str],
        system: str = "",
        by_teacher: bool = False,
    ) -> None:
        self.name = name
        self.system = system or name
        self.by_teacher = by_teacher
        self.refs = refs
        self.hyps = hyps
        self.pairs = {key: pair_words(words, hyps.get(key, ())) for key, words in refs.items()}
        self.counts = {key: count_edits(pairs) for key, pairs in self.pairs.items()}
        self.speaker_of = {key: speakers.get(key, "") for key in refs}
        names = set(self.speaker_of.values())
        by_speaker = "" not in names and len(names) >= _FEWEST_SPEAKERS
        # One speaker's utterances are not independent, so speakers are the units where there are enough.
        self._units = list(self.speaker_of.values() if by_speaker else refs)
        self._unit_note = f" over {len(names)} speakers" if by_speaker else ""

    @functools.cached_property
    def _character_counts(self) -> list[ErrorCounts]:
        return [
            count_edits(pair_words(characters(words), characters(self.hyps.get(key, ()))))
            for key, words in self.refs.items()
        ]

    def _counts_of(self, measure: str) -> Iterable[ErrorCounts]:
        return self._character_counts if measure == "CER" else self.counts.values()

    def label(self, measure: str = "WER") -> str:
        """Return what the user reads for "WER" or "CER"."""
        return _TEACHER_LABELS[measure] if self.by_teacher else measure

    def _sum_by_unit(self, counts: Iterable[ErrorCounts]) -> list[ErrorCounts]:
        groups = defaultdict(list)
        for unit, each in zip(self._units, counts, strict=True):
            groups[unit].append(each)
        return list(map(sum_counts, groups.values()))

    def total(self, measure: str = "WER") -> ErrorCounts:
        return sum_counts(self._counts_of(measure))

    def line(self, measure: str = "WER") -> str:
        return self.total(measure).line(self.name, self.label(measure))

    def interval(self, measure: str = "WER") -> tuple[float, float]:
        """Return the bounds of the rate's 95% interval."""
        counts = self._sum_by_unit(self._counts_of(measure))
        return interval([each.errors for each in counts], [each.words for each in counts])

    def rates(self) -> Iterator[str]:
        for measure in ("WER", "CER"):
            low, high = self.interval(measure)
            rate = self.total(measure).rate
            yield f"{self.label(measure)} {rate:.2f} (95% interval {low:.2f} to {high:.2f}{self._unit_note})"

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
            yield f"  {counts.line(name, self.label())}"
        for kind, commonest in self.confusions().items():
            yield ""
            yield f"{kind} most often:"
            for words, count in commonest:
                yield f"  {count:5} {words}"

    def error_lines(self) -> Iterator[str]:
        """Yield the total, then each utterance's counts and its words, with errors as `(REF->HYP)`."""
        yield self.line()
        for key, pairs in self.pairs.items():
            yield f"\n{self.counts[key].line(key, self.label())}"
            yield " ".join(_mark_error(ref, hyp) for ref, hyp in pairs)

    def comparison(self, other: Report, names: tuple[str, str] | None = None) -> str:
        """Return a line that compares the WER of `other`, on the same references, with this report's."""
        own_name, other_name = names or (self.system, other.system)
        units = self if self._unit_note else other  # either may know the speakers
        own = units._sum_by_unit(self.counts.values())
        own_errors = [counts.errors for counts in own]
        other_errors = [counts.errors for counts in units._sum_by_unit(other.counts.values())]
        sizes = [counts.words for counts in own]
        difference, (low, high), p_value = compare(own_errors, other_errors, sizes)
        better = own_name if difference > 0 else other_name
        verdict = "the difference may be chance" if p_value >= 0.05 else f"{better} is better"
        return (
            f"{other_name} less {own_name}: {difference:+.2f} points (95% interval {low:+.2f} to {high:+.2f}), "
            f"p = {p_value:.4f} in a paired permutation test{units._unit_note}: {verdict}"
        )


def table_lines(reports: Mapping[str, Report]) -> Iterator[str]:
    """Yield a Markdown table of one system's WER under each condition. The first report is of clean speech."""
    first, *_ = reports.values()
    clean = first.total().rate
    label = f"{first.label():>6}"
    width = max(map(len, ["Condition", *reports]))
    yield f"| {'Condition':{width}} | {label} |     95% interval | × clean |"
    yield f"|-{'-' * width}-|-{'-' * len(label)}:|-----------------:|--------:|"
    for name, report in reports.items():
        rate = report.total().rate
        low, high = report.interval()
        bounds = f"{low:.2f} to {high:.2f}"
        ratio = f"{rate / clean:.2f}" if clean else ""
        yield f"| {name:{width}} | {rate:{len(label)}.2f} | {bounds:>16} | {ratio:>7} |"


def draw_bars(path: Path, title: str, reports: Mapping[str, Report]) -> None:
    """Draw a bar for each condition with its 95% interval, and a line at the first, which is clean speech."""
    from matplotlib.figure import Figure

    figure = Figure((7, 1.2 + 0.38 * len(reports)), layout="constrained")
    first, *_ = reports.values()
    axes = figure.add_subplot(xlabel=f"{first.label()}, %")
    axes.set_title(title, parse_math=False)
    for row, report in enumerate(reports.values()):
        rate = report.total().rate
        low, high = report.interval()
        axes.barh(row, rate, color="C0" if row else "0.6")
        axes.hlines(row, low, high, color="black")
        axes.annotate(f"{rate:.1f}", (high, row), (4, 0), textcoords="offset points", va="center")
        if row == 0:
            axes.axvline(rate, color="0.3", linestyle=":", linewidth=1)
    axes.set_yticks(range(len(reports)), list(reports), parse_math=False)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    with atomic_path(path) as partial:
        figure.savefig(partial, dpi=100)
