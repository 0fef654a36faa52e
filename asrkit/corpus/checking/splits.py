"""Holding out a tuning set and a test set for each corpus and language that has none."""

from __future__ import annotations

import logging

from asrkit.core.fingerprint import fingerprint
from asrkit.corpus.checking.inventory import Inventory
from asrkit.corpus.checking.roles import find_shared_speech, leave_out_copies, restore_roles, share_origins
from asrkit.data.utterances import MODEL_LABELLED

SPLITS = ("train", "tuning", "test")
_HELD_OUT = ("test", "tuning")
_HELD_OUT_SHARE = 0.08
_MOST_HELD_OUT_SECONDS = 2 * 3600
"""What each held-out set aims at."""
_BY_SPEAKER = "CASE speaker WHEN '' THEN words ELSE speaker END"
_BY_SENTENCE = "words"
"""SQL for the group that an utterance stays with."""
_log = logging.getLogger(__name__)


def _hold_out(inventory: Inventory, part: str, group_key: str, splits: list[str], strict: bool) -> bool:
    """Move whole groups of a part from training to `splits`, and return True; or if they are too few, do nothing.

    Groups are taken in the order of their names' hashes. Those that have no words or may have been trained on stay,
    as does a sentence whose audio another shares. With `strict`, each set must reach half of its size, and not
    three times its size even with its first group.
    """
    execute = inventory.database.execute
    training = "part = ? AND split = 'train'"
    total_seconds = inventory.value(f"SELECT TOTAL(duration) FROM utterances WHERE {training}", part)
    wanted_seconds = min(_HELD_OUT_SHARE * total_seconds, _MOST_HELD_OUT_SECONDS)
    is_shared = find_shared_speech(inventory) if group_key == _BY_SENTENCE else "0"
    columns = f"{group_key} AS key, TOTAL(duration), MAX(is_stored OR {is_shared}) OR MAX(words) = ''"
    groups = execute(
        f"SELECT {columns} FROM utterances WHERE {training} GROUP BY key ORDER BY shuffled(key)", (part,)
    )
    execute("CREATE TABLE held (key TEXT PRIMARY KEY, split TEXT)")
    taken_seconds = dict.fromkeys(splits, 0.0)
    leaves_training = False
    for group, seconds, stays in groups:
        split = min(splits, key=taken_seconds.__getitem__)
        taken = taken_seconds[split]
        fits = taken + seconds <= 3 * wanted_seconds
        must_begin = not taken and not strict
        if not stays and taken < wanted_seconds and (fits or must_begin):
            taken_seconds[split] += seconds
            execute("INSERT INTO held VALUES (?, ?)", (group, split))
        else:
            leaves_training = True

    least_seconds = wanted_seconds / 2 if strict else 0
    is_enough = leaves_training and all(seconds > least_seconds for seconds in taken_seconds.values())
    if is_enough:
        held_split = f"(SELECT held.split FROM held WHERE held.key = {group_key})"
        execute(
            f"UPDATE utterances SET split = COALESCE({held_split}, split), subset = '' WHERE {training}",
            (part,),
        )
    execute("DROP TABLE held")
    return is_enough


def _extend_groups(inventory: Inventory, part: str, split: str) -> None:
    """Move new utterances to `split` if their speaker, or else their sentence, was held out for it."""
    stored = "FROM utterances WHERE part = :part AND is_stored AND split ="
    values = {"part": part, "split": split}
    is_unheard = f"speaker != '' AND speaker NOT IN (SELECT speaker {stored} 'train')"
    (share,) = inventory.database.execute(f"SELECT AVG({is_unheard}) {stored} :split", values).fetchone()
    key = _BY_SPEAKER if (share or 0) > 0.5 else _BY_SENTENCE
    inventory.database.execute(
        f"""UPDATE utterances SET split = :split, subset = '' WHERE part = :part AND split = 'train'
        AND NOT is_stored AND {key} IN (SELECT {key} {stored} :split EXCEPT SELECT {key} {stored} 'train')""",
        values,
    )


def _complete_part(inventory: Inventory, part: str) -> None:
    missing = [split for split in _HELD_OUT if not inventory.has("part = ? AND split = ?", part, split)]
    if not missing or not inventory.has("part = ? AND split = 'train'", part):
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


def make_splits(inventory: Inventory) -> None:
    """Hold out speakers; or if they are too few, sentences, each with all of its readings.

    Speech keeps a role that is stored, and has only one. What a model has labelled is for training only.
    """
    execute = inventory.database.execute
    inventory.database.create_function("shuffled", 1, fingerprint)
    execute("UPDATE utterances SET split = 'train' WHERE split = ''")
    parts = inventory.distinct("part")
    given = set(execute("SELECT DISTINCT part, split FROM utterances"))
    share_origins(inventory)
    restore_roles(inventory)
    is_labelled = f"""INSTR(custom, '"{MODEL_LABELLED}": true')"""
    execute(f"UPDATE utterances SET split = ?, is_stored = 0 WHERE {is_labelled}", (MODEL_LABELLED,))
    if not inventory.has("split != ?", MODEL_LABELLED):
        _log.warning(
            "all text is model-labelled, so none is held out. Give it as --labelled, beside transcribed speech."
        )

    for part in parts:
        for split in _HELD_OUT:
            if (part, split) not in given:
                _extend_groups(inventory, part, split)
    while True:  # leaving out copies may empty a set
        for part in parts:
            _complete_part(inventory, part)
        if not leave_out_copies(inventory, "test", []) + leave_out_copies(inventory, "tuning", ["test"]):
            break
    execute("UPDATE utterances SET split = 'train' WHERE split = ?", (MODEL_LABELLED,))
    leave_out_copies(inventory, "train", _HELD_OUT)
