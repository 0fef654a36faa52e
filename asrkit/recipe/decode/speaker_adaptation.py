"""decode.py --adapt-to-speakers: unsupervised adaptation. A copy of the model trains on each speaker's first pass.

The first pass's words are better than the network's own, because the lexicon and the LM have corrected them. The copy
trains with SpecAugment, so it has something to learn even where it already agrees with them.
"""

from __future__ import annotations

import copy
import dataclasses
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from asrkit.core.errors import AsrkitError, some
from asrkit.core.progress import progress
from asrkit.core.settings import bounded, restore_settings
from asrkit.data.augmentation.spec_augment import AugmentConfig
from asrkit.data.batching import BatchConfig, Batches, plan_batches
from asrkit.data.utterances import Utterance
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.inference.prepared_sets import PreparedSets
from asrkit.inference.torch_network import TorchNetwork
from asrkit.lang.directory import Lang
from asrkit.models import (
    BatchTranscripts,
    CtcConfig,
    CtcHead,
    Head,
    HeadContext,
    MmiConfig,
    MmiHead,
    ModelOutput,
)
from asrkit.models.heads.registry import HEADS
from asrkit.training.optim.optimization import prefers_bfloat16

_BATCHES = BatchConfig(max_duration=30)
_CTC_WEIGHT = 0.2
_BETAS = (0.9, 0.98)
_BASE_RATE = 3e-4
_BASE_PARAMETERS = 1.5e6
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SpeakerAdaptationConfig:
    ONLY_WITH: ClassVar[dict[str, tuple[str, ...]]] = {
        "--adapt-to-speakers": ("adaptation_epochs", "adaptation_rate")
    }

    adapt_to_speakers: bool = False
    """Decode twice. In between, train a copy of the model on each speaker's audio, with the first pass's words as
    transcripts. No reference is read."""
    adaptation_epochs: int = bounded(2, 1, 1000)
    """The epochs of that training, for each speaker."""
    adaptation_rate: float | None = bounded(None, 0, above=True)
    """Adam's initial learning rate, which falls linearly to zero. By default 0.0003, divided by the square root of
    (parameters / 1.5 million) for larger models."""


def _trainable_copy(network: TorchNetwork) -> TorchNetwork:
    """Return a copy with its own acoustic model, in which dropout stays off and batch norms stay fixed."""
    own = copy.copy(network)
    own.acoustic = copy.deepcopy(network.acoustic)
    own.is_quickened = False
    for module in own.acoustic.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN computes no gradient in evaluation mode
            module.train()
            module.dropout = 0.0
    return own


def _build_head(network: TorchNetwork, lang: Lang, lang_dir: Path) -> Head:
    """Return the head whose loss is minimised. It is frozen: a voice does not change which tokens follow which."""
    if network.head_search == "ctc":  # the output layer is what is decoded, and the checkpoint has its P
        if network.token_lm:
            return MmiHead(MmiConfig(ctc_weight=_CTC_WEIGHT), len(lang.tokens), network.token_lm)
        return CtcHead(CtcConfig())
    settings = network.run_settings
    config: Any = HEADS[settings["loss"]]
    stored = {
        field.name: settings[field.name] for field in dataclasses.fields(config) if field.name in settings
    }
    context = HeadContext(network.acoustic.encoder.output_dim, lang, lang_dir, network.acoustic.layer_width)
    head: Head = restore_settings(config, stored, network.name).build(context)
    if head.encoder_layers:
        raise AsrkitError(
            f"the head of {network.name} reads inner layers, and cannot adapt. Leave out --adapt-to-speakers."
        )
    head.load_state_dict(network.module_weights("loss"))
    return head.requires_grad_(False).eval()


