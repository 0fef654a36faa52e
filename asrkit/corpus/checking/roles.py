"""Giving each piece of speech one role, training, tuning or test, and keeping that role over reruns.

Two utterances are the same speech if the samples of their channels are equal and over half of the shorter one
overlaps the other; or if one is a perturbed copy, and both have the same origin and the same words.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from asrkit.core.atomic import write_json_lines
from asrkit.core.scratch import DiskMap
from asrkit.corpus.checking.inventory import Inventory
from asrkit.corpus.checking.manifests import recording_entry
from asrkit.data.data_dir import DataDir
from asrkit.data.speed_copies import origin_name
from asrkit.data.utterances import read_manifest

_COLUMNS = "split, name, sound, start, duration, origin, is_copy, words"
"""Of the table `roles`, and of each line of the stored split. `utterances` has them too."""
_SAME_SAMPLES = """r.sound = u.sound AND r.start BETWEEN u.start - :longest AND u.start + u.duration
    AND 2 * (MIN(r.start + r.duration, u.start + u.duration) - MAX(r.start, u.start)) > MIN(r.duration, u.duration)"""
_SAME_ORIGIN = "r.origin = u.origin AND r.words = u.words AND (r.is_copy OR u.is_copy)"
_AUDIO_REPLACED = "r.name = u.name AND r.words = u.words AND r.sound NOT IN (SELECT sound FROM utterances)"
"""Conditions on a role `r` and an utterance `u`."""
_log = logging.getLogger(__name__)


def _roles_in_manifests(inventory: Inventory, data: DataDir) -> Iterator[Sequence[Any]]:
    """Yield the roles of a folder that has no stored split. Audio that `inventory` lacks gets no digest."""
    sounds_of_file = DiskMap()
    for recording in inventory.recordings():
        source = recording_entry(recording, inventory.conversions)["sources"][0]["source"]
        sounds_of_file.add(source, recording.probe.sounds)
    sets = data.sets()
    for split, names in (("train", sets.train), ("tuning", sets.tuning), ("test", sets.test)):
        for name in names:
            if not (data.recordings_path(name).exists() and data.supervisions_path(name).exists()):
                continue
            sounds_of_recording = DiskMap()
            for entry in read_manifest(data.recordings_path(name)):
                sounds_of_recording.add(entry["id"], sounds_of_file.get(entry["sources"][0]["source"]))
            for entry in read_manifest(data.supervisions_path(name)):
                sounds = dict(enumerate(sounds_of_recording.get(entry["recording_id"]) or ()))
                words = " ".join(inventory.normalizer(entry.get("text") or ""))
                key, origin = entry["id"], origin_name(entry["id"])
                sound = sounds.get(entry["channel"], "")
                yield split, key, sound, entry["start"], entry["duration"], origin, origin != key, words


def load_roles(inventory: Inventory, data: DataDir) -> None:
    """Fill the table `roles` with all speech that has ever had a role in `data`."""
    rows: Iterator[Any]
    if data.split_path.exists():
        rows = read_manifest(data.split_path)
    elif data.sets_path.exists():
        rows = _roles_in_manifests(inventory, data)
    else:
        return
    inventory.database.executemany("INSERT OR REPLACE INTO roles VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)


def store_roles(inventory: Inventory, data: DataDir) -> None:
    """Store the loaded roles and the utterances' own. Speech that has left the corpus keeps its role too."""
    execute = inventory.database.execute
    execute(f"INSERT OR REPLACE INTO roles SELECT {_COLUMNS} FROM utterances")
    write_json_lines(data.split_path, execute("SELECT * FROM roles ORDER BY split, name, sound, start"))


def _find_matches(inventory: Inventory, table: str, wanted: str, *conditions: str) -> None:
    """Fill the table `matches` with the `wanted` pairs of an utterance and a row of `table` with its speech."""
    execute = inventory.database.execute
    longest = inventory.value(f"SELECT MAX(duration) FROM {table}") or 0
    execute("DELETE FROM matches")
    for condition in (_SAME_SAMPLES, _SAME_ORIGIN, *conditions):
        pairs = f"FROM utterances AS u CROSS JOIN {table} AS r WHERE {condition} AND {wanted}"
        execute(f"INSERT INTO matches SELECT u.rowid, r.split, r.name, r.sound {pairs}", {"longest": longest})


def _add_aliases(inventory: Inventory, condition: str) -> None:
    """Add matched utterances to `roles` under the role and name of their match, so that their copies match too."""
    inventory.database.execute(
        f"""INSERT OR IGNORE INTO roles SELECT m.split, m.name, u.sound, start, duration, origin, is_copy, words
        FROM matches AS m JOIN utterances AS u ON u.rowid = utterance WHERE {condition}"""
    )


