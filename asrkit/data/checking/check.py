"""The whole check, from a path to a report."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.data.checking import survey
from asrkit.data.checking.admission import fill
from asrkit.data.checking.histograms import draw_histograms, histogram_lines
from asrkit.data.checking.inventory import Inventory
from asrkit.data.checking.problems import LEFT_OUT, NOTED, REPAIRED
from asrkit.data.checking.speakers import find_speakers
from asrkit.data.checking.splits import SETS, make_splits
from asrkit.data.importers.corpora.lhotse_recipes import prepared_by_lhotse
from asrkit.data.importers.recognition import read_corpus
from asrkit.lang.lexicon.entries import read_lexicon
from asrkit.lang.text.normalization import Normalizer

REPORT = "report.txt"
_SHOWN = 10
"""Problems of each kind on the terminal, when a file has them all."""


@dataclass(frozen=True)
class ImportConfig:
    lhotse_corpus: str | None = None
    """The name under which lhotse prepares this corpus, such as librispeech or aishell."""
    allow_commands: bool = False
    """Run the commands in a wav.scp or a manifest, once each, and keep the audio that they give."""
    speaker_pattern: str | None = None
    """A regular expression whose group is the speaker in an audio file's path, such as '/(p\\d+)_'."""
    max_seconds: float = bounded(120.0, 0, 3600, above=True)
    """Leave out longer utterances."""


def check_corpus(
    path: Path,
    config: ImportConfig,
    work: Path,
    normalizer: Normalizer | None = None,
    lexicon: Path | None = None,
    lm: Path | None = None,
) -> Inventory:
    """Read, check and split a corpus. Whatever has to be written goes under `work`."""
    if config.lhotse_corpus and path.exists():
        path = prepared_by_lhotse(config.lhotse_corpus, path, work)
    inventory = Inventory(work)
    fill(
        inventory,
        read_corpus(path, inventory.problems),
        normalizer,
        config.allow_commands,
        config.max_seconds,
    )
    if not inventory.count():
        hint = (
            ""
            if inventory.count("clips")
            else " For a published corpus's own layout, give --lhotse-corpus NAME."
        )
        raise AsrkitError(
            "\n".join(
                [f"{path} holds no usable audio with its text.{hint}", *inventory.problems.lines(_SHOWN)]
            )
        )
    find_speakers(inventory, config.speaker_pattern)
    make_splits(inventory)
    survey.note_formats(inventory)
    survey.note_texts(inventory)
    survey.note_leaks(inventory)
    words = read_lexicon(lexicon, inventory.normalizer) if lexicon else None
    if lexicon and words:
        survey.note_lexicon(inventory, lexicon, words)
    if lm:
        survey.note_lm(inventory, lm, words)
    return inventory


def summary_lines(inventory: Inventory) -> Iterator[str]:
    query = "SELECT COUNT(*), COUNT(DISTINCT NULLIF(speaker, '')), TOTAL(duration) FROM utterances WHERE split = ?"
    for name in SETS:
        count, speakers, seconds = inventory.database.execute(query, (name,)).fetchone()
        yield f"{name}: {count:,} utterances, {f'{speakers:,} speakers, ' * bool(speakers)}{seconds / 3600:.2f} h"
    left_out, repaired, notes = map(inventory.problems.total, (LEFT_OUT, REPAIRED, NOTED))
    yield f"kept {inventory.count():,} utterances; {left_out:,} left out, {repaired:,} repaired, {notes:,} notes"


def report_lines(inventory: Inventory) -> Iterator[str]:
    yield from histogram_lines(inventory)
    yield from inventory.problems.lines()
    yield from summary_lines(inventory)


def short_lines(inventory: Inventory) -> list[str]:
    return [*inventory.problems.lines(_SHOWN), *summary_lines(inventory)]


def write_report(inventory: Inventory, folder: Path) -> list[str]:
    """Write everything into `folder`, and return the short form."""
    write_lines(folder / REPORT, report_lines(inventory))
    draw_histograms(inventory, folder / "histograms.png")
    where = f"the whole report is {folder / REPORT}, with histograms.png beside it"
    return [*short_lines(inventory), where]
