"""Holding out a tuning set and a test set for each corpus and language that has none."""

from __future__ import annotations

import logging

from asrkit.core.fingerprint import fingerprint
from asrkit.data.checking.inventory import Inventory
from asrkit.data.utterances import MODEL_LABELLED

SPLITS = ("train", "tuning", "test")
_HELD_OUT_SHARE = 0.08
_MOST_HELD_OUT_SECONDS = 2 * 3600
"""What each held-out set aims at."""
_BY_SPEAKER = "CASE speaker WHEN '' THEN words ELSE speaker END"
_BY_SENTENCE = "words"
"""SQL for the group that an utterance stays with."""
_log = logging.getLogger(__name__)


def _hold_out(inventory: Inventory, part: str, group_key: str, splits: list[str], strict: bool) -> bool:
    """Move whole groups of a part from training to `splits`, and return True; or if they are too few, do nothing.

    Groups are taken in the order of their names' hashes, which new data hardly changes. With `strict`, each set
    must reach half of its size, and not three times its size even with its first group.
    """
    execute = inventory.database.execute
    training = "part = ? AND split = 'train'"
    total_seconds = inventory.value(f"SELECT TOTAL(duration) FROM utterances WHERE {training}", part)
    wanted_seconds = min(_HELD_OUT_SHARE * total_seconds, _MOST_HELD_OUT_SECONDS)
    totals = f"SELECT {group_key} AS name, TOTAL(duration) FROM utterances WHERE {training} GROUP BY name"
    groups = execute(f"{totals} ORDER BY shuffled(name)", (part,))
    execute("CREATE TABLE held (name TEXT PRIMARY KEY, split TEXT)")
    taken_seconds = dict.fromkeys(splits, 0.0)
    leaves_training = False
    for group, seconds in groups:
        split = min(splits, key=taken_seconds.__getitem__)
        taken = taken_seconds[split]
        fits = taken + seconds <= 3 * wanted_seconds
        must_begin = not taken and not strict
        if taken < wanted_seconds and (fits or must_begin):
            taken_seconds[split] += seconds
            execute("INSERT INTO held VALUES (?, ?)", (group, split))
        else:
            leaves_training = True

    least_seconds = wanted_seconds / 2 if strict else 0
    is_enough = leaves_training and all(seconds > least_seconds for seconds in taken_seconds.values())
    if is_enough:
        held_split = f"(SELECT held.split FROM held WHERE held.name = {group_key})"
        execute(
            f"UPDATE utterances SET split = COALESCE({held_split}, split), subset = '' WHERE {training}",
            (part,),
        )
    execute("DROP TABLE held")
    return is_enough


def make_splits(inventory: Inventory) -> None:
    """Hold out speakers; or if they are too few, sentences, each with all of its readings.

    What a model has labelled is for training only.
    """
    execute = inventory.database.execute
    execute(
        "UPDATE utterances SET split = ? WHERE INSTR(custom, ?)",
        (MODEL_LABELLED, f'"{MODEL_LABELLED}": true'),
    )
    if not inventory.has("split != ?", MODEL_LABELLED):
        _log.warning(
            "all text is model-labelled, so none is held out. Give it as --labelled, beside transcribed speech."
        )
    else:
        _split_transcribed(inventory)
    execute("UPDATE utterances SET split = 'train' WHERE split = ?", (MODEL_LABELLED,))


def _split_transcribed(inventory: Inventory) -> None:
    inventory.database.create_function("shuffled", 1, fingerprint)
    inventory.database.execute("UPDATE utterances SET split = 'train' WHERE split = ''")
    if not inventory.has("split = 'train'"):
        _log.warning("the corpus has no training set, so its other sets are divided anew")
        inventory.database.execute(
            "UPDATE utterances SET split = 'train' WHERE split != ?", (MODEL_LABELLED,)
        )
    for part in inventory.distinct("part"):
        if inventory.has("part = ? AND split = 'train'", part):
            _complete_part(inventory, part)


def _complete_part(inventory: Inventory, part: str) -> None:
    missing = [
        split for split in ("test", "tuning") if not inventory.has("part = ? AND split = ?", part, split)
    ]
    if not missing:
        return

    names = " and ".join(missing)
    prefix = f"{part}: " if part else ""
    has_speakers = inventory.has("part = ? AND speaker != ''", part)
    if has_speakers and _hold_out(inventory, part, _BY_SPEAKER, missing, strict=True):
        _log.info(f"{prefix}held out speakers for {names}")
    elif _hold_out(inventory, part, _BY_SENTENCE, missing, strict=False):
        cause = "the speakers are too few" if has_speakers else "no speakers are known"
        _log.warning(
            f"{prefix}{cause}, so sentences are held out for {names}. Their error rate says nothing of new voices."
        )
    elif part:
        _log.warning(f"{prefix}there are too few different sentences to hold any out for {names}")
