"""The batches of a run: its training and validation sets, what each epoch draws from them, and their targets."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from asrkit.core.errors import AsrkitError
from asrkit.data.augmentation.conditions import make_augmenter
from asrkit.data.augmentation.pauses import Pauses
from asrkit.data.batch_shapes import Shape, choose_shapes, plan_shaped_batches
from asrkit.data.batching import BatchConfig, Batches, FeatureLoader, plan_batches
from asrkit.data.data_dir import DataDir
from asrkit.data.features import FRAME_SHIFT
from asrkit.data.utterances import Utterance
from asrkit.lang.directory import Lang
from asrkit.models.acoustic import output_lengths
from asrkit.recipe.train.config import TrainConfig
from asrkit.recipe.train.examples import Examples, TrainingLanguage
from asrkit.recipe.train.kept_frames import KeptFrames
from asrkit.recipe.train.mixing import Mix
from asrkit.recipe.train.model_setup import Acceleration, StartingPoint
from asrkit.recipe.train.speech_config import SpeechConfig
from asrkit.recipe.train.splicing import Splicer
from asrkit.recipe.train.training_model import Targets, TrainingModel
from asrkit.training import Ranks

_log = logging.getLogger(__name__)


class KeptSets(NamedTuple):
    train: KeptFrames
    valid: KeptFrames


class TrainingSets(NamedTuple):
    train: Examples
    valid: Examples
    mix: Mix
    """Draws each epoch's utterances from `train`."""
    loader: FeatureLoader
    epoch_frames: np.ndarray
    """The length of each utterance in the first epoch, in input frames."""
    kept: KeptSets | None = None
    """The output of the frozen layers, if the batches hold that in place of features."""

    @property
    def epoch_seconds(self) -> float:
        return float(self.epoch_frames.sum()) * FRAME_SHIFT

    @property
    def set_weights(self) -> str:
        """The weights in the form that `--set-weights` takes, or "" if all are 1."""
        weights = self.mix.weights
        entries = [f"{name}={weight:.3g}" for name, weight in zip(self.train.set_names, weights)]
        return ",".join(entries) if (weights != 1).any() else ""


def load_sets(
    config: TrainConfig,
    data: DataDir,
    language: TrainingLanguage,
    start: StartingPoint,
    model: TrainingModel,
    ranks: Ranks,
) -> TrainingSets:
    """Read the training and validation sets, leaving out the utterances that are too short for `model`."""
    speech = config.speech
    on_the_fly = speech.on_the_fly_feats or start.own_features
    with_audio = on_the_fly or speech.noise.enable_musan or speech.conditions.enabled
    encoder = model.acoustic.encoder

    def read(names: Sequence[str], lang: Lang) -> Examples:
        return Examples(
            ", ".join(names),
            data.utterances(names, with_audio),
            lang,
            encoder.subsampling,
            lambda frames: output_lengths(encoder, torch.tensor(frames)).numpy(),
            model.loss.fewest_frames,
        )

    weights = speech.mix.given_weights(data.sets().train)
    train = read(list(weights), language.lang)
    valid = read(data.sets().tuning, language.valid_lang)
    mix = Mix(list(weights.values()), speech.mix.set_temperature, train.set_numbers, train.frames)
    loader = _make_loader(speech, data, start, train, on_the_fly, ranks)
    kept = None
    if copies := start.freezing.kept_copies:
        _check_keeping(
            speech, any(index < start.freezing.frozen_layers for index in model.loss.encoder_layers)
        )
        if not speech.augmentation.augment or (model.acoustic.takes_waveform and not loader.augmenter):
            copies = 1  # the others would be the same

        def keep(name: str, sets: Sequence[str], copies: int) -> KeptFrames:
            folder = data.cache_folder / f"frozen-{name}"
            return KeptFrames(data.utterances(sets, with_audio), copies, speech, loader, folder)

        kept = KeptSets(keep("train", list(weights), copies), keep("valid", data.sets().tuning, 1))
    sets = TrainingSets(train, valid, mix, loader, train.frames[mix.draw(config.trainer.seed, 1)], kept)

    _log.info(f"training on {train.description}")
    if sets.set_weights:
        _log.info(f"an epoch goes through the sets so many times: {sets.set_weights}")
    _log.info(f"validating on {valid.description}")
    return sets


def _check_keeping(speech: SpeechConfig, head_reads_frozen_layer: bool) -> None:
    needs_features = {
        "a head on a frozen layer": head_reads_frozen_layer,
        "splice_prob": speech.splicing.splice_prob,
        "pause_prob": speech.pauses.pause_prob,
        "use_ali_model": speech.alignment.use_ali_model,
        "batch_shapes": speech.acceleration.batch_shapes,
        "cuda_graphs": speech.acceleration.cuda_graphs,
        "compile": speech.acceleration.compile,
    }
    for key in filter(needs_features.get, needs_features):
        raise AsrkitError(
            f"{key} needs the features in every step, and training reads the kept output of the frozen layers. "
            "Leave it out, or give --kept-copies 0."
        )


