"""Setting a model up for training: its starting point, its weights, its acceleration and its parameter groups."""

from __future__ import annotations

import dataclasses
import logging
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from asrkit.core.errors import AsrkitError, some
from asrkit.core.settings import flatten
from asrkit.data.data_dir import DataDir
from asrkit.data.features import FRAME_SHIFT, FeatureConfig
from asrkit.inference import Model
from asrkit.lang.directory import Lang
from asrkit.lang.lexicon.pretrained import PRETRAINED
from asrkit.losses.head import HeadContext
from asrkit.models.acoustic import AcousticModel, ModelConfig, check_encoder
from asrkit.models.encoders.huggingface import HuggingFaceConfig
from asrkit.models.portable import script_model
from asrkit.recipe.prepare.transcript_measures import measure_transcripts
from asrkit.recipe.train.acceleration import AccelerationConfig, TrainingBlock, training_blocks
from asrkit.recipe.train.adapting import (
    ENCODER,
    UPSAMPLER,
    choose_architecture,
    copy_weights,
    load_initial_model,
)
from asrkit.recipe.train.config import TrainConfig
from asrkit.recipe.train.examples import TrainingLanguage
from asrkit.recipe.train.freezing import Freezing, add_adapters, choose_freezing, freeze_encoder
from asrkit.recipe.train.own_head import check_own_head
from asrkit.recipe.train.speech_config import SpeechConfig
from asrkit.recipe.train.training_model import TrainingModel
from asrkit.training import Ranks

_HIGHEST_PRETRAINED_LR = 5e-4
_ONE_CPU = Ranks()
_ROOMY_BYTES = 64
"""With less memory than this for each trained weight, CUDA graphs leave too little for the batches."""
_FINEST_STRIDE = 2
_FITTING_UTTERANCES = 0.99
_MOST_LOAD = 0.9
"""That share of the utterances must need at most this share of their frames, for tokens and the blanks between."""
_INPUT_AND_OUTPUT_LAYERS = (
    "acoustic.encoder.embed.",
    "acoustic.output.",
    "decoder.embed.",
    "decoder.output.",
    "loss.",
)
_log = logging.getLogger(__name__)


class StartingPoint(NamedTuple):
    """The architecture and the features of a run. With `--init-from`, they are those of the initial model."""

    model: ModelConfig
    features: FeatureConfig
    own_features: bool = False
    """The features differ from the prepared ones, and so are computed from the audio."""
    initial: Model | None = None
    freezing: Freezing = Freezing()
    token_set: str = ""
    head_is_frozen: bool = False

    @property
    def has_norm_statistics(self) -> bool:
        """Whether the initial model brings the statistics that the feature normalisation needs."""
        return (
            self.initial is not None and self.initial.network.config.feature_norm == self.model.feature_norm
        )


def choose_starting_point(config: TrainConfig, data: DataDir, ranks: Ranks = _ONE_CPU) -> StartingPoint:
    prepared = data.feature_config()
    adaptation = config.speech.adaptation
    path = adaptation.init_from
    if not path:
        check_own_head(config.speech, data, None)
        return StartingPoint(config.speech.model, prepared)
    if config.trainer.exp_dir.resolve() in (path.resolve(), path.resolve().parent):
        raise AsrkitError(
            f"{path} belongs to the run that this one would write over. Give another --exp-dir."
        )

    initial = load_initial_model(path, adaptation.init_language)
    check_own_head(config.speech, data, initial)
    own_features = initial.features != prepared
    optimization = config.trainer.optimization
    lr = optimization.learning_rate or optimization.base_rate or 0.0
    takes_waveform = initial.features.feature_type == "waveform"
    if (
        takes_waveform
        and not adaptation.lora_rank
        and lr * adaptation.encoder_lr_factor > _HIGHEST_PRETRAINED_LR
    ):
        _log.warning(
            f"a learning rate of {lr:g} may undo the pretraining. Without --learning-rate and --base-rate, "
            "it is 0.0001."
        )
    if own_features and not takes_waveform:
        _log.warning(
            f"{initial.name} takes other features than the prepared ones, so they are computed from the audio. "
            f"It is quicker to prepare with {flatten(initial.features)}."
        )
    model = choose_architecture(initial, config.speech.model, adaptation.init_overrides)
    if model.is_open and _needs_upsampling_choice(config.speech, initial, model.encoder):
        factor = _choose_upsampling(config.speech, data, model.encoder, initial.features)
        model = dataclasses.replace(model, encoder=dataclasses.replace(model.encoder, upsampling=factor))
    return StartingPoint(
        model,
        initial.features if own_features else prepared,
        own_features,
        initial,
        choose_freezing(adaptation, initial, model, ranks.on_gpu),
        config.speech.tokens,
        adaptation.head_lr_factor == 0,
    )


