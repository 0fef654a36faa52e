"""The transducer's head: a stateless predictor (Ghodsi et al. 2020), a joiner, and the pruned loss."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.settings import bounded
from asrkit.losses.head import BatchTranscripts, Head, HeadContext, ModelOutput
from asrkit.losses.pruned_transducer import Lattices, choose_windows, pruned_loss, simple_loss
from asrkit.losses.sequence import CtcConfig, CtcHead, Numerators
from asrkit.losses.transducer import next_tokens

_FIRST_PRUNED_WEIGHT = 0.1


@dataclass(frozen=True)
class TransducerConfig:
    predictor_dim: int = bounded(512, 1)
    """The size of a token's embedding. The predictor sees the last two tokens."""
    joiner_dim: int = bounded(512, 1)
    """The width at which the encoder's output and the predictor's are added."""
    prune_range: int = bounded(5, 2)
    """The pruned loss runs the joiner on this many positions in the transcript for each frame."""
    lm_smoothing: float = bounded(0.25, 0, 0.99)
    """The weight of the predictor-only term in the simple loss, as icefall's lm_scale."""
    simple_weight: float = bounded(0.5, 0, above=True)
    """The weight of the simple loss. It falls from 1 to this value during the warm-up."""
    transducer_warmup_steps: int | None = bounded(None, 0)
    """The pruned loss's weight rises from 0.1 to 1 over this many updates. By default, three times the learning-rate
    warm-up that the plan chooses."""
    ctc_weight: float = bounded(0.0, 0)
    """The weight of an added CTC loss. With 0, the CTC layer is still trained for word times, on a detached encoder."""

    def build(self, context: HeadContext) -> TransducerHead:
        return TransducerHead(self, context)


class Transducer(nn.Module):
    """The predictor and the joiner. `decoding/search/transducer_search.py` computes the same in numpy."""

    def __init__(self, config: TransducerConfig, width: int, classes: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(classes, config.predictor_dim)
        self.last_gain = nn.Parameter(torch.ones(config.predictor_dim))
        self.earlier_gain = nn.Parameter(torch.randn(config.predictor_dim) / 2)
        self.from_predictor = nn.Linear(config.predictor_dim, config.joiner_dim)
        self.from_encoder = nn.Linear(width, config.joiner_dim)
        self.output = nn.Linear(config.joiner_dim, classes)

    @classmethod
    def from_weights(cls, weights: Mapping[str, np.ndarray]) -> Transducer:
        classes, predictor_dim = weights["embed.weight"].shape
        joiner_dim, width = weights["from_encoder.weight"].shape
        transducer = cls(TransducerConfig(predictor_dim, joiner_dim), width, classes)
        transducer.load_state_dict({name: torch.tensor(weight) for name, weight in weights.items()})
        return transducer

    def predict(self, tokens: Tensor) -> Tensor:
        """Return the state before each of `tokens`, [batch, tokens, predictor_dim]. Two blanks precede the first."""
        embedded = self.embed(F.pad(tokens[:, :-1].clamp(min=0), [2, 0]))
        return F.relu(embedded[:, 1:] * self.last_gain + embedded[:, :-1] * self.earlier_gain)

    def join(self, sums: Tensor) -> Tensor:
        return self.output(sums.tanh())


class TransducerTargets(NamedTuple):
    next_tokens: Tensor
    counts: Tensor
    ctc: Numerators


class TransducerHead(Head):
    search = "transducer"

    def __init__(self, config: TransducerConfig, context: HeadContext) -> None:
        super().__init__()
        classes = len(context.lang.tokens)
        self.config = config
        self.layer_settings = {
            "loss": "transducer",
            "predictor_dim": config.predictor_dim,
            "joiner_dim": config.joiner_dim,
        }
        self.output_is_probe = not config.ctc_weight
        self.warmup_steps = config.transducer_warmup_steps or 0
        self.transducer = Transducer(config, context.width, classes)
        self.simple_acoustic = nn.Linear(context.width, classes)
        self.simple_linguistic = nn.Linear(config.predictor_dim, classes)
        self.ctc = CtcHead(CtcConfig())

    def targets(self, transcripts: BatchTranscripts, device: torch.device) -> TransducerTargets:
        rows = transcripts.tokens()
        counts = np.array([len(row) for row in rows])
        tokens = next_tokens(np.concatenate(rows), counts, counts.max() + 1)
        return TransducerTargets(tokens, torch.from_numpy(counts), self.ctc.targets(transcripts, device))

    def losses(
        self, output: ModelOutput, targets: TransducerTargets, step: int | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        config = self.config
        transducer = self.transducer
        device = output.encoded.device
        on_host = (targets.next_tokens, output.lengths, targets.counts)
        lattices = Lattices(*(values.to(device, non_blocking=True) for values in on_host))

        predicted = transducer.predict(lattices.next_tokens)
        acoustic = self.simple_acoustic(output.encoded)
        simple, posteriors = simple_loss(
            acoustic, self.simple_linguistic(predicted), lattices, config.lm_smoothing
        )
        first = choose_windows(posteriors, lattices, config.prune_range)
        frames = transducer.from_encoder(output.encoded)
        states = transducer.from_predictor(predicted)
        pruned = pruned_loss(transducer.join, frames, states, lattices, first, config.prune_range)
        ctc = self.ctc.ctc_loss(output.log_probs, output.lengths, targets.ctc)

        warmed = 1.0 if step is None or step >= self.warmup_steps else step / self.warmup_steps
        total = (1 + warmed * (config.simple_weight - 1)) * simple
        total = total + (_FIRST_PRUNED_WEIGHT + warmed * (1 - _FIRST_PRUNED_WEIGHT)) * pruned
        if self.output_is_probe:  # train the CTC layer without changing the loss's value
            finite = ctc.nan_to_num(0, 0, 0)
            total = total + (finite - finite.detach())
        else:
            total = total + config.ctc_weight * ctc
        return total, {
            "simple": simple.detach(),
            "pruned": pruned.detach(),
            "ctc": ctc.detach().nan_to_num(0, 0),
        }

    def follow(self, updates: int, warmup_updates: int) -> dict[str, Any]:
        if self.config.transducer_warmup_steps is None:
            self.warmup_steps = 3 * warmup_updates
        return {"transducer_warmup_updates": self.warmup_steps}
