"""HTML pages that play, sort and filter utterances: a general one, and an error report that is built on it.

A page is one file. It needs no server, and loads nothing but the audio.
"""

from __future__ import annotations

import base64
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from asrkit.scoring.error_rates import GAP
from asrkit.scoring.report import Report

_STYLE = """\
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
[hidden] { display: none !important }
.tables { display: flex; flex-wrap: wrap; gap: 1rem 2.5rem; align-items: start }
.tables div { max-height: 22rem; overflow-y: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .1rem .5rem; text-align: end; border-bottom: 1px solid #8884 }
th:first-child, td:first-child, details td { text-align: start }
form { position: sticky; top: 0; z-index: 1; background: Canvas; padding: .5rem 0 }
form { display: flex; flex-wrap: wrap; gap: .4rem 1rem; align-items: baseline }
input[type=number] { width: 4rem } select { max-width: 14rem }
article { border-top: 1px solid #8884; padding: .5rem 0; content-visibility: auto; contain-intrinsic-size: auto 5rem }
h3 { font-size: 1rem; margin: 0 0 .3rem } small { font-weight: normal; opacity: .75 }
button { min-width: 3.5rem; margin-inline-end: .4rem }
.words { display: flex; flex-wrap: wrap; gap: .4rem; margin: 0 } .words + .words { margin-top: .4rem }
.error { display: inline-grid; padding: 0 .25rem; border-radius: .2rem; text-align: center }
.error i { font-style: normal; font-weight: 600 }
.sub { background: #e8a20044 } .del { background: #e5484d44 } .ins { background: #3b82f644 }"""

_SCRIPT = """
const form = document.forms[0], list = document.querySelector("main"), player = document.querySelector("audio");
const entries = [...list.children];
const value = name => form.elements[name]?.value ?? "";
const readable = address => { try { return decodeURIComponent(address) } catch { return address } };
let playing = null, opened = null, timer = 0;

function arrange() {
  const [key, sign] = value("order").split(" ");
  const compare = (a, b) => key === "speaker"
    ? a.dataset.speaker.localeCompare(b.dataset.speaker)
    : sign * ((a.dataset[key] ?? 0) - (b.dataset[key] ?? 0));
  const sought = value("search").toLowerCase();
  for (const entry of [...entries].sort(compare)) {
    const data = entry.dataset;
    entry.hidden = ["speaker", "status"].some(name => value(name) && value(name) !== data[name])
      || (value("errors") !== "" && +data.errors < +value("errors"))
      || (value("confidence") !== "" && +(data.confidence ?? 0) > +value("confidence"))
      || !entry.textContent.toLowerCase().includes(sought);
    list.append(entry);
  }
  form.elements.shown.value = `${entries.filter(entry => !entry.hidden).length} of ${entries.length}`;
}

function stop(label = "Play") {
  clearInterval(timer);
  player.pause();
  if (playing) playing.textContent = label;
  playing = null;
}

// Resolves to whether the player could open the address.
const load = address => new Promise(resolve => {
  player.onloadedmetadata = () => resolve(true);
  player.onerror = () => resolve(false);
  player.src = address;
});

// Resolves to whether the button's file is open. A page that has moved alone finds it by its whole path.
async function open(button) {
  const {src, path} = button.dataset;
  if (opened === src && !player.error) return true;
  opened = null;
  URL.revokeObjectURL(player.src);
  let found = await load(src);
  if (!found && playing === button) found = await load(path);
  // A server without range requests cannot seek, so the file is fetched whole.
  if (found && !(player.seekable.length && player.seekable.end(0) > 0)) {
    const whole = await fetch(player.src).then(response => response.blob()).catch(() => null);
    found = whole && playing === button && await load(URL.createObjectURL(whole));
  }
  if (found) opened = src;
  return found;
}

list.addEventListener("click", async ({target}) => {
  if (!target.dataset.src) return;
  const wasPlaying = playing === target;
  stop();
  if (wasPlaying) return;
  playing = target;
  target.textContent = "Stop";
  const found = await open(target);
  if (playing !== target) return;
  if (!found) {
    const places = new Set([new URL(target.dataset.src, location).href, target.dataset.path]);
    return stop(`The file is not at ${[...places].map(readable).join(" or ")}, or this browser cannot play it`);
  }
  player.currentTime = +target.dataset.start;
  player.play().catch(() => {});
  clearInterval(timer);
  timer = setInterval(() => {
    if (player.error) stop("This browser cannot play this part of the file");
    else if (player.ended || player.currentTime >= +target.dataset.end) stop();
  }, 10);
});
form.addEventListener("input", arrange);
form.addEventListener("submit", event => event.preventDefault());
arrange();
"""
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; media-src 'self' file: blob:; connect-src 'self'; "
    f"script-src 'sha256-{_SCRIPT_HASH}'"
)

