"""CTC prefix beam search: it finds the token string with the highest probability summed over its alignments."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from asrkit.core.kernels import inline, kernel
from asrkit.decoding.result import DecodeResult
from asrkit.decoding.search.graph_search import Scales, apply_blank_penalty, check_shape, grow_array
from asrkit.fsa.token_lm import TokenLm
from asrkit.lang.graphs.decoding_graph import DecodingGraph, piece_labels, word_starts

_FIRST_NODES = 4096
_END = 0
"""The label of the LM's arcs that end a string."""


class _Prior(NamedTuple):
    """What a string scores besides its acoustics: the arrays of a `TokenLm`, its scale, and the word penalty."""

    first_arc: np.ndarray
    label: np.ndarray
    target: np.ndarray
    weight: np.ndarray
    backoff: np.ndarray
    backoff_weight: np.ndarray
    lm_scale: float
    penalties: np.ndarray
    """[tokens]"""


class _PrefixTrie(NamedTuple):
    """Every prefix met so far, as a node. Node 0 is the empty prefix. All arrays are [nodes]."""

    parent: np.ndarray
    token: np.ndarray
    frame: np.ndarray
    """The frame on which the prefix was created."""
    lm_state: np.ndarray
    prior: np.ndarray
    """The prefix's scaled LM score, minus its word penalties."""
    row: np.ndarray
    """Its row among the present frame's candidates. It is -1 between frames."""


class _Beam(NamedTuple):
    """Prefixes, with the log probabilities of their alignments that end in blank and in their last token."""

    node: np.ndarray
    in_blank: np.ndarray
    in_token: np.ndarray


@inline
def _lm_step(prior: _Prior, state: int, token: int) -> tuple[float, int]:
    """Return the log probability of `token` over all routes of back-off, and the longest history after it."""
    total = -np.inf
    backed_off = 0.0
    next_state = -1
    while state >= 0:
        first = prior.first_arc[state]
        last = prior.first_arc[state + 1]
        arc = first + np.searchsorted(prior.label[first:last], token)
        if arc < last and prior.label[arc] == token:
            total = np.logaddexp(total, backed_off + prior.weight[arc])
            if next_state < 0:
                next_state = prior.target[arc]
        backed_off += prior.backoff_weight[state]
        state = prior.backoff[state]
    return total, next_state


@kernel
def _no_children() -> dict[int, int]:
    """Return a table from `parent · tokens + token` to a node. It holds the root too, so its length counts nodes."""
    return {-1: 0}


