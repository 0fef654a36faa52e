"""A report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from html import escape

from asrkit.scoring.error_rates import GAP
from asrkit.scoring.report import Report

_HEAD = """\
<!doctype html>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
.tables { display: flex; flex-wrap: wrap; gap: 1rem 2.5rem; align-items: start }
.tables div { max-height: 22rem; overflow-y: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .1rem .5rem; text-align: end; border-bottom: 1px solid #8884 }
th:first-child, td:first-child { text-align: start }
article { border-top: 1px solid #8884; padding: .5rem 0; content-visibility: auto; contain-intrinsic-size: auto 5rem }
h3 { font-size: 1rem; margin: 0 0 .3rem } small { font-weight: normal; opacity: .75 }
.words { display: flex; flex-wrap: wrap; gap: .4rem; margin: 0 }
.error { display: inline-grid; padding: 0 .25rem; border-radius: .2rem; text-align: center }
.error i { font-style: normal; font-weight: 600 }
.sub { background: #e8a20044 } .del { background: #e5484d44 } .ins { background: #3b82f644 }
</style>"""
_LEGEND = (
    '<p>Each error shows what was said above what was heard: <span class="error sub">substituted</span> '
    '<span class="error del">deleted</span> <span class="error ins">inserted</span></p>'
)


def _row(cells: Sequence[object], tag: str) -> str:
    tagged = [f"<{tag}><bdi>{escape(str(cell))}</bdi></{tag}>" for cell in cells]
    return f"<tr>{''.join(tagged)}</tr>"


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    body = "".join(_row(cells, "td") for cells in rows)
    return f"<div><table>{_row(heads, 'th')}{body}</table></div>"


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


def _utterance_lines(report: Report, key: str) -> Iterator[str]:
    counts = report.counts[key]
    speaker = report.speaker_of[key]
    by_whom = f"speaker <bdi>{escape(speaker)}</bdi>, " if speaker else ""
    words = " ".join(_word(ref, hyp) for ref, hyp in report.pairs[key])
    yield f"<article><h3><bdi>{escape(key)}</bdi>"
    yield f"<small>{by_whom}{counts.errors} wrong of {counts.words}</small></h3>"
    yield f'<p class="words" dir="auto">{words}</p></article>'


def page_lines(report: Report) -> Iterator[str]:
    title = f"Errors on {escape(report.name)}"
    total = report.total()
    yield _HEAD
    yield f"<title>{title}</title>"
    yield f"<h1>{title}</h1>"
    yield f"<p><b>{'<br>'.join(report.rates())}</b></p>"
    yield (
        f"<p>{total.errors:,} errors in {total.words:,} words: {total.substitutions:,} substituted, "
        f"{total.deletions:,} deleted, {total.insertions:,} inserted.</p>"
    )

    yield '<section class="tables">'
    speakers = [(name, f"{counts.rate:.2f}", counts.words) for name, counts in report.speakers()]
    if speakers:
        yield _table(("Speaker", "WER", "Words"), speakers)
    for kind, commonest in report.confusions().items():
        yield _table((kind, "Times"), commonest)
    yield "</section>"

    yield "<h2>Utterances, the most errors first</h2>"
    yield _LEGEND
    for key in sorted(report.counts, key=lambda key: (-report.counts[key].errors, -report.counts[key].rate)):
        yield from _utterance_lines(report, key)
