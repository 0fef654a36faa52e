"""The heads of CTC and LF-MMI, whose losses are sums over the graph of a transcript's spellings."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch

from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.fsa.token_lm import TokenLm
from asrkit.lang.graphs.token_lm_files import read_token_lm
from asrkit.losses.sequence import GraphLossSettings, LossConfig, Losses, Numerators, SequenceLoss
from asrkit.models.heads.head import BatchTranscripts, Head, HeadContext, ModelOutput

_OBJECTIVE_KEYS = ("den_scale", "ctc_weight", "ctc_warmup_steps", "learn_p")
"""The settings that say what is minimised, as opposed to how it is computed."""


class GraphHead(SequenceLoss, Head):
    def targets(self, transcripts: BatchTranscripts, device: torch.device) -> Numerators:
        return self.numerators(transcripts.words, device)

    def losses(self, output: ModelOutput, targets: Numerators, step: int | None) -> Losses:
        return self(output.log_probs, output.lengths, targets, step)

    def identity(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        identity = {key: settings[key] for key in _OBJECTIVE_KEYS}
        lm = self.token_lm
        identity["P"] = lm and fingerprint(lm.label.tolist(), lm.target.tolist(), lm.weight.tolist())
        return identity

    def follow(self, updates: int, suitable_warm_up: int) -> dict[str, Any]:
        if self.config.loss == "ctc":
            return {}
        if self.config.ctc_warmup_steps is None:
            self.ctc_warmup_steps = 3 * suitable_warm_up
        return {"ctc_warmup_updates": self.ctc_warmup_steps}


@dataclass(frozen=True)
class MmiConfig(GraphLossSettings):
    _loss: ClassVar[Literal["mmi", "ctc"]] = "mmi"

    p_file: Path | None = None
    """P, as an ARPA file over tokens or as OpenFst text. By default lang_*/P.fst.txt."""

    def __post_init__(self) -> None:
        if self.p_file and self.learn_p:
            raise AsrkitError("p_file and learn_p both give P. Keep one.")

    def build(self, context: HeadContext) -> GraphHead:
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(GraphLossSettings)}
        config = LossConfig(loss=self._loss, **settings)
        lm = self._read_p(context) if self._loss == "mmi" and not self.learn_p else None
        return GraphHead(config, context.lang.spellings, len(context.lang.tokens), lm)

    def _read_p(self, context: HeadContext) -> TokenLm:
        path = self.p_file or context.lang_dir / "P.fst.txt"
        if not self.p_file and not path.exists():
            raise AsrkitError(
                f"{path} does not exist yet: stage 3 of prepare.sh makes it. Run that first, or check --data-dir."
            )
        return read_token_lm(path, context.lang.tokens)


@dataclass(frozen=True)
class CtcConfig(MmiConfig):
    """It takes LF-MMI's settings too, so that `--loss ctc` alone turns any configuration into a CTC one."""

    _loss = "ctc"
