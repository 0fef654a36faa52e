"""Recognising the validation set while training, with a narrow beam and untuned scales."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from torch import Tensor

from asrkit.data.data_dir import OPEN_GRAPH
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.decoding.search.joiner import Joiner
from asrkit.lang.directory import Lang
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.models.heads.transducer import transducer_weights
from asrkit.recipe.train.training_model import Step
from asrkit.scoring.error_rates import characters, count_pairs
from asrkit.training.task import Metric

_SEARCH = SearchConfig(beam=8, max_active=200)
_SHOWN_UTTERANCES = 3
_log = logging.getLogger(__name__)


class ValidationDecoder:
    def __init__(self, lang: Lang, lang_dir: Path) -> None:
        self._lang = lang
        self._graph_path = lang_dir / (OPEN_GRAPH if (lang_dir / OPEN_GRAPH).exists() else "LG.npz")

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
        self, step: Step, texts: Sequence[str], sets: Mapping[str, list[int]], weights: Mapping[str, Tensor]
    ) -> tuple[dict[str, Metric], str]:
        """Return the WER and the CER, and some hypotheses beside their references.

        `weights` are the training model's. Only as many utterances are searched as there are `texts`. `sets`
        is from `rows_by_set`, and each gets a WER of its own.
        """
        if self.pipeline is None:
            return {}, ""
        pipeline = dataclasses.replace(self.pipeline, joiner=Joiner.of(transducer_weights(weights)))
        log_probs = step.log_probs.detach().cpu().numpy()
        encoded = step.encoded.detach().float().cpu().numpy() if pipeline.needs_encoder else None
        outputs = []
        for row, length in enumerate(step.lengths[: len(texts)].tolist()):
            outputs.append(
                NetworkOutput(log_probs[row, :length], None if encoded is None else encoded[row, :length])
            )
        refs = [self._lang.normalizer(text) for text in texts]
        hyps = [result.words for result in pipeline.decode_all(outputs)]

        counts = {
            "wer": count_pairs(refs, hyps),
            "cer": count_pairs(map(characters, refs), map(characters, hyps)),
        }
        for suffix, rows in sets.items():
            counts[f"wer{suffix}"] = count_pairs([refs[row] for row in rows], [hyps[row] for row in rows])
        metrics = {name: Metric(100.0 * each.errors, float(each.words)) for name, each in counts.items()}
        shown = [f"reference: {' '.join(ref)}\npredicted: {' '.join(hyp)}" for ref, hyp in zip(refs, hyps)]
        return metrics, "\n\n".join(shown[:_SHOWN_UTTERANCES])
