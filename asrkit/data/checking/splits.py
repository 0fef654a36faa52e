"""Holding out a tuning set and a test set where the corpus has none."""

from __future__ import annotations

import logging

from asrkit.core.fingerprint import fingerprint
from asrkit.data.checking.inventory import Inventory

SETS = ("train", "tuning", "test")
_SHARE, _MOST_SECONDS = 0.08, 2 * 3600
"""What each held-out set aims at."""
_GROUPINGS = {"speaker": "CASE speaker WHEN '' THEN words ELSE speaker END", "sentence": "words"}
_log = logging.getLogger(__name__)


def _hold_out(inventory: Inventory, key: str, names: list[str], strict: bool) -> bool:
    """Take whole groups, in the order of their names' hashes, which new data hardly changes.

    With `strict`, a group that would make a set three times its size is passed over.
    """
    execute, training = inventory.database.execute, "FROM utterances WHERE split = 'train'"
    wanted = min(_SHARE * inventory.value(f"SELECT TOTAL(duration) {training}"), _MOST_SECONDS)
    groups = execute(
        f"SELECT {key} AS name, TOTAL(duration) {training} GROUP BY name ORDER BY shuffled(name)"
    )
    execute("CREATE TABLE held (name TEXT PRIMARY KEY, split TEXT)")
    taken = dict.fromkeys(names, 0.0)
    for group, seconds in groups:
        name = next((name for name in names if not taken[name]), min(names, key=taken.__getitem__))
        if taken[name] < wanted and (taken[name] + seconds <= 3 * wanted or not (strict or taken[name])):
            taken[name] += seconds
            execute("INSERT INTO held VALUES (?, ?)", (group, name))
    if enough := all(seconds > (wanted / 2 if strict else 0) for seconds in taken.values()):
        chosen = f"(SELECT held.split FROM held WHERE held.name = {key})"
        execute(f"UPDATE utterances SET split = COALESCE({chosen}, split) WHERE split = 'train'")
    execute("DROP TABLE held")
    return enough


def make_splits(inventory: Inventory) -> None:
    """Hold out speakers; or if they are too few, sentences, each with all of its readings."""
    inventory.database.create_function("shuffled", 1, fingerprint)
    has_training = inventory.value("SELECT 1 FROM utterances WHERE split IN ('', 'train')")
    inventory.database.execute(
        "UPDATE utterances SET split = 'train' WHERE split = '' OR ?", (not has_training,)
    )
    missing = [
        name for name in SETS[:0:-1] if not inventory.value("SELECT 1 FROM utterances WHERE split = ?", name)
    ]
    if not missing:
        return
    known = inventory.value("SELECT 1 FROM utterances WHERE speaker != ''")
    if known and _hold_out(inventory, _GROUPINGS["speaker"], missing, strict=True):
        _log.info(f"  held out speakers for {' and '.join(missing)}")
    elif _hold_out(inventory, _GROUPINGS["sentence"], missing, strict=False):
        _log.warning(
            f"{'the speakers are too few' if known else 'no speakers are known'}, so sentences are held out for "
            f"{' and '.join(missing)}. Their error rate says nothing of new voices."
        )
