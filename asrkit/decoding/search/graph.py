"""The decoding graph, and its file."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.lexicon.subwords import join_pieces
from asrkit.lang.symbols import WORD_START

FORMAT_VERSION = 1


def _packed(symbols: Sequence[str]) -> np.ndarray:
    return np.frombuffer("\n".join(symbols).encode(), np.uint8)


def _unpacked(packed: np.ndarray) -> list[str]:
    return packed.tobytes().decode().split("\n")


def word_starts(tokens: Sequence[str]) -> np.ndarray:
    """Return whether each token begins a word, [tokens]. Where none has the mark, as in Chinese, each does."""
    starts = np.array([token.startswith(WORD_START) for token in tokens])
    return starts if starts.any() else np.arange(len(tokens)) > 0


def piece_labels(tokens: Sequence[str], first_piece: int) -> np.ndarray:
    """Return each token's label as a piece, [tokens]: from `first_piece` on, those that begin a word first."""
    order = 1 + np.argsort(~word_starts(tokens)[1:], kind="stable")
    labels = np.zeros(len(tokens), np.int32)
    labels[order] = first_piece + np.arange(len(order))
    return labels


class Group(NamedTuple):
    """One word among a path's labels."""

    text: str
    labels: slice
    pieces: tuple[str, ...]
    """Empty if one label stands for the whole word."""


@dataclass(frozen=True, eq=False)
class DecodingGraph:
    """A transducer from tokens to words, with the names of both. Each state's epsilon arcs come first.

    Input label 0 is epsilon, and label i > 0 stands for `tokens[i]`. `tokens[0]` is blank.
    """

    arcs: Fst
    tokens: Sequence[str]
    words: Sequence[str]
    first_piece: int = 0
    """Unless it is 0, the words from here on are the tokens, as pieces; first those that begin a word."""

    def __post_init__(self) -> None:
        arcs = self.arcs
        if (
            not arcs.is_sound()
            or arcs.input.max() >= len(self.tokens)
            or arcs.output.max() >= len(self.words)
        ):
            raise ValueError("arcs do not fit together, or have labels outside tokens and words")

    @cached_property
    def first_suffix(self) -> int:
        """Labels from here on continue the word before them."""
        if not self.first_piece:
            return len(self.words)
        return self.first_piece + int(word_starts(self.tokens).sum())

    def group(self, labels: Sequence[int] | np.ndarray) -> list[Group]:
        """Return the words that a path's labels spell."""
        starts = [i for i, label in enumerate(labels) if i == 0 or label < self.first_suffix]
        groups = []
        for first, last in zip(starts, [*starts[1:], len(labels)]):
            names = tuple(self.words[label] for label in labels[first:last])
            in_pieces = 0 < self.first_piece <= labels[first]
            text = "".join(join_pieces(names)) if in_pieces else names[0]
            if text:
                groups.append(Group(text, slice(first, last), names if in_pieces else ()))
        return groups

    def spell(self, labels: Sequence[int] | np.ndarray) -> list[str]:
        return [group.text for group in self.group(labels)]

    def save(self, path: Path) -> None:
        names: dict[str, Any] = {"tokens": _packed(self.tokens), "words": _packed(self.words)}
        with atomic_path(path) as partial:
            np.savez(
                partial,
                format_version=FORMAT_VERSION,
                first_piece=self.first_piece,
                **self.arcs._asdict(),
                **names,
            )

    @classmethod
    def load(cls, path: Path) -> DecodingGraph:
        if not path.is_file():
            raise AsrkitError(f"{path} does not exist yet. Run prepare.sh up to stage 5 first.")
        try:
            with np.load(path, allow_pickle=False) as stored:
                if stored["format_version"] > FORMAT_VERSION:
                    raise AsrkitError(
                        f"{path}: the graph was written by a newer asrkit. Upgrade, or compile it again."
                    )
                arcs = Fst(int(stored["start"]), *(stored[name] for name in Fst._fields[1:]))
                tokens = _unpacked(stored["tokens"])
                words = _unpacked(stored["words"])
                return cls(arcs, tokens, words, int(stored.get("first_piece", 0)))
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
            raise AsrkitError(f"{path}: the graph is damaged. Delete it and make it again.") from None
