"""The check's report: notes on the corpus as a whole, histograms, the problems and the totals."""

from __future__ import annotations

import functools
import itertools
import math
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from asrkit.core.atomic import atomic_path, write_lines
from asrkit.core.errors import some
from asrkit.core.outputs import RECORD, OutputFolder
from asrkit.core.progress import progress
from asrkit.core.textfile import read_lines
from asrkit.core.upgrade import is_unrecorded_report
from asrkit.corpus.checking.inventory import LEFT_OUT, NOTED, REPAIRED, CheckedUtterance, Inventory
from asrkit.corpus.checking.splits import SPLITS
from asrkit.lang.lexicon.entries import read_lexicon
from asrkit.lang.symbols import SENTENCE_END, SENTENCE_START, UNKNOWN

SHOWN_PROBLEMS = 10
"""How many problems of each kind are printed. report.txt has them all."""
_REPORT = "report.txt"
_HISTOGRAMS = "histograms.png"
_TITLES = {"duration": "Duration, in seconds", "pace": "Speaking rate, in letters a second"}
_ROUND_WIDTHS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50)
_LONGEST_BAR = 40
"""Characters."""
_PROSE = set(".,;:!?'\"-–—…()[]<>‘’‚“”„«»‹›¿¡।॥。，、！？：；「」『』（）《》·،؛؟\u200c\u200d ")
_ODDLY_FAST = 4
_ODDLY_SLOW = 16
"""Factors from the median speaking rate. Silence slows a short utterance most, so only long ones can be slow."""
_LONG_SECONDS = 5
_LEAST_OVERLAP = 0.25
"""Seconds. A shorter overlap comes from padded segments, and is not reported."""
_FEWEST_WORDS = 4
"""Shorter test sentences occur in any LM text by chance, and are not reported."""


def quantile(inventory: Inventory, column: str, share: float) -> float:
    """Return the value of a column below which `share` of the utterances lie."""
    query = f"SELECT {column} FROM utterances ORDER BY {column} LIMIT 1 OFFSET ?"
    return inventory.value(query, int(share * (inventory.count() - 1)))


def commonest(inventory: Inventory, column: str) -> int:
    """Return the value of a column that has the most seconds of speech."""
    return inventory.value(f"SELECT {column} FROM utterances GROUP BY 1 ORDER BY TOTAL(duration) DESC")


def _note_unusual_recordings(inventory: Inventory, kind: str, column: str, unit: str, remedy: str) -> None:
    usual = commonest(inventory, column)
    # With MIN, SQLite takes the other values from each recording's first utterance.
    query = f"SELECT place, path, {column}, MIN(rowid) FROM utterances WHERE {column} != ? GROUP BY recording"
    for place, path, value, _ in inventory.database.execute(query, (usual,)):
        inventory.problems(kind, place, f"{path} has {value} {unit}, where most have {usual}. {remedy}")


@functools.cache
def _is_stray(letter: str) -> bool:
    return letter not in _PROSE and unicodedata.category(letter)[0] in "PSC"


def _has_odd_pace(utterance: CheckedUtterance, usual: float) -> bool:
    if not (utterance.words and usual):
        return False
    is_slow = utterance.pace < usual / _ODDLY_SLOW and utterance.duration > _LONG_SECONDS
    return is_slow or utterance.pace > _ODDLY_FAST * usual


def _has_digit(word: str) -> bool:
    return not word.isalpha() and any(map(str.isdigit, word))


def _note_texts(inventory: Inventory) -> None:
    report = inventory.problems
    usual_pace = quantile(inventory, "pace", 0.5)
    for utterance in inventory.utterances():
        if _has_odd_pace(utterance, usual_pace):
            pace = f"{utterance.pace:.1f} letters a second in {utterance.path}"
            report(
                "speaking rate",
                utterance.place,
                f"{pace}, where {usual_pace:.1f} are usual. Is this its text?",
            )

        numbers = list(filter(_has_digit, utterance.words.split()))
        if numbers:
            report("digits", utterance.place, f"{some(numbers)}. Write numbers as they are said.")

        letters = set(inventory.normalizer.substitute(utterance.text))
        stray = sorted(filter(_is_stray, letters))
        if stray and inventory.normalizer.punctuation == "strip":
            cause = f"{' '.join(stray)} will be dropped. If it is spoken, add a substitution to the rules."
            report("stray symbols", utterance.place, cause)


