"""Everything that one training step runs: the acoustic model and its heads."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.chunk_sizes import DEFAULT_CHUNK_MS
from asrkit.losses.sequence import Losses
from asrkit.models.acoustic import AcousticModel, output_lengths
from asrkit.models.heads.attention_decoder import AttentionDecoder, DecoderConfig
from asrkit.models.heads.head import BatchTranscripts, Head, HeadContext, ModelOutput
from asrkit.recipe.train.acceleration.captured_encoder import CapturedEncoder
from asrkit.recipe.train.alignment_model import AlignmentModel
from asrkit.recipe.train.consistency import ConsistencyConfig, divergences, mean_of_views, two_views
from asrkit.recipe.train.distillation.student import Student, TeacherOutputs


class Targets(NamedTuple):
    """A batch's transcripts, as each head takes them."""

    head: Any
    decoder: Any
    lessons: TeacherOutputs | None = None
    """A teacher's outputs. Validation has none."""


class Step(NamedTuple):
    losses: Losses
    log_probs: Tensor
    """[batch, frames, classes]."""
    lengths: Tensor
    loss_seconds: float
    encoded: Tensor
    """[batch, frames, width]."""


class TrainingModel(nn.Module):
    """One forward pass for DistributedDataParallel, since heads have parameters too.

    Checkpoints name the weights after the attributes `acoustic`, `loss` (the head), `decoder` and `student`.
    """

    def __init__(
        self,
        acoustic: AcousticModel,
        head: Head,
        context: HeadContext,
        decoder: DecoderConfig,
        aligner: AlignmentModel | None,
    ) -> None:
        super().__init__()
        self.acoustic = acoustic
        self.loss = head
        self.att_rate = decoder.att_rate
        self.decoder = None
        if decoder.att_rate:
            self.decoder = AttentionDecoder(decoder, context.width, len(context.lang.tokens))
        self.student: Student | None = None
        self.consistency = ConsistencyConfig()
        self.chunks_ms: Sequence[int] = ()
        """What a streaming model draws from."""
        self.captured: CapturedEncoder | None = None
        self._spellings = context.lang.spellings
        self._aligner = aligner

    @property
    def views(self) -> int:
        """How often a training step runs each utterance. Its targets must be repeated as often."""
        return 2 if self.consistency.consistency_weight else 1

    def targets(
        self, words: Sequence[np.ndarray], custom: Sequence[Mapping[str, Any]], device: torch.device
    ) -> Targets:
        """Return the targets for utterances with these word ids and own fields. A loader's worker can call it."""
        transcripts = BatchTranscripts(words, self._spellings, custom)
        for_decoder = None if self.decoder is None else self.decoder.targets(transcripts, device)
        return Targets(self.loss.targets(transcripts, device), for_decoder)

    def forward(self, features: Tensor, lengths: Tensor, targets: Targets, step: int | None) -> Step:
        """Return the losses and the outputs.

        Args:
            features: [batch, frames, bins].
            lengths: [batch], on the host.
            step: the updates made so far; None in validation.
        """
        if step is None or self.views == 1:
            return self._step(features, lengths, targets, step)
        batch = len(features)
        both = self._step(
            *two_views(features, lengths, self.consistency.consistency_mask_share), targets, step
        )
        divergence = divergences(both.log_probs, both.lengths)
        total = both.losses.total + self.consistency.consistency_weight * divergence
        parts = both.losses.parts | {"consistency": divergence.detach()}
        losses = Losses(mean_of_views(total), {name: mean_of_views(part) for name, part in parts.items()})
        return Step(
            losses, both.log_probs[:batch], both.lengths[:batch], both.loss_seconds, both.encoded[:batch]
        )

    def _encode(self, features: Tensor, lengths: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        chunk_ms = 0
        if self.chunks_ms:
            chunk_ms = (
                self.chunks_ms[int(torch.randint(len(self.chunks_ms), ()))] if training else DEFAULT_CHUNK_MS
            )
        if training and self.captured and self.captured.takes(features, chunk_ms):
            return self.captured(features, lengths, chunk_ms), output_lengths(self.acoustic.encoder, lengths)
        if chunk_ms:
            return self.acoustic.encode_at_latency(features, lengths, chunk_ms)
        return self.acoustic.encode(features, lengths)  # the only one that TorchScript has

    def _step(self, features: Tensor, lengths: Tensor, targets: Targets, step: int | None) -> Step:
        encoded, frames = self._encode(features, lengths, training=step is not None)
        log_probs = self.acoustic.classify(encoded.detach() if self.loss.output_is_probe else encoded)
        scored = self._aligner.guided(log_probs, features, lengths, step) if self._aligner else log_probs
        output = ModelOutput(encoded, scored, frames)

        started = time.perf_counter()
        total, parts = self.loss.losses(output, targets.head, step)
        seconds = time.perf_counter() - started

        if self.decoder is not None:
            attention, its_parts = self.decoder.losses(output, targets.decoder, step)
            total = (1 - self.att_rate) * total + self.att_rate * attention
            parts = parts | its_parts
        if self.student is not None and targets.lessons is not None:
            errors = self.student.losses(output, targets.lessons)
            total = total + self.student.weight * errors
            parts = parts | {"teacher": errors}
        return Step(Losses(total, parts), log_probs, frames, seconds, encoded)
