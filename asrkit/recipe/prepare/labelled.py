"""Stage 1 of prepare.sh, for what `asrkit label` wrote: one more training set."""

from __future__ import annotations

import logging
import os
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.data.checking.check import ImportConfig, take_inventory
from asrkit.data.checking.manifests import set_version, write_set
from asrkit.data.checking.report import SHOWN_PROBLEMS
from asrkit.data.data_dir import LABELLED_SET, DataDir, Sets
from asrkit.data.utterances import read_manifest

_log = logging.getLogger(__name__)


def _held_out_files(data: DataDir, sets: Sets) -> set[str]:
    recordings = (
        entry for name in [*sets.tuning, *sets.test] for entry in read_manifest(data.recordings_path(name))
    )
    return {os.path.realpath(source["source"]) for entry in recordings for source in entry["sources"]}


def with_labelled_set(sets: Sets, folder: Path, data: DataDir) -> Sets:
    """Return `sets` with the utterances of `folder`, less those in a file of the tuning and test sets."""
    if LABELLED_SET in sets.names:
        raise AsrkitError(f'the corpus has a set "{LABELLED_SET}" of its own. Rename it.')
    inventory = take_inventory(folder, ImportConfig(), data.conversions, None)
    for line in inventory.problems.lines(SHOWN_PROBLEMS):
        _log.info(f"  {line}")
    held_out = _held_out_files(data, sets)
    database = inventory.database
    database.create_function("is_held_out", 1, lambda path: os.path.realpath(path) in held_out)
    leaked = database.execute("DELETE FROM utterances WHERE is_held_out(path)").rowcount
    if leaked:
        _log.warning(f"left out {leaked:,} utterances of {folder}, whose files are in the tuning or test set")
    if not inventory.count():
        raise AsrkitError(
            f"{folder} has no audio besides that of the tuning and test sets. Label other recordings."
        )
    database.execute("UPDATE utterances SET set_name = ?", (LABELLED_SET,))
    paths = [data.recordings_path(LABELLED_SET), data.supervisions_path(LABELLED_SET)]

    def write() -> str:
        write_set(inventory, LABELLED_SET, *paths)
        return f"{inventory.count():,} model-labelled utterances"

    data.refresh(f"manifests/{LABELLED_SET}", set_version(inventory, LABELLED_SET), paths, write)
    return sets._replace(train=[*sets.train, LABELLED_SET])
