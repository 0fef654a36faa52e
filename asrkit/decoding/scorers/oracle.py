"""The choice that a scorer which knew the reference would make: a bound on all rescoring."""

from __future__ import annotations

import numpy as np
from rapidfuzz.distance import Levenshtein

from asrkit.decoding.lattice.nbest import NbestList
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.scorers.scorer import Scorer
from asrkit.lang.graphs.decoding_graph import DecodingGraph


class OracleScorer(Scorer):
    """Only the paths with the fewest errors keep their score."""

    name = "acoustic"
    needs_ref = True

    def __init__(self, graph: DecodingGraph) -> None:
        self._graph = graph

    def score(self, paths: NbestList, output: NetworkOutput) -> np.ndarray:
        assert output.ref is not None
        errors = np.array(
            [Levenshtein.distance(output.ref, self._graph.spell(labels)) for labels in paths.labels]
        )
        return np.where(errors == errors.min(), paths.acoustic, -np.inf)
