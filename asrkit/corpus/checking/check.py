"""The whole check, from a path to an inventory."""

from __future__ import annotations

import logging
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.progress import progress
from asrkit.core.settings import bounded
from asrkit.corpus.checking import corpus_stats
from asrkit.corpus.checking.inventory import Inventory
from asrkit.corpus.checking.problems import printable
from asrkit.corpus.checking.report import SHOWN_PROBLEMS
from asrkit.corpus.checking.roles import load_roles, warn_of_roles
from asrkit.corpus.checking.sets import corpus_names, find_parts, has_several_sets, name_sets
from asrkit.corpus.checking.speakers import find_speakers, prefix_speakers
from asrkit.corpus.checking.splits import SPLITS, make_splits
from asrkit.corpus.checking.texts import TextStatistics
from asrkit.corpus.checking.validation import EmptyTexts, admit_clips
from asrkit.corpus.importers.clips import Clip, split_named
from asrkit.corpus.importers.corpora.lhotse_recipes import prepared_by_lhotse
from asrkit.corpus.importers.hints import Hints
from asrkit.corpus.importers.job import ImportJob
from asrkit.corpus.importers.readings import Readings
from asrkit.corpus.importers.recognition import read_corpus, require_flags_used
from asrkit.data.data_dir import DataDir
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
    """Leave out longer utterances, but for those of a given test set."""
    columns: str | None = None
    """What a table's columns are, by name or by number from 1, such as audio=path,text=3,speaker=none. The other
    roles are id, start, end, duration, channel, split and language; unit= is s, ms, cs, min or samples."""
    tiers: str | None = None
    """The tiers of a TextGrid that are speech, such as 'Anna,Speaker *'."""
    language: str | None = None
    """Read only this language, where subtitles, folders or rows are in several, such as en."""
    empty_texts: EmptyTexts = "marked"
    """Which utterances without words are kept, as audio in which nothing is said: those with a mark such as [noise],
    all, or none. A given test set keeps all."""

    def __post_init__(self) -> None:
        self.hints()

    def hints(self) -> Hints:
        return Hints.parse(self.columns, self.tiers, self.language)


def _has_three_sets(data: DataDir) -> bool:
    if not (data.sets_path.exists() and data.split_path.parent.exists()):
        return False
    sets = data.sets()
    return (*sets.transcribed_train, *sets.tuning, *sets.test) == SPLITS


def check_corpus(
    paths: Path | Sequence[Path],
    config: ImportConfig,
    work: Path,
    normalizer: Normalizer | None = None,
    lexicon: Path | None = None,
    lm: Path | None = None,
    data: DataDir | None = None,
) -> Inventory:
    """Return a corpus, or several, read, checked and split. Whatever has to be written goes under `work`.

    Without a `normalizer`, one is chosen for the text. `lm` is an ARPA file or the text for one. Speech keeps
    the role that it has had in `data`.
    """
    try:
        inventory = take_inventory(paths, config, work, normalizer)
        find_speakers(inventory, config.speaker_pattern)
        find_parts(inventory)
        if data:
            load_roles(inventory, data)
            if _has_three_sets(data) and inventory.distinct("corpus") == [""] and has_several_sets(inventory):
                _log.warning(
                    "the corpus has several languages or named sets. The data folder was made with the three sets "
                    "train, tuning and test, and keeps them. To have them apart, delete its manifests/ and train anew."
                )
                inventory.database.execute("UPDATE utterances SET part = '', subset = ''")
        make_splits(inventory)
        if data:
            warn_of_roles(inventory, data)
        name_sets(inventory)
        prefix_speakers(inventory)
        _survey(inventory, lexicon, lm)
    except sqlite3.OperationalError as error:
        if not any(word in str(error) for word in ("disk", "unable to open")):
            raise
        raise AsrkitError(
            f"{tempfile.gettempdir()}: the check's temporary tables cannot be written ({error}). "
            "Free some space, or set TMPDIR to a folder that has it."
        ) from None
    return inventory


def _read_corpora(jobs: Sequence[ImportJob], paths: Sequence[Path], inventory: Inventory) -> Iterator[Clip]:
    """Yield each job's clips with the name of their corpus. Of several paths, one such as test.csv is that split."""
    for job, path, name in zip(jobs, paths, corpus_names(paths)):
        subset = path.stem if len(paths) > 1 and split_named(path.name) else ""
        is_empty = True
        for clip in read_corpus(job):
            is_empty = False
            if subset and not clip.split:
                clip = clip._replace(split=split_named(path.name), subset=subset)
            yield clip._replace(corpus=name)
        if is_empty:
            hint = "For a published corpus's own layout, give --lhotse-corpus NAME."
            raise _nothing_usable(path, inventory, [*map(printable, job.readings.lines()), hint])
    require_flags_used(jobs)


def take_inventory(
    paths: Path | Sequence[Path],
    config: ImportConfig,
    work: Path,
    normalizer: Normalizer | None,
    probes_name: str = "probes",
) -> Inventory:
    paths = [paths] if isinstance(paths, Path) else paths
    for path in paths:
        if not path.exists():
            raise AsrkitError(f"{path}: there is no such file or folder.")
    inventory = Inventory(work, probes_name)
    readings = Readings()
    jobs = []
    for path in paths:
        source = prepared_by_lhotse(config.lhotse_corpus, path, work) if config.lhotse_corpus else path
        jobs.append(ImportJob(source, config.hints(), inventory.problems, readings, work))
    texts = TextStatistics(readings, inventory.problems)
    clips = texts.watch(_read_corpora(jobs, paths, inventory))
    inventory.list_clips(progress(clips, "reading", unit="utterances"))
    inventory.reading_lines = [printable(line) for line in readings.lines()]

    # Shown now, since decoding the audio may take hours.
    _log.info("\n".join(inventory.reading_lines))
    texts.judge()
    inventory.normalizer = normalizer or Normalizer.suited_to(inventory.sample_texts(_RULE_SAMPLE))
    admit_clips(inventory, texts, config.allow_commands, config.max_seconds, config.empty_texts)
    for path, name in zip(paths, corpus_names(paths)):
        if not inventory.has("corpus = ?", name):
            raise _nothing_usable(path, inventory, [])
    return inventory


def _nothing_usable(path: Path, inventory: Inventory, explanation: list[str]) -> AsrkitError:
    lines = [f"{path} holds no usable audio with its text.", *explanation]
    lines += inventory.problems.lines(SHOWN_PROBLEMS)
    return AsrkitError("\n".join(lines))


def _survey(inventory: Inventory, lexicon_path: Path | None, lm: Path | None) -> None:
    corpus_stats.note_formats(inventory)
    corpus_stats.note_texts(inventory)
    corpus_stats.note_overlaps(inventory)
    corpus_stats.note_leaks(inventory)
    lexicon = None
    if lexicon_path:
        lexicon = read_lexicon(lexicon_path, inventory.normalizer)
        corpus_stats.note_lexicon(inventory, lexicon_path, lexicon)
    if lm:
        corpus_stats.note_lm(inventory, lm, lexicon)
