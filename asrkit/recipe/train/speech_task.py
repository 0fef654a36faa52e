"""Speech recognition as a task for the trainer."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError, some
from asrkit.core.fingerprint import fingerprint
from asrkit.core.settings import flatten
from asrkit.data.batches.augmentation import AugmentConfig
from asrkit.data.batches.batching import Batch, Batches, plan_batches
from asrkit.data.batches.loader import FeatureLoader
from asrkit.data.data_dir import DataDir
from asrkit.data.features import FRAME_SHIFT, FeatureConfig
from asrkit.fsa.token_lm import TokenLm
from asrkit.inference.loading.trained_model import describe_model
from asrkit.lang.directory import Lang
from asrkit.lang.graphs.token_lm_files import read_token_lm
from asrkit.losses.sequence import SequenceLoss
from asrkit.models.acoustic import AcousticModel, check_encoder
from asrkit.models.layers.masking import valid_frames
from asrkit.models.portable import save_scripted, scripted
from asrkit.recipe.train.adapting import Origin, open_origin
from asrkit.recipe.train.batch_size import affordable_duration, choose_batches
from asrkit.recipe.train.examples import Examples
from asrkit.recipe.train.freezing import freeze
from asrkit.recipe.train.speech_config import SpeechConfig
from asrkit.recipe.train.training_model import Step, TrainingModel
from asrkit.recipe.train.validation import Recognizer
from asrkit.training.dry_run import ImaginedRanks
from asrkit.training.plan import Plan, suitable_warm_up
from asrkit.training.ranks import Ranks
from asrkit.training.task import Loss

_log = logging.getLogger(__name__)
_OBJECTIVE = ("loss", "den_scale", "ctc_weight", "ctc_warmup_steps", "learn_p")
"""The settings that say what is minimised, as opposed to how it is computed."""


class SpeechTask:
    work_unit = "audio-s"

    def __init__(self, config: SpeechConfig, ranks: Ranks, seed: int, epochs: int = 20) -> None:
        self.config, self.ranks, self.seed = config, ranks, seed
        self.epochs = epochs
        data = DataDir(config.data_dir)
        data.sets()  # if several stages are missing, the first is named
        self.features, folder = data.feature_config(), data.lang_folder(config.tokens)
        self.lang, lm = Lang.load(folder), None
        if config.objective.loss == "mmi" and not config.objective.learn_p:
            lm = read_token_lm(config.p_file or data.require(folder / "P.fst.txt", 3), self.lang.tokens)
        origin = open_origin(config.adaptation.init_from) if config.adaptation.init_from else None
        self.own_features = origin is not None and origin.features != self.features
        if origin:
            self.config = config = _adapted(config, origin, self.own_features)
            self.features = origin.features
        self._build_model(lm, origin)
        self._read_data(data)
        self.recognizer = Recognizer(self.lang, folder) if config.valid_wer else None
        self.metadata = describe_model(
            config.model, config.decoder, self.features, config.tokens, self.lang.tokens, lm
        )
        self.metadata |= {"own_features": self.own_features}
        self.identity = self._identity(lm) | {"init_from": origin and origin.version()}
        if config.torchscript or config.torchscript_epoch:
            module = scripted(self.acoustic)
            self.model.acoustic = module if config.torchscript else self.acoustic
        if config.compile:
            self.acoustic.encoder.compile(dynamic=True)

    def _build_model(self, lm: TokenLm | None, origin: Origin | None) -> None:
        config, tokens = self.config, self.lang.tokens
        torch.manual_seed(self.seed)
        self.acoustic = AcousticModel(config.model, self.features.size, len(tokens))
        check_encoder(self.acoustic.encoder, self.features.size, config.model.model_type)
        self.width = self.acoustic.encoder.output_dim
        loss = SequenceLoss(config.objective, self.lang.spellings, len(tokens), lm)
        with torch.random.fork_rng([]):
            aligner = config.alignment.load(tokens, self.features, self.acoustic.encoder.subsampling)
        self.model: Any = TrainingModel(self.acoustic, loss, config.decoder, aligner).to(self.ranks.device)
        if origin:
            origin.fill(self.model, tokens)
        freeze(self.acoustic, config.adaptation.freeze)
        frozen = sum(p.numel() for p in self.model.parameters() if not p.requires_grad)
        parameters = sum(parameter.numel() for parameter in self.model.parameters())
        _log.info(
            f"{parameters:,} parameters: {config.model.model_type}, {len(tokens)} tokens, {config.objective.loss}"
            + f"; {frozen:,} are frozen" * bool(frozen)
        )
        if note := loss.note(self.ranks.device):
            _log.info(note)

    def _read_data(self, data: DataDir) -> None:
        config, sets = self.config, data.sets()
        _check_augmentation(config.augmentation, self.features)
        noise = data.noise_paths() if config.noise.enable_musan else []
        self.loader = FeatureLoader(self.features, config.on_the_fly_feats, noise, config.noise)
        with_audio, subsampling = config.on_the_fly_feats or bool(noise), self.acoustic.encoder.subsampling
        self.train, self.valid = (
            Examples(", ".join(names), data.utterances(names, with_audio), self.lang, subsampling)
            for names in (sets.train, sets.tuning)
        )
        _log.info(f"training on {self.train.description}")
        _log.info(f"validating on {self.valid.description}")
        if not isinstance(self.ranks, ImaginedRanks):
            self.loader(self.train.utterances[0])  # fails now if the features cannot be had
        self.epoch_seconds = float(self.train.frames.sum()) * FRAME_SHIFT
        self.batching = choose_batches(
            config.batching,
            self.epoch_seconds,
            self.epochs,
            self.ranks.world_size,
            lambda: affordable_duration(self.model, self.features.size, self.train, self.ranks),
        )
        if self.batching != config.batching:
            _log.info(
                f"batches of up to {self.batching.max_duration:.3g} s a rank; --max-duration sets another size"
            )

    def follow(self, plan: Plan) -> dict[str, Any]:
        """Return the task's part of the plan, after fitting the start on CTC to it."""
        objective = self.config.objective
        if objective.ctc_warmup_steps is None:
            self.model.loss.ctc_warmup_steps = 3 * suitable_warm_up(plan.updates)
        choices: dict[str, Any] = {
            "hours_per_epoch": round(self.epoch_seconds / 3600, 1),
            "max_duration": self.batching.max_duration and round(self.batching.max_duration, 1),
            "seconds_per_update": round(self.epoch_seconds / plan.updates_per_epoch, 1),
            "loss": objective.loss,
        }
        if objective.loss == "mmi":
            choices["ctc_warmup_updates"] = self.model.loss.ctc_warmup_steps
        return choices

    def _identity(self, lm: TokenLm | None) -> dict[str, Any]:
        config, lang = self.config, self.lang
        spoken = np.flatnonzero(self.train.spoken)
        return {
            **flatten(config.model),
            **(flatten(config.decoder) if config.decoder.att_rate else {"att_rate": 0.0}),
            **flatten(self.features),
            **{key: getattr(config.objective, key) for key in _OBJECTIVE},
            "freeze": list(config.adaptation.freeze),
            "own output rate": config.adaptation.output_lr_factor != 1,
            "tokens": f"{len(lang.tokens)} of {config.tokens} ({fingerprint(lang.tokens)})",
            "P": fingerprint(*(array.tolist() for array in (lm.label, lm.target, lm.weight))) if lm else None,
            "pronunciations": fingerprint(lang.silence, [lang.lexicon[lang.words[word]] for word in spoken]),
            "training data": self.train.description,
            "validation data": self.valid.description,
        }

    def hidden_matrices(self) -> list[nn.Parameter]:
        outer = ("acoustic.encoder.embed.", "acoustic.output.", "decoder.embed.", "decoder.output.", "loss.")
        return [p for name, p in self.model.named_parameters() if p.dim() == 2 and not name.startswith(outer)]

    def rate_factors(self) -> dict[nn.Parameter, float]:
        factor = self.config.adaptation.output_lr_factor
        return dict.fromkeys(self.model.acoustic.output.parameters(), factor) if factor != 1 else {}

    def train_batches(self, epoch: int) -> Batches:
        rank, size, seed = self.ranks.rank, self.ranks.world_size, (self.seed, epoch)
        groups = plan_batches(self.train.frames, self.batching, size, np.random.default_rng(seed))
        return Batches(self.train.utterances, self.loader, groups, rank, size, self.config.augmentation, seed)

    def valid_batches(self) -> Batches:
        groups = plan_batches(self.valid.frames, self.batching, self.ranks.world_size)
        return Batches(self.valid.utterances, self.loader, groups, self.ranks.rank, self.ranks.world_size)

    def loss(self, model: nn.Module, batch: Batch, step: int | None) -> Loss:
        examples, device = self.valid if step is None else self.train, self.ranks.device
        words = [examples.words[index] for index in batch.indices.tolist()]
        result: Step = model(batch.features.to(device, non_blocking=True), batch.lengths, words, step)
        total, parts = result.losses
        # Stretching can leave too few frames for a transcript, and a P without back-off can forbid one.
        impossible, kept = total.isinf() & batch.counts, total.isfinite() & batch.counts
        if device.type == "cpu" and impossible.any():
            _log.debug(
                f"no path for {some(examples.utterances[index].id for index in batch.indices[impossible])}"
            )

        def summed(values: Tensor) -> Tensor:
            return torch.where(kept, values, 0).sum()

        count = summed(result.lengths.to(device, non_blocking=True))
        tallies: dict[str, Any] = {
            self.work_unit: float(examples.frames[batch.indices.numpy()].sum()) * FRAME_SHIFT * batch.counts,
            "utterances without a path left out": impossible.sum(),
            "utterances with NaN outputs left out": (total.isnan() & batch.counts).sum(),
        }
        if device.type == "cpu":  # on a GPU, the host's clock would time only the launches
            tallies["time: in the loss"] = result.loss_seconds
        metrics: dict[str, Any] = {
            name: (summed(values), count) for name, values in parts.items() if len(parts) > 1
        }
        if step is not None:
            room = batch.features.shape[:2].numel() * batch.counts
            metrics["padding"] = (room - int(batch.lengths.sum()) * batch.counts, room)
            return Loss(
                summed(total), count, metrics, tallies, {"features": batch.features[0, : batch.lengths[0]].T}
            )
        blank = (result.log_probs.argmax(2) == 0) & valid_frames(result.lengths, result.log_probs)
        texts = [examples.utterances[index].text for index in batch.indices] if batch.counts else []
        rates, shown = (
            self.recognizer.score(result.log_probs, result.lengths, texts) if self.recognizer else ({}, "")
        )
        metrics |= rates | {"blank": (summed(blank.sum(1)), count)}
        return Loss(summed(total), count, metrics, tallies, {"transcripts": shown} if shown else {})

    def describe(self, batch: Batch) -> str:
        return ", ".join(self.train.utterances[index].id for index in batch.indices)

    def end_epoch(self, folder: Path, epoch: int, validation: Mapping[str, float]) -> None:
        # An LF-MMI model may be all blank by itself and still recognise through its graph.
        if epoch > 1 and validation["blank"] > 0.999 and validation.get("wer", 100) > 90:
            _log.warning(
                f"the output is still all blank after {epoch} epochs. If that lasts, try a lower learning rate, "
                "less augmentation, smaller batches or --use-ali-model."
            )
        if epoch >= (self.config.torchscript_epoch or np.inf):
            with torch.random.fork_rng([]):
                copy = AcousticModel(self.config.model, self.features.size, len(self.lang.tokens))
            copy.load_state_dict(self.acoustic.state_dict())
            with atomic_path(folder / f"epoch-{epoch}-script.pt") as partial:
                save_scripted(partial, copy.eval(), self.lang.tokens)


def _adapted(config: SpeechConfig, origin: Origin, own_features: bool) -> SpeechConfig:
    if own_features and origin.features.feature_type != "waveform":
        _log.warning(
            f"{origin.name} takes other features than the prepared ones, so they are computed from the audio. "
            f"It is quicker to prepare with {flatten(origin.features)}."
        )
    return dataclasses.replace(
        config,
        model=origin.model_with(config.model),
        on_the_fly_feats=config.on_the_fly_feats or own_features,
    )


def _check_augmentation(config: AugmentConfig, features: FeatureConfig) -> None:
    if config.augment and config.frequency_stretch and features.feature_type == "mfcc":
        raise AsrkitError(
            "frequency_stretch needs features along a frequency axis, and these are MFCCs. Set it to 0."
        )