def _extent(utterance: CheckedUtterance) -> str:
    return f"{utterance.id} ({utterance.start:g} to {_end(utterance):g} s)"


def _end(utterance: CheckedUtterance) -> float:
    return utterance.start + utterance.duration


def _note_overlaps(inventory: Inventory) -> None:
    """Note each utterance that begins within another on its channel: the audio holds words that its text lacks."""
    rows = inventory.database.execute("SELECT * FROM utterances ORDER BY recording, channel, start, rowid")
    latest = None  # of this channel's utterances so far, the one that ends last
    for utterance in map(CheckedUtterance._make, rows):
        if latest is None or (latest.recording, latest.channel) != (utterance.recording, utterance.channel):
            latest = utterance
            continue
        overlap = min(_end(latest), _end(utterance)) - utterance.start
        if overlap > _LEAST_OVERLAP:
            cause = f"{_extent(utterance)} overlaps {_extent(latest)} of {latest.place} on the same channel."
            inventory.problems("overlap", utterance.place, cause)
        latest = max(latest, utterance, key=_end)


def _note_leaks(inventory: Inventory) -> None:
    for kind, column in (("shared speaker", "speaker"), ("shared sentence", "words")):
        query = f"""
            SELECT shared, place, training_place, MIN(utterances.rowid) FROM utterances JOIN (
                SELECT {column} AS shared, place AS training_place, MIN(rowid) FROM utterances
                WHERE split = 'train' AND {column} != '' GROUP BY 1
            ) ON shared = {column} WHERE split = 'test' GROUP BY 1"""
        for shared, place, training_place, _ in inventory.database.execute(query):
            inventory.problems(
                kind, place, f'"{shared}" is in the test set, and in training at {training_place}.'
            )


def _note_lexicon(inventory: Inventory, path: Path, lexicon: Collection[str]) -> None:
    counts: Counter[str] = Counter()
    first_places: dict[str, str] = {}
    for utterance in inventory.utterances():
        for word in utterance.words.split():
            if word not in lexicon and word != UNKNOWN:
                counts[word] += 1
                first_places.setdefault(word, utterance.place)
    for word, count in counts.most_common():
        inventory.problems(
            "not in the lexicon", first_places[word], f"{word} ({count:,} in all) is not in {path}."
        )


def _lm_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the numbered lines of an LM's text; or for an ARPA file, each word of its vocabulary as a line."""
    from asrkit.lang.lm.arpa import is_arpa, read_arpa_words

    if not is_arpa(path):
        return read_lines(path)
    return enumerate(word for word in read_arpa_words(path) if word not in (SENTENCE_START, SENTENCE_END))


def _note_lm(inventory: Inventory, path: Path, lexicon: Collection[str] | None) -> None:
    """Note the test sentences that an LM's text holds, and whether the lexicon lacks most of the LM's words."""
    test_places = {utterance.words: utterance.place for utterance in inventory.utterances("split = 'test'")}
    known_words = 0
    all_words = 0
    for number, line in progress(_lm_lines(path), path.name, unit="lines"):
        words = inventory.normalizer(line)
        all_words += len(words)
        if lexicon is not None:
            known_words += sum(word in lexicon for word in words)
        place = test_places.pop(" ".join(words), None) if len(words) >= _FEWEST_WORDS else None
        if place:
            inventory.problems("test sentence in the LM text", place, f"it is also at {path}:{number}.")

    if lexicon is not None and 2 * known_words < all_words:
        share = f"only {known_words:,} of its {all_words:,} words are in the lexicon"
        inventory.problems("LM and lexicon", str(path), f"{share}. Are both in one language and spelling?")


def add_notes(inventory: Inventory, lexicon_path: Path | None, lm: Path | None) -> None:
    """Report the problems that show only across the corpus, or against the lexicon and the LM."""
    _note_unusual_recordings(inventory, "mixed rates", "rate", "Hz", "It is resampled.")
    _note_unusual_recordings(inventory, "mixed channels", "channels", "channel(s)", "One channel is used.")
    _note_texts(inventory)
    _note_overlaps(inventory)
    _note_leaks(inventory)
    lexicon = None
    if lexicon_path:
        lexicon = read_lexicon(lexicon_path, inventory.normalizer)
        _note_lexicon(inventory, lexicon_path, lexicon)
    if lm:
        _note_lm(inventory, lm, lexicon)


