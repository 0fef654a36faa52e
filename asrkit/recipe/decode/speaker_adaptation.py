"""decode.py --adapt-to-speakers: a copy of the model learns each speaker's voice from the first pass's words.

Those words are better than the network's own, because the lexicon and the LM have corrected them. The copy hears the
audio with masks, so that it has something to learn even where it already agrees.
"""

from __future__ import annotations

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError, some
from asrkit.core.progress import progress
from asrkit.core.settings import bounded
from asrkit.data.batches.augmentation import AugmentConfig
from asrkit.data.batches.batching import BatchConfig, Batches, plan_batches
from asrkit.data.utterances import Utterance
from asrkit.decoding.result import NetworkOutput
from asrkit.inference.loading.trained_model import TrainedModel
from asrkit.inference.prepared.evaluation import System
from asrkit.lang.directory import Lang
from asrkit.losses.sequence import LossConfig, SequenceLoss
from asrkit.losses.transducer import next_tokens, transducer_loss
from asrkit.models.heads.transducer import transducer_of
from asrkit.training.optim.optimization import prefers_bfloat16

_Loss = Callable[[Tensor, Tensor, Sequence[np.ndarray]], Tensor]
"""From the encoder's output, its lengths and the word ids to each utterance's loss."""
_BATCHES = BatchConfig(max_duration=30)
_CTC_WEIGHT = 0.2
_BETAS = (0.9, 0.98)
_BASE_RATE = 3e-4
_BASE_PARAMETERS = 1.5e6
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SpeakerAdaptationConfig:
    adapt_to_speakers: bool = False
    """Decode twice. In between, train a copy of the model on each speaker's audio and the words just found. No
    reference is read."""
    adaptation_epochs: int = bounded(2, 1, 1000)
    """How often that goes through a speaker's audio."""
    adaptation_rate: float | None = bounded(None, 0, above=True)
    """Adam's first rate, which falls to zero. By default 0.0003 for up to 1.5 million parameters, and beyond those
    it falls with their square root."""

    def __post_init__(self) -> None:
        changed = self.adaptation_rate or self.adaptation_epochs != SpeakerAdaptationConfig.adaptation_epochs
        if changed and not self.adapt_to_speakers:
            raise AsrkitError(
                "adaptation_epochs and adaptation_rate apply to --adapt-to-speakers. Give that too."
            )


def check_adaptable(system: System) -> None:
    if any(scorer.needs_ref for scorer in system.untuned_pipeline.scorers):
        raise AsrkitError(
            f"{system.method.name} reads the references, which --adapt-to-speakers would then learn. "
            "Choose another method."
        )


def _trainable_copy(model: TrainedModel) -> TrainedModel:
    """Return a copy with a network of its own, in which dropout stays off and batch norms stay fixed."""
    own = copy.copy(model)
    own.network = copy.deepcopy(model.network)
    for module in own.network.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN has no gradient for it otherwise
            module.train()
            module.dropout = 0.0
    return own


def _graph_loss(model: TrainedModel, lang: Lang) -> _Loss:
    config = LossConfig(loss="mmi" if model.token_lm else "ctc", ctc_weight=_CTC_WEIGHT)
    loss = SequenceLoss(config, lang.spellings, len(lang.tokens), model.token_lm).to(model.device)
    return lambda encoded, lengths, words: loss(model.network.classify(encoded), lengths, words).total


def _transducer_loss(model: TrainedModel, lang: Lang) -> _Loss:
    """The predictor and the joiner stay as they are, since a voice does not change which tokens follow which."""
    assert model.joiner is not None
    transducer = transducer_of(model.joiner.weights).to(model.device).requires_grad_(False)

    def loss(encoded: Tensor, lengths: Tensor, words: Sequence[np.ndarray]) -> Tensor:
        rows = [lang.spellings.first(each) for each in words]
        counts = np.array([len(row) for row in rows])
        tokens = next_tokens(np.concatenate(rows), counts, counts.max() + 1).to(model.device)
        states = transducer.from_predictor(transducer.predict(tokens))
        logits = transducer.join(transducer.from_encoder(encoded)[:, :, None] + states[:, None])
        return transducer_loss(logits.float(), lengths, [row.tolist() for row in rows])

    return loss


