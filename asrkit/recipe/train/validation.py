"""Recognising the validation set while training, with a narrow beam and untuned scales."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from torch import Tensor

from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.search.graph import DecodingGraph
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.lang.directory import Lang
from asrkit.scoring.error_rates import characters, count_pairs
from asrkit.training.task import Metric

_SEARCH = SearchConfig(beam=8, max_active=200)
_SHOWN_UTTERANCES = 3
_log = logging.getLogger(__name__)


class Recognizer:
    def __init__(self, lang: Lang, lang_dir: Path) -> None:
        self._lang = lang
        self._graph_path = lang_dir / "LG.npz"

    @cached_property
    def pipeline(self) -> Pipeline | None:
        path = self._graph_path
        graph = DecodingGraph.load(path) if path.exists() else None
        if graph is None or graph.tokens != self._lang.tokens:
            _log.warning(
                f"validation has no WER: {path} is missing or stale. Stage 5 of prepare.sh makes it."
            )
            return None
        return Pipeline(graph, _SEARCH)

    def score(
        self, log_probs: Tensor, lengths: Tensor, texts: Sequence[str]
    ) -> tuple[dict[str, Metric], str]:
        """Return the WER and the CER, and some hypotheses beside their references.

        `log_probs` is [batch, frames, classes]. Only as many utterances are searched as there are `texts`.
        """
        if self.pipeline is None:
            return {}, ""
        padded = log_probs.detach().cpu().numpy()
        outputs = [NetworkOutput(padded[row, : int(lengths[row])]) for row in range(len(texts))]
        refs = [self._lang.normalizer(text) for text in texts]
        hyps = [result.words for result in self.pipeline.decode_all(outputs)]

        counts = {
            "wer": count_pairs(refs, hyps),
            "cer": count_pairs(map(characters, refs), map(characters, hyps)),
        }
        metrics = {name: Metric(100.0 * each.errors, float(each.words)) for name, each in counts.items()}
        shown = [f"reference: {' '.join(ref)}\npredicted: {' '.join(hyp)}" for ref, hyp in zip(refs, hyps)]
        return metrics, "\n\n".join(shown[:_SHOWN_UTTERANCES])
