"""The decoding graph, and its file."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.mapped_arrays import map_arrays, release_pages, save_arrays, save_compressed
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.lexicon.entries import Spelling
from asrkit.lang.lexicon.subwords import join_pieces
from asrkit.lang.symbols import WORD_START

FORMAT_VERSION = 1
ANY_STATE = -1


def _packed(symbols: Sequence[str]) -> np.ndarray:
    return np.frombuffer("\n".join(symbols).encode(), np.uint8)


def _unpacked(packed: np.ndarray) -> list[str]:
    return packed.tobytes().decode().split("\n")


def _looked_up(indices: np.ndarray, own: np.ndarray, further: np.ndarray | None) -> np.ndarray:
    """Return the items of two arrays laid end to end, without copying either."""
    if further is None:
        return own[indices]
    is_own = indices < len(own)
    return np.where(is_own, own[indices * is_own], further[(indices - len(own)) * ~is_own])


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
    spellings: Sequence[Spelling]
    """Empty if they are the lexicon's."""


class ContextGraph(NamedTuple):
    """More paths, which lie beside a graph and leave it as it is. They have no epsilon arc.

    The numbers of their states, arcs and words go on from the graph's, and `arcs.target` and `arcs.output` hold such
    numbers. The first state is one with `entry`. Only the second may be final, or lead back into the graph.
    """

    arcs: Fst
    """Its costs count as they are, with no LM scale."""
    entry: int
    """A state of the graph, or `ANY_STATE`."""
    words: Sequence[str]
    spellings: Sequence[Sequence[Spelling]]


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
    detour: ContextGraph | None = None

    def __post_init__(self) -> None:
        if self.detour:  # it is added to a graph that has been checked
            return
        arcs = self.arcs
        if (
            not arcs.is_sound()
            or arcs.input.max() >= len(self.tokens)
            or arcs.output.max() >= len(self.words)
        ):
            raise ValueError("arcs do not fit together, or have labels outside tokens and words")

    @cached_property
    def first_suffix(self) -> int:
        """Those of `words` from here on continue the word before them."""
        if not self.first_piece:
            return len(self.words)
        return self.first_piece + int(word_starts(self.tokens).sum())

    @cached_property
    def has_costs(self) -> bool:
        costs = self.arcs.cost
        return bool(costs[:1000].any() or costs.any())  # the first look spares reading a mapped graph

    def starts_word(self, labels: np.ndarray) -> np.ndarray:
        return ((labels > 0) & (labels < self.first_suffix)) | (labels >= len(self.words))

    def inputs(self, arcs: np.ndarray) -> np.ndarray:
        return _looked_up(arcs, self.arcs.input, self.detour.arcs.input if self.detour else None)

    def outputs(self, arcs: np.ndarray) -> np.ndarray:
        return _looked_up(arcs, self.arcs.output, self.detour.arcs.output if self.detour else None)

    def lm_costs(self, arcs: np.ndarray) -> np.ndarray:
        return _looked_up(arcs, self.arcs.cost, np.zeros_like(self.detour.arcs.cost) if self.detour else None)

    def final_costs(self, states: np.ndarray) -> np.ndarray:
        return _looked_up(states, self.arcs.final_cost, self.detour.arcs.final_cost if self.detour else None)

    def is_within_detour(self, states: np.ndarray) -> np.ndarray:
        """Return whether each state lies on a path of the detour before that path's end."""
        return states > len(self.arcs.final_cost) + 1

    def group(self, labels: Sequence[int] | np.ndarray) -> list[Group]:
        """Return the words that a path's labels spell."""
        is_start = self.starts_word(np.asarray(labels))
        is_start[:1] = True
        starts = np.flatnonzero(is_start).tolist()
        groups = [self._group(labels, slice(*ends)) for ends in zip(starts, [*starts[1:], len(labels)])]
        return [group for group in groups if group.text]

    def _group(self, labels: Sequence[int] | np.ndarray, own: slice) -> Group:
        first = labels[own.start]
        if self.detour and first >= len(self.words):
            index = first - len(self.words)
            return Group(self.detour.words[index], own, self.detour.spellings[index])
        if 0 < self.first_piece <= first:
            pieces = tuple(self.words[label] for label in labels[own])
            return Group("".join(join_pieces(pieces)), own, [pieces])
        return Group(self.words[first], own, [])

    def spell(self, labels: Sequence[int] | np.ndarray) -> list[str]:
        return [group.text for group in self.group(labels)]

    def save(self, path: Path, compressed: bool = False) -> None:
        """A `compressed` file is smaller, but is read into memory and not mapped."""
        arrays = {
            "format_version": FORMAT_VERSION,
            "first_piece": self.first_piece,
            **self.arcs._asdict(),
            "tokens": _packed(self.tokens),
            "words": _packed(self.words),
        }
        write = save_compressed if compressed else save_arrays
        write(path, arrays)

    @classmethod
    def load(cls, path: Path) -> DecodingGraph:
        """Return the graph, mapped from disk: only the parts that a search visits take memory."""
        if not path.is_file():
            raise AsrkitError(f"{path} does not exist yet. Run prepare.sh up to stage 5 first.")
        try:
            stored = map_arrays(path)
            if stored["format_version"] > FORMAT_VERSION:
                raise AsrkitError(
                    f"{path}: the graph was written by a newer asrkit. Upgrade, or compile it again."
                )
            arcs = Fst(int(stored["start"]), *(stored[name] for name in Fst._fields[1:]))
            tokens = _unpacked(stored["tokens"])
            words = _unpacked(stored["words"])
            graph = cls(arcs, tokens, words, int(stored.get("first_piece", 0)))
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
            raise AsrkitError(f"{path}: the graph is damaged. Delete it and make it again.") from None
        release_pages(arcs.target)
        return graph
