"""HTML pages that play, sort and filter utterances: a general one, and an error report that is built on it.

A page is one file. It needs no server, and loads nothing but the audio. Its first entries are plain HTML. All entries
are also packed into it, compressed, and page.js draws those that the reader gets to.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from asrkit.lang.symbols import WORD_START
from asrkit.scoring.error_rates import GAP, characters
from asrkit.scoring.report import Report

LEFT_OUT_GROUP = "left out"
"""The entries of this group are set off from the others."""

_BATCH = 200
"""How many entries are drawn at a time."""
_STYLE = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
_SCRIPT = Path(__file__).with_name("page.js").read_text(encoding="utf-8")
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; media-src 'self' file: blob:; connect-src 'self' data:; "
    f"script-src 'sha256-{_SCRIPT_HASH}'"
)

_LEGEND = (
    '<p>Each error shows the reference above the hypothesis: <span class="error sub">substituted</span> '
    '<span class="error del">deleted</span> <span class="error ins">inserted</span></p>'
)
_COMPARISON_LEGEND = (
    '<p>An error that only one of A and B makes is <span class="error sub own">framed</span></p>'
)


class AudioExcerpt(NamedTuple):
    path: Path
    start: float
    end: float
    copy: Path | None = None
    """A copy of the file in which a browser seeks exactly."""


class PageEntry(NamedTuple):
    id: str
    rows: Sequence[str]
    """HTML, in which the user's text has been escaped."""
    texts: Sequence[str]
    """What Find searches."""
    speaker: str = ""
    errors: int | None = None
    confidence: float | None = None
    status: str = ""
    group: str = ""
    """A choice of the list Show that covers several statuses."""
    clip: AudioExcerpt | None = None
    remark: str = ""
    change: int | None = None
    """The other system's number of errors, minus this one's."""


def _row(cells: Sequence[object], tag: str) -> str:
    tagged = [f"<{tag}><bdi>{escape(str(cell))}</bdi></{tag}>" for cell in cells]
    return f"<tr>{''.join(tagged)}</tr>"


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    body = "".join(_row(cells, "td") for cells in rows)
    return f"<div><table>{_row(heads, 'th')}{body}</table></div>"


def _select(label: str, name: str, options: Mapping[str, str]) -> str:
    tags = [f'<option value="{escape(value)}">{escape(text)}</option>' for value, text in options.items()]
    return f'<label>{label} <select name="{name}">{"".join(tags)}</select></label>'


def _controls(entries: Sequence[PageEntry], speaker_label: str) -> Iterator[str]:
    orders = {"": "as listed", "speaker": f"by {speaker_label.lower()}"}
    speakers = Counter(sorted(entry.speaker for entry in entries))
    kinds = sorted((entry.group, entry.status) for entry in entries)
    statuses = Counter(name for kind in kinds for name in kind)
    fields = []
    for name, label, counts in (("speaker", speaker_label, speakers), ("status", "Show", statuses)):
        if options := {value: f"{value} ({count:,})" for value, count in counts.items() if value}:
            fields.append(_select(label, name, {"": "all"} | options))
    if any(entry.errors is not None for entry in entries):
        orders |= {"errors -1": "most errors first", "errors 1": "fewest errors first"}
        fields.append('<label>Errors from <input name="errors" type="number" min="0"></label>')
    if any(entry.confidence is not None for entry in entries):
        orders |= {"confidence 1": "least confident first", "confidence -1": "most confident first"}
        fields.append(
            '<label>Confidence up to <input name="confidence" type="number" min="0" max="1" step="0.05"></label>'
        )
    if any(entry.change is not None for entry in entries):
        orders |= {"change -1": "where A is better first", "change 1": "where B is better first"}
    yield f"<form>{_select('Order', 'order', orders)}"
    yield from fields
    yield '<label>Find <input name="search" type="search" placeholder="words, or a whole id"></label>'
    yield '<output name="shown">loading…</output></form>'


def _relative_address(path: Path, folder: Path) -> str:
    return "./" + quote(os.fsencode(os.path.relpath(path, folder)))