def _make_loader(
    speech: SpeechConfig, data: DataDir, start: StartingPoint, train: Examples, on_the_fly: bool, ranks: Ranks
) -> FeatureLoader:
    augmentation = speech.augmentation
    if augmentation.augment and augmentation.frequency_stretch and start.features.feature_type == "mfcc":
        raise AsrkitError(
            "frequency_stretch needs features along a frequency axis, and these are MFCCs. Set it to 0."
        )
    noise_paths = data.noise_paths() if speech.noise.enable_musan else []
    augmenter = make_augmenter(speech.conditions, speech.noise, noise_paths, voices=train.utterances)
    on_device = ranks.on_gpu if speech.device_features is None else speech.device_features
    return FeatureLoader(start.features, on_the_fly=on_the_fly, on_device=on_device, augmenter=augmenter)


class SpeechBatches:
    """One rank's batches. Those of training depend only on the seed and the epoch, so a run resumes exactly."""

    def __init__(
        self,
        config: TrainConfig,
        sets: TrainingSets,
        batching: BatchConfig,
        model: TrainingModel,
        acceleration: Acceleration,
        ranks: Ranks,
    ) -> None:
        self.sets = sets
        self.batching = batching
        self._speech = config.speech
        self._seed = config.trainer.seed
        self._model = model
        self._acoustic = model.acoustic
        self._ranks = ranks

        augmentation = config.speech.augmentation
        can_stretch = augmentation.augment and sets.loader.features.feature_type != "waveform"
        self._stretch = augmentation.time_stretch if can_stretch else 0.0
        self.shapes = self._choose_shapes(acceleration.config.batch_shapes or 0)
        """The fixed shapes to which training batches are padded, if there are any."""
        self._splicer = None
        if config.speech.splicing.splice_prob and augmentation.augment:
            self._splicer = Splicer(config.speech.splicing, sets.train, config.trainer.exp_dir)

    def _choose_shapes(self, count: int) -> list[Shape]:
        if not count:
            return []
        # A later epoch may draw the longest utterance.
        frames = np.append(self.sets.epoch_frames, self.sets.train.frames.max())
        rows = min(self.batching.most_utterances, math.ceil(len(frames) / self._ranks.world_size))
        return choose_shapes(frames, self._stretch, count, self.batching.most_frames, rows)

    def train(self, epoch: int) -> Batches:
        speech = self._speech
        sets = self.sets
        seed = (self._seed, epoch)
        utterances: Sequence[Utterance] = sets.train.utterances
        frames = sets.train.frames
        if self._splicer and epoch >= speech.splicing.splice_start_epoch:
            utterances = self._splicer.splice(self._acoustic, sets.loader, self._ranks, seed)
        if speech.pauses.pause_prob and speech.augmentation.augment:
            paused = Pauses(utterances, frames, speech.pauses, sets.loader.features, seed)
            utterances, frames = paused, paused.frames

        drawn = sets.mix.draw(self._seed, epoch)
        rng = np.random.default_rng(seed)
        world_size = self._ranks.world_size
        tempos = None
        if self.shapes:  # an utterance's shape depends on its stretched length, so the tempos are drawn first
            tempos = 1 + rng.uniform(-self._stretch, self._stretch, len(drawn))
            groups = plan_shaped_batches(np.ceil(frames[drawn] / tempos), self.shapes, world_size, rng)
        else:
            groups = plan_batches(frames[drawn], self.batching, world_size, rng)
        kept = sets.kept
        return self._training_batches(
            utterances,
            groups,
            seed=seed,
            drawn=drawn,
            tempos=tempos,
            shapes=self.shapes,
            read_ready=kept and (lambda utterance, position: kept.train.read(utterance, epoch + position)),
        )

    def valid(self) -> Batches:
        valid = self.sets.valid
        ranks = self._ranks
        return Batches(
            valid.utterances,
            self.sets.loader,
            plan_batches(valid.frames, self.batching, ranks.world_size),
            ranks.rank,
            ranks.world_size,
            make_targets=lambda indices: self._targets(valid, [valid.utterances[index] for index in indices]),
            read_ready=self.sets.kept.valid.read if self.sets.kept else None,
        )

    def load_first_utterance(self) -> None:
        """Fail now if the features cannot be read, and load the compiled kernels before any worker is forked."""
        utterances = self.sets.train.utterances
        self.sets.loader(utterances[0])
        self._training_batches(utterances, [np.array([0])])[0]

    def _training_batches(
        self, utterances: Sequence[Utterance], groups: Sequence[np.ndarray], **plan: Any
    ) -> Batches:
        def make_targets(indices: list[int]) -> Targets:
            rows = [utterances[index] for index in indices] * self._model.views
            return self._targets(self.sets.train, rows)

        return Batches(
            utterances,
            self.sets.loader,
            groups,
            self._ranks.rank,
            self._ranks.world_size,
            augmentation=self._speech.augmentation,
            make_targets=make_targets,
            **plan,
        )

    def _targets(self, examples: Examples, utterances: Sequence[Utterance]) -> Targets:
        words = [examples.word_ids(utterance) for utterance in utterances]
        return self._model.targets(words, [utterance.custom for utterance in utterances], self._ranks.device)
