"""The decoding methods: a search over some graph, and for some a second pass over its lattice."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.progress import progress
from asrkit.core.settings import bounded
from asrkit.data.data_dir import DataDir
from asrkit.decoding.lattice.nbest import NbestList, nbest, summed_scores
from asrkit.decoding.lattice.word_lattice import Lattice, Weights
from asrkit.decoding.search.graph import word_starts
from asrkit.decoding.search.graph_search import (
    Scales,
    SearchConfig,
    for_each_output,
    penalized,
    search,
    search_lattice,
)
from asrkit.decoding.search.prefix_search import prefix_search
from asrkit.decoding.tuning import narrowed
from asrkit.inference.loading.trained_model import TrainedModel
from asrkit.inference.prepared import method_models
from asrkit.lang.directory import Lang
from asrkit.lang.lexicon.subwords import join_pieces
from asrkit.lang.text.normalization import RULES, Normalizer
from asrkit.scoring.error_rates import aligned, counted

_RESCORING = ("nbest-rescoring", "whole-lattice-rescoring")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MethodConfig:
    method: Literal[
        "1best",
        "ctc-decoding",
        "token-lm",
        "nbest",
        "nbest-oracle",
        "nbest-rescoring",
        "whole-lattice-rescoring",
        "attention-decoder",
    ] = "1best"
    """1best searches H∘L∘G. ctc-decoding uses no word LM, and token-lm an n-gram of tokens. The others choose
    from 1best's lattice: by the sum over alignments, by the reference, by a larger LM or by the attention decoder."""
    prefix_beam: int = bounded(0, 0, 1000)
    """ctc-decoding: keep this many prefixes, each summed over its alignments. With 0, take the best path."""
    num_paths: int = bounded(100, 1, 100_000)
    """The length of an n-best list."""
    lm: Path | None = None
    """For rescoring, attention-decoder and token-lm: an ARPA file, or text to estimate an LM from. By default
    the text that prepare.sh used."""
    lm_order: int | None = bounded(None, 1, 8)
    """The order of that estimate. By default 4, or 6 over characters."""
    search: SearchConfig = field(default_factory=SearchConfig)

    def __post_init__(self) -> None:
        if (self.lm or self.lm_order) and self.method not in (*_RESCORING, "attention-decoder", "token-lm"):
            raise AsrkitError(
                f"{self.method} takes no --lm or --lm-order. Give the LM to prepare.sh, or choose a rescoring method."
            )
        if self.prefix_beam and self.method != "ctc-decoding":
            raise AsrkitError("prefix_beam applies to --method ctc-decoding. Choose that, or leave it out.")


class Heard(NamedTuple):
    words: list[str]
    complete: bool