def _play_button(clip: AudioExcerpt, folder: Path) -> str:
    """Return a button with the file's addresses. The relative one works if page and audio move together, and the
    absolute one if only the page moves.
    """
    copy = f' data-copy="{_relative_address(clip.copy, folder)}"' if clip.copy else ""
    return (
        f'<button{copy} data-src="{_relative_address(clip.path, folder)}" data-path="{clip.path.absolute().as_uri()}" '
        f'data-start="{clip.start:.3f}" data-end="{clip.end:.3f}">Play</button>'
    )


def _entry_html(entry: PageEntry, folder: Path) -> str:
    is_left_out = entry.group == LEFT_OUT_GROUP
    confidence = "" if entry.confidence is None else f"confidence {entry.confidence:.2f}"
    parts = (entry.speaker, entry.remark, confidence)
    details = [f"<bdi>{escape(part)}</bdi>" for part in parts if part]
    if entry.status:
        details.append(f"<b>left out: {escape(entry.status)}</b>" if is_left_out else escape(entry.status))
    button = _play_button(entry.clip, folder) if entry.clip else ""
    heading = f"<h3>{button}<bdi>{escape(entry.id)}</bdi> <small>{', '.join(details)}</small></h3>"
    rows = "".join(f'<p class="words" dir="auto">{row}</p>' for row in entry.rows)
    opening = '<article class="left-out">' if is_left_out else "<article>"
    return f"{opening}{heading}{rows}</article>"


def _pack(entries: Sequence[PageEntry], folder: Path) -> str:
    """Return the entries as page.js reads them: JSON, deflated, in base 64."""
    names = ("id", "speaker", "errors", "confidence", "status", "group", "change")
    records = [
        {name: getattr(entry, name) for name in names}
        | {"html": _entry_html(entry, folder), "text": " \n ".join(dict.fromkeys(entry.texts))}
        for entry in entries
    ]
    # A byte of a name that is no UTF-8 becomes an escape of JSON.
    text = json.dumps(records, ensure_ascii=False, default=float).encode(errors="backslashreplace")
    return base64.b64encode(zlib.compress(text)).decode()


def listening_page(
    folder: Path,
    title: str,
    summary: Sequence[str],
    facts: Mapping[str, object],
    entries: Sequence[PageEntry],
    speaker_label: str = "Speaker",
    overview: Iterable[str] = (),
) -> Iterator[str]:
    """Yield the lines of a page for `folder`. `facts` are the model and its settings, and `overview` is HTML."""
    yield '<!doctype html><meta charset="utf-8">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    yield f"<style>{_STYLE}</style><title>{escape(title)}</title><h1>{escape(title)}</h1>"
    yield f"<p><b>{'<br>'.join(map(escape, summary))}</b></p>"
    if facts:
        given = [(name, value) for name, value in facts.items() if value not in (None, (), [])]
        model = escape(str(facts.get("model", "")))
        yield f"<details><summary><bdi>{model}</bdi> and its settings</summary>"
        yield table(("Setting", "Value"), given) + "</details>"
    yield from overview
    yield from _controls(entries, speaker_label)
    yield "<main>"
    yield from (_entry_html(entry, folder) for entry in entries[:_BATCH])
    yield '</main><button id="more" hidden>Show more</button><audio></audio>'
    yield f"<noscript>Without JavaScript, at most the first {_BATCH} entries are shown.</noscript>"
    yield f'<template id="entries">{_pack(entries, folder)}</template><script>{_SCRIPT}</script>'


def _placed_words(report: Report, key: str) -> Iterator[tuple[int, str, str]]:
    """Yield each pair of words after the number of reference words up to it, which is the same for any system."""
    place = 0
    for ref, hyp in report.pairs[key]:
        place += ref != GAP
        yield place, ref, hyp


