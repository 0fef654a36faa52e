"""A neural LM's log probability of each path's words."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from asrkit.decoding.lattice.nbest import NbestList
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.scorers.scorer import Scorer
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.models.language.causal_lm import CausalLm


class NeuralLmScorer(Scorer):
    """Its score is what the neural LM gives a path beyond the n-gram.

    So `neural_scale` moves weight from the n-gram to it, and `rescoring_scale` stays the weight of both together.
    The two can then be tuned one at a time.
    """

    name = "neural"

    def __init__(self, lm: CausalLm, graph: DecodingGraph) -> None:
        self._lm = lm
        self._graph = graph
        self.version = lm.version

    def score(self, paths: NbestList, output: NetworkOutput) -> np.ndarray:
        sentences = [self._graph.spell(labels) for labels in paths.labels]
        return self._lm.log_probs(sentences) - paths.lm

    def save(self, export: Path) -> None:
        self._lm.save(export)
