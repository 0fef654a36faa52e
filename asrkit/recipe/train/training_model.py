"""Everything that one training step runs: the acoustic model, its helpers and the losses."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.checkpoint import load_checkpoint
from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.data.features import FeatureConfig
from asrkit.inference.loading.trained_model import TrainedModel
from asrkit.losses.sequence import Losses, SequenceLoss
from asrkit.models.acoustic import AcousticModel
from asrkit.models.heads.attention_decoder import AttentionDecoder, DecoderConfig
from asrkit.training.experiment import Experiment

_ALIGNED_STEPS, _HALF_WEIGHT_STEP = 4000, 500


@dataclass(frozen=True)
class AlignmentConfig:
    use_ali_model: bool = False
    """Add a trained model's log probabilities to this one's, with weight 500 / (step + 500), for the first
    4,000 updates. That shows a new model where the tokens lie."""
    ali_model_dir: Path = Path("exp-ali")
    """The alignment model's exp/ folder."""
    ali_model_epoch: int | None = bounded(None, 1)
    """Its epoch; by default its last."""

    def load(self, tokens: Sequence[str], features: FeatureConfig, subsampling: int) -> AcousticModel | None:
        """Return the frozen alignment model, if one is asked for and it fits the model in training."""
        if not self.use_ali_model:
            return None
        experiment = Experiment(self.ali_model_dir)
        if (
            path := experiment.trained_epoch(self.ali_model_epoch)
            if self.ali_model_epoch
            else experiment.newest()
        ) is None:
            raise AsrkitError(
                f"{self.ali_model_dir} holds no alignment model. Train one there, or correct --ali-model-dir."
            )
        model = TrainedModel(load_checkpoint(path), str(path))
        model.check_tokens(tokens, "the model in training")
        model.check_features(features, "the model in training")
        if (theirs := model.network.encoder.subsampling) != subsampling:
            raise AsrkitError(
                f"the alignment model {path} has another frame rate: its subsampling is {theirs}, not {subsampling}. "
                f"Train it with --subsampling {subsampling}."
            )
        return model.network.requires_grad_(False)


class Step(NamedTuple):
    losses: Losses
    log_probs: Tensor
    lengths: Tensor
    loss_seconds: float


class TrainingModel(nn.Module):
    """One forward pass for DistributedDataParallel, since the losses have parameters too."""

    def __init__(
        self,
        acoustic: AcousticModel,
        loss: SequenceLoss,
        config: DecoderConfig,
        aligner: AcousticModel | None,
    ) -> None:
        super().__init__()
        self.acoustic, self.loss, self.att_rate = acoustic, loss, config.att_rate
        width = acoustic.encoder.output_dim
        self.decoder = AttentionDecoder(config, width, loss.num_classes) if config.att_rate else None
        # In a tuple it is no submodule, so it is not saved, trained or switched out of evaluation.
        self._aligner = (aligner,)

    def forward(
        self, features: Tensor, lengths: Tensor, words: Sequence[np.ndarray], step: int | None
    ) -> Step:
        encoded, frames = self.acoustic.encode(features, lengths)
        log_probs = scored = self.acoustic.classify(encoded)
        (aligner,) = self._aligner
        if aligner is not None and step is not None and step < _ALIGNED_STEPS:
            with torch.no_grad():
                guide = aligner(features, lengths)[0][:, : log_probs.shape[1]]
            guide = nn.functional.pad(guide, [0, 0, 0, log_probs.shape[1] - guide.shape[1]])
            scored = log_probs + _HALF_WEIGHT_STEP / (step + _HALF_WEIGHT_STEP) * guide
        started = time.perf_counter()
        losses = self.loss(scored, frames, words, step)
        seconds = time.perf_counter() - started
        if self.decoder is not None:
            attention = self.decoder.loss(
                encoded, frames, [self.loss.spellings.first(each) for each in words]
            )
            total = (1 - self.att_rate) * losses.total + self.att_rate * attention
            losses = Losses(total, losses.parts | {"attention": attention.detach()})
        return Step(losses, log_probs, frames, seconds)
