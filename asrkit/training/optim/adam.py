"""torch's Adam and AdamW."""

from __future__ import annotations

from typing import Any

import torch

from asrkit.training.optim.weights import Weights


def build_adam(config: Any, weights: Weights) -> list[torch.optim.Optimizer]:
    groups = weights.groups(config.weight_decay)
    return [torch.optim.Adam(groups, betas=config.betas, eps=config.eps, fused=True)]


def build_adamw(config: Any, weights: Weights) -> list[torch.optim.Optimizer]:
    groups = weights.groups(config.weight_decay)
    return [torch.optim.AdamW(groups, betas=config.betas, eps=config.eps, fused=True)]
