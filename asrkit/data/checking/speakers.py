"""Finding the speakers of a corpus that does not name them."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable

from asrkit.core.errors import AsrkitError
from asrkit.data.checking.inventory import Inventory
from asrkit.data.importers.clips import split_named

_FEWEST_SPEAKERS, _FEWEST_UTTERANCES, _PARTS = 3, 3, 4
_log = logging.getLogger(__name__)


def _part(index: int) -> Callable[[str], str]:
    return lambda path: "".join(
        re.split("[-_ ]+", os.path.splitext(os.path.basename(path))[0])[:-1][index:][:1]
    )


def _folder(path: str) -> str:
    name = os.path.basename(os.path.dirname(path))
    return "" if split_named(name) else name.replace(" ", "_")


def _assign(inventory: Inventory, speaker_of: Callable[[str], str]) -> None:
    inventory.database.create_function("speaker_of", 1, speaker_of)
    inventory.database.execute("UPDATE utterances SET speaker = speaker_of(path)")


def _plausible(inventory: Inventory) -> bool:
    """There are several speakers, and nearly all utterances are by one who has several."""
    sizes = "SELECT COUNT(*) AS size FROM utterances WHERE speaker != '' GROUP BY speaker"
    query = f"SELECT COUNT(*), TOTAL(size) FROM ({sizes}) WHERE size >= {_FEWEST_UTTERANCES}"
    speakers, utterances = inventory.database.execute(query).fetchone()
    return speakers >= _FEWEST_SPEAKERS and utterances >= 0.9 * inventory.count()


def find_speakers(inventory: Inventory, pattern: str | None) -> None:
    """`pattern` is sought in each audio path. Without it, the folders and the names' parts are tried in turn."""
    if pattern:
        try:
            search = re.compile(pattern).search
        except re.error as error:
            raise AsrkitError(f'speaker_pattern "{pattern}" is no regular expression: {error}.') from None
        _assign(inventory, lambda path: "_".join(m[m.lastindex or 0].split()) if (m := search(path)) else "")
        if path := inventory.value("SELECT path FROM utterances WHERE speaker = ''"):
            raise AsrkitError(f'speaker_pattern "{pattern}" finds nothing in {path}. Correct it.')
        return
    if inventory.value("SELECT 1 FROM utterances WHERE speaker != ''"):
        return
    guesses = {"folder": _folder} | {f"name's part {index + 1}": _part(index) for index in range(_PARTS)}
    for name, guess in guesses.items():
        _assign(inventory, guess)
        if _plausible(inventory):
            first = next(inventory.utterances("speaker != ''"))
            _log.info(
                f"  the speaker is taken to be each file's {name}, such as {first.speaker} for {first.path}; "
                "--speaker-pattern says otherwise"
            )
            return
    _assign(inventory, lambda _: "")
