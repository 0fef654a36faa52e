"""A report as one HTML page."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path

from asrkit.scoring.error_rates import GAP
from asrkit.scoring.listening_page import AudioExcerpt, PageEntry, listening_page, table
from asrkit.scoring.report import Report

_LEGEND = (
    '<p>Each error shows what was said above what was heard: <span class="error sub">substituted</span> '
    '<span class="error del">deleted</span> <span class="error ins">inserted</span></p>'
)


def _word(ref: str, hyp: str) -> str:
    if ref == hyp:
        return f"<span>{escape(ref)}</span>"
    if ref == GAP:
        kind = "ins"
    elif hyp == GAP:
        kind = "del"
    else:
        kind = "sub"
    above = escape(ref.strip() or "–")
    below = escape(hyp.strip() or "–")
    return f'<span class="error {kind}"><span>{above}</span><i>{below}</i></span>'


def _words(report: Report, key: str, label: str = "") -> str:
    words = [_word(ref, hyp) for ref, hyp in report.pairs[key]]
    return " ".join([f"<b>{label}</b>", *words] if label else words)


def _entry(report: Report, other: Report | None, key: str) -> PageEntry:
    counts = report.counts[key]
    remark = f"{counts.errors} wrong of {counts.words}"
    entry = PageEntry(key, [_words(report, key)], report.speaker_of[key], counts.errors, remark=remark)
    if other is None:
        return entry
    change = other.counts[key].errors - counts.errors
    status = "as many errors" if change == 0 else f"{'A' if change > 0 else 'B'} is better"
    return entry._replace(
        rows=[_words(report, key, "A"), _words(other, key, "B")], status=status, change=change
    )


def _overview(report: Report) -> Iterator[str]:
    total = report.total()
    yield (
        f"<p>{total.errors:,} errors in {total.words:,} words: {total.substitutions:,} substituted, "
        f"{total.deletions:,} deleted, {total.insertions:,} inserted.</p>"
    )
    yield '<section class="tables">'
    speakers = [(name, f"{counts.rate:.2f}", counts.words) for name, counts in report.speakers()]
    if speakers:
        yield table(("Speaker", "WER", "Words"), speakers)
    for kind, commonest in report.confusions().items():
        yield table((kind, "Times"), commonest)
    yield "</section><h2>Utterances</h2>"
    yield _LEGEND


def page_lines(
    folder: Path,
    report: Report,
    other: Report | None = None,
    facts: Mapping[str, object] | None = None,
    clips: Mapping[str, AudioExcerpt] | None = None,
    confidences: Mapping[str, float] | None = None,
) -> Iterator[str]:
    """Yield the lines of a page in `folder`, the most errors first. `other` is a second system on the same set."""
    summary = list(report.rates())
    if other:
        summary += [f"A is {report.name}. B is {other.name}: {next(other.rates())}", report.comparison(other)]
    entries = []
    for key in sorted(report.counts, key=lambda key: (-report.counts[key].errors, -report.counts[key].rate)):
        entry = _entry(report, other, key)
        entries.append(entry._replace(clip=(clips or {}).get(key), confidence=(confidences or {}).get(key)))
    title = f"Errors on {report.name}"
    return listening_page(folder, title, summary, facts or {}, entries, overview=_overview(report))
