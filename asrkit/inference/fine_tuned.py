"""A run of train.py that fine-tunes Parakeet under its own head. It writes what Parakeet does, and is scored fairly."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from asrkit.decoding.alignment.coarse_times import refine_coarse_times
from asrkit.decoding.ctc_decoder import PieceTable
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import DecodeResult, NetworkOutput
from asrkit.decoding.timed.words import Word
from asrkit.inference.parakeet import search_weights
from asrkit.inference.torch_network import TorchNetwork
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.lang.text.normalization import Normalizer
from asrkit.scoring.lenient import lenient_normalizer
from asrkit.scoring.matching import closest_reading


class FineTunedNetwork(TorchNetwork):
    """The network of a run with the token set "pretrained"."""

    aligns_by_letters = True

    def __init__(
        self, checkpoint: Mapping[str, Any], name: str, device: torch.device | str | None = None
    ) -> None:
        super().__init__(checkpoint, name, device)
        if self.head_search == "ctc":
            self.head_search = "piece-ctc"

    @cached_property
    def table(self) -> PieceTable:
        return PieceTable(self.tokens)

    def head_weights(self) -> dict[str, np.ndarray]:
        weights = super().head_weights()
        return (
            search_weights(weights, self.head_settings["durations"]) if self.head_search == "tdt" else weights
        )

    def refine_times(self, words: list[Word], cues: np.ndarray, tokenizer: Tokenizer) -> list[Word]:
        return refine_coarse_times(words, cues)


@dataclasses.dataclass(frozen=True, eq=False)
class NormalizingPipeline(Pipeline):
    """For an output that has a reference, it gives the words as they are scored, and not as they are written.

    They pass through the corpus's `rules`. If those remove case and punctuation, a number or a hyphenated word is read
    as the reference reads it, as in `asrkit score --normalize`.
    """

    rules: Normalizer = dataclasses.field(default_factory=Normalizer)

    def decode_all(self, outputs: Sequence[NetworkOutput], with_lattice: bool = False) -> list[DecodeResult]:
        return [
            result if output.ref is None else result._replace(words=self.normalize(result.words, output.ref))
            for result, output in zip(super().decode_all(outputs, with_lattice), outputs)
        ]

    @cached_property
    def _readings(self) -> Callable[[str], Any]:
        return lenient_normalizer([], self.rules, None)

    def normalize(self, written: Sequence[str], ref: Sequence[str]) -> list[str]:
        text = " ".join(written)
        if "keep" in (self.rules.case, self.rules.punctuation):
            return self.rules(text)
        capitals = list(map(dataclasses.replace(self.rules, case="upper").recase, ref))
        as_in_ref = dict(zip(capitals, ref))  # ß does not come back from SS
        words = closest_reading(self._readings(text), capitals)
        return [as_in_ref.get(word) or self.rules.recase(word) for word in words]