def share_origins(inventory: Inventory) -> None:
    """Give equal samples one origin, so that a perturbed copy also matches its original's other copies."""
    inventory.database.executescript(f"""
        CREATE TEMP VIEW speech AS SELECT {_COLUMNS} FROM utterances UNION ALL SELECT * FROM roles;
        CREATE TABLE origins AS SELECT sound, start, duration, MIN(origin) AS origin, is_copy FROM speech
            WHERE sound != '' AND origin IN (SELECT origin FROM speech WHERE is_copy) GROUP BY 1, 2, 3;
        CREATE INDEX origin_by_sound ON origins (sound, start);
    """)
    for table in ("utterances", "roles"):
        same = "FROM origins AS o WHERE (o.sound, o.start, o.duration) = (t.sound, t.start, t.duration)"
        inventory.database.execute(
            f"UPDATE OR REPLACE {table} AS t SET (origin, is_copy) = (SELECT o.origin, o.is_copy {same}) "
            f"WHERE EXISTS (SELECT 1 {same})"
        )
    _find_matches(
        inventory, "roles", "r.words != u.words"
    )  # such as the labels of a file that now has a text
    _add_aliases(inventory, "origin IN (SELECT origin FROM origins)")


def find_shared_speech(inventory: Inventory) -> str:
    """Return SQL for whether an utterance's speech is also that of an utterance with other words."""
    _find_matches(inventory, "utterances", "r.words != u.words")
    return "utterances.rowid IN (SELECT utterance FROM matches)"


def restore_roles(inventory: Inventory) -> None:
    """Give each utterance its stored role, if it has one: under its own name, or under a name that is gone."""
    execute = inventory.database.execute
    renamed = "u.split IN ('train', r.split) AND r.name NOT IN (SELECT name FROM utterances)"
    _find_matches(inventory, "roles", f"(r.name = u.name OR {renamed})", _AUDIO_REPLACED)
    own = "SELECT MIN(split) FROM matches WHERE utterance = utterances.rowid AND name = utterances.name"
    only = "SELECT MIN(split) FROM matches WHERE utterance = utterances.rowid GROUP BY utterance"
    only += " HAVING MIN(split) = MAX(split)"
    stored = f"COALESCE(({own}), ({only}))"
    for place, name, split in execute(
        f"SELECT place, id, {stored} AS stored FROM utterances WHERE split IN ('tuning', 'test') AND stored != split"
    ):
        inventory.problems("earlier role", place, f"{name} has been used for {split}, and stays there.")
    execute(
        f"""UPDATE utterances SET is_stored = 1, split = {stored},
        subset = CASE split WHEN {stored} THEN subset ELSE '' END WHERE {stored} IS NOT NULL"""
    )


def leave_out_copies(inventory: Inventory, split: str, before: Sequence[str]) -> int:
    """Leave out of `split` the speech that has another stored role or is in a split `before` it. Return how much.

    An utterance whose own role is stored stays: only an earlier release can have given it a second one.
    """
    execute = inventory.database.execute
    others = ", ".join(f"'{each}'" for each in before)
    left_out = 0
    rivals = {"roles": "r.split != u.split AND NOT u.is_stored", "utterances": f"r.split IN ({others})"}
    for table, is_rival in rivals.items():
        _find_matches(inventory, table, f"u.split = '{split}' AND {is_rival}")
        query = """SELECT place, id, is_stored, m.split, MIN(m.name)
            FROM matches AS m JOIN utterances ON utterances.rowid = utterance GROUP BY utterance"""
        for place, name, is_stored, role, original in execute(query):
            kind = "speech in two roles" if is_stored else "copy of other speech"
            inventory.problems(kind, place, f"{name}, for {split}, is the speech of {original}, for {role}.")
        _add_aliases(inventory, "m.sound != u.sound AND NOT is_stored")
        matched = "rowid IN (SELECT utterance FROM matches)"
        left_out += execute(f"DELETE FROM utterances WHERE {matched} AND NOT is_stored").rowcount
    return left_out


def warn_of_roles(inventory: Inventory, data: DataDir) -> None:
    """Say where the stored split differs from what the corpus says, or from an honest one."""
    way_out = f"To divide the corpus anew, delete {data.split_path.parent}, and train anew."
    if count := inventory.problems.counts["speech in two roles"]:
        _log.warning(
            f"{count:,} utterances are copies of tuning or test speech, so error rates are too low. "
            f"They stay, since the folder was made with them. {way_out}"
        )
    if count := inventory.problems.counts["earlier role"]:
        _log.warning(f"{count:,} utterances that the corpus holds out keep an earlier role. {way_out}")
