"""Stage 1 of prepare.sh, for what `asrkit label` wrote: one more training set."""

from __future__ import annotations

import logging
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.corpus.checking.check import ImportConfig, take_inventory
from asrkit.corpus.checking.inventory import Inventory
from asrkit.corpus.checking.manifests import set_version, write_set
from asrkit.corpus.checking.recordings import probe_all
from asrkit.corpus.checking.report import SHOWN_PROBLEMS
from asrkit.corpus.checking.roles import load_roles, store_roles
from asrkit.corpus.importers.clips import Audio
from asrkit.data.data_dir import LABELLED_SET, DataDir, Sets
from asrkit.data.speed_copies import origin_name
from asrkit.data.utterances import read_manifest

_log = logging.getLogger(__name__)


def _held_out_speech(inventory: Inventory, data: DataDir, sets: Sets) -> tuple[set[str], set[str]]:
    """Return the digests of the audio for tuning and the test, and the origins of its utterances."""
    if data.split_path.exists():
        rows = inventory.database.execute("SELECT sound, origin FROM roles WHERE split != 'train'").fetchall()
        return {sound for sound, _ in rows}, {origin for _, origin in rows}
    names = [*sets.tuning, *sets.test]
    recordings = [entry for name in names for entry in read_manifest(data.recordings_path(name))]
    files = (Audio(entry["sources"][0]["source"]) for entry in recordings)
    probes = probe_all(files, data.conversions, allow_commands=False, name="held-out-probes")
    return {sound for _, probe in probes for sound in probe.sounds}, {entry["id"] for entry in recordings}


def with_labelled_set(sets: Sets, folder: Path, data: DataDir) -> Sets:
    """Return `sets` with the utterances of `folder`, less those in a recording of the tuning and test sets."""
    if LABELLED_SET in sets.names:
        raise AsrkitError(f'the corpus has a set "{LABELLED_SET}" of its own. Rename it.')
    inventory = take_inventory(folder, ImportConfig(), data.conversions, None, "labelled-probes")
    for line in inventory.problems.lines(SHOWN_PROBLEMS):
        _log.info(f"  {line}")
    if data.split_path.exists():
        load_roles(inventory, data)
    sounds, origins = _held_out_speech(inventory, data, sets)
    database = inventory.database
    leaked = 0
    for number in inventory.distinct("recording"):
        recording = inventory.recording(number)
        name = Path(recording.audio.path).stem
        is_copy = origin_name(name) != name and origin_name(name) in origins
        if is_copy or not sounds.isdisjoint(recording.probe.sounds):
            leaked += database.execute("DELETE FROM utterances WHERE recording = ?", (number,)).rowcount
    if leaked:
        _log.warning(f"left out {leaked:,} utterances of {folder}, whose audio is in the tuning or test set")
    if not inventory.count():
        raise AsrkitError(
            f"{folder} has no audio besides that of the tuning and test sets. Label other recordings."
        )
    database.execute("UPDATE utterances SET split = 'train', set_name = ?", (LABELLED_SET,))
    if data.split_path.exists():
        store_roles(inventory, data)  # if it is transcribed later, it is not held out
    paths = [data.recordings_path(LABELLED_SET), data.supervisions_path(LABELLED_SET)]

    def write() -> str:
        write_set(inventory, LABELLED_SET, *paths)
        return f"{inventory.count():,} model-labelled utterances"

    data.refresh(f"manifests/{LABELLED_SET}", set_version(inventory, LABELLED_SET), paths, write)
    return sets._replace(train=[*sets.train, LABELLED_SET])
