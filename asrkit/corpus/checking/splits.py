"""Splitting a corpus into training, tuning and test speech, without leaks and with the same result on every rerun.

An utterance stays in the split that it was first given. The table `stored` holds the splits of earlier runs.

Two utterances are the same speech if their channels have equal samples and over half of the shorter one overlaps the
other; or if one is a perturbed copy, and both have the same origin and the same words. The same speech is in one split.
"""

from __future__ import annotations

import logging
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

from asrkit.core.atomic import write_json_lines
from asrkit.core.fingerprint import fingerprint
from asrkit.core.upgrade import upgrade_split
from asrkit.corpus.checking.inventory import IS_LABELLED, Inventory, recording_entry
from asrkit.data.data_dir import DataDir
from asrkit.data.speed_copies import origin_name

SPLITS = ("train", "tuning", "test")
_HELD_OUT = ("test", "tuning")
_HELD_OUT_SHARE = 0.08
_MOST_HELD_OUT_SECONDS = 2 * 3600
"""A held-out set aims at this share of the speech, up to this length."""
_MOST_HELD_OUT_SHARE = 0.3
"""Of the speech that may be held out, where much other speech may not."""
_SET_ASIDE = "aside"
"""For a while, the split of training speech that may not be held out."""
_BY_SPEAKER = "CASE speaker WHEN '' THEN words ELSE speaker END"
_BY_SENTENCE = "words"
"""SQL for the key of an utterance's group. A group is held out whole."""
_COLUMNS = "split, name, digest, start, duration, origin, is_copy, words"
"""The columns of `stored`, and the fields of each line of the stored split. `utterances` has them too."""
_SAME_SAMPLES = """r.digest = u.digest AND r.start BETWEEN u.start - :longest AND u.start + u.duration
    AND 2 * (MIN(r.start + r.duration, u.start + u.duration) - MAX(r.start, u.start)) > MIN(r.duration, u.duration)"""
_SAME_ORIGIN = "r.origin = u.origin AND r.words = u.words AND (r.is_copy OR u.is_copy)"
_AUDIO_REPLACED = "r.name = u.name AND r.words = u.words AND r.digest NOT IN (SELECT digest FROM utterances)"
"""SQL conditions under which an utterance `u` is the speech of a row `r` of `stored` or `utterances`."""
_log = logging.getLogger(__name__)


