"""Speech recognition as a task for the trainer."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.core.settings import flatten
from asrkit.data.batches.augmentation import AugmentConfig
from asrkit.data.batches.batching import Batch, Batches, plan_batches
from asrkit.data.batches.loader import FeatureLoader
from asrkit.data.batches.noise import NoiseFiles
from asrkit.data.conditions.simulator import ConditionSimulator
from asrkit.data.data_dir import DataDir
from asrkit.data.utterances import Utterance
from asrkit.inference.loading.trained_model import describe_model
from asrkit.lang.directory import Lang
from asrkit.models.acoustic import AcousticModel, check_encoder, output_lengths
from asrkit.models.heads.head import Head, HeadContext
from asrkit.models.portable import save_scripted, script_model
from asrkit.recipe.train.acceleration.choices import accelerate, training_blocks
from asrkit.recipe.train.adapting import InitialModel, open_initial_model
from asrkit.recipe.train.distillation.store import TeacherStore
from asrkit.recipe.train.distillation.student import Student, TeacherOutputs
from asrkit.recipe.train.epochs import Epoch, Epochs
from asrkit.recipe.train.examples import Examples, with_words_of
from asrkit.recipe.train.figures import WORK_UNIT, rows_by_set, training_loss, validation_loss
from asrkit.recipe.train.freezing import freeze
from asrkit.recipe.train.planning.batch_size import (
    affordable_duration,
    check_weights_fit,
    choose_batches,
    on_gpu,
)
from asrkit.recipe.train.speech_config import SpeechConfig
from asrkit.recipe.train.splicing import Splicer
from asrkit.recipe.train.training_model import Step, Targets, TrainingModel
from asrkit.recipe.train.validation import ValidationDecoder
from asrkit.training.dry_run import DryRunRanks
from asrkit.training.plan import Plan, suitable_warm_up
from asrkit.training.ranks import Ranks
from asrkit.training.task import Loss, Metric

_OUTER_WEIGHTS = (
    "acoustic.encoder.embed.",
    "acoustic.output.",
    "decoder.embed.",
    "decoder.output.",
    "loss.",
    "student.",
)
"""They take features or give classes, and so do not lie between hidden layers."""
_NORM_UTTERANCES = 200
"""How many a feature normalisation with statistics of its own is fitted to."""
_log = logging.getLogger(__name__)


class SpeechTask:
    work_unit = WORK_UNIT

    def __init__(
        self, config: SpeechConfig, ranks: Ranks, seed: int, epochs: int = 20, exp_dir: Path = Path("exp")
    ) -> None:
        self.config = config
        self.ranks = ranks
        self.seed = seed
        self._asked_model = config.model
        data = DataDir(config.data_dir)
        data.sets()  # if several stages are missing, the first is named
        self.features = data.feature_config()
        self.own_features = False
        lang_dir = data.lang_folder(config.tokens)
        self.lang = Lang.load(lang_dir)
        valid_texts = (utterance.text for utterance in data.utterances(data.sets().tuning))
        self._valid_lang = with_words_of(valid_texts, self.lang, lang_dir, config.tokens)

        initial = None
        if config.adaptation.init_from:
            initial = open_initial_model(config.adaptation.init_from, config.adaptation.init_language)
            self._adopt(initial)
        self._build_model(lang_dir, initial)
        self._read_data(data)
        self.lessons = self._add_teacher(data) if config.distillation.teacher else None
        self.splicer = None
        if config.splicing.splice_prob and config.augmentation.augment:
            self.splicer = Splicer(config.splicing, self.train, self.lang, exp_dir)
        if not isinstance(ranks, DryRunRanks):
            self._try_data(
                fit_norm=initial is None or initial.model.feature_norm != self.config.model.feature_norm
            )
        if config.torchscript or config.torchscript_epoch:
            as_script = script_model(
                self.acoustic
            )  # a model that cannot be scripted fails now, not epochs later
        self.acceleration = config.acceleration.settled(on_gpu(ranks), config.torchscript)
        self._blocks = [] if config.torchscript else training_blocks(self.model, self.acceleration)
        self._choose_batches(epochs)

        self.recognizer = ValidationDecoder(self.lang, lang_dir) if config.valid_wer else None
        self.metadata = self._metadata()
        self.identity = self._identity(initial)
        if config.torchscript:
            self.model.acoustic = as_script

    def _adopt(self, initial: InitialModel) -> None:
        """Take the architecture and the features of the model to start from."""
        config = self.config
        self.own_features = initial.features != self.features
        self.features = initial.features
        if self.own_features and initial.features.feature_type != "waveform":
            _log.warning(
                f"{initial.name} takes other features than the prepared ones, so they are computed from the audio. "
                f"It is quicker to prepare with {flatten(initial.features)}."
            )
        self.config = dataclasses.replace(
            config,
            model=initial.model_with(config.model, config.adaptation.init_overrides),
            on_the_fly_feats=config.on_the_fly_feats or self.own_features,
        )

    def _build_model(self, lang_dir: Path, initial: InitialModel | None) -> None:
        config = self.config
        tokens = self.lang.tokens
        device = self.ranks.device
        torch.manual_seed(self.seed)
        self.acoustic = AcousticModel(config.model, self.features.size, len(tokens))
        encoder = self.acoustic.encoder
        check_encoder(encoder, self.features.size, config.model.model_type)
        self.width = encoder.output_dim

        context = HeadContext(self.width, self._valid_lang, lang_dir)
        self.head = config.objective.head.build(context)
        if not isinstance(self.head, Head):
            raise AsrkitError(
                f'build() of the head "{config.objective.loss}" must return an asrkit.models.Head.'
            )
        with torch.random.fork_rng([]):
            aligner = config.alignment.load(tokens, self.features, encoder.subsampling, device)
        self.model: Any = TrainingModel(self.acoustic, self.head, context, config.decoder, aligner)
        self._add_training_modes()
        if initial:
            initial.fill(self.model, tokens)
        freeze(self.acoustic, config.adaptation.freeze)
        check_weights_fit(self.model, self.ranks)
        self.model.to(device)

        parameters = sum(weight.numel() for weight in self.model.parameters())
        frozen = sum(weight.numel() for weight in self.model.parameters() if not weight.requires_grad)
        line = f"{parameters:,} parameters: {config.model.model_type}, {len(tokens)} tokens, {config.objective.loss}"
        _log.info(f"{line}; {frozen:,} are frozen" if frozen else line)
        note = self.head.note(device)
        if note:
            _log.info(note)

    def _add_training_modes(self) -> None:
        config = self.config
        self.model.consistency = config.consistency
        if config.consistency.consistency_weight and self.head.output_is_probe:
            raise AsrkitError(
                "consistency_weight acts through the CTC layer. Give --ctc-weight too, such as 0.1."
            )
        if config.model.streaming:
            if config.torchscript:
                raise AsrkitError("a streaming model cannot train as TorchScript. Leave out --torchscript.")
            self.model.chunks_ms = config.train_chunks_ms

    def _read_data(self, data: DataDir) -> None:
        config = self.config
        augmentation = config.augmentation
        if augmentation.augment and augmentation.frequency_stretch and self.features.feature_type == "mfcc":
            raise AsrkitError(
                "frequency_stretch needs features along a frequency axis, and these are MFCCs. Set it to 0."
            )
        noise = None
        if config.noise.enable_musan:
            noise = NoiseFiles(data.noise_paths(), config.noise)
        on_device = config.device_features
        if on_device is None:
            on_device = self.ranks.device.type == "cuda"

        sets = data.sets()
        conditions = config.conditions
        with_audio = config.on_the_fly_feats or bool(noise) or conditions.enabled
        weights = config.mix.given_weights(sets.train)
        self.train = self._examples(data, list(weights), with_audio, self.lang)
        self.epochs = Epochs(
            config, self.train, list(weights.values()), self.features, self.seed, self.ranks.world_size
        )
        self.valid = self._examples(data, sets.tuning, with_audio, self._valid_lang)
        _log.info(f"training on {self.train.description}")
        if self.epochs.set_weights:
            _log.info(f"an epoch goes through the sets so many times: {self.epochs.set_weights}")
        _log.info(f"validating on {self.valid.description}")

        scenes = None
        if conditions.enabled:
            scenes = ConditionSimulator(conditions, conditions.background_snr, self.train.utterances)
        self.loader = FeatureLoader(
            self.features, config.on_the_fly_feats, noise, on_device, scenes, conditions
        )

    def _add_teacher(self, data: DataDir) -> TeacherStore:
        config = self.config.distillation
        utterances = data.utterances(data.sets().train, with_audio=True)
        is_planning = isinstance(self.ranks, DryRunRanks)
        store = TeacherStore(config, utterances, data.cache_folder, self.ranks, fill=not is_planning)
        self.model.student = Student(self.width, store.dims, config.teacher_weight).to(self.ranks.device)
        return store

    def _examples(self, data: DataDir, names: Sequence[str], with_audio: bool, lang: Lang) -> Examples:
        encoder = self.acoustic.encoder
        return Examples(
            ", ".join(names),
            data.utterances(names, with_audio),
            lang,
            encoder.subsampling,
            lambda frames: output_lengths(encoder, torch.tensor(frames)).numpy(),
            self.head.fewest_frames,
        )

    def _try_data(self, fit_norm: bool) -> None:
        """Fail now if the features cannot be had, and fit the normalisation to some of them."""
        utterances = self.train.utterances
        self.loader(utterances[0])
        # This loads the compiled kernels once, which each epoch's workers would otherwise do.
        self._batches(Epoch(utterances, [np.array([0])]), self.config.augmentation)[0]
        norm: Any = self.acoustic.feature_norm
        if fit_norm and hasattr(norm, "fit"):
            every = -(-len(utterances) // _NORM_UTTERANCES)
            norm.fit(self.loader(utterances[index]) for index in range(0, len(utterances), every))

    def _choose_batches(self, epochs: int) -> None:
        graphs = bool(self.acceleration.cuda_graphs)
        self.batching = batching = choose_batches(
            self.config.batching,
            self.epochs.seconds,
            epochs,
            self.ranks.world_size,
            lambda: affordable_duration(self.model, self._blocks, graphs, self.train, self.ranks),
        )
        if batching != self.config.batching:
            _log.info(
                f"batches of up to {batching.max_duration:.3g} s a rank; --max-duration sets another size"
            )
        if self.acceleration.batch_shapes:
            self.epochs.fix_shapes(self.acceleration.batch_shapes, batching)

    def accelerate(self, dtype: torch.dtype | None) -> None:
        """Compile and capture the encoder, for autocast to `dtype`. It must come before the sync strategy."""
        accelerate(self.model, self._blocks, self.acceleration, self.epochs.shapes, dtype)

    def _metadata(self) -> dict[str, Any]:
        config = self.config
        metadata = describe_model(
            config.model, config.decoder, self.features, config.tokens, self.lang.tokens, self.head.token_lm
        )
        return metadata | {"own_features": self.own_features, "default_method": self.head.default_method}

    def _identity(self, initial: InitialModel | None) -> dict[str, Any]:
        config = self.config
        lang = self.lang
        pronunciations = [lang.lexicon[lang.words[word]] for word in np.flatnonzero(self.train.spoken)]
        return {
            **flatten(config.model),
            **(flatten(config.decoder) if config.decoder.att_rate else {"att_rate": 0.0}),
            **flatten(self.features),
            "loss": config.objective.loss,
            **self.head.identity(flatten(config.objective.head)),
            "freeze": list(config.adaptation.freeze),
            "own output rate": config.adaptation.output_lr_factor != 1,
            "tokens": f"{len(lang.tokens)} of {config.tokens} ({fingerprint(lang.tokens)})",
            "pronunciations": fingerprint(lang.silence, pronunciations),
            "weighted training data" if self.epochs.set_weights else "training data": self.train.description,
            "set weights": self.epochs.set_weights,
            "validation data": self.valid.description,
            "init_from": initial.version() if initial else None,
            "consistency_weight": config.consistency.consistency_weight,
            "teacher": self.lessons.version if self.lessons else None,
        }

    def recorded(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return `settings` with those of the model that is trained, which `--init-from` may have decided."""
        used = flatten(self.config.model)
        unused = flatten(self._asked_model).keys() - used.keys()
        return {key: value for key, value in settings.items() if key not in unused} | used

    def follow(self, plan: Plan) -> dict[str, Any]:
        """Return the task's part of the plan, after fitting the head to it."""
        return {
            "hours_per_epoch": round(self.epochs.seconds / 3600, 1),
            "max_duration": self.batching.max_duration and round(self.batching.max_duration, 1),
            "seconds_per_update": round(self.epochs.seconds / plan.updates_per_epoch, 1),
            "batch_shapes": len(self.epochs.shapes),
            "cuda_graphs": self.acceleration.cuda_graphs,
            "noise": self.config.noise.enable_musan,
            "loss": self.config.objective.loss,
            **self.head.follow(plan.updates, suitable_warm_up(plan.updates)),
        }

    def hidden_matrices(self) -> list[nn.Parameter]:
        weights = self.model.named_parameters()
        return [
            weight for name, weight in weights if weight.dim() == 2 and not name.startswith(_OUTER_WEIGHTS)
        ]

    def rate_factors(self) -> dict[nn.Parameter, float]:
        factor = self.config.adaptation.output_lr_factor
        if factor == 1:
            return {}
        return dict.fromkeys(self.model.acoustic.output.parameters(), factor)

    def train_batches(self, epoch: int) -> Batches:
        seed = (self.seed, epoch)
        utterances: Sequence[Utterance] = self.train.utterances
        if self.splicer and epoch >= self.splicer.config.splice_start_epoch:
            self.splicer.prepare(self.acoustic, self.loader, self.ranks)
            utterances = self.splicer.utterances(seed)
        return self._batches(
            self.epochs.plan(epoch, utterances, self.batching), self.config.augmentation, seed
        )

    def valid_batches(self) -> Batches:
        groups = plan_batches(self.valid.frames, self.batching, self.ranks.world_size)
        return self._batches(Epoch(self.valid.utterances, groups))

    def _batches(
        self, epoch: Epoch, augmentation: AugmentConfig | None = None, seed: Sequence[int] = ()
    ) -> Batches:
        """Without `augmentation`, the batches are for validation."""

        def make_targets(indices: list[int]) -> Targets:
            return self._targets([epoch.utterances[index] for index in indices], augmentation is not None)

        return Batches(
            loader=self.loader,
            rank=self.ranks.rank,
            world_size=self.ranks.world_size,
            augmentation=augmentation,
            seed=seed,
            make_targets=make_targets,
            **epoch._asdict(),
        )

    def _targets(self, utterances: Sequence[Utterance], training: bool) -> Targets:
        if training:
            utterances = [*utterances] * self.model.views
        lang = self.lang if training else self._valid_lang
        transcripts = []
        for utterance in utterances:
            words = lang.encode(utterance.text)
            transcripts.append(words if utterance.splice is None else words[utterance.splice.word_order])
        targets = self.model.targets(transcripts, [each.custom for each in utterances], self.ranks.device)
        if self.lessons is None or not training:
            return targets
        return targets._replace(lessons=TeacherOutputs.of([self.lessons[each] for each in utterances]))

    def loss(self, model: nn.Module, batch: Batch, step: int | None) -> Loss:
        batch = batch.on(self.ranks.device)
        result: Step = model(batch.features, batch.lengths, batch.targets, step)
        if step is not None:
            return training_loss(result, batch, self.train)
        error_rates: dict[str, Metric] = {}
        shown = ""
        if self.recognizer:
            texts = [self.valid.utterances[index].text for index in batch.indices] if batch.counts else []
            sets = rows_by_set(batch, self.valid)
            error_rates, shown = self.recognizer.score(result, texts, sets, self.model.state_dict())
        return validation_loss(result, batch, self.valid, error_rates, shown)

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