class _Histogram(NamedTuple):
    title: str
    bin_width: float
    counts: list[int]
    """The first bin begins at 0."""


def _histogram(inventory: Inventory, column: str, most_bins: int) -> _Histogram:
    largest = inventory.value(f"SELECT MAX({column}) FROM utterances")
    wide_enough = [width for width in _ROUND_WIDTHS if largest < most_bins * width]
    bin_width = wide_enough[0] if wide_enough else largest / most_bins
    query = f"SELECT CAST({column} / ? AS INTEGER), COUNT(*) FROM utterances GROUP BY 1"
    count_of_bin = dict(inventory.database.execute(query, (bin_width,)).fetchall())
    counts = [count_of_bin.get(index, 0) for index in range(max(count_of_bin) + 1)]
    return _Histogram(_TITLES[column], bin_width, counts)


def _histogram_lines(inventory: Inventory) -> Iterator[str]:
    for column in _TITLES:
        histogram = _histogram(inventory, column, most_bins=15)
        yield histogram.title
        for index, count in enumerate(histogram.counts):
            low = index * histogram.bin_width
            high = low + histogram.bin_width
            bar = "#" * math.ceil(_LONGEST_BAR * count / max(histogram.counts))
            yield f"  {low:5g} to {high:<5g} {count:9,} {bar}".rstrip()


def draw_histograms(inventory: Inventory, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3), layout="constrained")
    for axes, column in zip(figure.subplots(1, len(_TITLES)), _TITLES):
        histogram = _histogram(inventory, column, most_bins=60)
        edges = [index * histogram.bin_width for index in range(len(histogram.counts))]
        axes.bar(edges, histogram.counts, histogram.bin_width, align="edge")
        axes.set(xlabel=histogram.title, ylabel="Utterances")
    with atomic_path(path) as partial:
        figure.savefig(partial, dpi=100)


def _summary_lines(inventory: Inventory) -> Iterator[str]:
    query = "SELECT COUNT(*), COUNT(DISTINCT NULLIF(speaker, '')), TOTAL(duration) FROM utterances WHERE set_name = ?"
    for name in (name for split in SPLITS for name in inventory.sets(split) or [split]):
        utterances, speakers, seconds = inventory.database.execute(query, (name,)).fetchone()
        parts = [f"{utterances:,} utterances"]
        if speakers:
            parts.append(f"{speakers:,} speakers")
        parts.append(f"{seconds / 3600:.2f} h")
        yield f"{name}: {', '.join(parts)}"

    problems = inventory.problems
    yield (
        f"kept {inventory.count():,} utterances; {problems.total(LEFT_OUT):,} left out, "
        f"{problems.total(REPAIRED):,} repaired, {problems.total(NOTED):,} notes"
    )


def report_lines(inventory: Inventory) -> Iterator[str]:
    """Yield the histograms, every problem and the totals."""
    yield from _histogram_lines(inventory)
    yield from inventory.problems.lines()
    yield from _summary_lines(inventory)


def short_lines(inventory: Inventory) -> list[str]:
    """Return the first problems of each kind, and the totals."""
    return [*inventory.problems.lines(SHOWN_PROBLEMS), *_summary_lines(inventory)]


def report_folder(folder: Path, flag: str) -> OutputFolder:
    """Return the output folder for a report. Raise if that would replace a file of the user's."""
    files = folder / _REPORT, folder / _HISTOGRAMS
    is_own = is_unrecorded_report(*files, folder / RECORD)
    output = OutputFolder(folder, flag, by_earlier_release=lambda _: is_own)
    output.check(*files)
    return output


def write_report(inventory: Inventory, output: OutputFolder) -> list[str]:
    """Write everything into a `report_folder`, and return the lines to print."""
    folder = output.folder
    with output.writing(folder / _REPORT, folder / _HISTOGRAMS):
        write_lines(folder / _REPORT, itertools.chain(inventory.import_summary, report_lines(inventory)))
        draw_histograms(inventory, folder / _HISTOGRAMS)
    return [*short_lines(inventory), f"the whole report is {folder / _REPORT}, with {_HISTOGRAMS} beside it"]