_LEGEND = (
    '<p>Each error shows the reference above the hypothesis: <span class="error sub">substituted</span> '
    '<span class="error del">deleted</span> <span class="error ins">inserted</span></p>'
)


class AudioExcerpt(NamedTuple):
    path: Path
    start: float
    end: float


class PageEntry(NamedTuple):
    id: str
    rows: Sequence[str]
    """HTML, in which the user's text has been escaped."""
    speaker: str = ""
    errors: int | None = None
    confidence: float | None = None
    status: str = ""
    clip: AudioExcerpt | None = None
    remark: str = ""
    change: int | None = None
    """The other system's number of errors, minus this one's."""


def plain_words(text: str) -> str:
    return f"<span>{escape(text)}</span>"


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
    orders = {"none 1": "as listed", "speaker 1": f"by {speaker_label.lower()}"}
    fields = []
    for name, label in (("speaker", speaker_label), ("status", "Show")):
        values = sorted({getattr(entry, name) for entry in entries} - {""})
        if values:
            fields.append(_select(label, name, {"": "all"} | dict(zip(values, values))))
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
    yield '<label>Find <input name="search" type="search"></label><output name="shown"></output></form>'


def _play_button(clip: AudioExcerpt, folder: Path) -> str:
    """Return a button with two addresses. The relative one works if page and audio move together, and the absolute
    one if only the page moves.
    """
    relative = "./" + quote(os.fsencode(os.path.relpath(clip.path, folder)))
    return (
        f'<button data-src="{relative}" data-path="{clip.path.absolute().as_uri()}" '
        f'data-start="{clip.start:.3f}" data-end="{clip.end:.3f}">Play</button>'
    )


def _entry_lines(entry: PageEntry, folder: Path) -> Iterator[str]:
    data = {name: getattr(entry, name) for name in ("speaker", "errors", "confidence", "status", "change")}
    attributes = "".join(
        f' data-{name}="{escape(str(value))}"' for name, value in data.items() if value is not None
    )
    confidence = "" if entry.confidence is None else f"confidence {entry.confidence:.2f}"
    details = [
        f"<bdi>{escape(part)}</bdi>"
        for part in (entry.speaker, entry.remark, confidence, entry.status)
        if part
    ]
    button = _play_button(entry.clip, folder) if entry.clip else ""
    yield f"<article{attributes}><h3>{button}<bdi>{escape(entry.id)}</bdi> <small>{', '.join(details)}</small></h3>"
    for row in entry.rows:
        yield f'<p class="words" dir="auto">{row}</p>'
    yield "</article>"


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
    for entry in entries:
        yield from _entry_lines(entry, folder)
    yield f"</main><audio></audio><script>{_SCRIPT}</script>"


def _word_html(ref: str, hyp: str) -> str:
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


def _words_html(report: Report, key: str, label: str = "") -> str:
    words = [_word_html(ref, hyp) for ref, hyp in report.pairs[key]]
    return " ".join([f"<b>{label}</b>", *words] if label else words)


def _page_entry(report: Report, other: Report | None, key: str) -> PageEntry:
    counts = report.counts[key]
    remark = f"{counts.errors} wrong of {counts.words}"
    entry = PageEntry(key, [_words_html(report, key)], report.speaker_of[key], counts.errors, remark=remark)
    if other is None:
        return entry
    change = other.counts[key].errors - counts.errors
    status = "as many errors" if change == 0 else f"{'A' if change > 0 else 'B'} is better"
    return entry._replace(
        rows=[_words_html(report, key, "A"), _words_html(other, key, "B")], status=status, change=change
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
        yield table(("Speaker", report.label(), "Words"), speakers)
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
    """Yield the lines of an error report's page in `folder`, worst utterances first. `other` is a second system."""
    summary = list(report.rates())
    if other:
        summary += [f"A is {report.name}. B is {other.name}: {next(other.rates())}", report.comparison(other)]
    entries = []
    for key in sorted(report.counts, key=lambda key: (-report.counts[key].errors, -report.counts[key].rate)):
        entry = _page_entry(report, other, key)
        entries.append(entry._replace(clip=(clips or {}).get(key), confidence=(confidences or {}).get(key)))
    title = f"{'Disagreement with the teacher' if report.by_teacher else 'Errors'} on {report.name}"
    return listening_page(folder, title, summary, facts or {}, entries, overview=_overview(report))
