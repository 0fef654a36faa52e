"""The head of a token-and-duration transducer (TDT; Xu et al. 2023), with the layers of Parakeet's.

The layers have transformers' names, except that the joint's rows for the durations are a layer of their own. So every
tensor that depends on the tokens has one row for each, blank first. `decoding/search/tdt.py` has the same in numpy.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.losses import tdt_loss
from asrkit.losses.head import Head, HeadContext, ModelOutput


@dataclass(frozen=True)
class TdtConfig:
    predictor_dim: int = bounded(640, 1)
    """The width of the LSTM predictor and of the joint network. It must be the initial model's."""
    predictor_layers: int = bounded(2, 1)
    """The number of LSTM layers. It must be the initial model's."""
    durations: tuple[int, ...] = bounded((0, 1, 2, 3, 4), 0)
    """The numbers of frames by which a step may move on. They must be the initial model's."""
    tdt_sigma: float = bounded(0.02, 0)
    """NeMo's sigma: subtracted from the log probability of every step, which favours long durations."""
    tdt_omega: float = bounded(0.1, 0, 1)
    """NeMo's omega: the weight of the plain transducer loss over the same token logits."""

    def __post_init__(self) -> None:
        if list(self.durations) != sorted(set(self.durations)) or not any(self.durations):
            raise AsrkitError("durations must rise, and one must be above 0, such as 0,1,2,3,4.")

    def build(self, context: HeadContext) -> TokenDurationHead:
        return TokenDurationHead(self, context.width, context.num_classes)


class Predictor(nn.Module):
    def __init__(self, classes: int, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(classes, width)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True)
        self.decoder_projector = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return [batch, tokens + 1, width]: the output after blank, and after each of `tokens`."""
        with torch.autocast(tokens.device.type, enabled=False):
            states, _ = self.lstm(self.embedding(F.pad(tokens, [1, 0])))
        return self.decoder_projector(states)


class Joint(nn.Module):
    """The joint network's output layer. `tdt_loss` reads it as one layer, with the durations' rows last."""

    def __init__(self, width: int, classes: int, durations: int) -> None:
        super().__init__()
        self.head = nn.Linear(width, classes)
        self.durations = nn.Linear(width, durations)

    def as_one_layer(self) -> Any:
        weight = torch.cat([self.head.weight, self.durations.weight])
        bias = torch.cat([self.head.bias, self.durations.bias])
        return SimpleNamespace(
            weight=weight, bias=bias, in_features=weight.shape[1], out_features=len(weight)
        )


class TokenDurationHead(Head):
    search = "tdt"
    needs_output_layer = False

    def __init__(self, config: TdtConfig, width: int, classes: int) -> None:
        super().__init__()
        self.config = config
        self.layer_settings = {
            "loss": "tdt",
            "predictor_dim": config.predictor_dim,
            "predictor_layers": config.predictor_layers,
            "durations": list(config.durations),
        }
        self.encoder_projector = nn.Linear(width, config.predictor_dim)
        self.decoder = Predictor(classes, config.predictor_dim, config.predictor_layers)
        self.joint = Joint(config.predictor_dim, classes, len(config.durations))

    def losses(
        self, output: ModelOutput, targets: Sequence[np.ndarray], step: int | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        config = self.config
        tokens = nn.utils.rnn.pad_sequence([torch.as_tensor(row).long() for row in targets], batch_first=True)
        total = tdt_loss(
            self.encoder_projector(output.encoded),
            self.decoder(tokens.to(output.encoded.device, non_blocking=True)),
            self.joint.as_one_layer(),
            output.lengths,
            [row.tolist() for row in targets],
            durations=config.durations,
            blank=0,
            sigma=config.tdt_sigma,
            omega=config.tdt_omega,
        )
        return total, {}

    def fewest_frames(self, ctc_frames: np.ndarray) -> np.ndarray:
        """With a duration of 0, a frame takes any number of tokens."""
        return ctc_frames + 1 if self.config.durations[0] else np.ones_like(ctc_frames)
