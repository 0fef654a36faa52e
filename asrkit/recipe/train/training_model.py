"""The model in training. `TrainingModel.forward` is a batch's whole way from features to the loss."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.chunk_sizes import DEFAULT_CHUNK_MS
from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.losses.head import BatchTranscripts, Head, HeadContext, ModelOutput
from asrkit.models.acoustic import AcousticModel, LayerReader, output_lengths
from asrkit.models.heads.attention_decoder import AttentionDecoder
from asrkit.models.layers.masking import frame_mask, hidden_spans
from asrkit.recipe.train.alignment_model import AlignmentModel
from asrkit.recipe.train.captured_encoder import CapturedEncoder

_MASK_FRAMES = 15
"""The length of each of CR-CTC's time masks."""


@dataclass(frozen=True)
class ConsistencyConfig:
    """Consistency regularisation (Yao et al. 2024): two maskings of an utterance should give the same outputs."""

    consistency_weight: float = bounded(0.0, 0)
    """CR-CTC: run each utterance twice with different time masks, and add the KL divergence between the two outputs
    with this weight. The paper uses 0.2. A step takes twice the time and memory, so halve the epochs."""
    consistency_mask_share: float = bounded(0.2, 0, 0.9)
    """CR-CTC masks about this share of each view's frames, in addition to SpecAugment's masks."""


class Targets(NamedTuple):
    """A batch's targets, as each term of the loss takes them."""

    head: Any
    decoder: Any


class BatchResult(NamedTuple):
    total: Tensor
    """[batch]: each utterance's loss. It is inf where the transcript does not fit the frames."""
    parts: dict[str, Tensor]
    """The loss's terms by name, each [batch] and unweighted."""
    log_probs: Tensor
    """[batch, frames, classes], without the alignment model's prior."""
    encoded: Tensor
    """[batch, frames, width]."""
    lengths: Tensor
    """[batch], on the host."""
    head_seconds: float


class TrainingModel(nn.Module):
    """The acoustic model and all terms of its loss. It is one module because DistributedDataParallel wraps one.

    Checkpoints name the weights after the attributes `acoustic`, `loss` (the head) and `decoder`.
    """

    def __init__(
        self,
        acoustic: AcousticModel,
        head: Head,
        context: HeadContext,
        *,
        decoder: AttentionDecoder | None,
        aligner: AlignmentModel | None,
        consistency: ConsistencyConfig,
        chunks_ms: Sequence[int],
    ) -> None:
        """A streaming model draws each training batch's chunk size from `chunks_ms`."""
        super().__init__()
        if consistency.consistency_weight and head.output_is_probe:
            raise AsrkitError(
                "consistency_weight acts through the CTC layer. Give --ctc-weight too, such as 0.1."
            )
        self.acoustic = acoustic
        self.loss = head
        self.decoder = decoder
        self.aligner = aligner
        self.consistency = consistency
        self.views = 2 if consistency.consistency_weight else 1
        """How often a training step runs each utterance. Its targets must be repeated as often."""
        self.chunks_ms = chunks_ms if acoustic.streaming else ()
        self.layer_reader = LayerReader(acoustic, head.encoder_layers)
        self.captured: CapturedEncoder | None = None
        """The encoder as CUDA graphs, once `accelerate` has captured it."""
        self._spellings = context.lang.spellings

    def forward(self, features: Tensor, lengths: Tensor, targets: Targets, step: int | None) -> BatchResult:
        """Return each utterance's loss, and the network's outputs.

        Args:
            features: [batch, input frames, bins].
            lengths: [batch], on the host.
            step: the number of updates made so far, or None in validation.
        """
        training = step is not None
        batch = len(features)
        with_two_views = training and self.views == 2
        if with_two_views:
            features, lengths = make_two_views(features, lengths, self.consistency.consistency_mask_share)

        # The network.
        packed, frames = self._encode(features, lengths, training)
        encoded, layers = self.layer_reader.split(packed, frames, lengths)
        log_probs = self.acoustic.classify(encoded.detach() if self.loss.output_is_probe else encoded)

        # The alignment model's prior, early in training.
        with_prior = self.aligner.guided(log_probs, features, lengths, step) if self.aligner else log_probs
        output = ModelOutput(encoded, with_prior, frames, layers)

        # The head: LF-MMI, CTC, the transducer or a plugin's.
        started = time.perf_counter()
        total, parts = self.loss.losses(output, targets.head, step)
        head_seconds = time.perf_counter() - started

        # The attention decoder.
        if self.decoder is not None:
            attention = self.decoder.loss(encoded, frames, targets.decoder)
            total = (1 - self.decoder.att_rate) * total + self.decoder.att_rate * attention
            parts = parts | {"attention": attention}

        # Consistency between the two views, whose losses are then averaged.
        if with_two_views:
            divergence = kl_between_views(log_probs, frames)
            total = (total + self.consistency.consistency_weight * divergence).view(2, batch).mean(0)
            parts = parts | {"consistency": divergence}
            parts = {name: part.view(2, batch).mean(0) for name, part in parts.items()}
            log_probs, encoded, frames = log_probs[:batch], encoded[:batch], frames[:batch]

        return BatchResult(total, parts, log_probs, encoded, frames, head_seconds)

    def _encode(self, features: Tensor, lengths: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        """Run the encoder, or replay its CUDA graph. Return what `LayerReader.encode` does."""
        chunk_ms = 0
        if self.chunks_ms and training:
            chunk_ms = self.chunks_ms[int(torch.randint(len(self.chunks_ms), ()))]
        elif self.chunks_ms:
            chunk_ms = DEFAULT_CHUNK_MS
        if training and self.captured and self.captured.takes(features, chunk_ms):
            return self.captured(features, lengths, chunk_ms), output_lengths(self.acoustic.encoder, lengths)
        return self.layer_reader.encode(self.acoustic, features, lengths, chunk_ms)

    def targets(
        self, words: Sequence[np.ndarray], custom: Sequence[Mapping[str, Any]], device: torch.device
    ) -> Targets:
        """Return the targets of utterances with these word ids and custom fields. A loader's worker can call it."""
        transcripts = BatchTranscripts(words, self._spellings, custom)
        for_decoder = None if self.decoder is None else transcripts.tokens()
        return Targets(self.loss.targets(transcripts, device), for_decoder)


def make_two_views(features: Tensor, lengths: Tensor, mask_share: float) -> tuple[Tensor, Tensor]:
    """Return the batch twice, [2 · batch, frames, bins], with different time masks in each view, and its lengths."""
    features = features.repeat(2, 1, 1)
    lengths = lengths.repeat(2)
    valid = frame_mask(lengths, features)
    mean = features.sum(1, keepdim=True) / valid.sum(1, keepdim=True)
    return features.lerp(mean, hidden_spans(features, mask_share, _MASK_FRAMES) * valid), lengths


def kl_between_views(log_probs: Tensor, lengths: Tensor) -> Tensor:
    """Return KL(other view ‖ this view), [2 · batch], summed over the frames. The other view gets no gradient."""
    other = log_probs.detach().roll(len(log_probs) // 2, 0)
    return (other.exp() * (other - log_probs) * frame_mask(lengths, log_probs)).sum((1, 2))
