"""torch's SGD with momentum."""

from __future__ import annotations

from typing import Any

import torch

from asrkit.training.optim.weights import Weights


def build_sgd(config: Any, weights: Weights) -> list[torch.optim.Optimizer]:
    return [torch.optim.SGD(weights.groups(config.weight_decay), momentum=config.momentum)]
