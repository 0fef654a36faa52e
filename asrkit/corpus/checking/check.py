"""`check_corpus`: read a corpus, validate it against its audio, find its speakers, and split it."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.progress import progress
from asrkit.core.settings import bounded
from asrkit.corpus.checking.inventory import Inventory, printable
from asrkit.corpus.checking.report import SHOWN_PROBLEMS, add_notes
from asrkit.corpus.checking.sets import corpus_names, find_parts, has_several_sets, name_sets
from asrkit.corpus.checking.speakers import find_speakers, prefix_speakers
from asrkit.corpus.checking.splits import SPLITS, load_split, make_splits, warn_of_stored_splits
from asrkit.corpus.checking.texts import TextChecker
from asrkit.corpus.checking.untranscribed import Labeller, UntranscribedAudio
from asrkit.corpus.checking.validation import EmptyTexts, validate_clips
from asrkit.corpus.importers.clips import Clip, split_named
from asrkit.corpus.importers.context import ImportContext, ImportSummary, parse_columns
from asrkit.corpus.importers.discovery import read_corpus
from asrkit.corpus.importers.lhotse_manifests import prepare_with_lhotse
from asrkit.data.data_dir import DataDir
from asrkit.lang.text.normalization import Normalizer

_RULE_SAMPLE = 5000
"""The text rules are chosen on this many transcripts."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImportConfig:
    lhotse_corpus: str | None = None
    """The name under which lhotse prepares this corpus, such as librispeech or aishell."""
    allow_commands: bool = False
    """Run the shell commands in a wav.scp or a manifest, once each, and store the audio that they write."""
    speaker_pattern: str | None = None
    """A regular expression whose group is the speaker in an audio file's path, such as '/(p\\d+)_'."""
    max_seconds: float = bounded(120.0, 0, 3600, above=True)
    """Leave out utterances longer than this, except in the corpus's own test set."""
    columns: str | None = None
    """Which column of a table holds what, by name or by number from 1, such as audio=path,text=3,speaker=none.
    Also: id, start, end, duration, channel, split and language; unit= is s, ms, cs, min or samples."""
    tiers: str | None = None
    """The tiers of a TextGrid that are speech, such as 'Anna,Speaker *'."""
    language: str | None = None
    """Read only this language, where subtitles, folders or rows are in several, such as en."""
    empty_texts: EmptyTexts = "marked"
    """Which utterances without words to keep as silence or noise: those with a mark such as [noise], all, or none.
    The corpus's own test set keeps all."""

    def __post_init__(self) -> None:
        parse_columns(self.columns or "")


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
    teacher: Labeller | None = None,
) -> Inventory:
    """Read, check and split one corpus or several. Copies of audio and the cache of probes go under `work`.

    Without a `normalizer`, one is chosen for the text. `lm` is an ARPA file or the text for one. Utterances keep
    the split that they have in `data`. A `teacher` labels the audio files that have no transcript.
    """
    inventory = take_inventory(paths, config, work, normalizer, teacher=teacher)
    find_speakers(inventory, config.speaker_pattern)
    find_parts(inventory)
    if data:
        load_split(inventory, data)
        if _has_three_sets(data) and inventory.distinct("corpus") == [""] and has_several_sets(inventory):
            _log.warning(
                "the corpus has several languages or named sets. The data folder was made with the three sets "
                "train, tuning and test, and keeps them. To have them apart, delete its manifests/ and train anew."
            )
            inventory.database.execute("UPDATE utterances SET part = '', subset = ''")
    make_splits(inventory, may_hold_out_labels=teacher is not None)
    if data:
        warn_of_stored_splits(inventory, data)
    name_sets(inventory)
    prefix_speakers(inventory)
    add_notes(inventory, lexicon, lm)
    return inventory


def _read_corpora(
    paths: Sequence[Path],
    config: ImportConfig,
    summary: ImportSummary,
    inventory: Inventory,
    teacher: Labeller | None,
) -> Iterator[Clip]:
    """Yield the clips of all paths, each with its corpus's name. Of several paths, test.csv or the like is a split."""
    columns = parse_columns(config.columns or "")
    tiers = [pattern.strip() for pattern in (config.tiers or "").split(",") if pattern.strip()]
    language = (config.language or "").strip()
    work = inventory.conversions
    used_flags: set[str] = set()
    untranscribed = UntranscribedAudio(teacher, config.empty_texts == "keep") if teacher else None
    for path, name in zip(paths, corpus_names(paths)):
        source = prepare_with_lhotse(config.lhotse_corpus, path, work) if config.lhotse_corpus else path
        context = ImportContext(source, columns, tiers, language, inventory.problems, summary, work)
        summary.corpus = str(path)
        split = split_named(path.name) if len(paths) > 1 else ""
        is_empty = True
        for clip in untranscribed.read(context, name) if untranscribed else read_corpus(context):
            is_empty = False
            if split and not clip.split:
                clip = clip._replace(split=split, subset=path.stem)
            yield clip._replace(corpus=name)
        if is_empty and not teacher:
            advice = (
                "For a published corpus's own layout, give --lhotse-corpus NAME. "
                "For audio without transcripts, give asrkit new a --teacher."
            )
            raise _nothing_usable(path, inventory, [*map(printable, summary.lines()), advice])
        used_flags |= context.used_flags

    corpora = " with ".join(map(str, paths))
    if columns and "--columns" not in used_flags:
        raise AsrkitError(
            f"{corpora} is not read from a table, so --columns does nothing. Give the table's file, or drop the flag."
        )
    if tiers and "--tiers" not in used_flags:
        raise AsrkitError(f"{corpora} is not read from TextGrids, so --tiers does nothing. Leave it out.")
    if untranscribed:
        yield from untranscribed.label(summary)


def take_inventory(
    paths: Path | Sequence[Path],
    config: ImportConfig,
    work: Path,
    normalizer: Normalizer | None,
    probes_name: str = "probes",
    teacher: Labeller | None = None,
) -> Inventory:
    """Read the corpora and validate their utterances, without finding speakers or splitting."""
    paths = [paths] if isinstance(paths, Path) else paths
    for path in paths:
        if not path.exists():
            raise AsrkitError(f"{path}: there is no such file or folder.")
    inventory = Inventory(work, probes_name)
    summary = ImportSummary()
    texts = TextChecker(summary, inventory.problems)
    clips = texts.collect(_read_corpora(paths, config, summary, inventory, teacher))
    inventory.store_clips(progress(clips, "reading", unit="utterances"))
    inventory.import_summary = [printable(line) for line in summary.lines()]
    _log.info("\n".join(inventory.import_summary))  # now, since decoding the audio may take hours

    texts.check_sources()
    inventory.normalizer = normalizer or Normalizer.suited_to(inventory.sample_texts(_RULE_SAMPLE))
    validate_clips(inventory, texts, config.allow_commands, config.max_seconds, config.empty_texts)
    for path, name in zip(paths, corpus_names(paths)):
        if not inventory.has("corpus = ?", name):
            raise _nothing_usable(path, inventory, [])
    return inventory


def _nothing_usable(path: Path, inventory: Inventory, explanation: list[str]) -> AsrkitError:
    lines = [f"{path} holds no usable audio with its text.", *explanation]
    lines += inventory.problems.lines(SHOWN_PROBLEMS)
    return AsrkitError("\n".join(lines))
