"""Naming the sets. Each corpus, and each language in it, has its own training, tuning and test sets."""

from __future__ import annotations

import itertools
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.corpus.checking.inventory import Inventory
from asrkit.corpus.importers.clips import split_named
from asrkit.corpus.importers.context import is_language_name

_GENERIC_WORDS = ("manifest", "metadata", "cuts", "supervisions", "validated", "tarred", "audio", "data")
_LONGEST_NAME = 48
"""The limit in bytes for the corpus, the language and the subset in a set's name."""
_MOST_SUBSETS = 16
"""More test files than this are probably one for each recording or shard, so they form one set."""
_UNKNOWN_LANGUAGE = "und"
_log = logging.getLogger(__name__)


def _words(name: str) -> list[str]:
    return [word for word in re.split(r"[\s!-/:-@\[-`{-~]+", name.lower()) if word and word.isprintable()]


def _join(words: Sequence[str]) -> str:
    return "-".join(words).encode()[-_LONGEST_NAME:].decode(errors="ignore").strip("-")


def _unique(name: str, taken: Sequence[str]) -> str:
    candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(each for each in candidates if each not in taken)


def _naming_path(path: Path) -> Path:
    """Return the path that a corpus is named after. A file such as train.csv takes the name of its folder."""
    path = Path(os.path.abspath(path))
    if path.is_file():
        path = path.with_name(Path(path.name.removesuffix(".gz")).stem)
    is_generic = all(
        word in _GENERIC_WORDS or (word.isalpha() and split_named(word)) for word in _words(path.name)
    )
    return path.parent if is_generic else path


def corpus_names(paths: Sequence[Path]) -> list[str]:
    """Return the name of each path's corpus, or "" if all are one corpus.

    >>> corpus_names([Path("/cv/de"), Path("/mls/de"), Path("/My Calls/train"), Path("/My Calls/test")])
    ['cv-de', 'mls-de', 'my-calls', 'my-calls']
    """
    for first, second in itertools.combinations(paths, 2):
        if first.resolve() == second.resolve():
            raise AsrkitError(f"{second} is given twice. To train on it more often, use --set-weights.")
    owners = [_naming_path(path) for path in paths]
    names: dict[Path, str] = {}
    for owner in dict.fromkeys(owners):
        is_shared = any(other != owner and _words(other.name) == _words(owner.name) for other in owners)
        name = _join(_words(f"{owner.parent.name} {owner.name}" if is_shared else owner.name))
        names[owner] = _unique(name or "corpus", list(names.values()))
    return [names[owner] if len(names) > 1 else "" for owner in owners]


def _languages_from_folders(inventory: Inventory, corpus: str) -> None:
    """If most of a corpus's top folders are named after languages, give each utterance its folder's language."""
    execute = inventory.database.execute
    bounds = execute("SELECT MIN(path), MAX(path) FROM utterances WHERE corpus = ?", (corpus,)).fetchone()
    common = len(os.path.commonprefix(bounds).rpartition("/")[0])  # noqa: RUF071

    def top_folder(path: str) -> str:
        folders = (name for name in path[common:].split("/")[:-1] if name and not split_named(name))
        return next(folders, "")

    inventory.database.create_function("top_folder", 1, top_folder)
    folders = execute(
        "SELECT DISTINCT top_folder(path) FROM utterances WHERE corpus = ?", (corpus,)
    ).fetchall()
    if 2 * sum(is_language_name(name) for (name,) in folders) > len(folders):
        execute("UPDATE utterances SET language = top_folder(path) WHERE corpus = ?", (corpus,))


def find_parts(inventory: Inventory) -> None:
    """Give each utterance its `part`: its corpus, and its language where the corpus has several."""
    execute = inventory.database.execute
    taken: list[str] = []
    for corpus in inventory.distinct("corpus"):
        if inventory.distinct("language", "corpus = ?", corpus) == [""]:
            _languages_from_folders(inventory, corpus)
        stated = inventory.distinct("language", "corpus = ?", corpus)
        languages = {each: _join(_words(each.removeprefix("mls_"))) for each in stated}
        is_multilingual = len(set(languages.values()) - {""}) > 1
        parts: dict[str, str] = {}
        for written, language in languages.items():
            language = (language or _UNKNOWN_LANGUAGE) if is_multilingual else ""
            if language not in parts:
                parts[language] = _unique("-".join(filter(None, (corpus, language))), taken)
                taken.append(parts[language])
            query = "UPDATE utterances SET part = ? WHERE corpus = ? AND language = ?"
            execute(query, (parts[language], corpus, written))


def has_several_sets(inventory: Inventory) -> bool:
    """Return whether some split would be more than one set."""
    held_out = (inventory.distinct("subset", "split = ?", split) for split in ("tuning", "test"))
    return len(inventory.distinct("part")) > 1 or any(len(subsets) > 1 for subsets in held_out)


def _distinguishing_words(subsets: Sequence[str]) -> dict[str, list[str]]:
    """Return each name's words, without those that all the names share.

    >>> _distinguishing_words(["cuts_test-clean", "cuts_test-other"])
    {'cuts_test-clean': ['clean'], 'cuts_test-other': ['other']}
    """
    common = set.intersection(*(set(_words(subset)) for subset in subsets))
    return {subset: [word for word in _words(subset) if word not in common] for subset in subsets}


def name_sets(inventory: Inventory) -> None:
    """Give each utterance its `set_name`: the split, the part, and which of several tuning or test sets it is in."""
    taken: list[str] = []
    for part in inventory.distinct("part"):
        for split in inventory.distinct("split", "part = ?", part):
            subsets = _distinguishing_words(
                inventory.distinct("subset", "part = ? AND split = ?", part, split)
            )
            stay_apart = split != "train" and len(subsets) <= _MOST_SUBSETS
            if split != "train" and not stay_apart:
                _log.warning(
                    f"{len(subsets):,} files or folders are named for {split}, and are read as one set"
                )
            names: dict[str, str] = {}
            for subset, words in subsets.items():
                own = _join([word for word in words if word != split]) if stay_apart else ""
                if own not in names:
                    # --from test-clean gives test-clean, and not test-test-clean.
                    name = "-".join(filter(None, (split, part.removeprefix(f"{split}-"), own)))
                    names[own] = _unique(name, taken)
                    taken.append(names[own])
                query = "UPDATE utterances SET set_name = ? WHERE part = ? AND split = ? AND subset = ?"
                inventory.database.execute(query, (names[own], part, split, subset))
    inventory.database.execute("CREATE INDEX by_set ON utterances (set_name)")
