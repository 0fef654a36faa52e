"""The search that a head names in `Head.search`. It is plain numpy, so an export can run it without torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from asrkit.decoding.result import DecodeResult, NetworkOutput
from asrkit.decoding.search.graph_search import GraphSearch, Scales, SearchConfig, for_each_output
from asrkit.lang.graphs.decoding_graph import DecodingGraph

EXTERNAL_CTC_SCALES = Scales(lm_scale=0.3, blank_penalty=0.5)
"""For a CTC model that has no tuned scales. Chosen with facebook/wav2vec2-base-960h on LibriSpeech's dev-clean."""


def graph_scales(scales: Mapping[str, float]) -> Scales:
    """Return the three scales that every graph search takes."""
    return Scales(*(scales[name] for name in Scales._fields))


def is_greedy(graph: DecodingGraph, config: SearchConfig) -> bool:
    """Return whether one path is kept, and any token may follow any other at no cost."""
    arcs = graph.arcs
    is_token_loop = len(arcs.final_cost) == 1 and len(arcs.input) == len(graph.tokens) - 1
    return is_token_loop and not graph.has_costs and config.max_active == 1


class HeadSearch:
    """The base class of every head's search. As it is, it searches the CTC layer's output through the graph.

    To score frames with a head's own layers, set `needs_encoder` and override `frames`. If the scores depend on the
    path so far, as a transducer's do, override `start` with a subclass of `GraphSearch`.
    """

    needs_encoder = False
    """Whether it reads the encoder's output, and not the CTC layer's."""
    default_config = SearchConfig()
    """For a model that stores no settings of its own."""
    external_lm_scales: Mapping[str, float] = EXTERNAL_CTC_SCALES._asdict()
    """For a user's LM on a model that has no tuned scales."""
    tuning_start: Mapping[str, float] = {}
    """With an LM, tuning starts from these in place of `default_scales`."""

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self.weights = weights
        """The head's `state_dict`. An export stores this attribute, so a subclass may drop what only training needs."""

    def default_scales(self, has_lm: bool) -> dict[str, float]:
        """Return the search's scales, at the values from which tuning starts."""
        return Scales()._asdict()

    def frames(self, output: NetworkOutput) -> np.ndarray:
        """Return what the search's `advance` reads, a row for each frame."""
        return output.log_probs

    def start(
        self, graph: DecodingGraph, config: SearchConfig, scales: Mapping[str, float], with_lattice: bool
    ) -> GraphSearch:
        """Return the search of one utterance, before its first frame."""
        return GraphSearch(graph, config, graph_scales(scales), with_lattice)

    def search_all(
        self,
        outputs: Sequence[NetworkOutput],
        graph: DecodingGraph,
        config: SearchConfig,
        scales: Mapping[str, float],
        with_lattice: bool,
    ) -> list[DecodeResult]:
        """Return the best path of each utterance. Each thread searches one utterance at a time."""

        def search_one(frames: np.ndarray) -> DecodeResult:
            search = self.start(graph, config, scales, with_lattice)
            search.advance(frames)
            return search.finish()

        return for_each_output(search_one, [self.frames(output) for output in outputs])


class CtcSearch(HeadSearch):
    """The search of CTC and LF-MMI heads. Most models that were trained from scratch are tuned to near these scales."""

    tuning_start: Mapping[str, float] = {"lm_scale": 0.9, "blank_penalty": 0.0, "word_penalty": 1.0}