class Decoder:
    """A model with the graph and the LMs of one method."""

    def __init__(self, model: TrainedModel, data: DataDir, config: MethodConfig) -> None:
        self.model, self.config, self.folder = model, config, data.lang_folder(model.token_set)
        method, self.rescorer = config.method, None
        if model.token_set == "phone" and (method == "token-lm" or config.prefix_beam):
            raise AsrkitError(
                f"{model.name} outputs phones, which spell no words without a lexicon. "
                "token-lm and --prefix-beam need a model of characters or BPE."
            )
        if method == "attention-decoder" and model.attention is None:
            raise AsrkitError(
                f"{model.name} has no attention decoder. Train with --att-rate, or choose another method."
            )
        source = method_models.lm_source(data, self.folder, config.lm)
        if method == "ctc-decoding":
            self.graph = method_models.graph_without_word_lm(model, self.folder)
        elif method == "token-lm":
            order = config.lm_order or (6 if model.token_set == "char" else 4)
            text = source or data.texts(data.sets().train)
            self.graph = method_models.token_lm_graph(model, self.folder, text, order)
        else:
            self.graph = method_models.word_graph(model, self.folder)
        if method in _RESCORING and source is None:
            raise AsrkitError(
                f"{method} needs a larger LM than the graph's. Give an ARPA file or text as --lm."
            )
        if method in (*_RESCORING, "attention-decoder") and source is not None:
            self.rescorer = method_models.rescorer(self.graph, self.folder, source, config.lm_order or 4)
        self.normalizer = Normalizer.load(self.folder / RULES)
        self.two_passes = method not in ("1best", "ctc-decoding", "token-lm")
        useless = {
            "lm_scale": not self.graph.arcs.cost.any(),
            "attention_scale": method != "attention-decoder",
            **dict.fromkeys(Weights._fields[:2], method == "nbest-oracle"),
        }
        names = (*Scales._fields, *(Weights._fields if self.two_passes else ()))
        self.tunable = [name for name in names if not useless.get(name)]

    def search(self, outputs: Sequence[np.ndarray], scales: Scales, quick: bool = False) -> list[Heard]:
        """The first pass alone."""
        config, tokens = self.config, self.model.tokens
        beams = narrowed(config.search) if quick else config.search
        if not config.prefix_beam:
            return [Heard(each.words, each.complete) for each in search(self.graph, outputs, beams, scales)]
        settings = (self.model.token_lm, word_starts(tokens), scales, config.prefix_beam, beams.beam)
        found = for_each_output(lambda x: prefix_search(x, *settings), outputs)
        return [Heard(join_pieces([tokens[token] for token in each]), True) for each in found]

    @cached_property
    def _lang(self) -> Lang:
        lang = Lang.load(self.folder)
        if lang.words != self.graph.words:
            raise AsrkitError(
                f"{self.folder / 'LG.npz'} was built for another words.txt. Run prepare.sh again."
            )
        return lang

    def lattices(self, outputs: Sequence[np.ndarray], scales: Scales) -> list[Lattice]:
        """Return the search's lattices, with the larger LM's scores where the method rescores them whole."""

        def job(x: np.ndarray) -> Lattice:
            lattice = search_lattice(self.graph, x, self.config.search, scales)
            if self.rescorer and self.config.method != "nbest-rescoring":
                return self.rescorer.rescore(lattice, Weights(scales.lm_scale, scales.word_penalty))
            return lattice

        return for_each_output(job, outputs)

    def candidates(
        self,
        lattices: Sequence[Lattice],
        scales: Scales,
        outputs: Sequence[np.ndarray],
        encodings: Sequence[np.ndarray],
        references: Sequence[Sequence[str]],
    ) -> Sequence[Lattice | NbestList]:
        """Return what the second pass chooses from, with all scores apart. Only nbest-oracle reads `references`."""
        method, lists = self.config.method, []
        if method == "whole-lattice-rescoring":
            return lattices
        for row, lattice in enumerate(progress(lattices, method, unit="utterances")):
            best = nbest(lattice, Weights(scales.lm_scale, scales.word_penalty), self.config.num_paths)
            if method == "nbest-oracle":
                errors = [
                    counted(aligned(references[row], self.graph.spell(each))).errors for each in best.labels
                ]
                best = best._replace(acoustic=np.where(np.equal(errors, min(errors)), best.acoustic, -np.inf))
            elif method == "nbest-rescoring" and self.rescorer:
                best = best._replace(lm=np.array([self.rescorer.score(each) for each in best.labels]))
            elif method == "attention-decoder":
                targets = [self._lang.spellings.first(each) for each in best.labels]
                best = best._replace(attention=self.model.attention_scores(encodings[row], targets))
            elif lattice.complete and len(best.labels) > 1:
                x = penalized(outputs[row], scales.blank_penalty)
                best = best._replace(acoustic=summed_scores(x, best.labels, self._lang.spellings))
            lists.append(best)
        return lists

    def choose(self, candidates: Sequence[Lattice | NbestList], weights: Weights) -> list[Heard]:
        return [Heard(self.graph.spell(each.best(weights)), each.complete) for each in candidates]