def _needs_upsampling_choice(speech: SpeechConfig, initial: Model, encoder: HuggingFaceConfig) -> bool:
    """Return whether neither the user nor the initial model's training has set the upsampling for these tokens."""
    if encoder.upsampling == 1 and getattr(speech.model.encoder, "upsampling", None) is None:
        return initial.network.token_set != speech.tokens
    return encoder.upsampling is None


def _choose_upsampling(
    speech: SpeechConfig, data: DataDir, encoder: HuggingFaceConfig, features: FeatureConfig
) -> int:
    """Return the least power of two that raises the frame rate enough for CTC or LF-MMI, up to 50 frames a second."""
    if speech.objective.loss == "transducer" or speech.tokens == PRETRAINED:
        return 1
    stride = dataclasses.replace(encoder, num_encoder_layers=1).build(features.size).stride
    if stride <= _FINEST_STRIDE:
        return 1
    measures = measure_transcripts(
        data.utterances(data.sets().train), Lang.load(data.lang_folder(speech.tokens))
    )
    load = measures.needed / measures.frames
    load = load[measures.transcribed & (load * _FINEST_STRIDE <= 1)]  # the other transcripts cannot be right
    factor = 1
    while stride // factor > _FINEST_STRIDE and len(load):
        if np.quantile(load, _FITTING_UTTERANCES) * stride / factor <= _MOST_LOAD:
            break
        factor *= 2
    if factor > 1:
        rate = factor / (stride * FRAME_SHIFT)
        _log.info(
            f"the frame rate is raised to {rate:g} a second, which the tokens need; --upsampling sets another"
        )
    return factor


def make_head_context(acoustic: AcousticModel, language: TrainingLanguage) -> HeadContext:
    """Return what a head is built from, after checking that the encoder has the width and lengths that it states."""
    check_encoder(acoustic.encoder, acoustic.num_features, acoustic.model_type)
    return HeadContext(
        acoustic.encoder.output_dim, language.valid_lang, language.folder, acoustic.layer_width
    )


def initialize_weights(
    model: TrainingModel, start: StartingPoint, tokens: Sequence[str], frozen: Sequence[str]
) -> None:
    """Copy the initial model's weights, if there is one. Freeze what `start` says, and the parts in `frozen`."""
    acoustic = model.acoustic
    if not getattr(model.loss, "needs_output_layer", True):
        acoustic.remove_output_layer()
    if start.freezing.is_partial:
        freeze_encoder(acoustic.encoder, start.freezing)
    if start.initial:
        copy_weights(start.initial, model, tokens, start.token_set)
    if start.freezing.lora_rank:
        add_adapters(acoustic.encoder, start.freezing)
    if start.head_is_frozen:
        model.loss.requires_grad_(False)
    acoustic.keeps_frames = bool(start.freezing.kept_copies)
    _freeze(acoustic, frozen)
    if not any(weight.requires_grad for weight in (*acoustic.parameters(), *model.loss.parameters())):
        raise AsrkitError(
            "freeze names every part of the model, so nothing would be trained. Leave some out."
        )


def _expand_range(pattern: str) -> list[str]:
    """Return the names that a pattern stands for. The pattern may end in a range of numbers.

    >>> _expand_range("blocks.0-2")
    ['blocks.0', 'blocks.1', 'blocks.2']
    """
    span = re.fullmatch(r"(?P<prefix>.*\.)(?P<first>\d{1,3})-(?P<last>\d{1,3})", pattern)
    if not span:
        return [pattern]
    numbers = range(int(span["first"]), int(span["last"]) + 1)
    return [f"{span['prefix']}{number}" for number in numbers] or [pattern]


