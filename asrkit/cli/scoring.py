"""`asrkit score`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.outputs import check_output_file
from asrkit.core.settings import positional
from asrkit.lang.text.normalization import RULES, Normalizer
from asrkit.scoring.error_rates import read_transcripts
from asrkit.scoring.lenient import lenient_normalizer, warn_of_case_and_punctuation
from asrkit.scoring.matching import Normalize, match
from asrkit.scoring.pages import page_lines
from asrkit.scoring.report import Report
from asrkit.scoring.transcript_files import read_transcript_file


@dataclass(frozen=True)
class ScoreCommand:
    """Print the word error rate of HYP against REF, or compare two systems."""

    ONLY_WITH: ClassVar[dict[str, tuple[str, ...]]] = {"--normalize": ("language",)}

    ref: Path = positional("REF")
    """The reference: lines of ID WORD WORD ..., or NIST's trn or STM."""
    hyp: Path = positional("HYP")
    """The hypotheses, in one of those formats or as CTM."""
    other: Path | None = positional("HYP2", optional=True)
    """A second system's hypotheses, for a paired significance test."""
    normalize: bool = False
    """Ignore case, punctuation and how numbers are written."""
    language: str | None = None
    """The language in which numbers are read, such as de. If unset, that of the text, or en."""
    lang_dir: Path | None = None
    """Normalise all texts by the rules of this lang_*/ folder."""
    cer: bool = False
    """Also print the character error rate."""
    details: bool = False
    """Also print confidence intervals, each speaker's error rate and the commonest confusions."""
    utt2spk: Path | None = None
    """A file with lines of: ID SPEAKER"""
    html: Path | None = None
    """Write the errors to this web page."""

    def run(self) -> None:
        rules_path = self.lang_dir / RULES if self.lang_dir else None
        if self.html:
            inputs = [self.ref, self.hyp, self.other, self.utt2spk, rules_path]
            check_output_file(self.html, "--html", filter(None, inputs))
        speakers = {}
        if self.utt2spk:
            speakers = {key: " ".join(name) for key, name in read_transcripts(self.utt2spk).items()}
        paths = [self.hyp, self.other] if self.other else [self.hyp]
        names = [path.stem.removeprefix("hyp-") for path in paths]
        if len(set(names)) < len(names):
            names = [str(path) for path in paths]
        ref, *hyps = map(read_transcript_file, [self.ref, *paths])
        rules = Normalizer.load(rules_path) if rules_path else None
        normalize: Normalize = rules or str.split
        if self.normalize:
            normalize = lenient_normalizer([ref, *hyps], rules, self.language)

        reports = []
        for name, hyp in zip(names, hyps):
            matched = match(ref, hyp, normalize)
            reports.append(Report(name, matched.refs, matched.hyps, matched.speakers | speakers))
        if reports[0].counts.keys() != reports[-1].counts.keys():
            raise AsrkitError(f"only one of {self.hyp} and {self.other} has times. Give both in one format.")
        for report in reports:
            if not (rules or self.normalize):
                warn_of_case_and_punctuation(report)
            print(report.line())
            if self.cer:
                print(report.line("CER"))
            if self.details:
                print(*report.summary(), sep="\n")
        if self.other:
            print(reports[0].comparison(reports[1]))
        if self.html:
            write_lines(
                self.html, page_lines(self.html.parent, reports[0], reports[1] if self.other else None)
            )
