"""Recognising the validation set while training, with a narrow beam and untuned scales."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from torch import Tensor

from asrkit.decoding.search.graph import DecodingGraph
from asrkit.decoding.search.graph_search import Scales, SearchConfig, search
from asrkit.lang.directory import Lang
from asrkit.scoring.error_rates import by_character, count_errors

_SEARCH = SearchConfig(beam=8, max_active=200)
_SHOWN = 3
_log = logging.getLogger(__name__)


class Recognizer:
    def __init__(self, lang: Lang, folder: Path) -> None:
        self._lang, self._path = lang, folder / "LG.npz"

    @cached_property
    def graph(self) -> DecodingGraph | None:
        graph = DecodingGraph.load(self._path) if self._path.exists() else None
        if graph is None or graph.tokens != self._lang.tokens:
            _log.warning(
                f"validation has no WER: {self._path} is missing or stale. Stage 5 of prepare.sh makes it."
            )
            return None
        return graph

    def score(
        self, log_probs: Tensor, lengths: Tensor, texts: Sequence[str]
    ) -> tuple[dict[str, tuple[float, float]], str]:
        """Return the WER and the CER as sums to divide, and some transcripts beside their references.

        Only as many utterances are searched as there are `texts`.
        """
        if self.graph is None:
            return {}, ""
        outputs = [
            values[:length]
            for values, length, _ in zip(log_probs.detach().cpu().numpy(), lengths.tolist(), texts)
        ]
        said = {str(row): self._lang.normalizer(text) for row, text in enumerate(texts)}
        heard = {key: found.words for key, found in zip(said, search(self.graph, outputs, _SEARCH, Scales()))}
        counts = {
            "wer": count_errors(said, heard),
            "cer": count_errors(by_character(said), by_character(heard)),
        }
        shown = "\n\n".join(
            f"reference: {' '.join(said[key])}\npredicted: {' '.join(heard[key])}"
            for key in list(said)[:_SHOWN]
        )
        return {name: (100.0 * each.errors, float(each.words)) for name, each in counts.items()}, shown
