"""The decoding graph: an `Fst` with its symbol tables and an optional context graph, and its file format."""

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
from asrkit.core.upgrade import upgrade_graph_arrays
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.lexicon.entries import Spelling
from asrkit.lang.lexicon.subwords import join_pieces
from asrkit.lang.symbols import WORD_START

FORMAT_VERSION = 1
ANY_STATE = -1
"""As the entry of a context graph: a phrase may begin at any state."""


def _pack_symbols(symbols: Sequence[str]) -> np.ndarray:
    return np.frombuffer("\n".join(symbols).encode(), np.uint8)


def _unpack_symbols(packed: np.ndarray) -> list[str]:
    return packed.tobytes().decode().split("\n")


def _look_up(indices: np.ndarray, main: np.ndarray, context: np.ndarray | None) -> np.ndarray:
    """Return `concatenate([main, context])[indices]`, without copying either array."""
    if context is None:
        return main[indices]
    is_main = indices < len(main)
    return np.where(is_main, main[indices * is_main], context[(indices - len(main)) * ~is_main])


def word_starts(tokens: Sequence[str]) -> np.ndarray:
    """Return whether each token begins a word, [tokens]. If no token has the mark ▁, as in Chinese, all do."""
    starts = np.array([token.startswith(WORD_START) for token in tokens])
    return starts if starts.any() else np.arange(len(tokens)) > 0


def piece_labels(tokens: Sequence[str], first_piece: int) -> np.ndarray:
    """Return the output label of each token as a piece, [tokens].

    Labels count from `first_piece`, and the tokens that begin a word come first.
    """
    order = 1 + np.argsort(~word_starts(tokens)[1:], kind="stable")
    labels = np.zeros(len(tokens), np.int32)
    labels[order] = first_piece + np.arange(len(order))
    return labels


class DecodedWord(NamedTuple):
    """One word of a path, and the output labels that make it: one label, or several pieces."""

    text: str
    labels: slice
    spellings: Sequence[Spelling]
    """Empty if the word is spelt as in the lexicon."""


class ContextGraph(NamedTuple):
    """Extra paths for contextual biasing, which are searched beside a decoding graph. They have no epsilon arcs.

    Their states, arcs and words are numbered after the decoding graph's, and `arcs.target` and `arcs.output` use those
    numbers. The arcs of the first state also leave `entry`. The second state ends a phrase: only it may be final or
    have arcs back into the decoding graph.
    """

    arcs: Fst
    """The search does not multiply these costs by the LM scale."""
    entry: int
    """A state of the decoding graph, or `ANY_STATE`."""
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
    """The first label of `words` that is a piece and not a whole word, or 0 if there is none. See `piece_labels`."""
    context_graph: ContextGraph | None = None
    spellings: Sequence[Sequence[Spelling]] = ()
    """Each word's, if they are not the lexicon's, as in a user's grammar. They are not saved."""
    letters: DecodingGraph | None = None
    """For a loop of pieces: the graph over letters that scores them. See letters.py. It is not saved."""

    def __post_init__(self) -> None:
        if self.context_graph:  # the graph was checked before the context graph was added
            return
        arcs = self.arcs
        if (
            not arcs.is_valid()
            or arcs.input.max() >= len(self.tokens)
            or arcs.output.max() >= len(self.words)
        ):
            raise ValueError("the arrays of arcs are inconsistent, or have labels outside tokens and words")

    @cached_property
    def first_suffix(self) -> int:
        """The first label of `words` that continues a word."""
        if not self.first_piece:
            return len(self.words)
        return self.first_piece + int(word_starts(self.tokens).sum())

    @cached_property
    def has_costs(self) -> bool:
        costs = (self.letters or self).arcs.cost
        return bool(costs[:1000].any() or costs.any())  # the first test avoids reading a whole mapped graph

    def starts_word(self, labels: np.ndarray) -> np.ndarray:
        return ((labels > 0) & (labels < self.first_suffix)) | (labels >= len(self.words))

    def inputs(self, arcs: np.ndarray) -> np.ndarray:
        return _look_up(arcs, self.arcs.input, self.context_graph.arcs.input if self.context_graph else None)

    def outputs(self, arcs: np.ndarray) -> np.ndarray:
        return _look_up(
            arcs, self.arcs.output, self.context_graph.arcs.output if self.context_graph else None
        )

    def lm_costs(self, arcs: np.ndarray) -> np.ndarray:
        return _look_up(
            arcs, self.arcs.cost, np.zeros_like(self.context_graph.arcs.cost) if self.context_graph else None
        )

    def final_costs(self, states: np.ndarray) -> np.ndarray:
        return _look_up(
            states, self.arcs.final_cost, self.context_graph.arcs.final_cost if self.context_graph else None
        )

    def is_inside_phrase(self, states: np.ndarray) -> np.ndarray:
        """Return whether each state belongs to an unfinished phrase of the context graph."""
        return states > len(self.arcs.final_cost) + 1

    def group(self, labels: Sequence[int] | np.ndarray) -> list[DecodedWord]:
        """Group a path's output labels into words."""
        is_start = self.starts_word(np.asarray(labels))
        is_start[:1] = True
        starts = np.flatnonzero(is_start).tolist()
        groups = [self._group(labels, slice(*ends)) for ends in zip(starts, [*starts[1:], len(labels)])]
        return [group for group in groups if group.text]

    def _group(self, labels: Sequence[int] | np.ndarray, span: slice) -> DecodedWord:
        first = labels[span.start]
        if self.context_graph and first >= len(self.words):
            index = first - len(self.words)
            return DecodedWord(self.context_graph.words[index], span, self.context_graph.spellings[index])
        if 0 < self.first_piece <= first:
            pieces = tuple(self.words[label] for label in labels[span])
            return DecodedWord("".join(join_pieces(pieces)), span, [pieces])
        return DecodedWord(self.words[first], span, self.spellings[first] if self.spellings else [])

    def spell(self, labels: Sequence[int] | np.ndarray) -> list[str]:
        return [group.text for group in self.group(labels)]

    def save(self, path: Path, compressed: bool = False) -> None:
        """A `compressed` file is smaller, but is read into memory and not mapped."""
        arrays = {
            "format_version": FORMAT_VERSION,
            "first_piece": self.first_piece,
            **self.arcs._asdict(),
            "tokens": _pack_symbols(self.tokens),
            "words": _pack_symbols(self.words),
        }
        write = save_compressed if compressed else save_arrays
        write(path, arrays)

    @classmethod
    def load(cls, path: Path) -> DecodingGraph:
        """Return the graph, mapped from disk: only the parts that a search visits take memory."""
        if not path.is_file():
            raise AsrkitError(f"{path} does not exist yet. Run prepare.sh up to stage 5 first.")
        try:
            stored = upgrade_graph_arrays(map_arrays(path))
            if stored["format_version"] > FORMAT_VERSION:
                raise AsrkitError(
                    f"{path}: the graph was written by a newer asrkit. Upgrade, or compile it again."
                )
            arcs = Fst(int(stored["start"]), *(stored[name] for name in Fst._fields[1:]))
            tokens = _unpack_symbols(stored["tokens"])
            words = _unpack_symbols(stored["words"])
            graph = cls(arcs, tokens, words, int(stored["first_piece"]))
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
            raise AsrkitError(f"{path}: the graph is damaged. Delete it and make it again.") from None
        release_pages(arcs.target)
        return graph
