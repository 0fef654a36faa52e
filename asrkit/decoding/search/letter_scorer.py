"""The score of a sequence of word pieces in a graph over letters: an LM, a list of phrases or a grammar.

lang/graphs/letters.py says how pieces become letters. The graph is not deterministic, since an LM backs off and a
phrase may or may not be under way. So a sequence has a set of paths, the best one into each state, and its score is
that of the best of them. An array of paths is [paths, 3]: the state, the score, and the LM's unscaled part of it.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from asrkit.core.kernels import kernel, subroutine
from asrkit.decoding.search.beam_search import PackedFst
from asrkit.decoding.search.graph_search import Scales, pack_graph
from asrkit.lang.graphs.decoding_graph import ANY_STATE, DecodingGraph
from asrkit.lang.graphs.letters import APOSTROPHE, fold_piece, letter_tokens
from asrkit.lang.graphs.lm_graphs import build_token_loop
from asrkit.lang.symbols import WORD_START

_STATE, _SCORE, _LM = range(3)
_BOUNDARY, _APOSTROPHE = 1, 2
"""Their places in `letter_tokens`. Both are held back until a letter follows."""


class _Spellings(NamedTuple):
    """The letters of all pieces."""

    first: np.ndarray
    """Each piece's first letter, [tokens + 1]."""
    letters: np.ndarray


@functools.lru_cache(4)
def _spell_pieces(pieces: tuple[str, ...]) -> tuple[list[str], _Spellings, DecodingGraph]:
    """Return each piece's letters without boundaries, all spellings, and a graph that accepts any letters."""
    tokens = letter_tokens(pieces)
    ids = {letter: index for index, letter in enumerate(tokens)}
    folded = list(map(fold_piece, pieces))
    letters = np.array([ids[letter] for letter in "".join(folded)], np.int32)
    plain = [piece.strip(WORD_START + APOSTROPHE) for piece in folded]
    return plain, _Spellings(np.cumsum([0, *map(len, folded)]), letters), build_token_loop(tokens)


@subroutine
def _take_arcs(
    fst: PackedFst, state: int, letter: int, score: float, lm: float, paths: np.ndarray, count: int
) -> tuple[np.ndarray, int]:
    """Add to the first `count` of `paths` what the arcs of `state` with `letter` reach. Return both anew."""
    for arc in range(fst.first_arc[state], fst.first_arc[state + 1]):
        if fst.input[arc] != letter:
            if not letter:  # epsilon arcs come first
                break
            continue
        penalty = fst.word_penalty if 0 < fst.output[arc] < fst.first_suffix else 0.0
        value = score - fst.lm_scale * fst.cost[arc] - penalty
        row = 0
        while row < count and paths[row, _STATE] != fst.target[arc]:
            row += 1
        if row < count and paths[row, _SCORE] >= value:
            continue
        if row < count:  # the better path is added at the end, so that its epsilon arcs are followed again
            paths[row, _STATE] = -1
        if count == len(paths):
            paths = np.concatenate((paths, paths))
        paths[count, _STATE] = fst.target[arc]
        paths[count, _SCORE] = value
        paths[count, _LM] = lm if fst.first_state else lm - fst.cost[arc]
        count += 1
    return paths, count


@kernel
def _read_letter(main: PackedFst, context: PackedFst, before: np.ndarray, letter: int) -> np.ndarray:
    """Return the paths after a letter and any epsilon arcs. The letter 0 follows only those. State -1 is no path."""
    paths = np.empty((len(before) + 16, 3))
    count = 0
    for row in range(len(before)):
        state, score, lm = int(before[row, _STATE]), before[row, _SCORE], before[row, _LM]
        if not letter:
            paths[row, _STATE], paths[row, _SCORE], paths[row, _LM] = state, score, lm
            count += 1
        elif state >= context.first_state:
            paths, count = _take_arcs(context, state - context.first_state, letter, score, lm, paths, count)
        elif state >= 0:
            paths, count = _take_arcs(main, state, letter, score, lm, paths, count)
            if context.entry == state or context.entry == ANY_STATE:
                paths, count = _take_arcs(context, 0, letter, score, lm, paths, count)
    row = 0
    while row < count:
        state = int(paths[row, _STATE])
        if 0 <= state < context.first_state:
            paths, count = _take_arcs(main, state, 0, paths[row, _SCORE], paths[row, _LM], paths, count)
        row += 1
    return paths[:count]


@kernel
def _read_piece(
    main: PackedFst, context: PackedFst, spellings: _Spellings, paths: np.ndarray, held: int, token: int
) -> tuple[np.ndarray, int]:
    """Return the paths after a piece, and the boundary or apostrophe that is then held back, or 0."""
    for at in range(spellings.first[token], spellings.first[token + 1]):
        letter = np.int64(spellings.letters[at])
        if letter <= _APOSTROPHE:
            held = _BOUNDARY if held == _BOUNDARY else letter  # type: ignore[assignment]
            continue
        if held:
            paths = _read_letter(main, context, paths, held)
            held = 0
        paths = _read_letter(main, context, paths, letter)
    return paths, held


