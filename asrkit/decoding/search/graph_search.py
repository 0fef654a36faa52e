"""From network outputs to best paths and lattices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from asrkit.core.compute.threads import for_each
from asrkit.core.settings import bounded
from asrkit.decoding.lattice.building import word_lattice
from asrkit.decoding.lattice.word_lattice import Lattice
from asrkit.decoding.search import beam_search
from asrkit.decoding.search.graph import DecodingGraph

T = TypeVar("T")


@dataclass(frozen=True)
class SearchConfig:
    beam: float = bounded(16.0, 0, above=True)
    """Drop paths this far below the best one, in natural-log units."""
    max_active: int = bounded(2000, 1)
    """Keep at most this many paths a frame."""
    lattice_beam: float = bounded(8.0, 0, above=True)
    """A lattice keeps the paths that end up this close to the best one."""


class Scales(NamedTuple):
    """A path scores acoustic + lm_scale · LM − word_penalty · words − blank_penalty · blank frames."""

    lm_scale: float = 1.0
    blank_penalty: float = 0.0
    word_penalty: float = 0.0


class Hypothesis(NamedTuple):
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


def penalized(x: np.ndarray, blank_penalty: float) -> np.ndarray:
    """Return a float32 copy with the penalty taken from blank, and with -inf for NaN."""
    x = np.array(x, np.float32, order="C")
    x[:, 0] -= blank_penalty
    x[~(x < np.inf)] = -np.inf
    return x


def for_each_output(job: Callable[[np.ndarray], T], outputs: Sequence[np.ndarray]) -> list[T]:
    """Return `job` of each output, computed on torch's threads, the longest first."""
    results: dict[int, T] = {}
    longest_first = sorted(range(len(outputs)), key=lambda row: -len(outputs[row]))
    for_each(lambda row: results.__setitem__(row, job(outputs[row])), longest_first)
    return [results[row] for row in range(len(outputs))]


def _run(graph: DecodingGraph, x: np.ndarray, config: SearchConfig, scales: Scales, lattice: bool) -> Any:
    if x.ndim != 2 or x.shape[1] != len(graph.tokens):
        raise ValueError(f"outputs must each have shape [frames, {len(graph.tokens)}], not {list(x.shape)}")
    arcs = graph.arcs
    return beam_search.run(
        penalized(x, scales.blank_penalty),
        arcs.start,
        (arcs.first_arc, arcs.target, arcs.input, arcs.output, arcs.cost, graph.first_suffix),
        arcs.final_cost,
        (float(scales.lm_scale), float(scales.word_penalty)),
        float(config.beam),
        config.max_active,
        float(config.lattice_beam * lattice),
    )


def best_path(graph: DecodingGraph, x: np.ndarray, config: SearchConfig, scales: Scales) -> Hypothesis:
    """Search [frames, tokens] log probabilities, whose columns are the graph's tokens."""
    complete, (moves, frames, score, final_cost), _ = _run(graph, x, config, scales, lattice=False)
    arcs, taken = graph.arcs, moves >= 0
    path, reads = moves[taken], np.zeros(len(moves), bool)
    reads[taken] = arcs.input[path] > 0
    breaks = np.append(frames[reads | (moves == beam_search.TO_BLANK)], frames.max(initial=0) + 1)
    labels = arcs.output[path][arcs.output[path] > 0]
    lm_score = -float(arcs.cost[path].sum(dtype=np.float64) + final_cost)
    return Hypothesis(
        graph.spell(labels),
        arcs.input[moves[reads]].tolist(),
        frames[reads].tolist(),
        breaks[np.searchsorted(breaks, frames[reads], "right")].tolist(),
        moves[reads].tolist(),
        score - scales.lm_scale * lm_score + scales.word_penalty * int((labels < graph.first_suffix).sum()),
        lm_score,
        complete,
    )


def search(
    graph: DecodingGraph, outputs: Sequence[np.ndarray], config: SearchConfig, scales: Scales
) -> list[Hypothesis]:
    return for_each_output(lambda x: best_path(graph, x, config, scales), outputs)


def search_lattice(graph: DecodingGraph, x: np.ndarray, config: SearchConfig, scales: Scales) -> Lattice:
    complete, _, searched = _run(graph, x, config, scales, lattice=True)
    return word_lattice(graph, searched, complete, config.lattice_beam, scales.lm_scale, scales.word_penalty)
