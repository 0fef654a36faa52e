"""The acoustic score of a word sequence as a whole, in place of that of its best alignment."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from asrkit.decoding.lattice.nbest import NbestList
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.scorers.scorer import Scorer
from asrkit.fsa.path_sum import path_sum
from asrkit.fsa.terms import TokenGraphTerm
from asrkit.lang.graphs.transcript_graphs import Spellings


def summed_scores(
    log_probs: np.ndarray, transcripts: Sequence[np.ndarray], spellings: Spellings
) -> np.ndarray:
    """Return the log probability of each array of word ids, over all its pronunciations and alignments."""
    graphs = spellings.graphs(transcripts)
    term = TokenGraphTerm(graphs, torch.zeros(len(graphs.source)))
    copies = torch.from_numpy(log_probs).expand(len(transcripts), -1, -1)
    lengths = np.full(len(transcripts), len(log_probs))
    _, term_scores = path_sum([term], copies, lengths, -np.inf)
    return term_scores[0].numpy()


class SummedScorer(Scorer):
    name = "acoustic"

    def __init__(self, spellings: Spellings) -> None:
        self._spellings = spellings

    def score(self, paths: NbestList, output: NetworkOutput) -> np.ndarray:
        if not paths.complete or len(paths.labels) == 1:
            return paths.acoustic
        return summed_scores(output.log_probs, paths.labels, self._spellings)
