"""A trained encoder, run on utterances for the output of one of its layers."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.data.batches.loader import FeatureLoader
from asrkit.data.utterances import Utterance
from asrkit.models.acoustic import AcousticModel
from asrkit.recipe.train.adapting import open_initial_model
from asrkit.training.optim.optimization import prefers_bfloat16


@dataclass(frozen=True)
class TeacherConfig:
    teacher: Path | None = None
    """Distil this model, which is any that --init-from takes. Its tokens, features and frame rate may differ from
    this one's. It is run once on the training set, and what it gives is kept in the data folder."""
    teacher_layer: int | None = bounded(None, 1)
    """Of a Hugging Face teacher, take this layer's output, not the last one's."""
    teacher_dims: int = bounded(64, 1)
    """Keep this many principal components of it. Each takes 0.36 MB an hour, at 50 frames a second."""
    teacher_weight: float = bounded(0.5, 0, above=True)
    """The factor on a frame's mean squared error, which is 1 for a model that has learnt nothing."""

    def __post_init__(self) -> None:
        if self.teacher_layer and not self.teacher:
            raise AsrkitError("teacher_layer needs a teacher. Give --teacher.")


class Teacher:
    def __init__(self, config: TeacherConfig, device: torch.device) -> None:
        assert config.teacher is not None
        initial = open_initial_model(config.teacher, flag="--teacher")
        model = initial.first_layers(config.teacher_layer) if config.teacher_layer else initial.model
        with torch.random.fork_rng([]):
            self._network = AcousticModel(model, initial.features.size, num_classes=1)
        weights = self._network.state_dict()
        for name, weight in weights.items():
            if not name.startswith("output."):
                weight.copy_(initial.weights[f"acoustic.{name}"])
        self._network.to(device).eval()
        self._device = device
        self._in_bfloat16 = prefers_bfloat16(device)
        self._loader = FeatureLoader(initial.features, on_the_fly=True)
        self.name = initial.name
        self.width: int = self._network.encoder.output_dim
        self.version = initial.version()

    @torch.inference_mode()
    def __call__(self, utterance: Utterance) -> np.ndarray:
        """Return [frames, width]."""
        features = torch.from_numpy(self._loader(utterance))[None].to(self._device)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._in_bfloat16):
            encoded, _ = self._network.encode(features, torch.tensor([features.shape[1]]))
        return encoded[0].float().cpu().numpy()