class SpeakerAdapter:
    def __init__(self, config: SpeakerAdaptationConfig, system: System) -> None:
        model = system.model
        self._system = system
        self._epochs = config.adaptation_epochs
        parameters = sum(weight.numel() for weight in model.network.parameters())
        self._rate = config.adaptation_rate or _BASE_RATE * min(1, _BASE_PARAMETERS / parameters) ** 0.5
        self._augmentation = AugmentConfig(
            time_stretch=0.1,
            frequency_mask_bins=model.features.size // 4,
            time_masks_per_second=2,
            time_mask_frames=10,
        )

    def outputs(self, utterances: Sequence[Utterance], hyps: Sequence[Sequence[str]]) -> list[NetworkOutput]:
        """Return each utterance's output from its speaker's model. `hyps` are the first pass's words."""
        indices_of: dict[str, list[int]] = defaultdict(list)
        for index, utterance in enumerate(utterances):
            indices_of[utterance.speaker].append(index)
        if "" in indices_of:
            ids = [utterances[index].id for index in indices_of[""]]
            _log.warning(f"{len(ids):,} utterance(s) name no speaker, and share one model: {some(ids)}")

        outputs: dict[int, NetworkOutput] = {}
        for indices in progress(indices_of.values(), "adapting", unit="speakers"):
            own_utterances = [utterances[index] for index in indices]
            model = self._adapted(own_utterances, [hyps[index] for index in indices])
            outputs.update(zip(indices, self._system.outputs(own_utterances, model=model)))
        return [outputs[index] for index in range(len(utterances))]

    def _adapted(self, utterances: Sequence[Utterance], hyps: Sequence[Sequence[str]]) -> TrainedModel:
        """Return a model that has learnt from the utterances with words, if all of those can be spelt."""
        speller = self._system.speller
        lexicon = {word: spellings for words in hyps for word in words if (spellings := speller(word))}
        usable = [index for index, words in enumerate(hyps) if words and lexicon.keys() >= set(words)]
        if not usable:
            return self._system.model
        lang = Lang.create(speller.tokens[1:], lexicon, speller.silence, speller.normalizer)
        transcripts = [np.array([lang.word_ids[word] for word in hyps[index]]) for index in usable]

        model = _trainable_copy(self._system.model)
        loss = _transducer_loss(model, lang) if model.joiner else _graph_loss(model, lang)
        self._train(model, loss, [utterances[index] for index in usable], transcripts)
        return model

    def _train(
        self,
        model: TrainedModel,
        loss: _Loss,
        utterances: Sequence[Utterance],
        transcripts: Sequence[np.ndarray],
    ) -> None:
        frames = np.array([utterance.frames for utterance in utterances])
        epochs = []
        for epoch in range(self._epochs):
            groups = plan_batches(frames, _BATCHES, 1, np.random.default_rng(epoch))
            epochs.append(Batches(utterances, model.loader, groups, 0, 1, self._augmentation, [epoch]))

        device = model.device
        optimizer = torch.optim.Adam(model.network.parameters(), self._rate, _BETAS)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, sum(map(len, epochs)))
        in_bfloat16 = prefers_bfloat16(device)
        for batches in epochs:
            for batch in batches:
                with torch.autocast(device.type, torch.bfloat16, enabled=in_bfloat16):
                    encoded, lengths = model.network.encode(batch.features_on(device), batch.lengths)
                    losses = loss(encoded, lengths, [transcripts[index] for index in batch.indices])
                # Stretching can leave too few frames for the words.
                total = torch.where(losses.isfinite(), losses, 0).sum()
                optimizer.zero_grad()
                (total / int(lengths.sum())).backward()
                optimizer.step()
                schedule.step()
