"""The one way from a network's output to words: a search, and then any scorers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from asrkit.core.progress import progress
from asrkit.decoding.lattice.nbest import NbestList, nbest
from asrkit.decoding.lattice.word_lattice import Lattice, LatticeScales
from asrkit.decoding.result import DecodeResult, NetworkOutput
from asrkit.decoding.scorers.scorer import Scorer
from asrkit.decoding.search.graph_search import (
    GraphSearch,
    Scales,
    Search,
    SearchConfig,
    apply_blank_penalty,
    for_each_output,
)
from asrkit.decoding.search.joiner import Joiner
from asrkit.decoding.search.prefix_search import PrefixSearch
from asrkit.decoding.search.transducer_search import TransducerSearch, greedy_search
from asrkit.decoding.timed.calibration import WITH_LM, WITHOUT_LM, Calibration
from asrkit.fsa.token_lm import TokenLm
from asrkit.lang.graphs.decoding_graph import DecodingGraph

_SEARCH_SCORES = ("acoustic", "lm")
_INTERNAL_LM_SCALE = 0.2
_TRANSDUCER_LM_SCALE = 0.4
"""Where tuning starts. A transducer has an LM of its own."""


class Candidates(NamedTuple):
    """What the second pass chooses from. The scores are kept apart, so that tuning need not compute them again."""

    lattice: Lattice
    paths: NbestList | None
    """None if every scorer takes whole lattices."""
    added: Mapping[str, np.ndarray]
    """Each added score, [paths], under the name of its scale."""


@dataclass(frozen=True, eq=False)
class Pipeline:
    graph: DecodingGraph
    config: SearchConfig = field(default_factory=SearchConfig)
    given_scales: Mapping[str, float] = field(default_factory=dict)
    """Those that are not given have the defaults that `scales` shows."""
    scorers: Sequence[Scorer] = ()
    num_paths: int = 100
    """The length of an n-best list."""
    prefix_beam: int = 0
    """If it is not 0, a CTC prefix search of this width takes the place of the search for the best path."""
    token_lm: TokenLm | None = None
    """For the prefix search."""
    joiner: Joiner | None = None
    """A transducer's. The search then reads the encoder's output, and not the CTC layer's."""
    fitted_calibration: Calibration | None = None

    def with_scales(self, scales: Mapping[str, float]) -> Pipeline:
        return dataclasses.replace(self, given_scales={**self.given_scales, **scales})

    def with_graph(self, graph: DecodingGraph, config: SearchConfig) -> Pipeline:
        """Return a first pass over another graph, with this pipeline's search and scales."""
        return Pipeline(graph, config, self.scales, joiner=self.joiner)

    @property
    def scales(self) -> dict[str, float]:
        """Every scale by name. The second pass starts from those of the search."""
        defaults = Scales(lm_scale=_TRANSDUCER_LM_SCALE) if self.joiner else Scales()
        scales = defaults._asdict() | dict(self.given_scales)
        if self.joiner:
            scales.setdefault("internal_lm_scale", _INTERNAL_LM_SCALE if self.has_lm else 0.0)
        scales.setdefault("rescoring_scale", scales["lm_scale"])
        scales.setdefault("rescoring_penalty", scales["word_penalty"])
        for scorer in self._adding_scorers:
            scales.setdefault(f"{scorer.name}_scale", scorer.default_scale)
        return scales

    @property
    def search_scale_names(self) -> list[str]:
        """The scales that can change what the search finds."""
        if not self.has_lm:
            return [name for name in Scales._fields if name != "lm_scale"]
        return [*Scales._fields, "internal_lm_scale"] if self.joiner else [*Scales._fields]

    @property
    def scorer_scale_names(self) -> list[str]:
        """The scales that can change which candidate is chosen."""
        if not self.scorers or any(scorer.needs_ref for scorer in self.scorers):
            return []
        return [*LatticeScales._fields, *(f"{scorer.name}_scale" for scorer in self._adding_scorers)]

    @property
    def needs_encoder(self) -> bool:
        return bool(self.joiner) or any(scorer.needs_encoder for scorer in self.scorers)

    @property
    def lattice_weights(self) -> LatticeScales:
        """The weights under which the paths of a result's lattice compete."""
        return self._scorer_weights if self.scorers and not self._list_scorers else self._search_weights

    def new_search(self, with_lattice: bool = False) -> Search:
        """Return the search of one utterance. A prefix search makes no lattice."""
        if self.prefix_beam:
            return PrefixSearch(
                self.graph, self.token_lm, self._search_scales, self.prefix_beam, self.config.beam
            )
        return self.new_graph_search(with_lattice)

    def new_graph_search(self, with_lattice: bool = False) -> GraphSearch:
        arguments = (self.graph, self.config, self._search_scales, with_lattice)
        if self.joiner:
            return TransducerSearch(*arguments, self.joiner, self.scales["internal_lm_scale"])
        return GraphSearch(*arguments)

    def searched_frames(self, output: NetworkOutput) -> np.ndarray:
        """Return the part of an output that the search reads."""
        if not self.joiner:
            return output.log_probs
        if output.encoded is None:
            raise ValueError("a transducer's search needs the encoder's output")
        return output.encoded

    def decode(self, output: NetworkOutput, with_lattice: bool = False) -> DecodeResult:
        """Return the best path of one utterance."""
        return self.decode_all([output], with_lattice)[0]

    def decode_all(self, outputs: Sequence[NetworkOutput], with_lattice: bool = False) -> list[DecodeResult]:
        """Return the best path of each utterance. The searches run on torch's threads."""
        if self.scorers and self.graph.detour:
            return self._decode_with_phrases(outputs, with_lattice)
        if self.scorers:
            return [self.choose(candidates) for candidates in self.candidates(outputs)]
        every_frames = [self.searched_frames(output) for output in outputs]
        if self.joiner and self.is_greedy and not with_lattice:
            internal_lm_scale = self.scales["internal_lm_scale"]
            return greedy_search(
                every_frames, self.graph, self._search_scales, self.joiner, internal_lm_scale
            )
        return for_each_output(lambda frames: self._search(frames, with_lattice), every_frames)

    def _decode_with_phrases(
        self, outputs: Sequence[NetworkOutput], with_lattice: bool
    ) -> list[DecodeResult]:
        """The scorers know only the graph's words, so they get the utterances in which no phrase was found."""
        results = dataclasses.replace(self, scorers=()).decode_all(outputs, with_lattice)
        plain = [
            i for i, result in enumerate(results) if result.labels.max(initial=0) < len(self.graph.words)
        ]
        without_phrases = dataclasses.replace(self, graph=dataclasses.replace(self.graph, detour=None))
        for index, result in zip(plain, without_phrases.decode_all([outputs[index] for index in plain])):
            results[index] = result
        return results

    def candidates(self, outputs: Sequence[NetworkOutput]) -> list[Candidates]:
        """Return each utterance's candidates, which depend on the search's scales alone."""
        lattices = for_each_output(
            self._rescored_lattice, [self.searched_frames(output) for output in outputs]
        )
        if not self._list_scorers:
            return [Candidates(lattice, None, {}) for lattice in lattices]
        pairs = progress(
            zip(lattices, outputs), "scoring", len(outputs), "utterances", disable=len(outputs) == 1
        )
        return [self._scored_list(lattice, output) for lattice, output in pairs]

    def choose(self, candidates: Candidates) -> DecodeResult:
        """Return the best of the candidates under the second pass's scales."""
        lattice, paths, added = candidates
        if paths is None:
            arcs = lattice.best_arcs(self._scorer_weights)
            labels = lattice.label[arcs]
            label_frames = lattice.frame[lattice.target[arcs]]
        else:
            scales = self.scales
            totals = paths.scores(self._scorer_weights)
            for name, scores in added.items():
                totals = totals + scales[name] * scores
            best = int(np.argmax(totals))
            labels = paths.labels[best]
            label_frames = paths.label_frames[best]
        return DecodeResult(self.graph.spell(labels), labels, label_frames, lattice.complete, lattice)

    @property
    def calibration(self) -> Calibration:
        return self.fitted_calibration or (WITH_LM if self.has_lm else WITHOUT_LM)

    @property
    def has_lm(self) -> bool:
        return self.graph.has_costs

    @property
    def is_greedy(self) -> bool:
        """One path is kept, and any token may follow any other at no cost."""
        arcs = self.graph.arcs
        is_free = (
            len(arcs.final_cost) == 1 and len(arcs.input) == len(self.graph.tokens) - 1 and not self.has_lm
        )
        return is_free and self.config.max_active == 1

    @property
    def _search_scales(self) -> Scales:
        scales = self.scales
        return Scales(*(scales[name] for name in Scales._fields))

    @property
    def _list_scorers(self) -> list[Scorer]:
        return [scorer for scorer in self.scorers if not scorer.takes_lattices]

    @property
    def _adding_scorers(self) -> list[Scorer]:
        return [scorer for scorer in self._list_scorers if scorer.name not in _SEARCH_SCORES]

    @property
    def _search_weights(self) -> LatticeScales:
        scales = self.scales
        return LatticeScales(scales["lm_scale"], scales["word_penalty"])

    @property
    def _scorer_weights(self) -> LatticeScales:
        scales = self.scales
        return LatticeScales(scales["rescoring_scale"], scales["rescoring_penalty"])

    def _search(self, frames: np.ndarray, with_lattice: bool) -> DecodeResult:
        search = self.new_search(with_lattice)
        search.advance(frames)
        return search.finish()

    def _rescored_lattice(self, frames: np.ndarray) -> Lattice:
        lattice = self._search(frames, with_lattice=True).lattice
        assert lattice is not None
        for scorer in self.scorers:
            if scorer.takes_lattices:
                lattice = scorer.rescore(lattice, self._search_weights)
        return lattice

    def _scored_list(self, lattice: Lattice, output: NetworkOutput) -> Candidates:
        paths = nbest(lattice, self._search_weights, self.num_paths)
        output = output._replace(
            log_probs=apply_blank_penalty(output.log_probs, self.scales["blank_penalty"])
        )
        added = {}
        for scorer in self._list_scorers:
            scores = np.asarray(scorer.score(paths, output))
            if scores.shape != paths.acoustic.shape:
                raise ValueError(
                    f"the scorer {scorer.name} gave {list(scores.shape)} for {len(paths.labels)} paths"
                )
            if scorer.name == "acoustic":
                paths = paths._replace(acoustic=scores)
            elif scorer.name == "lm":
                paths = paths._replace(lm=scores)
            else:
                added[f"{scorer.name}_scale"] = scores
        return Candidates(lattice, paths, added)
