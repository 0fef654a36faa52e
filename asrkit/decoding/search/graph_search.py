"""The search over a decoding graph. It takes the network's output a few frames at a time, or all at once."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from asrkit.core.kernels import for_each
from asrkit.core.settings import bounded
from asrkit.decoding.lattices import Lattice, LatticeScales
from asrkit.decoding.result import DecodeResult
from asrkit.decoding.search import beam_search
from asrkit.decoding.search.lattice_generation import SearchTrace, generate_lattice
from asrkit.lang.graphs.decoding_graph import ContextGraph, DecodingGraph
from asrkit.lang.graphs.fst import Fst

T = TypeVar("T")
_FIRST_HYPS = 2048
_FIRST_RECORDS = 64 * _FIRST_HYPS
"""The initial sizes of a search's arrays. They double when they are full."""
_NO_CONTEXT_GRAPH = ContextGraph(Fst.build([], [], [], [], [], [np.inf]), 0, (), ())


@dataclass(frozen=True)
class SearchConfig:
    beam: float = bounded(16.0, 0, above=True)
    """Search beam: prune paths that are this far below the best one, in natural-log units."""
    max_active: int = bounded(2000, 1)
    """Keep at most this many paths on each frame."""
    lattice_beam: float = bounded(8.0, 0, above=True)
    """Lattice beam: keep the paths whose total score is within this of the best one."""
    max_contexts: int = bounded(24, 1, 10_000)
    """For a transducer, keep at most this many predictor contexts (pairs of last tokens) on each frame."""


class Scales(NamedTuple):
    """A path scores acoustic + lm_scale · LM − word_penalty · words − blank_penalty · blank frames."""

    lm_scale: float = 1.0
    blank_penalty: float = 0.0
    word_penalty: float = 0.0


class Search(Protocol):
    """The search of one utterance. The result does not depend on how the frames are split among calls of `advance`."""

    def advance(self, frames: np.ndarray) -> None:
        """Read the next log probabilities, [frames, tokens]. There may be none."""

    def partial(self) -> DecodeResult:
        """Return the best path so far, which later frames may revise."""

    def finish(self) -> DecodeResult:
        """Return the best path that ends with the frames read so far."""


class Hypothesis(NamedTuple):
    """A best path, token by token."""

    words: list[str]
    tokens: list[int]
    token_frames: list[int]
    """The frame on which each token begins."""
    token_ends: list[int]
    """The frame after each token's last."""
    token_arcs: list[int]
    """The arc of the graph that read each token."""
    acoustic_score: float
    """With the blank penalty."""
    lm_score: float
    """Before scaling."""
    complete: bool
    """False if no path reached a final state, and this is the best partial one."""


class SearchState(NamedTuple):
    """The partial result of a streaming search."""

    best: DecodeResult
    num_settled: int
    """The number of `best`'s labels that all active paths share, which later frames cannot change."""
    tokens: np.ndarray
    token_frames: np.ndarray
    """The best path's tokens, and the frame on which each begins."""


class _Ending(NamedTuple):
    """What it costs each hypothesis of the last step to end. For a partial result, any state may end at no cost."""

    costs: np.ndarray
    """The graph's final cost for each hypothesis, before scaling."""
    scores: np.ndarray
    """The score that ending adds to each hypothesis; -inf if it cannot end."""
    complete: bool


def apply_blank_penalty(log_probs: np.ndarray, blank_penalty: float) -> np.ndarray:
    """Return a float32 copy of [frames, tokens] with the penalty taken from blank, and with -inf for NaN."""
    log_probs = np.array(log_probs, np.float32, order="C")
    log_probs[:, :1] -= blank_penalty
    log_probs[~(log_probs < np.inf)] = -np.inf
    return log_probs


def check_shape(log_probs: np.ndarray, graph: DecodingGraph) -> None:
    if log_probs.ndim != 2 or log_probs.shape[1] != len(graph.tokens):
        raise ValueError(
            f"outputs must each have shape [frames, {len(graph.tokens)}], not {list(log_probs.shape)}"
        )