@kernel
def _score_pieces(
    main: PackedFst,
    context: PackedFst,
    spellings: _Spellings,
    paths: np.ndarray,
    held: int,
    tokens: np.ndarray,
) -> np.ndarray:
    """Return `Prefix.score`, `settled` and `lm` after each of `tokens`, [tokens, 3]. They are -inf without a path."""
    scores = np.full((len(tokens), 3), -np.inf)
    for index in range(len(tokens)):
        after, _ = _read_piece(main, context, spellings, paths, held, tokens[index])
        for row in range(len(after)):
            state, score = after[row, _STATE], after[row, _SCORE]
            if state >= 0 and score > scores[index, 0]:
                scores[index, 0] = score
                scores[index, 2] = after[row, _LM]
            if 0 <= state < context.first_state and score > scores[index, 1]:
                scores[index, 1] = score
    return scores


class Prefix:
    """A sequence of tokens, as a node of the search's prefix tree. It caches all that does not depend on the frame.

    Only a prefix that survives pruning gets `paths` and `predicted`. It then lets go of its parent, so the tree is
    freed behind the search.
    """

    __slots__ = (
        "children",
        "held",
        "letters",
        "lm",
        "parent",
        "paths",
        "predicted",
        "score",
        "settled",
        "tokens",
    )
    HISTORY = 4
    """The number of `tokens` that are kept."""

    def __init__(
        self,
        parent: Prefix | None,
        tokens: tuple[int, ...],
        letters: str,
        score: float,
        settled: float,
        lm: float,
    ) -> None:
        self.parent = parent
        self.tokens = tokens[-self.HISTORY :]
        self.letters = letters
        """All its letters, which are the same however they are capitalised, punctuated and split into pieces."""
        self.score = score
        """The best path's, with the bonus so far of an unfinished phrase."""
        self.settled = settled
        """The best score outside any phrase, which no later token can take back."""
        self.lm = lm
        self.children: dict[int, Prefix | None] = {}
        """None for a token that the graph does not allow."""
        self.paths = np.empty(0)
        self.held = _BOUNDARY
        self.predicted: np.ndarray | None = None
        """The state of a transducer's predictor."""


class LetterScorer:
    """Builds the prefix tree of a graph of pieces, whose `letters` score the prefixes."""

    def __init__(self, graph: DecodingGraph, scales: Scales) -> None:
        self.letters_of, spellings, any_letters = _spell_pieces(tuple(graph.tokens))
        self._graph = graph.letters or any_letters
        self._lm_scale = scales.lm_scale
        self._packed = (*pack_graph(self._graph, scales), spellings)

    def start(self) -> Prefix:
        """Return the empty prefix."""
        root = Prefix(None, (), "", 0.0, 0.0, 0.0)
        root.paths = _read_letter(*self._packed[:2], np.array([[self._graph.arcs.start, 0.0, 0.0]]), 0)
        return root

    def read(self, prefix: Prefix) -> tuple[float, ...]:
        """Give `prefix` its paths, and return their states."""
        if parent := prefix.parent:
            prefix.paths, prefix.held = _read_piece(
                *self._packed, parent.paths, parent.held, prefix.tokens[-1]
            )
        return tuple(prefix.paths[:, _STATE].tolist())

    def extend(self, prefix: Prefix, tokens: list[int]) -> list[Prefix | None]:
        """Return the children of a prefix that has been read."""
        children = prefix.children
        if new := [token for token in tokens if token not in children]:
            scores = _score_pieces(*self._packed, prefix.paths, prefix.held, np.array(new))
            for token, (score, settled, lm) in zip(new, scores.tolist()):
                children[token] = None
                if score > -np.inf:
                    letters = prefix.letters + self.letters_of[token]
                    children[token] = Prefix(prefix, (*prefix.tokens, token), letters, score, settled, lm)
        return [children[token] for token in tokens]

    def finish(self, prefix: Prefix) -> tuple[float, float] | None:
        """Return the score and the LM's part of the best path that ends with `prefix`, if there is one."""
        self.read(prefix)
        paths = prefix.paths[prefix.paths[:, _STATE] >= 0]
        costs = self._graph.final_costs(paths[:, _STATE].astype(np.int64))
        ends = [
            (score - self._lm_scale * cost, lm - cost)
            for (_, score, lm), cost in zip(paths.tolist(), costs.tolist())
            if cost < np.inf
        ]
        return max(ends, default=None)
