"""Speech recognition as a `Task` for the trainer: it joins the model to the batches, and reports each batch."""

from __future__ import annotations

import dataclasses
import logging
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError, some
from asrkit.core.exp_folder import ExpFolder
from asrkit.core.fingerprint import fingerprint
from asrkit.core.outputs import OutputFolder
from asrkit.core.settings import flatten
from asrkit.data.batching import Batch, Batches
from asrkit.data.data_dir import DataDir
from asrkit.data.features import FRAME_SHIFT
from asrkit.inference.partial_checkpoints import copy_initial_weights, describe_initial
from asrkit.inference.prepared_sets import TRAINED_SPLIT
from asrkit.inference.torch_network import describe_model
from asrkit.models.acoustic import AcousticModel
from asrkit.models.layers.masking import valid_frames
from asrkit.models.portable import save_scripted
from asrkit.recipe.train.acceleration import accelerate
from asrkit.recipe.train.batches import SpeechBatches
from asrkit.recipe.train.config import TrainConfig
from asrkit.recipe.train.examples import Examples
from asrkit.recipe.train.freezing import cast_frozen_matrices, skip_frozen_layers, untrained_names
from asrkit.recipe.train.kept_frames import FrozenLayers
from asrkit.recipe.train.model_setup import Acceleration, ParameterGroups, StartingPoint
from asrkit.recipe.train.regularization import describe_memorizing
from asrkit.recipe.train.speech_config import SpeechConfig
from asrkit.recipe.train.training_model import BatchResult, TrainingModel
from asrkit.recipe.train.validation import error_rates, validation_model
from asrkit.training import Loss, Metric, Ranks, Task
from asrkit.training.experiment import Experiment
from asrkit.training.optim.optimization import autocast_type
from asrkit.training.plan import Plan, choose_warm_up

_NORM_UTTERANCES = 200
"""The number of utterances from which a feature normalisation takes its statistics."""
_log = logging.getLogger(__name__)


