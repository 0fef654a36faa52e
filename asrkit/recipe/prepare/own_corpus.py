"""Stage 1 of prepare.sh for a user's own corpus and for model-labelled audio: import, check and split."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.corpus.checking.check import ImportConfig, check_corpus, take_inventory
from asrkit.corpus.checking.inventory import Inventory, set_version, write_set
from asrkit.corpus.checking.probing import probe_all
from asrkit.corpus.checking.report import SHOWN_PROBLEMS, report_folder, write_report
from asrkit.corpus.checking.splits import SPLITS, load_split, store_split
from asrkit.corpus.importers.clips import Audio
from asrkit.data.data_dir import LABELLED_SET, DataDir, Sets
from asrkit.data.speed_copies import origin_name
from asrkit.data.utterances import read_manifest
from asrkit.lang.text.normalization import Normalizer
from asrkit.recipe.prepare.config import PrepareConfig
from asrkit.recipe.prepare.teacher_labels import TeacherLabelConfig

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OwnCorpusConfig(PrepareConfig):
    __doc__ = PrepareConfig.__doc__

    corpus: Path | None = None
    """The folder, table or manifest to read. --corpus-dir means the same."""
    corpora: tuple[Path, ...] = ()
    """Several corpora to read. Each gets its own training, tuning and test sets."""
    importing: ImportConfig = field(default_factory=ImportConfig)
    labelling: TeacherLabelConfig = field(default_factory=TeacherLabelConfig)

    @property
    def paths(self) -> Sequence[Path]:
        """The corpora to read."""
        if self.corpus and self.corpora:
            raise AsrkitError("corpus and corpora both say what to read. List them all as corpora.")
        single = self.corpus_dir or self.corpus
        if not (single or self.corpora):
            raise AsrkitError("say which corpus to read, with --corpus PATH or in conf/prepare.yaml.")
        return [single] if single else self.corpora


@dataclass(frozen=True)
class ImportStage:
    """The settings of stage 1. The text rules, the lexicon and the LM serve the report's vocabulary statistics."""

    paths: Sequence[Path]
    importing: ImportConfig
    labelling: TeacherLabelConfig
    normalization: Path | None
    initial_case: Literal["upper", "lower", "keep"]
    lexicon: Path | None
    lm_arpa: Path | None
    lm_text: Path | None


def require_sets(inventory: Inventory, paths: Sequence[Path]) -> None:
    """Raise unless the training, tuning and test sets all have transcribed words."""
    corpus = " with ".join(map(str, paths))
    if not inventory.has("split = 'train' AND words != ''"):
        raise AsrkitError(
            f"{corpus} has no usable speech for training: every utterance is in a tuning or test set, or was left out. "
            "Fix or add a training set. To split another set, give its own file or folder as the corpus."
        )
    for split in ("tuning", "test"):
        if inventory.has("split = ? AND words != ''", split):
            continue
        if inventory.sets(split):
            raise AsrkitError(
                f"the {split} set of {corpus} has no words. Add its transcripts, or move it away."
            )
        anew = ", or delete the data folder's manifests/ and train anew" if inventory.has("is_stored") else ""
        raise AsrkitError(
            f"{corpus} has too few different sentences for training, tuning and testing. Add more{anew}."
        )


def _write(inventory: Inventory, data: DataDir, name: str) -> str:
    write_set(inventory, name, data.recordings_path(name), data.supervisions_path(name))
    return "written"


def import_corpus(stage: ImportStage, data: DataDir) -> Sets:
    """Check the corpus, write the report and any stale manifests, and return the names of the sets."""
    paths = stage.paths
    if stage.normalization:
        normalizer = Normalizer.load(stage.normalization)
    else:
        normalizer = Normalizer(stage.initial_case)
    lm = stage.lm_arpa or stage.lm_text
    output = report_folder(data.folder / "check", "--data-dir")
    teacher = stage.labelling.open(data.folder / "labels", stage.importing.language)
    inventory = check_corpus(
        paths, stage.importing, data.conversions, normalizer, stage.lexicon, lm, data, teacher
    )
    for line in write_report(inventory, output):
        _log.info(f"  {line}")
    require_sets(inventory, paths)
    store_split(inventory, data)
    train, tuning, test = map(inventory.sets, SPLITS)

    # The manifests name copies of audio by their absolute paths, which change when the data folder moves.
    place = f"-{fingerprint(str(data.folder))}" if inventory.has_copies() else ""
    for name in (*train, *tuning, *test):
        data.refresh(
            f"manifests/{name}",
            set_version(inventory, name) + place,
            [data.recordings_path(name), data.supervisions_path(name)],
            functools.partial(_write, inventory, data, name),
        )
    return Sets(train, tuning, test, None, None, None)


def _held_out_speech(inventory: Inventory, data: DataDir, sets: Sets) -> tuple[set[str], set[str]]:
    """Return the audio digests and the source recordings of the tuning and test sets."""
    if data.split_path.exists():
        rows = inventory.database.execute(
            "SELECT digest, origin FROM stored WHERE split != 'train'"
        ).fetchall()
        return {digest for digest, _ in rows}, {origin for _, origin in rows}
    names = [*sets.tuning, *sets.test]
    recordings = [entry for name in names for entry in read_manifest(data.recordings_path(name))]
    files = (Audio(entry["sources"][0]["source"]) for entry in recordings)
    probes = probe_all(files, data.conversions, allow_commands=False, name="held-out-probes")
    return {digest for _, probe in probes for digest in probe.digests}, {entry["id"] for entry in recordings}


def add_labelled_set(sets: Sets, folder: Path, data: DataDir) -> Sets:
    """Add the output of `asrkit label` in `folder` as a training set, without any tuning or test audio."""
    if LABELLED_SET in sets.names:
        raise AsrkitError(f'the corpus has a set "{LABELLED_SET}" of its own. Rename it.')
    inventory = take_inventory(folder, ImportConfig(), data.conversions, None, "labelled-probes")
    for line in inventory.problems.lines(SHOWN_PROBLEMS):
        _log.info(f"  {line}")
    if data.split_path.exists():
        load_split(inventory, data)
    digests, origins = _held_out_speech(inventory, data, sets)
    database = inventory.database
    leaked = 0
    for number in inventory.distinct("recording"):
        recording = inventory.recording(number)
        name = Path(recording.audio.path).stem
        is_copy = origin_name(name) != name and origin_name(name) in origins
        if is_copy or not digests.isdisjoint(recording.probe.digests):
            leaked += database.execute("DELETE FROM utterances WHERE recording = ?", (number,)).rowcount
    if leaked:
        _log.warning(f"left out {leaked:,} utterances of {folder}, whose audio is in the tuning or test set")
    if not inventory.count():
        raise AsrkitError(
            f"{folder} has no audio besides that of the tuning and test sets. Label other recordings."
        )
    database.execute("UPDATE utterances SET split = 'train', set_name = ?", (LABELLED_SET,))
    if data.split_path.exists():
        store_split(inventory, data)  # so that this audio stays in training if it is transcribed later
    paths = [data.recordings_path(LABELLED_SET), data.supervisions_path(LABELLED_SET)]

    def write() -> str:
        write_set(inventory, LABELLED_SET, *paths)
        return f"{inventory.count():,} model-labelled utterances"

    data.refresh(f"manifests/{LABELLED_SET}", set_version(inventory, LABELLED_SET), paths, write)
    return sets._replace(train=[*sets.train, LABELLED_SET])
