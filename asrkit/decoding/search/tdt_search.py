"""The search of a token-and-duration transducer: greedy, or a beam search with an LM, phrases or a grammar.

In the beam search, a token and a duration take a hypothesis to a later frame, where it waits. Hypotheses compete with
those on the same frame, and are dropped when one on a later frame is already better by the beam. The hypotheses of a
frame go through the predictor and the joint network together, and the predictor runs once for each prefix.

Once Parakeet has skipped a word it readily skips all the rest, at almost no cost, while every word costs something in
the model and in the LM. So the best path often lacks whole sentences. The greedy search never takes that first
unlikely step, so it runs first, and a hypothesis pays for falling far behind it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from asrkit.core.kernels import for_each
from asrkit.core.machine import num_threads
from asrkit.decoding.result import DecodeResult, NetworkOutput
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.decoding.search.head_search import graph_scales
from asrkit.decoding.search.letter_scorer import Prefix
from asrkit.decoding.search.piece_search import Beam, Hyp, PieceSearch, add_hyp, emit, log_add
from asrkit.decoding.search.tdt import Emission, TdtHead
from asrkit.lang.graphs.decoding_graph import DecodingGraph

_FREE_LAG = 6
_LAG_COST = 1.0
"""A hypothesis pays this for each letter by which it is behind the greedy search, beyond `_FREE_LAG`."""


class TdtSearch(PieceSearch):
    """Without an LM, phrases or a grammar, it is greedy if `max_active` is 1, as it is by default."""

    needs_encoder = True
    default_config = SearchConfig(beam=6.0, max_active=1, max_contexts=4)

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__(weights)
        self._head = TdtHead(weights)

    def frames(self, output: NetworkOutput) -> np.ndarray:
        if output.encoded is None:
            raise ValueError("a transducer's search needs the encoder's output")
        weights = self.weights
        if "encoder_projector.weight" in weights:  # in a run of train.py, it is a layer of the head
            return output.encoded @ weights["encoder_projector.weight"].T + weights["encoder_projector.bias"]
        return output.encoded

    def search_all(
        self,
        outputs: Sequence[NetworkOutput],
        graph: DecodingGraph,
        config: SearchConfig,
        scales: Mapping[str, float],
        with_lattice: bool,
    ) -> list[DecodeResult]:
        if graph.letters or config.max_active > 1:
            return super().search_all(outputs, graph, config, scales, with_lattice)
        beam = Beam(graph, config, graph_scales(scales))
        penalties = beam.penalties + np.float32(scales["word_penalty"]) * graph.starts_word(beam.labels)
        paths: dict[int, list[Emission]] = {}

        def search(batch: range) -> None:
            paths.update(
                zip(batch, self._head.search_greedily([self.frames(outputs[i]) for i in batch], penalties))
            )

        threads = min(num_threads(), len(outputs))
        for_each(search, [range(first, len(outputs), threads) for first in range(threads)])
        return [
            beam.result(path, True, beam.linear_lattice(path) if with_lattice else None)
            for _, path in sorted(paths.items())
        ]

    def _predict(self, prefixes: Sequence[Prefix]) -> np.ndarray:
        """Return the predictor's state after each prefix, computing those that are not cached."""
        if new := [prefix for prefix in prefixes if prefix.predicted is None]:
            before = np.array([prefix.parent.predicted for prefix in new if prefix.parent])
            for prefix, state in zip(new, self._head.predict(before, [prefix.tokens[-1] for prefix in new])):
                prefix.predicted = state
        return np.array([prefix.predicted for prefix in prefixes])

    def _moves(self, of_durations: Sequence[float], least: int) -> list[tuple[int, float]]:
        """Return the durations with their log probabilities, the likeliest first. Shorter ones count as `least`."""
        moves: dict[int, float] = {}
        for duration, log_prob in zip(np.maximum(self._head.durations, least).tolist(), of_durations):
            moves[duration] = log_add(moves.get(duration, -math.inf), log_prob)
        return sorted(moves.items(), key=lambda move: -move[1])

    def _count_greedy_letters(self, beam: Beam, frames: np.ndarray) -> list[int]:
        """Return the number of letters that the greedy search writes before each frame, [frames + 1]."""
        counts = np.zeros(len(frames) + 1, np.int64)
        for each in self._head.search_greedily([frames], beam.penalties)[0]:
            counts[each.frame + 1] += len(beam.scorer.letters_of[each.token])
        return counts.cumsum().tolist()

    def _run(self, beam: Beam, frames: np.ndarray) -> Iterable[Hyp]:
        end = len(frames)
        first = beam.start()
        first.prefix.predicted = self._head.start
        waiting: defaultdict[int, dict[Prefix, Hyp]] = defaultdict(dict, {0: {first.prefix: first}})
        del first  # it is the root of the prefix tree, and would keep all of it alive
        best = [-math.inf] * (end + 1)  # the best settled score that has reached each frame
        reach = 1 + max(1, *self._head.durations)

        due = self._count_greedy_letters(beam, frames)

        def lag(prefix: Prefix, frame: int) -> float:
            return _LAG_COST * max(0, due[frame] - _FREE_LAG - len(prefix.letters))

        def arrive(frame: int, hyp: Hyp) -> None:
            frame = min(frame, end)
            hyp.acoustic -= lag(hyp.prefix, frame)
            if hyp.score >= best[frame] - beam.width:
                best[frame] = max(best[frame], hyp.settled)
                add_hyp(waiting[frame], hyp)

        for t in range(end):
            for symbols in range(1, self._head.max_symbols + 1):
                active = beam.prune(waiting.pop(t, {}).values(), max(best[t + 1 : t + reach]) - beam.width)
                if not active:
                    break
                log_probs, of_durations = self._head.join(
                    frames[t], self._predict([hyp.prefix for hyp in active])
                )
                scores = log_probs - beam.penalties
                floor = (
                    max(hyp.settled + top for hyp, top in zip(active, scores.max(1).tolist())) - beam.width
                )
                for row, (hyp, durations) in enumerate(zip(active, of_durations.tolist())):
                    before = hyp.acoustic + lag(hyp.prefix, t)
                    for duration, log_prob in self._moves(durations, 1):
                        acoustic = before + float(scores[row, 0]) + log_prob
                        arrive(t + duration, Hyp(hyp.prefix, acoustic, hyp.sources))
                    moves = self._moves(durations, int(symbols == self._head.max_symbols))
                    for token, score, child in beam.extend(hyp, scores[row], floor):
                        for duration, log_prob in moves:
                            acoustic = before + score + log_prob
                            if (
                                acoustic + child.score
                                < max(best[min(t + duration, end) : t + reach]) - beam.width
                            ):
                                continue
                            arrive(
                                t + duration, emit(hyp, child, acoustic, Emission(token, t, duration, score))
                            )
        return waiting[end].values()