@kernel
def _highest(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` highest scores, the highest first."""
    return np.argsort(-scores, kind="mergesort")[:count]


@inline
def _row_of(node: int, rows: np.ndarray, nodes: np.ndarray, count: int) -> tuple[int, int]:
    """Return the row of `node` in `nodes[:count]`, after adding the node if it is new, and the new count."""
    if rows[node] >= 0:
        return rows[node], count
    rows[node] = count
    nodes[count] = node
    return count, count + 1


@kernel
def _read_frames(
    frames: np.ndarray,
    first_frame: int,
    prior: _Prior,
    width: int,
    token_beam: float,
    trie: _PrefixTrie,
    children: dict[int, int],
    beam: _Beam,
) -> tuple[int, _Beam]:
    """Return how many of `frames` were read before the trie was full, and the beam after those."""
    num_tokens = frames.shape[1]
    rows = trie.row
    for done in range(len(frames)):
        frame = frames[done]
        tokens = 1 + np.nonzero(frame[1:] > frame.max() - token_beam)[0]
        tokens = tokens[_highest(frame[tokens].astype(np.float64), width)]
        most = len(beam.node) * (1 + len(tokens))
        if len(children) + most > len(rows):
            return done, beam

        nodes = np.empty(most, np.int64)
        in_blank = np.full(most, -np.inf)
        in_token = np.full(most, -np.inf)
        count = 0
        for old in range(len(beam.node)):
            node = beam.node[old]
            last_token = trie.token[node]
            in_either = np.logaddexp(beam.in_blank[old], beam.in_token[old])
            row, count = _row_of(node, rows, nodes, count)
            in_blank[row] = in_either + frame[0]
            in_token[row] = np.logaddexp(in_token[row], beam.in_token[old] + frame[last_token])
            for token in tokens:
                num_nodes = len(children)
                child = children.setdefault(node * num_tokens + token, num_nodes)
                if child == num_nodes:
                    log_prob, lm_state = _lm_step(prior, trie.lm_state[node], token)
                    score = trie.prior[node] + prior.lm_scale * log_prob - prior.penalties[token]
                    trie.parent[child] = node
                    trie.token[child] = token
                    trie.frame[child] = first_frame + done
                    trie.lm_state[child] = lm_state
                    trie.prior[child] = score if lm_state >= 0 else -np.inf
                    rows[child] = -1
                # A token is read twice only with a blank in between.
                before = beam.in_blank[old] if token == last_token else in_either
                row, count = _row_of(child, rows, nodes, count)
                in_token[row] = np.logaddexp(in_token[row], before + frame[token])

        totals = np.empty(count)
        for row in range(count):
            totals[row] = np.logaddexp(in_blank[row], in_token[row]) + trie.prior[nodes[row]]
            rows[nodes[row]] = -1
        best = _highest(totals, width)
        beam = _Beam(nodes[best], in_blank[best], in_token[best])
    return len(frames), beam


@kernel
def _best_to_end(prior: _Prior, trie: _PrefixTrie, beam: _Beam) -> int:
    """Return the node of the best prefix after adding the LM's end score, or -1 if no prefix can end."""
    best = -1
    highest = -np.inf
    for row in range(len(beam.node)):
        node = beam.node[row]
        log_prob, _ = _lm_step(prior, trie.lm_state[node], _END)
        total = np.logaddexp(beam.in_blank[row], beam.in_token[row]) + trie.prior[node]
        total += prior.lm_scale * log_prob
        if total > highest:
            highest = total
            best = node
    return best


def _any_string(num_tokens: int) -> TokenLm:
    """Return the LM that gives every string the score 0."""
    zeros = np.zeros(num_tokens)
    return TokenLm.build(num_tokens, zeros, zeros.astype(np.int64), np.arange(num_tokens), zeros, [-1], [0])


class PrefixSearch:
    """A `Search` that keeps `width` prefixes, and extends them by a frame's `width` best tokens.

    Args:
        graph: a graph that outputs its tokens as pieces. Only its symbol tables are used.
        lm: the P that the model was trained with, if any.
        token_beam: tokens this far below a frame's best one are not tried, in natural-log units.
    """

    def __init__(
        self, graph: DecodingGraph, lm: TokenLm | None, scales: Scales, width: int, token_beam: float
    ) -> None:
        self._graph = graph
        self._piece_labels = piece_labels(graph.tokens, graph.first_piece)
        self._blank_penalty = scales.blank_penalty
        self._width = int(width)
        self._token_beam = float(token_beam)
        lm = lm or _any_string(len(graph.tokens))
        self._prior = _Prior(
            first_arc=lm.first_arc,
            label=lm.label,
            target=lm.target,
            weight=lm.weight,
            backoff=lm.backoff,
            backoff_weight=lm.backoff_weight,
            lm_scale=float(scales.lm_scale),
            penalties=float(scales.word_penalty) * word_starts(graph.tokens),
        )
        self._trie = _PrefixTrie(
            parent=np.zeros(_FIRST_NODES, np.int64),
            token=np.zeros(_FIRST_NODES, np.int64),
            frame=np.zeros(_FIRST_NODES, np.int64),
            lm_state=np.zeros(_FIRST_NODES, np.int64),
            prior=np.zeros(_FIRST_NODES),
            row=np.full(_FIRST_NODES, -1),
        )
        self._children = _no_children()
        self._beam = _Beam(node=np.array([0]), in_blank=np.array([0.0]), in_token=np.array([-np.inf]))
        self._num_frames = 0

    def advance(self, frames: np.ndarray) -> None:
        """Read the next log probabilities, [frames, tokens]."""
        check_shape(frames, self._graph)
        frames = apply_blank_penalty(frames, self._blank_penalty)
        while len(frames):
            done, self._beam = _read_frames(
                frames,
                self._num_frames,
                self._prior,
                self._width,
                self._token_beam,
                self._trie,
                self._children,
                self._beam,
            )
            self._num_frames += done
            frames = frames[done:]
            if len(frames):
                self._trie = _PrefixTrie(*map(grow_array, self._trie))

    def partial(self) -> DecodeResult:
        """Return the best prefix so far."""
        return self._result(self._beam.node[0], complete=False)

    def finish(self) -> DecodeResult:
        """Return the best string, or the best prefix if the LM lets no prefix in the beam end."""
        node = _best_to_end(self._prior, self._trie, self._beam)
        return self._result(node, complete=True) if node >= 0 else self.partial()

    def _result(self, node: int, complete: bool) -> DecodeResult:
        path = []
        while node:
            path.append(node)
            node = self._trie.parent[node]
        nodes = np.array(path[::-1], np.int64)
        labels = self._piece_labels[self._trie.token[nodes]]
        return DecodeResult(self._graph.spell(labels), labels, self._trie.frame[nodes], complete)
