"""Stage 1 of prepare.sh for a corpus in any form that asrkit recognises: import it, check it, split it."""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass, field
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.data.checking.check import ImportConfig, check_corpus
from asrkit.data.checking.inventory import Inventory
from asrkit.data.checking.manifests import set_version, write_set
from asrkit.data.checking.report import write_report
from asrkit.data.checking.splits import SETS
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
    importing: ImportConfig = field(default_factory=ImportConfig)


def require_sets(inventory: Inventory, corpus: Path) -> None:
    """Raise unless there is speech for training, for tuning and for testing."""
    if not all(inventory.has_split(name) for name in SETS):
        raise AsrkitError(
            f"{corpus} has too few different sentences for training, tuning and testing. Add more."
        )


def _write(inventory: Inventory, data: DataDir, name: str) -> str:
    write_set(inventory, name, data.recordings_path(name), data.supervisions_path(name))
    return "written"


def import_corpus(config: OwnCorpusConfig, data: DataDir) -> Sets:
    """Return the names of the three sets, after writing the report and those manifests that are stale."""
    corpus = config.corpus_dir or config.corpus
    if corpus is None:
        raise AsrkitError("say which corpus to read, with --corpus PATH or in conf/prepare.yaml.")
    if config.normalization:
        normalizer = Normalizer.load(config.normalization)
    else:
        normalizer = Normalizer(config.initial_case)
    lm = config.lm_arpa or config.lm_text
    inventory = check_corpus(corpus, config.importing, data.conversions, normalizer, config.lexicon, lm)
    for line in write_report(inventory, data.folder / "check"):
        _log.info(f"  {line}")
    require_sets(inventory, corpus)

    # The manifests name copies of audio by their absolute paths, which change when the data folder moves.
    place = f"-{fingerprint(str(data.folder))}" if inventory.has_copies() else ""
    for name in SETS:
        data.refresh(
            f"manifests/{name}",
            set_version(inventory, name) + place,
            [data.recordings_path(name), data.supervisions_path(name)],
            functools.partial(_write, inventory, data, name),
        )
    train, tuning, test = SETS
    return Sets([train], [tuning], [test], None, None, None)