class SpeechTask(Task):
    model: TrainingModel
    work_unit = "audio-s"

    def __init__(
        self,
        config: TrainConfig,
        start: StartingPoint,
        model: TrainingModel,
        acceleration: Acceleration,
        batches: SpeechBatches,
        groups: ParameterGroups,
        ranks: Ranks,
    ) -> None:
        speech = config.speech
        self.config = config
        self.start = start
        self.model = model
        self.acceleration = acceleration
        self.batches = batches
        self.groups = groups
        self.ranks = ranks
        self.lang = batches.sets.train.lang
        self.acoustic = model.acoustic
        """It stays a plain module when `model` trains its TorchScript form."""
        self.train = batches.sets.train
        self.valid = batches.sets.valid
        self.loader = batches.sets.loader
        self.width = model.acoustic.encoder.output_dim

        self.identity = _run_identity(speech, start, model, batches)
        self.metadata: dict[str, Any] = describe_model(
            start.model,
            speech.decoder,
            start.features,
            speech.tokens,
            self.lang.tokens,
            model.loss,
            start.own_features,
        )
        if start.freezing.is_partial:
            adaptation = speech.adaptation
            assert start.initial and adaptation.init_from
            self.unsaved = untrained_names(model.acoustic)
            self.metadata["initial"] = describe_initial(
                start.initial.network,
                adaptation.init_from,
                adaptation.init_language,
                self.unsaved,
                config.trainer.exp_dir,
            )
        self.recognizer = (
            validation_model(self.metadata, model, speech.data_dir) if speech.valid_wer else None
        )
        """Decodes the validation set, with the weights in training."""
        data = DataDir(speech.data_dir)
        by_teacher = self.recognizer is not None and data.has_teacher_labels(data.sets().tuning)
        self._rate_names = ("disagreement", "character_disagreement") if by_teacher else ("wer", "cer")
        best_by = config.trainer.saving.best_by
        if best_by in self._rate_names and self.recognizer is None:
            raise AsrkitError(f"best_by {best_by} needs valid_wer, and the graph of prepare.sh's stage 5.")

    def setup(self) -> None:
        """Run the frozen layers, fit the feature normalisation, and compile and capture the encoder."""
        self.batches.load_first_utterance()
        dtype = autocast_type(self.config.trainer.optimization.amp, self.ranks.device)
        if kept := self.batches.sets.kept:
            layers = FrozenLayers(self.start, self.ranks.device)
            for frames in kept:
                frames.fill(layers, self.ranks)
            skip_frozen_layers(self.acoustic.encoder, self.start.freezing.frozen_layers)
        if dtype and self.start.freezing.is_partial:
            cast_frozen_matrices(self.acoustic.encoder, dtype)
        norm: Any = self.acoustic.feature_norm
        if hasattr(norm, "fit") and not self.start.has_norm_statistics:
            utterances = self.train.utterances
            every = math.ceil(len(utterances) / _NORM_UTTERANCES)
            norm.fit(self.loader(utterances[index]) for index in range(0, len(utterances), every))
        if self.ranks.rank == 0:
            _record_split(self.config)
            if self.start.initial and self.unsaved:
                copy_initial_weights(self.start.initial.network, self.metadata["initial"])

        acceleration = self.acceleration
        if acceleration.scripted is not None:
            self.model.acoustic = acceleration.scripted
        accelerate(self.model, acceleration.blocks, acceleration.config, self.batches.shapes, dtype)

    def train_batches(self, epoch: int) -> Batches:
        return self.batches.train(epoch)

    def valid_batches(self) -> Batches:
        return self.batches.valid()

    def hidden_matrices(self) -> list[nn.Parameter]:
        return self.groups.hidden

    def rate_factors(self) -> dict[nn.Parameter, float]:
        return self.groups.lr_factors

    def loss(self, model: nn.Module, batch: Batch, step: int | None) -> Loss:
        """Run `TrainingModel.forward`, and sum its results over the batch."""
        batch = batch.on(self.ranks.device)
        result = model(batch.features, batch.lengths, batch.targets, step)
        return (
            self._report_validation(result, batch) if step is None else self._report_training(result, batch)
        )

    def _report_training(self, result: BatchResult, batch: Batch) -> Loss:
        loss = self._sum_batch(result, batch, self.train, {})
        padded_frames = batch.features.shape[0] * batch.features.shape[1]
        padding = Metric(0, 0)
        if batch.counts:
            padding = Metric(padded_frames - int(batch.lengths.sum()), padded_frames)
        spectrogram = batch.features[0, : batch.lengths[0]].T
        return dataclasses.replace(
            loss, metrics={**loss.metrics, "padding": padding}, shown={"features": spectrogram}
        )

    def _report_validation(self, result: BatchResult, batch: Batch) -> Loss:
        further = {}
        if result.log_probs.shape[2]:
            is_blank = (result.log_probs.argmax(2) == 0) & valid_frames(result.lengths, result.log_probs)
            further["blank"] = is_blank.sum(1)
        loss = self._sum_batch(result, batch, self.valid, further)
        metrics = dict(loss.metrics)
        sets = _rows_by_set(batch, self.valid)
        transcripts = ""
        if self.recognizer:
            texts = [self.valid.utterances[index].text for index in batch.indices] if batch.counts else []
            rates, transcripts = error_rates(
                self.recognizer, result.log_probs, result.encoded, result.lengths, texts, sets
            )
            words, characters = self._rate_names
            metrics |= {
                characters if key == "cer" else key.replace("wer", words, 1): rate
                for key, rate in rates.items()
            }
        for suffix, rows in sets.items():
            in_set = torch.zeros(len(batch.indices)).index_fill(0, torch.tensor(rows, dtype=torch.int64), 1)
            sums = _sum_finite(result, in_set.to(loss.total.device, non_blocking=True), {})
            metrics[f"loss{suffix}"] = Metric(sums["loss"], sums["frames"])
        return dataclasses.replace(
            loss, metrics=metrics, shown={"transcripts": transcripts} if transcripts else {}
        )

    def _sum_batch(
        self, result: BatchResult, batch: Batch, examples: Examples, further: Mapping[str, Tensor]
    ) -> Loss:
        """Sum the loss over the batch. Its terms and the `further` values, each [batch], become means per frame."""
        terms = result.parts if len(result.parts) > 1 else {}
        per_frame = {name: term.detach() for name, term in terms.items()} | dict(further)
        sums = _sum_finite(result, batch.counts, per_frame)
        audio_seconds = float(examples.frames[batch.indices.numpy()].sum()) * FRAME_SHIFT
        on_cpu = result.total.is_cpu
        if on_cpu and sums["no path"]:
            ids = [examples.utterances[index].id for index in batch.indices[result.total.isinf()]]
            _log.debug(f"no path for {some(ids)}")
        return Loss(
            sums["loss"],
            sums["frames"],
            metrics={name: Metric(sums[name], sums["frames"]) for name in per_frame},
            tallies={self.work_unit: audio_seconds if batch.counts else 0.0},
            left_out={
                "utterances without a path": sums["no path"],
                "utterances with NaN outputs": sums["NaN"],
            },
            # On a GPU, the host's clock would time only the launches.
            seconds={"in the loss": result.head_seconds} if on_cpu else {},
        )

    def describe(self, batch: Batch) -> str:
        return ", ".join(self.train.utterances[index].id for index in batch.indices)

    def recorded(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return `settings` with the model's settings replaced by those in use, which `--init-from` may have set."""
        used = flatten(self.start.model)
        unused = flatten(self.config.speech.model).keys() - used.keys()
        if self.start.freezing.is_partial:  # so that a GPU can continue the run
            used["freeze_on_gpu"] = True
        return {key: value for key, value in settings.items() if key not in unused} | used

    def follow(self, plan: Plan) -> dict[str, Any]:
        speech = self.config.speech
        seconds = self.batches.sets.epoch_seconds
        max_duration = self.batches.batching.max_duration
        return {
            "hours_per_epoch": round(seconds / 3600, 1),
            "max_duration": max_duration and round(max_duration, 1),
            "seconds_per_update": round(seconds / plan.updates_per_epoch, 1),
            "batch_shapes": len(self.batches.shapes),
            "cuda_graphs": self.acceleration.config.cuda_graphs,
            "enable_musan": speech.noise.enable_musan,
            "regularization": speech.regularization or 0.0,
            "splice_prob": speech.splicing.splice_prob,
            "consistency_weight": speech.consistency.consistency_weight,
            "room_prob": speech.conditions.room_prob,
            "loss": speech.objective.loss,
            **self.model.loss.follow(plan.updates, choose_warm_up(plan.updates)),
        }

    def end_epoch(self, folder: Path, epoch: int, validation: Mapping[str, float]) -> None:
        # An LF-MMI model can have blank as every frame's best class, and still recognise well through its graph.
        if epoch > 1 and validation.get("blank", 0) > 0.999 and validation.get(self._rate_names[0], 100) > 90:
            _log.warning(
                f"the output is still all blank after {epoch} epochs. If that lasts, try a lower learning rate, "
                "less augmentation, smaller batches or --use-ali-model."
            )
        # A fine-tuning run is not advised to raise the strength.
        strength = 1.0 if self.start.initial else self.config.speech.regularization or 0.0
        if warning := describe_memorizing(Experiment(folder).epoch_infos(), strength):
            _log.warning(warning)
        if epoch >= (self.config.speech.torchscript_epoch or math.inf):
            with torch.random.fork_rng([]):
                copy = AcousticModel(self.start.model, self.start.features.size, len(self.lang.tokens))
            copy.load_state_dict(self.acoustic.state_dict())
            with atomic_path(folder / f"epoch-{epoch}-script.pt") as partial:
                save_scripted(partial, copy.eval(), self.lang.tokens)


def _sum_finite(
    result: BatchResult, counted: Tensor | bool, further: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return sums over the `counted` utterances whose loss is finite, and counts of those whose loss is not.

    The values are summed as the rows of one matrix, which saves a GPU several kernel launches for each.
    """
    losses = result.total
    frames = result.lengths.double().to(losses.device, non_blocking=True)
    rows = {"loss": losses, "frames": frames, **further}
    # Time stretching can leave too few frames for a transcript, and a P without back-off can forbid a transcript.
    faults = torch.stack([losses.isinf(), losses.isnan()])
    values = torch.stack([row.double() for row in rows.values()]).masked_fill(faults.any(0), 0)
    totals = (torch.cat([values, faults.double()]) * counted).sum(1)
    return dict(zip([*rows, "no path", "NaN"], totals.unbind()))


def _rows_by_set(batch: Batch, examples: Examples) -> dict[str, list[int]]:
    """If there are several sets, return each one's rows of the batch, under the suffix of its metrics' names."""
    if len(examples.set_names) == 1:
        return {}
    numbers = examples.set_numbers[batch.indices.numpy()].tolist() if batch.counts else []
    return {
        f"/{name}": [row for row, own in enumerate(numbers) if own == number]
        for number, name in enumerate(examples.set_names)
    }


def _run_identity(
    speech: SpeechConfig, start: StartingPoint, model: TrainingModel, batches: SpeechBatches
) -> dict[str, Any]:
    """Return what must stay the same when a run resumes. Checkpoints store it, so its keys and digests are fixed."""
    sets = batches.sets
    lang = sets.train.lang
    pronunciations = [lang.lexicon[lang.words[word]] for word in np.flatnonzero(sets.train.spoken)]
    return {
        **flatten(start.model),
        **(flatten(speech.decoder) if speech.decoder.att_rate else {"att_rate": 0.0}),
        **{key: value for key, value in flatten(start.features).items() if key != "resampler"},
        "loss": speech.objective.loss,
        **model.loss.identity(flatten(speech.objective.head)),
        "freeze": list(speech.adaptation.freeze),
        "frozen_layers": start.freezing.frozen_layers,
        "lora_rank": start.freezing.lora_rank,
        "own output rate": speech.adaptation.output_lr_factor != 1,
        "own encoder rate": speech.adaptation.encoder_lr_factor != 1,
        "own head rate": speech.adaptation.head_lr_factor != 1,
        "frozen head": start.head_is_frozen,
        "tokens": f"{len(lang.tokens)} of {speech.tokens} ({fingerprint(lang.tokens)})",
        "pronunciations": fingerprint(lang.silence, pronunciations),
        "weighted training data" if sets.set_weights else "training data": sets.train.description,
        "set weights": sets.set_weights,
        "validation data": sets.valid.description,
        "init_from": start.initial.weights_checksum() if start.initial else None,
        "consistency_weight": speech.consistency.consistency_weight,
        "regularization": speech.regularization or 0.0,
    }


def _record_split(config: TrainConfig) -> None:
    """Copy an imported corpus's split into a new run. decode.py then notices if a later split tests on its data."""
    split = DataDir(config.speech.data_dir).split_path
    trainer = config.trainer
    is_new = trainer.start_epoch == 1 or not ExpFolder(trainer.exp_dir).has_checkpoint()
    if is_new and split.is_file():
        path = trainer.exp_dir / TRAINED_SPLIT
        with OutputFolder(trainer.exp_dir, "--exp-dir").writing(path), atomic_path(path) as partial:
            shutil.copyfile(split, partial)