def load_split(inventory: Inventory, data: DataDir) -> None:
    """Fill the table `stored` with all speech that has ever been in a split of `data`."""
    if not (data.split_path.exists() or data.sets_path.exists()):
        return

    def manifests() -> Iterator[tuple[str, Path, Path]]:
        sets = data.sets()
        for split, names in zip(SPLITS, (sets.train, sets.tuning, sets.test)):
            yield from ((split, data.recordings_path(name), data.supervisions_path(name)) for name in names)

    digests = (
        (recording_entry(each, inventory.conversions)["sources"][0]["source"], each.probe.digests)
        for each in inventory.recordings()
    )
    rows = upgrade_split(data.split_path, manifests(), digests, inventory.normalizer, origin_name)
    inventory.database.executemany("INSERT OR REPLACE INTO stored VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)


def store_split(inventory: Inventory, data: DataDir) -> None:
    """Write the split to `data`. Speech that has left the corpus stays in it, in case it comes back."""
    execute = inventory.database.execute
    execute(f"INSERT OR REPLACE INTO stored SELECT {_COLUMNS} FROM utterances")
    write_json_lines(data.split_path, execute("SELECT * FROM stored ORDER BY split, name, digest, start"))


def _find_matches(inventory: Inventory, table: str, wanted: str, *conditions: str) -> None:
    """Fill `matches` with each utterance `u` and row `r` of `table` that are the same speech and meet `wanted`."""
    execute = inventory.database.execute
    longest = inventory.value(f"SELECT MAX(duration) FROM {table}") or 0
    execute("DELETE FROM matches")
    for condition in (_SAME_SAMPLES, _SAME_ORIGIN, *conditions):
        pairs = f"FROM utterances AS u CROSS JOIN {table} AS r WHERE {condition} AND {wanted}"
        execute(
            f"INSERT INTO matches SELECT u.rowid, r.split, r.name, r.digest {pairs}", {"longest": longest}
        )


def _add_aliases(inventory: Inventory, condition: str) -> None:
    """Add matched utterances to `stored` under the split and name of their match, so that their copies match too."""
    inventory.database.execute(
        f"""INSERT OR IGNORE INTO stored SELECT m.split, m.name, u.digest, start, duration, origin, is_copy, words
        FROM matches AS m JOIN utterances AS u ON u.rowid = utterance WHERE {condition}"""
    )


def _share_origins(inventory: Inventory) -> None:
    """Give equal samples one origin, so that a perturbed copy also matches its original's other copies."""
    inventory.database.executescript(f"""
        CREATE TEMP VIEW speech AS SELECT {_COLUMNS} FROM utterances UNION ALL SELECT * FROM stored;
        CREATE TABLE origins AS SELECT digest, start, duration, MIN(origin) AS origin, is_copy FROM speech
            WHERE digest != '' AND origin IN (SELECT origin FROM speech WHERE is_copy) GROUP BY 1, 2, 3;
        CREATE INDEX origin_by_digest ON origins (digest, start);
    """)
    for table in ("utterances", "stored"):
        same = "FROM origins AS o WHERE (o.digest, o.start, o.duration) = (t.digest, t.start, t.duration)"
        inventory.database.execute(
            f"UPDATE OR REPLACE {table} AS t SET (origin, is_copy) = (SELECT o.origin, o.is_copy {same}) "
            f"WHERE EXISTS (SELECT 1 {same})"
        )
    # The words differ where, for example, a model labelled a file that now has a transcript.
    _find_matches(inventory, "stored", "r.words != u.words")
    _add_aliases(inventory, "origin IN (SELECT origin FROM origins)")


def _find_shared_speech(inventory: Inventory) -> str:
    """Return an SQL condition: another utterance has the same audio, but other words."""
    _find_matches(inventory, "utterances", "r.words != u.words")
    return "utterances.rowid IN (SELECT utterance FROM matches)"


def _restore_splits(inventory: Inventory) -> None:
    """Give each utterance its stored split, if it has one, even if the utterance has been renamed."""
    execute = inventory.database.execute
    renamed = "u.split IN ('train', r.split) AND r.name NOT IN (SELECT name FROM utterances)"
    _find_matches(inventory, "stored", f"(r.name = u.name OR {renamed})", _AUDIO_REPLACED)
    own = "SELECT MIN(split) FROM matches WHERE utterance = utterances.rowid AND name = utterances.name"
    only = "SELECT MIN(split) FROM matches WHERE utterance = utterances.rowid GROUP BY utterance"
    only += " HAVING MIN(split) = MAX(split)"
    stored = f"COALESCE(({own}), ({only}))"
    for place, name, split in execute(
        f"SELECT place, id, {stored} AS stored FROM utterances WHERE split IN ('tuning', 'test') AND stored != split"
    ):
        inventory.problems("earlier split", place, f"{name} has been used for {split}, and stays there.")
    execute(
        f"""UPDATE utterances SET is_stored = 1, split = {stored},
        subset = CASE split WHEN {stored} THEN subset ELSE '' END WHERE {stored} IS NOT NULL"""
    )


def _leave_out_copies(inventory: Inventory, split: str, before: Sequence[str]) -> int:
    """Drop from `split` the speech that has another stored split or is in a split of `before`. Return the count.

    An utterance whose own split is stored is only reported, since a model may have been trained on that split.
    """
    execute = inventory.database.execute
    others = ", ".join(f"'{each}'" for each in before)
    left_out = 0
    rivals = {"stored": "r.split != u.split AND NOT u.is_stored", "utterances": f"r.split IN ({others})"}
    for table, is_rival in rivals.items():
        _find_matches(inventory, table, f"u.split = '{split}' AND {is_rival}")
        query = """SELECT place, id, is_stored, m.split, MIN(m.name)
            FROM matches AS m JOIN utterances ON utterances.rowid = utterance GROUP BY utterance"""
        for place, name, is_stored, other, original in execute(query):
            kind = "speech in two splits" if is_stored else "copy of other speech"
            inventory.problems(kind, place, f"{name}, for {split}, is the speech of {original}, for {other}.")
        _add_aliases(inventory, "m.digest != u.digest AND NOT is_stored")
        matched = "rowid IN (SELECT utterance FROM matches)"
        left_out += execute(f"DELETE FROM utterances WHERE {matched} AND NOT is_stored").rowcount
    return left_out


def warn_of_stored_splits(inventory: Inventory, data: DataDir) -> None:
    """Warn if the stored split leaks held-out speech, or differs from the split that the corpus gives."""
    way_out = f"To divide the corpus anew, delete {data.split_path.parent}, and train anew."
    if count := inventory.problems.counts["speech in two splits"]:
        _log.warning(
            f"{count:,} utterances are copies of tuning or test speech, so error rates are too low. "
            f"They are kept, since the data folder was made with them. {way_out}"
        )
    if count := inventory.problems.counts["earlier split"]:
        _log.warning(f"{count:,} utterances that the corpus holds out keep an earlier split. {way_out}")


def _hold_out(inventory: Inventory, part: str, group_key: str, splits: list[str], strict: bool) -> bool:
    """Move whole groups of a part from training to `splits`. If there are too few, move none and return False.

    Groups are taken in the order of their keys' hashes. A group stays in training if it has no words, may have been
    trained on, or is a sentence that shares audio with another. With `strict`, each set must end up between half
    and three times its wanted size.
    """
    execute = inventory.database.execute
    training = "part = ? AND split = 'train'"
    total_seconds = inventory.value(f"SELECT TOTAL(duration) FROM utterances WHERE {training}", part)
    aside_seconds = inventory.value("SELECT TOTAL(duration) FROM utterances WHERE split = ?", _SET_ASIDE)
    wanted_seconds = min(
        _HELD_OUT_SHARE * (total_seconds + aside_seconds),
        _MOST_HELD_OUT_SHARE * total_seconds,
        _MOST_HELD_OUT_SECONDS,
    )
    is_shared = _find_shared_speech(inventory) if group_key == _BY_SENTENCE else "0"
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
    is_unseen = f"speaker != '' AND speaker NOT IN (SELECT speaker {stored} 'train')"
    (share,) = inventory.database.execute(f"SELECT AVG({is_unseen}) {stored} :split", values).fetchone()
    key = _BY_SPEAKER if (share or 0) > 0.5 else _BY_SENTENCE
    inventory.database.execute(
        f"""UPDATE utterances SET split = :split, subset = '' WHERE part = :part AND split = 'train'
        AND NOT is_stored AND {key} IN (SELECT {key} {stored} :split EXCEPT SELECT {key} {stored} 'train')""",
        values,
    )


def _complete_part(inventory: Inventory, part: str, splits: Sequence[str]) -> None:
    """Hold out those of `splits` that the part lacks."""
    missing = [split for split in splits if not inventory.has("part = ? AND split = ?", part, split)]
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
            f"{prefix}{cause}, so sentences are held out for {names}. Their result says nothing of new voices."
        )
    elif part:
        _log.warning(f"{prefix}there are too few different sentences to hold any out for {names}")


