"""The alignment model: a trained model whose log probabilities are added to a new model's early in training."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.core.exp_folder import ExpFolder
from asrkit.core.settings import bounded
from asrkit.data.features import FeatureConfig
from asrkit.inference.locating import choose_checkpoint
from asrkit.inference.torch_network import TorchNetwork
from asrkit.models.acoustic import AcousticModel

_GUIDED_STEPS = 4000
_HALF_WEIGHT_STEP = 500


class AlignmentModel:
    """Not an `nn.Module`, so that it is never saved, trained or put into training mode with the new model."""

    def __init__(self, network: AcousticModel) -> None:
        self._network = network.requires_grad_(False)

    def guided(self, log_probs: Tensor, features: Tensor, lengths: Tensor, step: int | None) -> Tensor:
        """Return `log_probs`, [batch, frames, classes], plus this model's, with a weight that falls with `step`."""
        if step is None or step >= _GUIDED_STEPS:
            return log_probs
        frames = log_probs.shape[1]
        with torch.no_grad():
            guide, _ = self._network(features, lengths)
        guide = guide[:, :frames]
        guide = nn.functional.pad(guide, [0, 0, 0, frames - guide.shape[1]])
        return log_probs + _HALF_WEIGHT_STEP / (step + _HALF_WEIGHT_STEP) * guide


@dataclass(frozen=True)
class AlignmentConfig:
    use_ali_model: bool = False
    """Add a trained model's log probabilities to this one's, with weight 500 / (step + 500), for the first
    4,000 updates. This helps a new model to find its alignments."""
    ali_model_dir: Path = Path("exp-ali")
    """The alignment model's exp/ folder."""
    ali_model_epoch: int | None = bounded(None, 1)
    """The alignment model's epoch. By default, its last."""

    def load(
        self, tokens: Sequence[str], features: FeatureConfig, subsampling: int, device: torch.device
    ) -> AlignmentModel | None:
        """Return the alignment model, if one is asked for and it fits the model in training."""
        if not self.use_ali_model:
            return None
        if not ExpFolder(self.ali_model_dir).has_checkpoint():
            raise AsrkitError(
                f"{self.ali_model_dir} holds no alignment model. Train one there, or correct --ali-model-dir."
            )
        model = TorchNetwork.load(
            choose_checkpoint(self.ali_model_dir, str(self.ali_model_epoch or "last")), device=device
        )
        model.check_tokens(tokens, "the model in training")
        model.check_features(features, "the model in training")
        with torch.random.fork_rng([]):  # building it must not change the new model's random weights
            acoustic = model.acoustic
        its_subsampling = acoustic.encoder.subsampling
        if its_subsampling != subsampling:
            raise AsrkitError(
                f"the alignment model {model.name} has another frame rate: its subsampling is {its_subsampling}, "
                f"not {subsampling}. Train it with --subsampling {subsampling}."
            )
        return AlignmentModel(acoustic)
