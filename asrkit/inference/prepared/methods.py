"""The decoding methods. Each is a name for a graph and a list of scorers."""

from __future__ import annotations

import dataclasses
import functools
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.data.data_dir import DataDir
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.scorers.ngram import NgramScorer
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.inference.loading.runs import load_neural_lm
from asrkit.inference.loading.trained_model import TrainedModel
from asrkit.inference.prepared import method_models
from asrkit.inference.scorers import NGRAM_SCORERS, ScorerContext, build_scorers
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.lm.lm_files import LmSource

Method = Literal[
    "1best",
    "ctc-decoding",
    "token-lm",
    "nbest",
    "nbest-oracle",
    "nbest-rescoring",
    "whole-lattice-rescoring",
    "attention-decoder",
    "greedy-search",
    "modified-beam-search",
]
_SCORERS_OF_METHOD = {
    "nbest": ["summed"],
    "nbest-oracle": ["oracle"],
    "nbest-rescoring": ["ngram"],
    "whole-lattice-rescoring": ["lattice-ngram"],
    "attention-decoder": ["attention"],
}
_WITHOUT_WORD_GRAPH = ("ctc-decoding", "token-lm", "greedy-search", "modified-beam-search")
_OF_TRANSDUCERS = ("greedy-search", "modified-beam-search")


@dataclass(frozen=True)
class MethodConfig:
    method: Method | None = None
    """1best searches H∘L∘G. ctc-decoding uses no word LM, and token-lm an n-gram of tokens. The others choose
    from 1best's lattice: by the sum over alignments, by the reference, by a larger LM or by the attention decoder.
    A transducer also has greedy-search, and modified-beam-search with or without --lm. By default the one that the
    model's head names, which for all built-in ones is 1best."""
    scorers: tuple[str, ...] = ()
    """More scorers, after the method's own: ngram, lattice-ngram, attention, summed, or one from --plugin."""
    prefix_beam: int = bounded(0, 0, 1000)
    """ctc-decoding: keep this many prefixes, each summed over its alignments. With 0, take the best path."""
    num_paths: int = bounded(100, 1, 100_000)
    """The length of an n-best list."""
    lm: Path | None = None
    """For rescoring, attention-decoder and token-lm: an ARPA file, or text to estimate an LM from. By default
    the text that prepare.sh used. What prepare.sh added to its LM is added to this one too."""
    lm_order: int | None = bounded(None, 1, 8)
    """The order of that estimate. By default 4, or 6 over characters."""
    search: SearchConfig = field(default_factory=SearchConfig)
    neural_lm: Path | None = None
    """Rescore the n-best list with this LM too: a run of egs/lm/train.py, or a Hugging Face causal LM by its
    name or folder."""


class DecodingMethod:
    """One method, checked against a model and its data. Nothing large is loaded before `pipeline`."""

    def __init__(self, config: MethodConfig, model: TrainedModel, data: DataDir) -> None:
        self.name: str = config.method or model.default_method
        self._config = config
        self._model = model
        self._data = data
        self._lang_dir = data.lang_folder(model.token_set)
        if self.name == "modified-beam-search" and model.joiner and model.token_set == "phone":
            self.name = "1best"  # only the lexicon makes words of phones
        self._lm_source = method_models.lm_source(data, self._lang_dir, config.lm)

        names = [*_SCORERS_OF_METHOD.get(self.name, []), *config.scorers]
        if self.name == "attention-decoder" and self._lm_source and NGRAM_SCORERS.keys().isdisjoint(names):
            names.insert(0, "lattice-ngram")
        if config.neural_lm:
            names.append("neural")
        self.scorer_names = list(dict.fromkeys(names))
        self._check()

    @property
    def own_lm_source(self) -> LmSource | None:
        """What the method's larger LM or token LM is made from, if it has one."""
        if self.name == "token-lm" or self._fuses_lm:
            return self._lm_source or self._data.texts(self._data.sets().train)
        return None if NGRAM_SCORERS.keys().isdisjoint(self.scorer_names) else self._lm_source

    @property
    def _fuses_lm(self) -> bool:
        return self.name == "modified-beam-search" and bool(self._config.lm or self._config.lm_order)

    @property
    def has_word_graph(self) -> bool:
        return self.name not in _WITHOUT_WORD_GRAPH

    def _check(self) -> None:
        config = self._config
        if self.name not in typing.get_args(Method):
            raise AsrkitError(
                f'{self._model.name} names the method "{self.name}", which is unknown. Give --method.'
            )
        if self.name in _OF_TRANSDUCERS and not self._model.joiner:
            raise AsrkitError(
                f"{self._model.name} is no transducer. In place of {self.name}, try ctc-decoding."
            )
        if "summed" in self.scorer_names and self._model.joiner:
            raise AsrkitError(
                f"{self._model.name} is a transducer, whose alignments nbest cannot sum. Choose 1best."
            )
        rescores = not NGRAM_SCORERS.keys().isdisjoint(self.scorer_names)
        if (config.lm or config.lm_order) and not (
            rescores or self.name in ("token-lm", "modified-beam-search")
        ):
            raise AsrkitError(
                f"{self.name} takes no --lm or --lm-order. Give the LM to prepare.sh, or choose a rescoring method."
            )
        if rescores and self._lm_source is None:
            raise AsrkitError(
                f"{self.name} needs a larger LM than the graph's. Give an ARPA file or text as --lm."
            )
        if config.prefix_beam and self.name != "ctc-decoding":
            raise AsrkitError("prefix_beam applies to --method ctc-decoding. Choose that, or leave it out.")
        if (config.scorers or config.neural_lm) and self.name in _WITHOUT_WORD_GRAPH:
            raise AsrkitError(
                f"scorers need the words of a lexicon, which {self.name} does not use. Choose 1best."
            )
        if self._model.token_set == "phone" and (
            self.name in ("token-lm", "greedy-search") or config.prefix_beam
        ):
            raise AsrkitError(
                f"{self._model.name} outputs phones, which spell no words without a lexicon. "
                "token-lm, greedy-search and --prefix-beam need a model of characters or BPE."
            )

    def pipeline(self) -> Pipeline:
        """Return the method's graph and scorers, with default scales."""
        config = self._config
        graph = self._graph()

        def larger_lm() -> NgramScorer:
            if self._lm_source is None:
                raise AsrkitError(
                    "a scorer needs a larger LM than the graph's. Give an ARPA file or text as --lm."
                )
            return method_models.ngram_scorer(graph, self._lang_dir, self._lm_source, config.lm_order or 4)

        neural_lm = None
        if config.neural_lm:
            neural_lm = functools.partial(load_neural_lm, config.neural_lm, self._model.device)
        context = ScorerContext(self._model, graph, self._lang_dir, larger_lm, neural_lm)
        scorers = build_scorers(self.scorer_names, context)
        search = (
            dataclasses.replace(config.search, max_active=1)
            if self.name == "greedy-search"
            else config.search
        )
        joiner = None if self.name == "ctc-decoding" else self._model.joiner
        return Pipeline(
            graph, search, {}, scorers, config.num_paths, config.prefix_beam, self._model.token_lm, joiner
        )

    def _graph(self) -> DecodingGraph:
        model = self._model
        if self.name in ("ctc-decoding", *_OF_TRANSDUCERS) and not self._fuses_lm:
            return method_models.graph_without_word_lm(model, self._lang_dir)
        if not self.has_word_graph and (source := self.own_lm_source):
            order = self._config.lm_order or (6 if model.token_set == "char" else 4)
            return method_models.token_lm_graph(model, self._lang_dir, source, order)
        return method_models.word_graph(model, self._lang_dir)
