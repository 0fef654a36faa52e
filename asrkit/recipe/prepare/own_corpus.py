"""Stage 1 of prepare.sh for a corpus in any form that asrkit recognises: import it, check it, split it."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.data.checking.check import ImportConfig, check_corpus
from asrkit.data.checking.inventory import Inventory
from asrkit.data.checking.manifests import set_version, write_set
from asrkit.data.checking.report import write_report
from asrkit.data.checking.splits import SPLITS
from asrkit.data.data_dir import DataDir, Sets
from asrkit.lang.text.normalization import Normalizer
from asrkit.recipe.prepare.config import PrepareConfig

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OwnCorpusConfig(PrepareConfig):
    """Prepare a corpus for training, in stages:

    1 check and manifests, 2 features, 3 tokens, lexicon and P, 4 word LM, 5 decoding graph.
    It is safe to kill. A rerun skips what is up to date and rebuilds what is stale.
    """

    corpus: Path | None = None
    """The folder, table or manifest to read. --corpus-dir takes its place."""
    corpora: tuple[Path, ...] = ()
    """Several, in place of corpus. Each is a training set of its own, with its own sets for tuning and the test."""
    importing: ImportConfig = field(default_factory=ImportConfig)

    @property
    def paths(self) -> Sequence[Path]:
        """The corpora to read."""
        if self.corpus and self.corpora:
            raise AsrkitError("corpus and corpora both say what to read. List them all as corpora.")
        single = self.corpus_dir or self.corpus
        if not (single or self.corpora):
            raise AsrkitError("say which corpus to read, with --corpus PATH or in conf/prepare.yaml.")
        return [single] if single else self.corpora


def require_sets(inventory: Inventory, paths: Sequence[Path]) -> None:
    """Raise unless there is speech for training, for tuning and for testing."""
    if not all(map(inventory.sets, SPLITS)):
        corpus = " with ".join(map(str, paths))
        raise AsrkitError(
            f"{corpus} has too few different sentences for training, tuning and testing. Add more."
        )


def _write(inventory: Inventory, data: DataDir, name: str) -> str:
    write_set(inventory, name, data.recordings_path(name), data.supervisions_path(name))
    return "written"


def _has_three_sets(sets: Sets) -> bool:
    return (*sets.transcribed_train, *sets.tuning, *sets.test) == SPLITS


def import_corpus(config: OwnCorpusConfig, data: DataDir) -> Sets:
    """Return the names of the sets, after writing the report and those manifests that are stale."""
    paths = config.paths
    if config.normalization:
        normalizer = Normalizer.load(config.normalization)
    else:
        normalizer = Normalizer(config.initial_case)
    lm = config.lm_arpa or config.lm_text
    # Dividing a corpus anew would move speech that a model was trained on into the test.
    three_sets = len(paths) == 1 and data.sets_path.exists() and _has_three_sets(data.sets())
    inventory = check_corpus(
        paths, config.importing, data.conversions, normalizer, config.lexicon, lm, three_sets
    )
    for line in write_report(inventory, data.folder / "check"):
        _log.info(f"  {line}")
    require_sets(inventory, paths)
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