def grow_array(array: np.ndarray, rows: int = 0) -> np.ndarray:
    """Return an array that begins with `array`, and has twice its rows, or `rows` if that is more."""
    larger = np.empty((max(rows, 2 * len(array)), *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger


def _read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view. A mapped graph's arrays are read-only, and numba would compile again for others."""
    view = array.view()
    view.flags.writeable = False
    return view


def _arrays(fst: Fst) -> dict[str, Any]:
    return {
        name: _read_only(getattr(fst, name)) for name in ("first_arc", "target", "input", "output", "cost")
    }


def pack_graph(graph: DecodingGraph, scales: Scales) -> tuple[beam_search.PackedFst, beam_search.PackedFst]:
    """Return the main graph and its context graph, in the kernels' form."""
    fst = graph.arcs
    context = graph.context_graph or _NO_CONTEXT_GRAPH
    word_penalty = float(scales.word_penalty)
    word_gain = max(0.0, -word_penalty)
    main = beam_search.PackedFst(
        start=int(fst.start),
        **_arrays(fst),
        first_suffix=graph.first_suffix,
        lm_scale=float(scales.lm_scale),
        word_penalty=word_penalty,
        max_gain=word_gain,
        first_state=0,
        first_move=0,
        entry=0,
    )
    biasing = beam_search.PackedFst(
        start=0,
        **_arrays(context.arcs),
        first_suffix=len(graph.words) + len(context.words),
        lm_scale=1.0,
        word_penalty=word_penalty,
        max_gain=word_gain - float(context.arcs.cost.min(initial=0)),
        first_state=len(fst.final_cost),
        first_move=len(fst.target),
        entry=context.entry,
    )
    return main, biasing


class GraphSearch:
    """A `Search` for the best path through H∘`graph`, and optionally for the lattice."""

    def __init__(
        self, graph: DecodingGraph, config: SearchConfig, scales: Scales, with_lattice: bool = False
    ) -> None:
        self._graph = graph
        self._scales = scales
        self._arcs = pack_graph(graph, scales)
        lattice_beam = float(config.lattice_beam) if with_lattice else 0.0
        self._beams = beam_search.Beams(float(config.beam), int(config.max_active), lattice_beam)
        self._cursor = beam_search.Cursor(steps=0, num_active=0, beam=float(config.beam))
        self._workspace = beam_search.new_workspace(_FIRST_HYPS)
        self._frontier = beam_search.Frontier(
            hyps=np.empty((_FIRST_HYPS, 4), np.int32),
            scores=np.empty(_FIRST_HYPS),
            active=np.empty(_FIRST_HYPS, np.int64),
        )
        self._records = beam_search.Records(
            first=np.zeros(1, np.int64),
            back_pointers=np.empty((_FIRST_RECORDS, 2), np.int32),
            scores=np.empty(_FIRST_RECORDS if with_lattice else 0),
        )
        num_links = _FIRST_RECORDS if with_lattice else 0
        self._links = beam_search.Links(
            first=np.zeros((1, 2), np.int64),
            ends=np.empty((num_links, 3), np.int32),
            weights=np.empty(num_links),
        )
        self._has_paths = True
        self._run_steps(np.empty((0, len(graph.tokens)), np.float32), 0)

    def advance(self, frames: np.ndarray) -> None:
        """Read the next log probabilities, [frames, tokens]. If no path survives a frame, later frames are ignored."""
        check_shape(frames, self._graph)
        self._run_steps(apply_blank_penalty(frames, self._scales.blank_penalty), len(frames))

    def _run_steps(
        self, frames: np.ndarray, num_steps: int, contexts: beam_search.Contexts = beam_search.NO_CONTEXTS
    ) -> None:
        first_step = max(1, self._cursor.steps)
        boundaries = first_step + num_steps + 1
        if boundaries > len(self._records.first):
            self._records = self._records._replace(first=grow_array(self._records.first, boundaries))
            self._links = self._links._replace(first=grow_array(self._links.first, boundaries))
        best_token_scores = frames[:, 1:].max(1)
        while self._has_paths:
            status, self._cursor = beam_search.run_steps(
                frames,
                best_token_scores,
                contexts,
                first_step,
                num_steps,
                self._arcs,
                self._beams,
                self._cursor,
                self._frontier,
                self._workspace,
                self._records,
                self._links,
            )
            if status == beam_search.DONE:
                return
            if status == beam_search.NO_PATH:
                self._has_paths = False
            else:
                self._make_room(status)

    def _make_room(self, status: int) -> None:
        if status == beam_search.NO_ROOM_FOR_HYPS:
            self._frontier = beam_search.Frontier(*map(grow_array, self._frontier))
        elif status == beam_search.NO_ROOM_FOR_RECORDS:
            first, back_pointers, scores = self._records
            self._records = beam_search.Records(first, grow_array(back_pointers), grow_array(scores))
        else:
            first, ends, weights = self._links
            self._links = beam_search.Links(first, grow_array(ends), grow_array(weights))
        self._workspace = beam_search.new_workspace(len(self._frontier.scores))

    def partial(self) -> DecodeResult:
        """Return the best path so far, in whatever state it is."""
        return self._result(self._open_ending(), None)

    def progress(self) -> SearchState:
        graph = self._graph
        ending = self._open_ending()
        row, moves, frames = self._trace_back(ending)
        first_record = int(self._records.first[self._cursor.steps - 1])
        active = first_record + self._frontier.active[: self._cursor.num_active]
        shared = moves[: beam_search.count_shared_moves(self._records, first_record + row, active)]
        num_settled = np.count_nonzero(graph.outputs(shared[shared >= 0]))
        tokens = graph.inputs(moves[moves >= 0])
        return SearchState(
            self._result(ending, None), int(num_settled), tokens[tokens > 0], frames[moves >= 0][tokens > 0]
        )

    def finish(self) -> DecodeResult:
        """Return the best path to a final state, or the best partial one if none is within the beam."""
        ending = self._final_ending()
        lattice = self._lattice(ending) if self._beams.lattice_beam else None
        return self._result(ending, lattice)

    def hypothesis(self) -> Hypothesis:
        """Return the path of `finish`, with its tokens' frames and its scores."""
        graph = self._graph
        ending = self._final_ending()
        row, moves, frames = self._trace_back(ending)
        takes_arc = moves >= 0
        path = moves[takes_arc]
        reads_token = np.zeros(len(moves), bool)
        reads_token[takes_arc] = graph.inputs(path) > 0
        token_arcs = moves[reads_token]
        token_frames = frames[reads_token]

        # A token lasts until the next one, until a blank, or until the last frame.
        changes = frames[reads_token | (moves == beam_search.TO_BLANK)]
        changes = np.append(changes, frames.max(initial=0) + 1)
        token_ends = changes[np.searchsorted(changes, token_frames, "right")]

        outputs = graph.outputs(path)
        labels = outputs[outputs > 0]
        num_words = int(graph.starts_word(labels).sum())
        lm_score = -float(graph.lm_costs(path).sum(dtype=np.float64) + ending.costs[row])
        total = float(self._frontier.scores[row] + ending.scores[row])
        return Hypothesis(
            words=self._graph.spell(labels),
            tokens=graph.inputs(token_arcs).tolist(),
            token_frames=token_frames.tolist(),
            token_ends=token_ends.tolist(),
            token_arcs=token_arcs.tolist(),
            acoustic_score=total - self._scales.lm_scale * lm_score + self._scales.word_penalty * num_words,
            lm_score=lm_score,
            complete=ending.complete,
        )

    def _last_scores(self) -> np.ndarray:
        steps = self._cursor.steps
        return self._frontier.scores[: self._records.first[steps] - self._records.first[steps - 1]]

    def _last_states(self) -> np.ndarray:
        return self._frontier.hyps[: len(self._last_scores()), beam_search.STATE]

    def _open_ending(self) -> _Ending:
        is_inside_phrase = self._graph.is_inside_phrase(self._last_states())
        return _Ending(
            np.zeros(len(is_inside_phrase)), np.where(is_inside_phrase, -np.inf, 0), complete=False
        )

    def _final_ending(self) -> _Ending:
        scores = self._last_scores() + self._open_ending().scores
        costs = self._graph.final_costs(self._last_states()).astype(np.float64)
        can_end = (costs < np.inf) & (scores >= scores.max() - self._beams.beam)
        if not (self._has_paths and can_end.any()):
            return self._open_ending()
        costs[~can_end] = 0
        return _Ending(costs, np.where(can_end, -self._scales.lm_scale * costs, -np.inf), complete=True)

    def _trace_back(self, ending: _Ending) -> tuple[int, np.ndarray, np.ndarray]:
        """Return the best hypothesis's row in the frontier, its moves, and the frame of each."""
        last_step = self._cursor.steps - 1
        row = int(np.argmax(self._last_scores() + ending.scores))
        record = int(self._records.first[last_step]) + row
        moves, frames = beam_search.trace_back(self._records, last_step, record)
        return row, moves, frames

    def _result(self, ending: _Ending, lattice: Lattice | None) -> DecodeResult:
        _, moves, frames = self._trace_back(ending)
        takes_arc = moves >= 0
        outputs = self._graph.outputs(moves[takes_arc])
        labels = outputs[outputs > 0]
        label_frames = np.maximum(frames[takes_arc][outputs > 0], 0)
        return DecodeResult(self._graph.spell(labels), labels, label_frames, ending.complete, lattice)

    def _lattice(self, ending: _Ending) -> Lattice:
        steps = self._cursor.steps
        num_links = self._links.first[steps, 0]
        trace = SearchTrace(
            first_record=self._records.first[: steps + 1],
            forward=self._records.scores,
            first_link=self._links.first[: steps + 1],
            link_ends=self._links.ends[:num_links],
            link_weights=self._links.weights[:num_links],
            final_scores=ending.scores,
            final_costs=ending.costs,
        )
        weights = LatticeScales(self._scales.lm_scale, self._scales.word_penalty)
        return generate_lattice(self._graph, trace, ending.complete, self._beams.lattice_beam, weights)


def best_path(
    graph: DecodingGraph, log_probs: np.ndarray, config: SearchConfig, scales: Scales
) -> Hypothesis:
    """Return the best path for [frames, tokens] log probabilities, whose columns are the graph's tokens."""
    search = GraphSearch(graph, config, scales)
    search.advance(log_probs)
    return search.hypothesis()


def for_each_output(job: Callable[[np.ndarray], T], outputs: Sequence[np.ndarray]) -> list[T]:
    """Return `job` of each output, computed on torch's threads, the longest first.

    After an error or Ctrl-C in one thread, the others begin no further job.
    """
    results: dict[int, T] = {}
    stopped = threading.Event()

    def run(index: int) -> None:
        try:
            if not stopped.is_set():
                results[index] = job(outputs[index])
        except BaseException:
            stopped.set()
            raise

    indices = range(len(outputs))
    for_each(run, sorted(indices, key=lambda index: -len(outputs[index])))
    return [results[index] for index in indices]
