"""Finding the speakers of a corpus that does not name them."""

from __future__ import annotations

import functools
import logging
import os
import re
from collections.abc import Callable

from asrkit.core.errors import AsrkitError
from asrkit.corpus.checking.inventory import IS_LABELLED, Inventory
from asrkit.corpus.importers.clips import COPY_ENDING, split_named
from asrkit.data.speed_copies import origin_name

_FEWEST_SPEAKERS = 3
_FEWEST_UTTERANCES = 3
_NAME_PARTS = 4
"""How many parts of a file's name are tried as the speaker."""
_SHARD_ENDINGS = (".tar", ".ark", ".parquet", ".pq", ".arrow", ".feather", COPY_ENDING)
_log = logging.getLogger(__name__)


def _name_part(index: int, path: str) -> str:
    """Return one part of a file's name, from 0. The last part numbers the utterance, so it is never returned.

    >>> _name_part(1, "wav/an251-fash-b.wav"), _name_part(2, "wav/an251-fash-b.wav")
    ('fash', '')
    """
    stem = os.path.splitext(os.path.basename(path))[0]
    parts = re.split("[-_ ]+", stem)[:-1]
    return parts[index] if index < len(parts) else ""


def _folder_name(path: str) -> str:
    name = os.path.basename(os.path.dirname(path))
    return "" if split_named(name) or name.lower().endswith(_SHARD_ENDINGS) else name.replace(" ", "_")


def _assign(inventory: Inventory, corpus: str, speaker_of_path: Callable[[str], str]) -> None:
    inventory.database.create_function("speaker_of", 1, speaker_of_path)
    inventory.database.execute("UPDATE utterances SET speaker = speaker_of(path) WHERE corpus = ?", (corpus,))


def _is_plausible(inventory: Inventory, corpus: str) -> bool:
    """Return whether there are several speakers, and nearly all utterances belong to a frequent speaker."""
    sizes = "SELECT COUNT(*) AS size FROM utterances WHERE corpus = ? AND speaker != '' GROUP BY speaker"
    query = f"SELECT COUNT(*), TOTAL(size) FROM ({sizes}) WHERE size >= {_FEWEST_UTTERANCES}"
    speakers, utterances = inventory.database.execute(query, (corpus,)).fetchone()
    total = inventory.value("SELECT COUNT(*) FROM utterances WHERE corpus = ?", corpus)
    return speakers >= _FEWEST_SPEAKERS and utterances >= 0.9 * total


def _assign_by_pattern(inventory: Inventory, pattern: str) -> None:
    """Of several corpora, one in which the pattern matches no path keeps its own speakers."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise AsrkitError(f'speaker_pattern "{pattern}" is not a regular expression: {error}.') from None

    def speaker_of(path: str) -> str:
        match = compiled.search(path)
        return "_".join(match[match.lastindex or 0].split()) if match else ""

    inventory.database.create_function("found_speaker", 1, speaker_of)
    for corpus in inventory.distinct("corpus", "found_speaker(path) != ''") or inventory.distinct("corpus"):
        _assign(inventory, corpus, speaker_of)
        unmatched = inventory.value("SELECT path FROM utterances WHERE corpus = ? AND speaker = ''", corpus)
        if unmatched:
            raise AsrkitError(f'speaker_pattern "{pattern}" finds nothing in {unmatched}. Correct it.')


def _assign_by_guess(inventory: Inventory, corpus: str) -> None:
    guesses: dict[str, Callable[[str], str]] = {"folder": _folder_name}
    for index in range(_NAME_PARTS):
        guesses[f"name's part {index + 1}"] = functools.partial(_name_part, index)
    if inventory.has(f"corpus = ? AND {IS_LABELLED}", corpus):  # a model may have cut long recordings
        guesses["name"] = lambda path: os.path.splitext(os.path.basename(path))[0].replace(" ", "_")
    for description, guess in guesses.items():
        _assign(inventory, corpus, guess)
        if _is_plausible(inventory, corpus):
            example = next(inventory.utterances("corpus = ? AND speaker != ''", corpus))
            line = (
                f"the speaker is taken to be each file's {description}, such as {example.speaker} for "
                f"{example.path}; --speaker-pattern changes that"
            )
            inventory.import_summary.append(line)
            _log.info(line)
            return
    _assign(inventory, corpus, lambda path: "")


def find_speakers(inventory: Inventory, pattern: str | None) -> None:
    """Search for `pattern` in each audio path. Without it, try the folder, then each part of the file's name.

    A perturbed copy has the speaker of its original.
    """
    if pattern:
        _assign_by_pattern(inventory, pattern)
    for corpus in inventory.distinct("corpus"):
        if not inventory.has("corpus = ? AND speaker != ''", corpus):
            _assign_by_guess(inventory, corpus)
    inventory.database.create_function("origin_name", 1, origin_name)
    of_original = """SELECT MIN(speaker) FROM utterances AS o
        WHERE (o.origin, o.words, o.is_copy) = (utterances.origin, utterances.words, 0)
        GROUP BY o.origin HAVING COUNT(DISTINCT speaker) = 1"""
    inventory.database.execute(
        f"UPDATE utterances SET speaker = COALESCE(({of_original}), origin_name(speaker)) WHERE is_copy"
    )


def prefix_speakers(inventory: Inventory) -> None:
    """Prefix each speaker with the corpus. Call it after splitting, so that adding a corpus changes no split."""
    query = "UPDATE utterances SET speaker = corpus || '/' || speaker WHERE corpus != '' AND speaker != ''"
    inventory.database.execute(query)