def _complete_parts(inventory: Inventory, splits: Sequence[str], given: Container[tuple[str, str]]) -> None:
    """Give each part the held-out `splits`. `given` has the parts and splits that the corpus itself names."""
    parts = inventory.distinct("part")
    for part in parts:
        for split in splits:
            if (part, split) not in given:
                _extend_groups(inventory, part, split)
    while True:  # leaving out copies may empty a set
        for part in parts:
            _complete_part(inventory, part, splits)
        if not _leave_out_copies(inventory, "test", []) + _leave_out_copies(inventory, "tuning", ["test"]):
            break


def _hold_out_labels(inventory: Inventory) -> None:
    """Take from the model-labelled speech the held-out splits for which there are no transcripts."""
    execute = inventory.database.execute
    missing = [split for split in _HELD_OUT if not inventory.has("split = ?", split)]
    execute("UPDATE utterances SET split = ? WHERE split = 'train'", (_SET_ASIDE,))
    for split in ("train", *missing):
        earlier = "FROM labelled WHERE utterance = utterances.rowid AND labelled.split = :split"
        execute(
            f"UPDATE utterances SET (split, is_stored) = (SELECT split, is_stored {earlier}) "
            f"WHERE EXISTS (SELECT 1 {earlier})",
            {"split": split},
        )
    _complete_parts(inventory, missing, given=())
    if missing:
        _log.info(
            f"there are no transcripts for {' and '.join(missing)}, so the teacher's labels stand in for them. "
            "Errors there are counted as disagreement with the teacher"
        )


def make_splits(inventory: Inventory, may_hold_out_labels: bool = False) -> None:
    """Hold out speakers; or if they are too few, sentences, each with all of its recordings.

    Stored splits are kept, and copies of held-out speech are dropped. Model-labelled speech is only trained on,
    unless `may_hold_out_labels` and the transcribed speech gives no tuning or no test set.
    """
    execute = inventory.database.execute
    inventory.database.create_function("shuffled", 1, fingerprint)
    execute("UPDATE utterances SET split = 'train' WHERE split = ''")
    given = set(execute("SELECT DISTINCT part, split FROM utterances"))
    _share_origins(inventory)
    _restore_splits(inventory)
    execute("CREATE TABLE labelled (utterance INTEGER PRIMARY KEY, split TEXT, is_stored INTEGER)")
    execute(f"INSERT INTO labelled SELECT rowid, split, is_stored FROM utterances WHERE {IS_LABELLED}")
    execute(f"UPDATE utterances SET split = ?, is_stored = 0 WHERE {IS_LABELLED}", (_SET_ASIDE,))
    _complete_parts(inventory, _HELD_OUT, given)
    if may_hold_out_labels:
        _hold_out_labels(inventory)
    elif not inventory.has("split != ?", _SET_ASIDE):
        _log.warning(
            "all text is model-labelled, so none is held out. Give it as --labelled, beside transcribed speech, "
            "or name its model as --teacher."
        )
    execute("UPDATE utterances SET split = 'train' WHERE split = ?", (_SET_ASIDE,))
    _leave_out_copies(inventory, "train", _HELD_OUT)
