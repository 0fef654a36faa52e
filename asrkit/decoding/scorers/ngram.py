"""Rescoring with a larger n-gram model, which is read from disk as it is needed and never made a graph."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from asrkit.core.atomic import atomic_path, write_json
from asrkit.core.compute.kernels import inline, kernel
from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_json
from asrkit.decoding.lattice.word_lattice import Lattice, Weights
from asrkit.fsa.trellis import group_starts
from asrkit.lang.lm.ngram import NgramLm
from asrkit.lang.symbols import SENTENCE_END, SENTENCE_START, UNKNOWN

_ARRAYS = {"key": np.int64, "suffix": np.int64, "log_prob": np.float32, "backoff": np.float32}
_UNLISTED = -20.0
"""The log probability of a word that the model has neither by name nor as <UNK>, or calls impossible."""
_MOST_HISTORIES, _HISTORY_BEAM = 32, 15.0
"""Each node of a lattice splits into at most this many, within this of its best."""


@inline
def _step(lm: Any, history: int, word: int) -> Any:
    """Return the log probability of `word`, and the history after it."""
    key, suffix, log_prob, backoff, size, first_longest = lm
    if word < 0:
        return _UNLISTED, 0
    total, node = 0.0, word + 1
    while history:
        found = np.searchsorted(key, history * size + word)
        if found < len(key) and key[found] == history * size + word:
            node = found
            break
        total, history = total + backoff[history], suffix[history]
    value = total + log_prob[node]
    return value if value > -np.inf else _UNLISTED, suffix[node] if node >= first_longest else node


@kernel
def _sentence(lm: Any, history: int, words: Any) -> float:
    total = 0.0
    for word in words:
        value, history = _step(lm, history, word)
        total += value
    return total


@kernel
def _compose(lm: Any, start: int, lattice: Any, lm_scale: float, most: int, beam: float) -> Any:
    """Split each node by the histories that reach it, as they are met.

    Return the new arcs' old arc, source, target (-1 if pruned) and LM score, and each new node's old one.
    """
    first_arc, target, word, fixed = lattice
    nodes = len(first_arc) - 1
    arcs, sources, targets, lm_scores = [0][:0], [0][:0], [0][:0], [0.0][:0]
    histories, scores, earlier = [0][:0], [0.0][:0], [0][:0]
    latest, origins = np.full(nodes, -1), [0][:0]
    for node in range(nodes):
        best = {start: 0.0}
        if node:
            best.clear()
        entering = latest[node]
        while entering >= 0:
            best[histories[entering]] = max(scores[entering], best.get(histories[entering], -np.inf))
            entering = earlier[entering]
        ranked, number = sorted([(-score, history) for history, score in best.items()])[:most], {-1: -1}
        for cost, history in ranked:
            if cost > ranked[0][0] + beam:
                break
            number[history] = len(origins)
            for arc in range(first_arc[node], first_arc[node + 1]):
                value, after = _step(lm, history, word[arc])
                earlier.append(latest[target[arc]])
                latest[target[arc]] = len(arcs)
                arcs.append(arc)
                sources.append(len(origins))
                targets.append(-1)
                lm_scores.append(value)
                histories.append(0 if target[arc] == nodes - 1 else after)
                scores.append(fixed[arc] + lm_scale * value - cost)
            origins.append(node)
        entering = latest[node]
        while entering >= 0:
            targets[entering] = number.get(histories[entering], -1)
            entering = earlier[entering]
    return np.array(arcs), np.array(sources), np.array(targets), np.array(lm_scores), np.array(origins)


def store_lm(folder: Path, lm: NgramLm) -> None:
    with atomic_path(folder) as partial:
        partial.mkdir()
        for name, dtype in _ARRAYS.items():
            np.save(partial / f"{name}.npy", getattr(lm, name).astype(dtype, copy=False))
        write_json(partial / "lm.json", {"first_node": lm.first_node, "vocabulary": lm.vocabulary})


class Rescorer:
    """A model that `store_lm` wrote, for lattices whose labels index `words`."""

    def __init__(self, folder: Path, words: Sequence[str]) -> None:
        self.folder = folder
        try:
            described = read_json(folder / "lm.json")
            vocabulary, first_node = described["vocabulary"], described["first_node"]
            arrays = [
                np.asarray(np.load(folder / f"{name}.npy", "r", allow_pickle=False)) for name in _ARRAYS
            ]
            ids = {word: index for index, word in enumerate(vocabulary)}
            start, end, suffix = ids[SENTENCE_START] + 1, ids[SENTENCE_END], arrays[1]
            if [(a.dtype, a.shape) for a in arrays] != [(t, (first_node[-1],)) for t in _ARRAYS.values()]:
                raise ValueError
            # Back-off must lead to shorter n-grams, or it would never end.
            for first, last in zip([0, *first_node[1:-1]], first_node[1:]):
                if (
                    not 0
                    <= suffix[first:last].min(initial=0)
                    <= suffix[first:last].max(initial=0)
                    < max(1, first)
                ):
                    raise ValueError
            if len(vocabulary) >= len(suffix):
                raise ValueError
        except (OSError, ValueError, KeyError, EOFError, TypeError, IndexError):
            raise AsrkitError(f"{folder}: the LM is damaged. Delete the folder, or export again.") from None
        self.order = len(first_node) - 2
        self._lm, self._start = (*arrays, len(vocabulary), first_node[-2]), start
        self._ids = np.array([end, *(ids.get(word, ids.get(UNKNOWN, -1)) for word in words[1:])], np.int64)
        self.known = sum(word in ids for word in words[1:] if word != UNKNOWN)

    def score(self, labels: np.ndarray) -> float:
        """Return the log probability of a sentence, its end included."""
        return _sentence(self._lm, self._start, self._ids[np.append(labels, 0)])

    def rescore(self, lattice: Lattice, weights: Weights, most: int = _MOST_HISTORIES) -> Lattice:
        """Return the lattice with this model's scores, and at most `most` times the size."""
        fixed = lattice.scores(weights._replace(rescoring_scale=0.0))
        arcs = (
            group_starts(lattice.source, len(lattice.frame)),
            lattice.target,
            self._ids[lattice.label],
            fixed,
        )
        beam = _HISTORY_BEAM * max(1, most / _MOST_HISTORIES)
        *columns, origins = _compose(self._lm, self._start, arcs, float(weights.rescoring_scale), most, beam)
        arc, source, target, lm = (column[columns[2] >= 0] for column in columns)
        kept = (lattice.label[arc], lattice.starts_word[arc], lattice.acoustic[arc])
        return Lattice(source, target, *kept, lm, lattice.frame[origins], lattice.complete)
