"""`train_main`: the train.py of a recipe that changes only settings."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch

from asrkit.core.plugins import load_plugin
from asrkit.core.settings import read_yaml_settings
from asrkit.models import AcousticModel
from asrkit.recipe.train.batch_size import choose_batch_size, move_to_device
from asrkit.recipe.train.batches import SpeechBatches, load_sets
from asrkit.recipe.train.config import TrainConfig
from asrkit.recipe.train.examples import load_language, open_data
from asrkit.recipe.train.made_up_data import with_made_up_data
from asrkit.recipe.train.model_setup import (
    choose_starting_point,
    group_parameters,
    initialize_weights,
    make_head_context,
    plan_acceleration,
)
from asrkit.recipe.train.speech_task import SpeechTask
from asrkit.recipe.train.training_model import TrainingModel
from asrkit.training import Callback, Ranks, fit_main


def build_task(config: TrainConfig, ranks: Ranks) -> SpeechTask:
    """Assemble the task. egs/librispeech/train.py has the same steps, with comments."""
    if config.hours:
        config = with_made_up_data(config)
    speech = config.speech

    data = open_data(speech.data_dir)
    language = load_language(data, speech.tokens)
    tokens = language.lang.tokens

    start = choose_starting_point(config, data, ranks)
    torch.manual_seed(config.trainer.seed)
    acoustic = AcousticModel(start.model, start.features.size, len(tokens))

    context = make_head_context(acoustic, language)
    head = speech.objective.build(context)
    decoder = speech.decoder.build(context)
    model = TrainingModel(
        acoustic,
        head,
        context,
        decoder=decoder,
        aligner=speech.alignment.load(tokens, start.features, acoustic.encoder.subsampling, ranks.device),
        consistency=speech.consistency,
        chunks_ms=speech.train_chunks_ms,
    )
    initialize_weights(model, start, tokens, speech.adaptation.freeze)
    move_to_device(model, ranks)
    acceleration = plan_acceleration(speech, model, ranks)

    sets = load_sets(config, data, language, start, model, ranks)
    batching = choose_batch_size(config, sets, model, acceleration, ranks)
    batches = SpeechBatches(config, sets, batching, model, acceleration, ranks)

    adaptation = speech.adaptation
    groups = group_parameters(
        model, adaptation.output_lr_factor, adaptation.encoder_lr_factor, adaptation.head_lr_factor
    )
    return SpeechTask(config, start, model, acceleration, batches, groups, ranks)


def recipe_defaults(recipe_dir: Path) -> dict[str, object]:
    """Return the defaults that follow from a recipe's folder: its paths, and whether it makes speed copies."""
    defaults: dict[str, object] = {
        "data_dir": recipe_dir / "data",
        "exp_dir": recipe_dir / "exp",
        "ali_model_dir": recipe_dir / "exp-ali",
    }
    preparation = recipe_dir / "conf" / "prepare.yaml"
    if preparation.is_file() and (given := read_yaml_settings(preparation).get("speed_perturb")):
        defaults["hours_get_copies"] = given.value
    return defaults


def train_main(recipe_dir: Path, conf: str | None = None, callbacks: Sequence[Callback] = ()) -> None:
    """Run train.py for the recipe in `recipe_dir`. `conf`, relative to that folder, is the default `--conf`."""
    default_conf = recipe_dir / conf if conf else None
    fit_main(TrainConfig, build_task, recipe_defaults(recipe_dir), default_conf, callbacks, load_plugin)
