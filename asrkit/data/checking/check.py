"""The whole check, from a path to an inventory."""

from __future__ import annotations

import logging
import sqlite3
import tempfile
from dataclasses import dataclass
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.progress import progress
from asrkit.core.settings import bounded
from asrkit.data.checking import survey
from asrkit.data.checking.admission import admit_clips
from asrkit.data.checking.inventory import Inventory
from asrkit.data.checking.problems import printable
from asrkit.data.checking.report import SHOWN_PROBLEMS
from asrkit.data.checking.speakers import find_speakers
from asrkit.data.checking.splits import make_splits
from asrkit.data.checking.texts import TextSurvey
from asrkit.data.importers.corpora.lhotse_recipes import prepared_by_lhotse
from asrkit.data.importers.hints import Hints
from asrkit.data.importers.job import ImportJob
from asrkit.data.importers.recognition import read_corpus
from asrkit.lang.lexicon.entries import read_lexicon
from asrkit.lang.text.normalization import Normalizer

_RULE_SAMPLE = 5000
"""Transcripts from which the text rules are chosen."""
_log = logging.getLogger(__name__)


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
    columns: str | None = None
    """What a table's columns are, by name or by number from 1, such as audio=path,text=3,speaker=none. The other
    roles are id, start, end, duration, channel, split and language; unit= is s, ms, cs, min or samples."""
    tiers: str | None = None
    """The tiers of a TextGrid that are speech, such as 'Anna,Speaker *'."""
    language: str | None = None
    """Read only this language, where subtitles, folders or rows are in several, such as en."""

    def __post_init__(self) -> None:
        self.hints()

    def hints(self) -> Hints:
        return Hints.parse(self.columns, self.tiers, self.language)


def check_corpus(
    path: Path,
    config: ImportConfig,
    work: Path,
    normalizer: Normalizer | None = None,
    lexicon: Path | None = None,
    lm: Path | None = None,
) -> Inventory:
    """Return a corpus read, checked and split. Whatever has to be written goes under `work`.

    Without a `normalizer`, one is chosen for the text. `lm` is an ARPA file or the text for one.
    """
    if config.lhotse_corpus and path.exists():
        path = prepared_by_lhotse(config.lhotse_corpus, path, work)
    try:
        inventory = take_inventory(path, config, work, normalizer)
        find_speakers(inventory, config.speaker_pattern)
        make_splits(inventory)
        _survey(inventory, lexicon, lm)
    except sqlite3.OperationalError as error:
        if not any(word in str(error) for word in ("disk", "unable to open")):
            raise
        raise AsrkitError(
            f"{tempfile.gettempdir()}: the check's temporary tables cannot be written ({error}). "
            "Free some space, or set TMPDIR to a folder that has it."
        ) from None
    return inventory


def take_inventory(path: Path, config: ImportConfig, work: Path, normalizer: Normalizer | None) -> Inventory:
    inventory = Inventory(work)
    job = ImportJob(path, config.hints(), inventory.problems, work)
    texts = TextSurvey(job.readings, inventory.problems)
    inventory.list_clips(progress(texts.watch(read_corpus(job)), "reading", unit="utterances"))
    inventory.reading_lines = [printable(line) for line in job.readings.lines()]
    if not inventory.count("clips"):
        hint = "For a published corpus's own layout, give --lhotse-corpus NAME."
        raise _nothing_usable(path, inventory, [*inventory.reading_lines, hint])

    # Shown now, since decoding the audio may take hours.
    _log.info("\n".join(inventory.reading_lines))
    texts.judge()
    inventory.normalizer = normalizer or Normalizer.suited_to(inventory.sample_texts(_RULE_SAMPLE))
    admit_clips(inventory, texts, config.allow_commands, config.max_seconds)
    if not inventory.count():
        raise _nothing_usable(path, inventory, [])
    return inventory


def _nothing_usable(path: Path, inventory: Inventory, explanation: list[str]) -> AsrkitError:
    lines = [f"{path} holds no usable audio with its text.", *explanation]
    lines += inventory.problems.lines(SHOWN_PROBLEMS)
    return AsrkitError("\n".join(lines))


def _survey(inventory: Inventory, lexicon_path: Path | None, lm: Path | None) -> None:
    survey.note_formats(inventory)
    survey.note_texts(inventory)
    survey.note_overlaps(inventory)
    survey.note_leaks(inventory)
    lexicon = None
    if lexicon_path:
        lexicon = read_lexicon(lexicon_path, inventory.normalizer)
        survey.note_lexicon(inventory, lexicon_path, lexicon)
    if lm:
        survey.note_lm(inventory, lm, lexicon)
