"""Setting a model up for training: its starting point, its weights, its acceleration and its parameter groups."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from asrkit.core.errors import AsrkitError, some
from asrkit.core.settings import flatten
from asrkit.data.data_dir import DataDir
from asrkit.data.features import FeatureConfig
from asrkit.inference import Model
from asrkit.losses.head import HeadContext
from asrkit.models.acoustic import AcousticModel, ModelConfig, check_encoder
from asrkit.models.portable import script_model
from asrkit.recipe.train.acceleration import AccelerationConfig, TrainingBlock, training_blocks
from asrkit.recipe.train.adapting import choose_architecture, copy_weights, load_initial_model
from asrkit.recipe.train.config import SpeechConfig, TrainConfig
from asrkit.recipe.train.examples import TrainingLanguage
from asrkit.recipe.train.training_model import TrainingModel
from asrkit.training import Ranks

_HIGHEST_PRETRAINED_LR = 5e-4
_INPUT_AND_OUTPUT_LAYERS = (
    "acoustic.encoder.embed.",
    "acoustic.output.",
    "decoder.embed.",
    "decoder.output.",
    "loss.",
    "student.",
)
_log = logging.getLogger(__name__)


class StartingPoint(NamedTuple):
    """The architecture and the features of a run. With `--init-from`, they are those of the initial model."""

    model: ModelConfig
    features: FeatureConfig
    own_features: bool = False
    """The features differ from the prepared ones, and so are computed from the audio."""
    initial: Model | None = None

    @property
    def has_norm_statistics(self) -> bool:
        """Whether the initial model brings the statistics that the feature normalisation needs."""
        return (
            self.initial is not None and self.initial.network.config.feature_norm == self.model.feature_norm
        )


def choose_starting_point(config: TrainConfig, data: DataDir) -> StartingPoint:
    prepared = data.feature_config()
    adaptation = config.speech.adaptation
    path = adaptation.init_from
    if not path:
        return StartingPoint(config.speech.model, prepared)
    if config.trainer.exp_dir.resolve() in (path.resolve(), path.resolve().parent):
        raise AsrkitError(
            f"{path} belongs to the run that this one would write over. Give another --exp-dir."
        )

    initial = load_initial_model(path, adaptation.init_language)
    own_features = initial.features != prepared
    optimization = config.trainer.optimization
    lr = optimization.learning_rate or optimization.base_rate or 0.0
    takes_waveform = initial.features.feature_type == "waveform"
    if takes_waveform and lr > _HIGHEST_PRETRAINED_LR:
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
    return StartingPoint(model, initial.features if own_features else prepared, own_features, initial)


def make_head_context(acoustic: AcousticModel, language: TrainingLanguage) -> HeadContext:
    """Return what a head is built from, after checking that the encoder has the width and lengths that it states."""
    check_encoder(acoustic.encoder, acoustic.num_features, acoustic.model_type)
    return HeadContext(
        acoustic.encoder.output_dim, language.valid_lang, language.folder, acoustic.layer_width
    )


def initialize_weights(
    model: TrainingModel, start: StartingPoint, tokens: Sequence[str], frozen: Sequence[str]
) -> None:
    """Copy the initial model's weights, if there is one, and freeze the parts that `frozen` names."""
    if start.initial:
        copy_weights(start.initial, model, tokens)
    _freeze(model.acoustic, frozen)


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
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise AsrkitError(
            "freeze names every part of the model, so nothing would be trained. Leave some out."
        )


class Acceleration(NamedTuple):
    """How the encoder will run in training. `SpeechTask.setup` compiles and captures it."""

    config: AccelerationConfig
    """The settings, with every default chosen for the device."""
    blocks: list[TrainingBlock]
    scripted: Any = None
    """With `--torchscript`, the acoustic model as TorchScript. It shares the plain model's weights."""


def plan_acceleration(speech: SpeechConfig, model: TrainingModel, ranks: Ranks) -> Acceleration:
    config = speech.acceleration.resolve(ranks.on_gpu, speech.torchscript)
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


def group_parameters(model: TrainingModel, output_lr_factor: float) -> ParameterGroups:
    hidden = [
        weight
        for name, weight in model.named_parameters()
        if weight.dim() == 2 and not name.startswith(_INPUT_AND_OUTPUT_LAYERS)
    ]
    output_layer = model.acoustic.output.parameters() if output_lr_factor != 1 else ()
    return ParameterGroups(hidden, dict.fromkeys(output_layer, output_lr_factor))