def _part_of(parameter_name: str) -> str:
    """Return the name of the part that holds a parameter.

    >>> _part_of("encoder.blocks.3.norm.weight")
    'blocks.3'
    """
    return re.sub(r"^(?:encoder\.)*(\w+(\.\d+)?).*", r"\1", parameter_name)


def _freeze_part(parameters: dict[str, nn.Parameter], part: str) -> None:
    within = re.compile(rf"(encoder\.)*{re.escape(part)}(\.|$)")
    chosen = [parameter for name, parameter in parameters.items() if within.match(name)]
    if not chosen:
        parts = dict.fromkeys(map(_part_of, parameters))
        raise AsrkitError(f'the model has no part "{part}" to freeze, only {some(parts, 40)}.')
    for parameter in chosen:
        parameter.requires_grad_(False)


def _freeze(acoustic: nn.Module, patterns: Sequence[str]) -> None:
    """Stop the training of some parts. A pattern is a part's name, with or without the prefix `encoder.`."""
    parameters = dict(acoustic.named_parameters())
    for pattern in patterns:
        for part in _expand_range(pattern):
            _freeze_part(parameters, part)


class Acceleration(NamedTuple):
    """How the encoder will run in training. `SpeechTask.setup` compiles and captures it."""

    config: AccelerationConfig
    """The settings, with every default chosen for the device."""
    blocks: list[TrainingBlock]
    scripted: Any = None
    """With `--torchscript`, the acoustic model as TorchScript. It shares the plain model's weights."""


def plan_acceleration(speech: SpeechConfig, model: TrainingModel, ranks: Ranks) -> Acceleration:
    asked = speech.acceleration
    if model.acoustic.keeps_frames:  # fixed shapes are shapes of features
        asked = dataclasses.replace(asked, batch_shapes=0, cuda_graphs=False, compile=False)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    if (
        model.acoustic.is_open
        and asked.cuda_graphs is None
        and trained * _ROOMY_BYTES > ranks.device_memory()
    ):
        asked = dataclasses.replace(asked, cuda_graphs=False)  # so that the blocks can be checkpointed
    config = asked.resolve(ranks.on_gpu, speech.torchscript)
    if speech.torchscript:
        if model.acoustic.streaming:
            raise AsrkitError("a streaming model cannot train as TorchScript. Leave out --torchscript.")
        if model.loss.encoder_layers:
            raise AsrkitError(
                "a head cannot read the layers of a TorchScript model. Leave out --torchscript."
            )
        return Acceleration(config, [], script_model(model.acoustic))
    if speech.torchscript_epoch:
        script_model(model.acoustic)  # a model that cannot be scripted fails now, not epochs later
    return Acceleration(config, training_blocks(model, config))


class ParameterGroups(NamedTuple):
    """What the optimiser needs to know about the parameters."""

    hidden: list[nn.Parameter]
    """The matrices between hidden layers. Muon updates these, and AdamW the rest."""
    lr_factors: dict[nn.Parameter, float]
    """A factor on the learning rate, for some of the rest."""


def group_parameters(
    model: TrainingModel, output_lr_factor: float, encoder_lr_factor: float = 1, head_lr_factor: float = 1
) -> ParameterGroups:
    by_prefix = {
        "acoustic.output.": output_lr_factor,
        UPSAMPLER: output_lr_factor,
        ENCODER: encoder_lr_factor,
        "loss.": head_lr_factor,
        "": 1,
    }
    groups = ParameterGroups([], {})
    for name, weight in model.named_parameters():
        factor = next(factor for prefix, factor in by_prefix.items() if name.startswith(prefix))
        if factor != 1 and weight.requires_grad and ".lora_" not in name:
            groups.lr_factors[weight] = factor
        elif weight.dim() == 2 and not name.startswith(_INPUT_AND_OUTPUT_LAYERS):
            groups.hidden.append(weight)
    return groups
