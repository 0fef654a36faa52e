"""The decoding methods: which graph a model's outputs are searched over."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from asrkit.decoding.graph import DecodingGraph
from asrkit.decoding.search import Hypothesis, Scales, SearchConfig, search
from asrkit.lang import graphs
from asrkit.lang.directory import Lang
from asrkit.lang.normalization import RULES, Normalizer
from asrkit.lang.subwords import join_pieces
from asrkit.lang.transducer import Transducer
from asrkit.recipe.trained_model import TrainedModel


def _graph_without_word_lm(model: TrainedModel, folder: Path) -> DecodingGraph:
    """Return P for an LF-MMI model, and any token string for a CTC one, for which the search is greedy.

    Phones do not spell words by themselves, so they also pass through the lexicon.
    """
    arcs = graphs.token_graph(model.token_lm) if model.token_lm else None
    if model.token_set != "phone":
        tokens = np.arange(1, len(model.tokens))
        zeros = np.zeros_like(tokens)
        return DecodingGraph(
            arcs or Transducer.build(zeros, zeros, tokens, tokens, zeros, [0]), model.tokens, model.tokens
        )
    lang = Lang.load(folder)
    model.check_tokens(lang.tokens, folder / "tokens.txt")
    lexicon = graphs.compile_lg(lang, graphs.word_loop(lang))
    return DecodingGraph(graphs.compose(arcs, lexicon) if arcs else lexicon, lang.tokens, lang.words)


class Decoder:
    """A model with the graph of one method."""

    def __init__(self, model: TrainedModel, lang_folder: Path, method: str, config: SearchConfig) -> None:
        self.model, self._config = model, config
        self._spells = method == "ctc-decoding" and model.token_set != "phone"
        if method == "1best":
            self._graph = DecodingGraph.load(lang_folder / "LG.npz")
            model.check_tokens(self._graph.tokens, lang_folder / "LG.npz")
        else:
            self._graph = _graph_without_word_lm(model, lang_folder)
        self.normalizer = Normalizer.load(lang_folder / RULES)
        useless = {"lm_scale": not self._graph.arcs.cost.any(), "word_penalty": self._spells}
        self.tunable = [name for name in Scales._fields if not useless.get(name)]

    def search(self, outputs: Sequence[np.ndarray], scales: Scales) -> list[Hypothesis]:
        found = search(self._graph, outputs, self._config, scales)
        return [each._replace(words=join_pieces(each.words)) for each in found] if self._spells else found