def _words_html(report: Report, key: str, other: Report | None = None) -> str:
    others = set(_placed_words(other, key)) if other else set()
    words = []
    for place, ref, hyp in _placed_words(report, key):
        if ref == hyp:
            words.append(escape(ref))
            continue
        kind = "ins" if ref == GAP else "del" if hyp == GAP else "sub"
        own = " own" if other and (place, ref, hyp) not in others else ""
        above, below = (escape(word.strip() or "–") for word in (ref, hyp))
        words.append(f'<span class="error {kind}{own}"><span>{above}</span><i>{below}</i></span>')
    return " ".join(words)


def _texts(report: Report, key: str) -> Iterator[str]:
    """Yield the reference and the hypothesis, also without the spaces that their script does not write."""
    for words in (report.refs[key], report.hyps.get(key, ())):
        text = " ".join(words)
        yield text
        if not text.isascii():
            yield "".join(characters(words)).replace(WORD_START, " ")


def _page_entry(report: Report, other: Report | None, key: str) -> PageEntry:
    counts = report.counts[key]
    entry = PageEntry(key, [], list(_texts(report, key)), report.speaker_of[key], counts.errors)
    if other is None:
        return entry._replace(
            rows=[_words_html(report, key)], remark=f"{counts.errors} wrong of {counts.words}"
        )
    change = other.counts[key].errors - counts.errors
    differs = list(report.hyps.get(key, ())) != list(other.hyps.get(key, ()))
    if change:
        status = f"{'A' if change > 0 else 'B'} is better"
    else:
        status = "other words, as many errors" if differs else "the same words"
    return entry._replace(
        # With a dir of its own, the letter does not decide the direction of its row.
        rows=[
            f'<b dir="ltr">A</b> {_words_html(report, key, other)}',
            f'<b dir="ltr">B</b> {_words_html(other, key, report)}',
        ],
        texts=[*entry.texts, *_texts(other, key)],
        remark=f"A has {counts.errors} wrong of {counts.words}, B {other.counts[key].errors}",
        status=status,
        group="A and B differ" if differs else "",
        change=change,
    )


def _overview(
    report: Report, other: Report | None, differences: Sequence[tuple[str, str, str]]
) -> Iterator[str]:
    if differences:
        yield "<details open><summary>Settings that differ</summary>"
        yield table(("Setting", "A", "B"), differences) + "</details>"
    total = report.total()
    yield (
        f"<p>{'A has ' if other else ''}{total.errors:,} errors in {total.words:,} words: "
        f"{total.substitutions:,} substituted, {total.deletions:,} deleted, {total.insertions:,} inserted.</p>"
    )
    yield '<section class="tables">'
    speakers = [(name, f"{counts.rate:.2f}", counts.words) for name, counts in report.speakers()]
    if speakers:
        yield table(("Speaker", report.label(), "Words"), speakers)
    for kind, commonest in report.confusions().items():
        yield table((kind, "Times"), commonest)
    yield "</section><h2>Utterances</h2>"
    yield _LEGEND
    if other:
        yield _COMPARISON_LEGEND


def page_lines(
    folder: Path,
    report: Report,
    other: Report | None = None,
    facts: Mapping[str, object] | None = None,
    clips: Mapping[str, AudioExcerpt] | None = None,
    confidences: Mapping[str, float] | None = None,
    differences: Sequence[tuple[str, str, str]] = (),
) -> Iterator[str]:
    """Yield the lines of an error report's page in `folder`, worst utterances first.

    `other` is a second system, and `differences` are the settings in which the two differ, with both values.
    """
    if other:
        summary = [
            f"{letter} is {each.system}: {', '.join(each.rates())}"
            for letter, each in zip("AB", (report, other))
        ]
        summary.append(report.comparison(other, ("A", "B")))
    else:
        summary = list(report.rates())
    entries = []
    for key in sorted(report.counts, key=lambda key: (-report.counts[key].errors, -report.counts[key].rate)):
        entry = _page_entry(report, other, key)
        entries.append(entry._replace(clip=(clips or {}).get(key), confidence=(confidences or {}).get(key)))
    title = f"{'Disagreement with the teacher' if report.by_teacher else 'Errors'} on {report.name}"
    return listening_page(
        folder, title, summary, facts or {}, entries, overview=_overview(report, other, differences)
    )
