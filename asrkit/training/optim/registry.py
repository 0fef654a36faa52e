"""The optimisers that `--optimizer` can name, the user's own among them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from asrkit.core.errors import AsrkitError
from asrkit.training.optim.adam import build_adam, build_adamw
from asrkit.training.optim.muon import build_muon
from asrkit.training.optim.sgd import build_sgd
from asrkit.training.optim.weights import Weights

Builder = Callable[[Any, Weights], Sequence[torch.optim.Optimizer]]

OPTIMIZERS: dict[str, Builder] = {
    "noam": build_adam,
    "adam": build_adam,
    "adamw": build_adamw,
    "sgd": build_sgd,
    "muon": build_muon,
}


def register_optimizer(name: str, build: Builder) -> None:
    """Make an optimiser available as `--optimizer name`.

    `build(config, weights)` gets the optimiser's settings (`weight_decay`, `betas`, `eps`, `momentum`) and the
    model's `Weights`. It returns torch optimisers that hold each weight once between them. The trainer sets
    their rates, clips the gradient, and saves their state.
    """
    if OPTIMIZERS.setdefault(name.lower(), build) is not build:
        raise AsrkitError(
            f'there is already an optimiser called "{name}". Register yours under another name.'
        )
