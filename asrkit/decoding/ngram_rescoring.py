"""Rescoring with a larger n-gram model, which is mapped from disk and never compiled into a graph."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asrkit.core.atomic import atomic_path, write_json
from asrkit.core.errors import AsrkitError, machine_failure
from asrkit.core.kernels import inline, kernel
from asrkit.core.textfile import read_json
from asrkit.decoding.lattices import Lattice, LatticeScales, NbestList
from asrkit.decoding.rescoring import Scorer
from asrkit.decoding.result import NetworkOutput
from asrkit.fsa.trellis import group_starts
from asrkit.lang.lm.ngram import NgramLm
from asrkit.lang.symbols import SENTENCE_END, SENTENCE_START, UNKNOWN

EXPORTED_FOLDER = "rescoring"
_DTYPES = {"key": np.int64, "suffix": np.int64, "log_prob": np.float32, "backoff": np.float32}
_UNLISTED = -20.0
"""The log probability of a word that the model lacks if it has no <UNK>, and of a word of probability zero."""
_MOST_HISTORIES = 32
_HISTORY_BEAM = 15.0
"""A lattice node is split into at most `_MOST_HISTORIES` LM histories, each within this beam of the best."""


class _LmTrie(NamedTuple):
    """The arrays of an `NgramLm`, each [nodes]. A node is an n-gram, and a history is a node."""

    key: np.ndarray
    suffix: np.ndarray
    log_prob: np.ndarray
    backoff: np.ndarray
    num_words: int
    first_longest: int
    """The first node of the highest order. Such nodes cannot be histories."""


@inline
def _step(lm: _LmTrie, history: int, word: int) -> tuple[float, int]:
    """Return the log probability of `word`, and the history after it."""
    if word < 0:
        return _UNLISTED, 0
    backed_off = 0.0
    node = word + 1
    while history:
        key = history * lm.num_words + word
        found = int(np.searchsorted(lm.key, key))
        if found < len(lm.key) and lm.key[found] == key:
            node = found
            break
        backed_off += lm.backoff[history]
        history = lm.suffix[history]
    log_prob = backed_off + lm.log_prob[node]
    if not log_prob > -np.inf:
        log_prob = _UNLISTED
    if node >= lm.first_longest:
        node = lm.suffix[node]
    return log_prob, node


@kernel
def _score_sentence(lm: _LmTrie, history: int, words: np.ndarray, kept_lm: np.ndarray) -> float:
    total = 0.0
    for index, word in enumerate(words):
        log_prob, history = _step(lm, history, word)
        total += log_prob if np.isnan(kept_lm[index]) else kept_lm[index]
    return total


class _LatticeArcs(NamedTuple):
    first_arc: np.ndarray
    """[nodes + 1]"""
    target: np.ndarray
    word: np.ndarray
    """The id in the LM's vocabulary."""
    other_score: np.ndarray
    """The arc's score without the LM's."""
    kept_lm: np.ndarray
    """The first pass's LM score for an arc that keeps it, and NaN for an arc that is rescored."""


@kernel
def _compose(lm: _LmTrie, start: int, lattice: _LatticeArcs, lm_scale: float, most: int, beam: float) -> Any:
    """Compose the lattice with the LM, which splits each node by the LM histories that reach it.

    Return each new arc's old arc, source, target (-1 if pruned) and LM score, and each new node's old node.
    """
    num_nodes = len(lattice.first_arc) - 1
    # numba takes a list's type from an item, hence `[0][:0]` for an empty one.
    old_nodes = [0][:0]
    old_arcs = [0][:0]
    sources = [0][:0]
    targets = [0][:0]
    lm_scores = [0.0][:0]
    histories = [0][:0]
    path_scores = [0.0][:0]
    # The new arcs into each old node are a linked list: the last one, and each one's predecessor.
    last_entering = np.full(num_nodes, -1)
    entering_before = [0][:0]

    for node in range(num_nodes):
        best_scores = {start: 0.0}
        if node:
            best_scores.clear()
        entering = last_entering[node]
        while entering >= 0:
            history = histories[entering]
            best_scores[history] = max(path_scores[entering], best_scores.get(history, -np.inf))
            entering = entering_before[entering]

        ranked = sorted([(-score, history) for history, score in best_scores.items()])[:most]
        new_node_of = {-1: -1}
        for cost, history in ranked:
            if cost > ranked[0][0] + beam:
                break
            new_node_of[history] = len(old_nodes)
            for arc in range(lattice.first_arc[node], lattice.first_arc[node + 1]):
                target = lattice.target[arc]
                log_prob, next_history = _step(lm, history, lattice.word[arc])
                if not np.isnan(lattice.kept_lm[arc]):
                    log_prob = lattice.kept_lm[arc]
                entering_before.append(last_entering[target])
                last_entering[target] = len(old_arcs)
                old_arcs.append(arc)
                sources.append(len(old_nodes))
                targets.append(-1)
                lm_scores.append(log_prob)
                histories.append(0 if target == num_nodes - 1 else next_history)
                path_scores.append(lattice.other_score[arc] + lm_scale * log_prob - cost)
            old_nodes.append(node)

        entering = last_entering[node]
        while entering >= 0:
            targets[entering] = new_node_of.get(histories[entering], -1)
            entering = entering_before[entering]
    return np.array(old_arcs), np.array(sources), np.array(targets), np.array(lm_scores), np.array(old_nodes)