class SpeakerAdapter:
    def __init__(self, config: SpeakerAdaptationConfig, data: PreparedSets, pipeline: Pipeline) -> None:
        self._data = data
        self._pipeline = pipeline
        self._epochs = config.adaptation_epochs
        parameters = sum(weight.numel() for weight in data.network.acoustic.parameters())
        self._rate = config.adaptation_rate or _BASE_RATE * min(1, _BASE_PARAMETERS / parameters) ** 0.5
        self._augmentation = AugmentConfig(
            time_stretch=0.1,
            frequency_mask_bins=data.network.features.size // 4,
            time_masks_per_second=2,
            time_mask_frames=10,
        )

    def compute_outputs(
        self, utterances: Sequence[Utterance], hyps: Sequence[Sequence[str]]
    ) -> list[NetworkOutput]:
        """Return each utterance's output from its speaker's adapted model. `hyps` are the first pass's words."""
        indices_of: dict[str, list[int]] = defaultdict(list)
        for index, utterance in enumerate(utterances):
            indices_of[utterance.speaker].append(index)
        if "" in indices_of:
            ids = [utterances[index].id for index in indices_of[""]]
            _log.warning(f"{len(ids):,} utterance(s) name no speaker, and share one model: {some(ids)}")

        outputs: dict[int, NetworkOutput] = {}
        for indices in progress(indices_of.values(), "adapting", unit="speakers"):
            own_utterances = [utterances[index] for index in indices]
            network = self._adapt(own_utterances, [hyps[index] for index in indices])
            outputs.update(
                zip(indices, self._data.compute_outputs(own_utterances, self._pipeline, network=network))
            )
        return [outputs[index] for index in range(len(utterances))]

    def _adapt(self, utterances: Sequence[Utterance], hyps: Sequence[Sequence[str]]) -> TorchNetwork:
        """Return a network trained on those utterances whose hypothesis is not empty and can be tokenized."""
        tokenizer = self._data.language.tokenizer
        lexicon = {word: spellings for words in hyps for word in words if (spellings := tokenizer(word))}
        usable = [index for index, words in enumerate(hyps) if words and lexicon.keys() >= set(words)]
        if not usable:
            return self._data.network
        lang = Lang.create(tokenizer.tokens[1:], lexicon, tokenizer.silence, tokenizer.normalizer)
        transcripts = [np.array([lang.word_ids[word] for word in hyps[index]]) for index in usable]

        network = _trainable_copy(self._data.network)
        head = _build_head(network, lang, self._data.language.folder).to(network.device)
        self._train(network, head, lang, [utterances[index] for index in usable], transcripts)
        return network

    def _train(
        self,
        network: TorchNetwork,
        head: Head,
        lang: Lang,
        utterances: Sequence[Utterance],
        transcripts: Sequence[np.ndarray],
    ) -> None:
        frames = np.array([utterance.frames for utterance in utterances])
        epochs = []
        for epoch in range(self._epochs):
            groups = plan_batches(frames, _BATCHES, 1, np.random.default_rng(epoch))
            epochs.append(Batches(utterances, network.loader, groups, 0, 1, self._augmentation, [epoch]))

        device = network.device
        acoustic = network.acoustic
        optimizer = torch.optim.Adam(acoustic.parameters(), self._rate, _BETAS)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, sum(map(len, epochs)))
        in_bfloat16 = prefers_bfloat16(device)
        for batches in epochs:
            for batch in batches:
                words = [transcripts[index] for index in batch.indices]
                custom = [utterances[index].custom for index in batch.indices]
                targets = head.targets(BatchTranscripts(words, lang.spellings, custom), device)
                with torch.autocast(device.type, torch.bfloat16, enabled=in_bfloat16):
                    encoded, lengths = acoustic.encode(batch.features_on(device), batch.lengths)
                    log_probs = acoustic.classify(encoded.detach() if head.output_is_probe else encoded)
                    losses, _ = head.losses(ModelOutput(encoded, log_probs, lengths), targets, None)
                # Time stretching can leave too few frames for the words.
                total = torch.where(losses.isfinite(), losses, 0).sum()
                optimizer.zero_grad()
                (total / int(lengths.sum())).backward()
                optimizer.step()
                schedule.step()
