"""From network outputs to words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from asrkit.core.settings import bounded
from asrkit.decoding import beam_search
from asrkit.decoding.graph import DecodingGraph
from asrkit.fsa.cpu.threads import for_each


@dataclass(frozen=True)
class SearchConfig:
    beam: float = bounded(14.0, 0, above=True)
    """Drop paths this far below the best one, in natural-log units."""
    max_active: int = bounded(4000, 1)
    """Keep at most this many paths a frame."""


class Scales(NamedTuple):
    """A path scores acoustic + lm_scale · LM − word_penalty · words − blank_penalty · blank frames."""

    lm_scale: float = 1.0
    blank_penalty: float = 0.0
    word_penalty: float = 0.0


class Hypothesis(NamedTuple):
    words: list[str]
    tokens: list[int]
    """Columns of the network's output."""
    token_frames: list[int]
    """The frame on which each token begins."""
    acoustic_score: float
    """With the blank penalty."""
    lm_score: float
    """Before scaling."""
    complete: bool
    """False if no path reached a final state, and this is the best partial one."""


def search(
    graph: DecodingGraph, outputs: Sequence[np.ndarray], config: SearchConfig, scales: Scales, blank: int = 0
) -> list[Hypothesis]:
    """Return the best path for each [frames, tokens] array of log probabilities, using torch's threads.

    `blank` is its column. The other columns are the graph's tokens in order.
    """
    arcs, classes = graph.arcs, len(graph.tokens)
    if not 0 <= blank < classes or any(x.ndim != 2 or x.shape[1] != classes for x in outputs):
        raise ValueError(
            f"outputs must each have shape [frames, {classes}], and blank must be one of the columns"
        )
    columns = np.append(blank, np.delete(np.arange(classes), blank))
    arrays = (arcs.first_arc, arcs.target, arcs.input, arcs.output, arcs.cost)
    numbers = (float(config.beam), float(scales.lm_scale), float(scales.word_penalty))
    results: dict[int, Hypothesis] = {}

    def job(row: int) -> None:
        x = np.ascontiguousarray(outputs[row][:, columns], np.float32)
        x[:, 0] -= scales.blank_penalty
        x[~(x < np.inf)] = -np.inf
        path, frames, score, state, complete = beam_search.best_path(
            x, arcs.start, arrays, arcs.final_cost, numbers, config.max_active
        )
        words = [graph.words[word] for word in arcs.output[path] if word]
        lm_score = -float(arcs.cost[path].sum(dtype=np.float64) + (arcs.final_cost[state] if complete else 0))
        acoustic = score - scales.lm_scale * lm_score + scales.word_penalty * len(words)
        tokens = arcs.input[path]
        results[row] = Hypothesis(
            words,
            columns[tokens[tokens > 0]].tolist(),
            frames[tokens > 0].tolist(),
            acoustic,
            lm_score,
            complete,
        )

    for_each(job, sorted(range(len(outputs)), key=lambda row: -len(outputs[row])))
    return [results[row] for row in range(len(outputs))]