def store_lm(folder: Path, lm: NgramLm) -> None:
    """Write the model as a folder of .npy files, which `NgramScorer` maps."""
    with atomic_path(folder) as partial:
        partial.mkdir()
        for name, dtype in _DTYPES.items():
            np.save(partial / f"{name}.npy", getattr(lm, name).astype(dtype, copy=False))
        write_json(partial / "lm.json", {"first_node": lm.first_node, "vocabulary": lm.vocabulary})


def _map_trie(folder: Path, first_node: Sequence[int], num_words: int) -> _LmTrie:
    """Return the stored arrays, mapped from disk. Raise ValueError if a lookup could leave them or never end."""
    arrays = {}
    for name, dtype in _DTYPES.items():
        array = np.asarray(np.load(folder / f"{name}.npy", "r", allow_pickle=False))
        if array.dtype != dtype or array.shape != (first_node[-1],) or len(array) <= num_words:
            raise ValueError(name)
        arrays[name] = array
    # Back-off must lead to shorter n-grams, or it would never end.
    for first, last in zip([0, *first_node[1:-1]], first_node[1:]):
        suffixes = arrays["suffix"][first:last]
        if suffixes.min(initial=0) < 0 or suffixes.max(initial=0) >= max(1, first):
            raise ValueError("suffix")
    return _LmTrie(**arrays, num_words=num_words, first_longest=first_node[-2])


class NgramScorer(Scorer):
    """Rescores with a model that `store_lm` wrote. The labels of the paths index `words`.

    With an open vocabulary, the labels from `first_piece` on are pieces of out-of-vocabulary words. Their arcs keep
    the first pass's LM score, which is the spelling model's. So does the next arc, whose score includes the end of the
    spelling. The LM history is reset after such a word, as it is in the graph.
    """

    name = "lm"
    takes_lattices = True

    def __init__(self, folder: Path, words: Sequence[str], first_piece: int = 0) -> None:
        self.version = folder.name
        self._folder = folder
        self._first_piece = first_piece or len(words)
        try:
            description = read_json(folder / "lm.json")
            ids = {word: index for index, word in enumerate(description["vocabulary"])}
            self._lm = _map_trie(folder, description["first_node"], len(description["vocabulary"]))
            self._start = ids[SENTENCE_START] + 1
            end = ids[SENTENCE_END]
        except (OSError, ValueError, KeyError, EOFError, TypeError, IndexError) as error:
            if machine_failure(error):
                raise
            raise AsrkitError(f"{folder}: the LM is damaged. Delete the folder, or export again.") from None
        self.order = len(description["first_node"]) - 2
        self.num_known_words = sum(word in ids for word in words[1 : self._first_piece] if word != UNKNOWN)
        unknown = ids.get(UNKNOWN, -1)
        self._word_of_label = np.array([end, *(ids.get(word, unknown) for word in words[1:])], np.int64)
        self._word_of_label[self._first_piece :] = -1

    def log_prob(self, labels: np.ndarray, arc_lm: np.ndarray | float = np.nan) -> float:
        """Return the log probability of a sentence, its end included. `arc_lm`, [labels + 1], is needed for pieces."""
        labels = np.append(labels, 0)
        is_piece = labels >= self._first_piece
        kept_lm = np.where(is_piece | np.roll(is_piece, 1), arc_lm, np.nan).astype(np.float64)
        return _score_sentence(self._lm, self._start, self._word_of_label[labels], kept_lm)

    def score(self, paths: NbestList, output: NetworkOutput) -> np.ndarray:
        return np.array(list(map(self.log_prob, paths.labels, paths.arc_lm)))

    def rescore(self, lattice: Lattice, weights: LatticeScales, most: int = _MOST_HISTORIES) -> Lattice:
        """Return the lattice with this model's scores, and at most `most` times the size."""
        is_piece = lattice.label >= self._first_piece
        follows_piece = np.isin(lattice.source, lattice.target[is_piece])
        arcs = _LatticeArcs(
            first_arc=group_starts(lattice.source, lattice.num_nodes),
            target=lattice.target,
            word=self._word_of_label[lattice.label],
            other_score=lattice.scores(weights._replace(rescoring_scale=0.0)),
            kept_lm=np.where(is_piece | follows_piece, lattice.lm, np.nan).astype(np.float64),
        )
        beam = _HISTORY_BEAM * max(1, most / _MOST_HISTORIES)
        old_arcs, source, target, lm, old_nodes = _compose(
            self._lm, self._start, arcs, float(weights.rescoring_scale), most, beam
        )
        kept = target >= 0
        return lattice.with_arcs(old_arcs[kept])._replace(
            source=source[kept], target=target[kept], lm=lm[kept], frame=lattice.frame[old_nodes]
        )

    def save(self, export: Path) -> None:
        shutil.copytree(self._folder, export / EXPORTED_FOLDER, dirs_exist_ok=True)
