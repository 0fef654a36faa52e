"""Stage 1 of prepare.sh for a corpus in any form that asrkit recognises: import it, check it, split it."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.corpus.checking.check import ImportConfig, check_corpus
from asrkit.corpus.checking.inventory import Inventory
from asrkit.corpus.checking.manifests import set_version, write_set
from asrkit.corpus.checking.report import report_folder, write_report
from asrkit.corpus.checking.roles import store_roles
from asrkit.corpus.checking.splits import SPLITS
from asrkit.data.data_dir import DataDir, Sets
from asrkit.lang.text.normalization import Normalizer
from asrkit.recipe.prepare.config import PrepareConfig

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OwnCorpusConfig(PrepareConfig):
    """Prepare a corpus for training, in stages:

    1 check and manifests, 2 features, 3 tokens, lexicon and P, 4 word LM, 5 decoding graph.
    It is safe to kill. A rerun skips what is up to date and rebuilds what is stale.
    data_dir keeps the flags that it is given; --NAME none unsets one.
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
    """Raise unless there are words for training, for tuning and for testing."""
    corpus = " with ".join(map(str, paths))
    if not inventory.has("split = 'train' AND words != ''"):
        raise AsrkitError(
            f"{corpus} has no usable speech for training: all is named for tuning or the test, or left out above. "
            "Mend or add a training set. To divide another set, give its own file or folder as the corpus."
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


def import_corpus(config: OwnCorpusConfig, data: DataDir) -> Sets:
    """Return the names of the sets, after writing the report and those manifests that are stale."""
    paths = config.paths
    if config.normalization:
        normalizer = Normalizer.load(config.normalization)
    else:
        normalizer = Normalizer(config.initial_case)
    lm = config.lm_arpa or config.lm_text
    output = report_folder(data.folder / "check", "--data-dir")
    inventory = check_corpus(paths, config.importing, data.conversions, normalizer, config.lexicon, lm, data)
    for line in write_report(inventory, output):
        _log.info(f"  {line}")
    require_sets(inventory, paths)
    store_roles(inventory, data)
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
