"""From a network's output to words: a first-pass search through a graph, then any second-pass scorers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.progress import progress
from asrkit.decoding.lattices import Lattice, LatticeScales, NbestList, nbest
from asrkit.decoding.rescoring import Scorer
from asrkit.decoding.result import DecodeResult, NetworkOutput
from asrkit.decoding.search.graph_search import (
    GraphSearch,
    Search,
    SearchConfig,
    apply_blank_penalty,
    for_each_output,
)
from asrkit.decoding.search.head_search import CtcSearch, HeadSearch, graph_scales, is_greedy
from asrkit.decoding.search.piece_search import PieceSearch
from asrkit.decoding.search.prefix_search import PrefixSearch
from asrkit.decoding.search.tdt_search import TdtSearch
from asrkit.decoding.search.transducer_search import TransducerSearch
from asrkit.decoding.timed.calibration import WITH_LM, WITHOUT_LM, Calibration
from asrkit.fsa.token_lm import TokenLm
from asrkit.lang.graphs.decoding_graph import DecodingGraph

_SEARCH_SCORES = ("acoustic", "lm")
_CTC_SEARCH = CtcSearch({})
_SEARCHES: dict[str, type[HeadSearch]] = {
    "ctc": CtcSearch,
    "transducer": TransducerSearch,
    "piece-ctc": PieceSearch,
    "tdt": TdtSearch,
}


def register_search(name: str, search: type[HeadSearch]) -> None:
    """Decode with `search` every model whose head has `search = name`."""
    if _SEARCHES.setdefault(name, search) is not search:
        raise AsrkitError(f'there is already a search called "{name}". Register yours under another name.')


def find_search(name: str) -> type[HeadSearch]:
    if name not in _SEARCHES:
        raise AsrkitError(
            f'the model\'s head needs the search "{name}", which is not built in. Give its Python file as --plugin.'
        )
    return _SEARCHES[name]


def build_search(name: str, head_weights: Mapping[str, np.ndarray]) -> HeadSearch:
    return find_search(name)(head_weights)


@dataclass(frozen=True)
class PipelineConfig:
    """How a model is decoded. An export stores it, and `Model.build_pipeline` builds a `Pipeline` from it."""

    method: str = "1best"
    head_search: str = "ctc"
    """The name of a registered search."""
    search: SearchConfig = field(default_factory=SearchConfig)
    scales: Mapping[str, float] = field(default_factory=dict)
    scorers: tuple[str, ...] = ()
    num_paths: int = 100
    prefix_beam: int = 0
    calibration: Calibration | None = None


class Candidates(NamedTuple):
    """What the second pass chooses from. Scores are stored unscaled, so tuning need not compute them again."""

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
    """The scales that were set or tuned. `scales` adds the defaults of the others."""
    scorers: Sequence[Scorer] = ()
    num_paths: int = 100
    """The length of an n-best list."""
    prefix_beam: int = 0
    """If it is not 0, a CTC prefix search of this width replaces `search`."""
    token_lm: TokenLm | None = None
    """For the prefix search."""
    search: HeadSearch = _CTC_SEARCH
    fitted_calibration: Calibration | None = None

    def with_scales(self, scales: Mapping[str, float]) -> Pipeline:
        return dataclasses.replace(self, given_scales={**self.given_scales, **scales})

    def with_graph(self, graph: DecodingGraph, config: SearchConfig) -> Pipeline:
        """Return a first pass over another graph, with this pipeline's search and scales."""
        return Pipeline(graph, config, self.scales, search=self.search)

    @property
    def scales(self) -> dict[str, float]:
        """Every scale by name. The second pass's scales default to those of the first."""
        scales = self.search.default_scales(self.has_lm) | dict(self.given_scales)
        scales.setdefault("rescoring_scale", scales["lm_scale"])
        scales.setdefault("rescoring_penalty", scales["word_penalty"])
        for scorer in self._adding_scorers:
            scales.setdefault(f"{scorer.name}_scale", scorer.default_scale)
        return scales

    @property
    def search_scale_names(self) -> list[str]:
        """The scales that can change what the search finds."""
        names = self.search.default_scales(self.has_lm)
        return [name for name in names if self.has_lm or not name.endswith("lm_scale")]

    @property
    def scorer_scale_names(self) -> list[str]:
        """The scales that can change which candidate is chosen."""
        if not self.scorers or any(scorer.needs_ref for scorer in self.scorers):
            return []
        return [*LatticeScales._fields, *(f"{scorer.name}_scale" for scorer in self._adding_scorers)]

    @property
    def needs_encoder(self) -> bool:
        return self.search.needs_encoder or any(scorer.needs_encoder for scorer in self.scorers)

    @property
    def lattice_weights(self) -> LatticeScales:
        """The weights under which the paths of a result's lattice compete."""
        return self._scorer_weights if self.scorers and not self._list_scorers else self._search_weights

    def new_search(self) -> Search:
        """Return the first pass of one utterance, to be fed `searched_frames` in any number of calls."""
        if not self.prefix_beam:
            return self.new_graph_search()
        scales = graph_scales(self.scales)
        return PrefixSearch(self.graph, self.token_lm, scales, self.prefix_beam, self.config.beam)

    def new_graph_search(self, with_lattice: bool = False) -> GraphSearch:
        return self.search.start(self.graph, self.config, self.scales, with_lattice)

    def searched_frames(self, output: NetworkOutput) -> np.ndarray:
        """Return the part of an output that the search reads."""
        return self.search.frames(output)

    def decode(self, output: NetworkOutput, with_lattice: bool = False) -> DecodeResult:
        """Return the best path of one utterance."""
        return self.decode_all([output], with_lattice)[0]

    def decode_all(self, outputs: Sequence[NetworkOutput], with_lattice: bool = False) -> list[DecodeResult]:
        """Return the best path of each utterance. The searches run on torch's threads."""
        if self.scorers and self.graph.context_graph:
            return self._decode_with_phrases(outputs, with_lattice)
        if self.scorers:
            return [self.choose(candidates) for candidates in self.candidates(outputs)]
        if self.prefix_beam:
            return for_each_output(self._search_prefixes, [output.log_probs for output in outputs])
        return self.search.search_all(outputs, self.graph, self.config, self.scales, with_lattice)

    def _decode_with_phrases(
        self, outputs: Sequence[NetworkOutput], with_lattice: bool
    ) -> list[DecodeResult]:
        """Scorers know only the graph's words, so only the utterances without a listed phrase are rescored."""
        results = dataclasses.replace(self, scorers=()).decode_all(outputs, with_lattice)
        plain = [
            i for i, result in enumerate(results) if result.labels.max(initial=0) < len(self.graph.words)
        ]
        without_phrases = dataclasses.replace(self, graph=dataclasses.replace(self.graph, context_graph=None))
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
        return is_greedy(self.graph, self.config)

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

    def _search_prefixes(self, log_probs: np.ndarray) -> DecodeResult:
        search = self.new_search()
        search.advance(log_probs)
        return search.finish()

    def _rescored_lattice(self, frames: np.ndarray) -> Lattice:
        search = self.new_graph_search(with_lattice=True)
        search.advance(frames)
        lattice = search.finish().lattice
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
