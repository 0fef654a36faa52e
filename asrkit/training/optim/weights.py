"""The model's parameters, grouped for the function that builds an optimiser."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from asrkit.training.ranks import Ranks


@dataclass(frozen=True)
class Weights:
    parameters: list[nn.Parameter]
    """All parameters, in the model's order."""
    hidden: Collection[nn.Parameter]
    """The matrices between hidden layers."""
    apart: Mapping[nn.Parameter, float]
    """The parameters with a factor on the learning rate. A parameter group may hold only those of one factor."""
    sharing: Ranks
    """The ranks that have equal gradients and share one machine's CPU, and so can divide the optimiser's work."""
    fast_dtype: torch.dtype
    """The type in which this device multiplies matrices fastest."""

    def groups(self, weight_decay: float, without: Collection[nn.Parameter] = ()) -> list[dict[str, Any]]:
        """Return torch's parameter groups, in which matrices decay and biases and norms do not."""
        elsewhere = {id(parameter) for parameter in (*without, *self.apart)}
        rest = [parameter for parameter in self.parameters if id(parameter) not in elsewhere]
        groups = [
            {"params": [p for p in rest if p.dim() > 1], "weight_decay": weight_decay},
            {"params": [p for p in rest if p.dim() <= 1], "weight_decay": 0.0},
        ]
        alike: dict[tuple[float, bool], list[nn.Parameter]] = {}
        for parameter, factor in self.apart.items():
            alike.setdefault((factor, parameter.dim() > 1), []).append(parameter)
        for (_, decays), members in alike.items():
            groups.append({"params": members, "weight_decay": weight_decay if decays else 0.0})
        return groups
