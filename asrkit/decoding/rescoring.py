"""The second pass: scorers, which rescore a lattice or its n-best list. The n-gram scorer is in ngram_rescoring.py.

Decoding must work without torch, so the scorers that need it import it when they run.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from rapidfuzz.distance import Levenshtein

from asrkit.decoding.lattices import Lattice, LatticeScales, NbestList
from asrkit.decoding.result import NetworkOutput
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.transcript_graphs import Spellings

if TYPE_CHECKING:
    from asrkit.models.heads.attention_decoder import AttentionDecoder
    from asrkit.models.language.causal_lm import CausalLm

_PATHS_AT_ONCE = 50


class Scorer:
    """A named score for the paths of a search. Set `name`, and override `score`, or `rescore` with `takes_lattices`."""

    name = ""
    """The scores "acoustic" and "lm" replace the search's own. Any other is added to them, times a scale that is
    called `{name}_scale` and is tuned like the other scales."""
    default_scale = 0.5
    """The scale's value before tuning."""
    takes_lattices = False
    """Whether it scores whole lattices. Such scorers run first, and the n-best list is drawn after them."""
    needs_encoder = False
    """Whether it reads `NetworkOutput.encoded`."""
    needs_ref = False
    """Whether it reads `NetworkOutput.ref`, which only prepared test sets have."""
    version = ""
    """A fingerprint of its other inputs, such as an LM. When it changes, the scale is tuned again."""

    def score(self, paths: NbestList, output: NetworkOutput) -> np.ndarray:
        """Return a log score for each path, [paths]. The blank penalty is already in `output.log_probs`."""
        raise NotImplementedError

    def rescore(self, lattice: Lattice, weights: LatticeScales) -> Lattice:
        """Return the lattice with this scorer's scores. `weights` are the search's, for pruning."""
        raise NotImplementedError

    def save(self, export: Path) -> None:
        """Write the files that the scorer needs into an export's folder."""


class OracleScorer(Scorer):
    """Picks the paths with the fewest errors against the reference, which bounds what any rescoring can gain."""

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


def summed_scores(
    log_probs: np.ndarray, transcripts: Sequence[np.ndarray], spellings: Spellings
) -> np.ndarray:
    """Return the log probability of each array of word ids, over all its pronunciations and alignments."""
    import torch

    from asrkit.fsa.path_sum import path_sum
    from asrkit.fsa.terms import TokenGraphTerm

    graphs = spellings.graphs(transcripts)
    term = TokenGraphTerm(graphs, torch.zeros(len(graphs.source)))
    copies = torch.from_numpy(log_probs).expand(len(transcripts), -1, -1)
    lengths = np.full(len(transcripts), len(log_probs))
    _, term_scores = path_sum([term], copies, lengths, -np.inf)
    return term_scores[0].numpy()


class SummedScorer(Scorer):
    """Replaces the acoustic score of a path's best alignment by the sum over all its alignments and pronunciations."""

    name = "acoustic"

    def __init__(self, spellings: Spellings) -> None:
        self._spellings = spellings

    def score(self, paths: NbestList, output: NetworkOutput) -> np.ndarray:
        if not paths.complete or len(paths.labels) == 1:
            return paths.acoustic
        return summed_scores(output.log_probs, paths.labels, self._spellings)


class AttentionScorer(Scorer):
    """The attention decoder's log probability of each path's tokens."""

    name = "attention"
    needs_encoder = True

    def __init__(self, decoder: AttentionDecoder, spellings: Spellings) -> None:
        self._decoder = decoder
        self._spellings = spellings

    def score(self, paths: NbestList, output: NetworkOutput) -> np.ndarray:
        import torch

        device = self._decoder.output.weight.device
        encoded = torch.from_numpy(output.encoded)[None].to(device)  # [1, frames, width]
        lengths = torch.tensor([encoded.shape[1]])
        targets = [self._spellings.first(labels) for labels in paths.labels]
        with torch.inference_mode():
            losses = [
                self._decoder.loss(encoded, lengths, targets[first : first + _PATHS_AT_ONCE], smoothed=False)
                for first in range(0, len(targets), _PATHS_AT_ONCE)
            ]
        return -torch.cat(losses).cpu().numpy()


class NeuralLmScorer(Scorer):
    """A neural LM's log probability of each path, minus the n-gram's.

    So `neural_scale` interpolates between the two LMs, and `rescoring_scale` remains their total weight. The two
    scales can then be tuned one at a time.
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
