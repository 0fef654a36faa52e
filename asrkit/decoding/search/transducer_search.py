"""The search of a stateless transducer: a beam search through a graph, or a batched greedy search.

A frame emits at most one token. The predictor sees the last two tokens, which are coded as one number, the context:
the earlier token · classes + the last token.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from asrkit.decoding.result import DecodeResult, NetworkOutput
from asrkit.decoding.search import beam_search
from asrkit.decoding.search.graph_search import GraphSearch, Scales, SearchConfig, apply_blank_penalty
from asrkit.decoding.search.head_search import HeadSearch, graph_scales, is_greedy
from asrkit.lang.graphs.decoding_graph import DecodingGraph

_LM_SCALE = 0.4
"""Where tuning starts. It is lower than for CTC, because the predictor is an LM too."""
_INTERNAL_LM_SCALE = 0.2
_GREEDY_BATCH = 64
_KEPT_CONTEXTS = 8192


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


class Joiner:
    """The predictor and the joiner of `models.heads.transducer.Transducer`, computed from its weights in numpy."""

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self.weights = weights
        self.num_classes = len(weights["output.bias"])
        self._predicted = functools.lru_cache(_KEPT_CONTEXTS)(self._predict)

    def _linear(self, name: str, x: np.ndarray) -> np.ndarray:
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def _predict(self, context: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictor's part of the joiner's input, and the internal LM's log probabilities.

        The internal LM is the joiner with the encoder's output set to zero (Variani et al. 2020). Blank gets 0.
        """
        weights = self.weights
        earlier, last = weights["embed.weight"][list(divmod(context, self.num_classes))]
        state = np.maximum(last * weights["last_gain"] + earlier * weights["earlier_gain"], 0)
        predicted = self._linear("from_predictor", state)
        internal_lm = self._linear("output", np.tanh(predicted + weights["from_encoder.bias"]))
        internal_lm[1:] = _log_softmax(internal_lm[1:])
        internal_lm[0] = 0
        return predicted, internal_lm

    def project(self, encoded: np.ndarray) -> np.ndarray:
        """Return the encoder's part of the joiner's input, [frames, joiner_dim]."""
        return self._linear("from_encoder", encoded)

    def scores(self, projected: np.ndarray, contexts: np.ndarray, internal_lm_scale: float) -> np.ndarray:
        """Return log probabilities − `internal_lm_scale` · the internal LM's, [contexts, classes].

        `projected` is one frame, or one for each context.
        """
        predicted, internal_lm = zip(*map(self._predicted, contexts.tolist()))
        log_probs = _log_softmax(self._linear("output", np.tanh(np.array(predicted) + projected)))
        return log_probs - internal_lm_scale * np.array(internal_lm) if internal_lm_scale else log_probs


class _BeamSearch(GraphSearch):
    """A beam search through a graph. Paths that reach one state with the same last two tokens are merged."""

    def __init__(
        self,
        graph: DecodingGraph,
        config: SearchConfig,
        scales: Scales,
        with_lattice: bool,
        joiner: Joiner,
        internal_lm_scale: float,
    ) -> None:
        super().__init__(graph, config, scales, with_lattice)
        self._joiner = joiner
        self._internal_lm_scale = internal_lm_scale
        self._max_contexts = config.max_contexts

    def advance(self, frames: np.ndarray) -> None:
        """Read the encoder's next output, [frames, width]."""
        joiner = self._joiner
        for frame in joiner.project(frames):
            hyps, hyp_scores, active = self._frontier
            contexts, rows = beam_search.best_contexts(
                hyps, hyp_scores, active[: self._cursor.num_active], self._max_contexts
            )
            scores = apply_blank_penalty(
                joiner.scores(frame, contexts, self._internal_lm_scale), self._scales.blank_penalty
            )
            self._run_steps(scores, 1, beam_search.Contexts(rows, joiner.num_classes))


def _greedy_search(
    every_encoded: Sequence[np.ndarray],
    graph: DecodingGraph,
    scales: Scales,
    joiner: Joiner,
    internal_lm_scale: float,
) -> list[DecodeResult]:
    """Return each utterance's likeliest token at each frame. `graph` has one state, with an arc for every token.

    Utterances of similar length go through the joiner together.
    """
    label_of = np.zeros(joiner.num_classes, np.int64)
    label_of[graph.arcs.input] = graph.arcs.output
    penalties = np.where(label_of < graph.first_suffix, scales.word_penalty, 0.0)
    penalties[0] = scales.blank_penalty

    results = {}
    longest_first = sorted(range(len(every_encoded)), key=lambda index: -len(every_encoded[index]))
    for start in range(0, len(longest_first), _GREEDY_BATCH):
        indices = longest_first[start : start + _GREEDY_BATCH]
        projected = [joiner.project(every_encoded[index]) for index in indices]
        tokens = np.zeros((len(indices), len(projected[0])), np.int64)
        contexts = np.zeros(len(indices), np.int64)
        for t in range(tokens.shape[1]):
            frames = np.array([each[t] for each in projected if t < len(each)])
            contexts = contexts[: len(frames)]
            best = (joiner.scores(frames, contexts, internal_lm_scale) - penalties).argmax(1)
            tokens[: len(frames), t] = best
            contexts = np.where(best > 0, contexts % joiner.num_classes * joiner.num_classes + best, contexts)
        for index, row in zip(indices, tokens):
            (label_frames,) = np.nonzero(row)
            labels = label_of[row[label_frames]]
            results[index] = DecodeResult(graph.spell(labels), labels, label_frames, complete=True)
    return [results[index] for index in range(len(every_encoded))]


class TransducerSearch(HeadSearch):
    needs_encoder = True

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        needed = (name for name in weights if not name.startswith("simple_"))  # the simple joiner only trains
        super().__init__({name.removeprefix("transducer."): weights[name] for name in needed})
        self._joiner = Joiner(self.weights)

    def default_scales(self, has_lm: bool) -> dict[str, float]:
        return Scales(lm_scale=_LM_SCALE)._asdict() | {"internal_lm_scale": _INTERNAL_LM_SCALE * has_lm}

    def frames(self, output: NetworkOutput) -> np.ndarray:
        if output.encoded is None:
            raise ValueError("a transducer's search needs the encoder's output")
        return output.encoded

    def start(
        self, graph: DecodingGraph, config: SearchConfig, scales: Mapping[str, float], with_lattice: bool
    ) -> GraphSearch:
        return _BeamSearch(
            graph, config, graph_scales(scales), with_lattice, self._joiner, scales["internal_lm_scale"]
        )

    def search_all(
        self,
        outputs: Sequence[NetworkOutput],
        graph: DecodingGraph,
        config: SearchConfig,
        scales: Mapping[str, float],
        with_lattice: bool,
    ) -> list[DecodeResult]:
        if with_lattice or not is_greedy(graph, config):
            return super().search_all(outputs, graph, config, scales, with_lattice)
        encoded = [self.frames(output) for output in outputs]
        return _greedy_search(encoded, graph, graph_scales(scales), self._joiner, scales["internal_lm_scale"])
