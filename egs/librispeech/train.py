#!/usr/bin/env python3
"""Train an acoustic model, by default a 12-layer Conformer with LF-MMI. See --help.

To change what no flag or plugin can, copy this file within its folder, where it finds conf/ and data/.
docs/tour.md describes the parts.
"""

from pathlib import Path

import torch

from asrkit import recipe
from asrkit.models import AcousticModel
from asrkit.training import Ranks, fit_main

# Settings: the dataclasses' defaults, then this YAML file (or --conf), then the flags.
HERE = Path(__file__).resolve().parent
CONF = HERE / "conf" / "conformer_mmi.yaml"


def build_task(config: recipe.TrainConfig, ranks: Ranks) -> recipe.SpeechTask:
    if config.hours:  # --dry-run --hours plans without prepared data
        config = recipe.with_made_up_data(config)
    speech = config.speech

    # Data and language: the manifests, the features, the tokens and the lexicon that prepare.sh made.
    data = recipe.open_data(speech.data_dir)
    language = recipe.load_language(data, speech.tokens)
    tokens = language.lang.tokens

    # Model: feature normalisation, an encoder and an output layer, as the settings or --init-from define them.
    start = recipe.choose_starting_point(config, data, ranks)
    torch.manual_seed(config.trainer.seed)
    acoustic = AcousticModel(start.model, start.features.size, len(tokens))

    # Head: the loss that --loss names, and the optional terms. TrainingModel.forward adds them up.
    context = recipe.make_head_context(acoustic, language)
    head = speech.objective.build(context)
    decoder = speech.decoder.build(context)
    model = recipe.TrainingModel(
        acoustic,
        head,
        context,
        decoder=decoder,
        aligner=speech.alignment.load(tokens, start.features, acoustic.encoder.subsampling, ranks.device),
        consistency=speech.consistency,
        chunks_ms=speech.train_chunks_ms,
    )
    recipe.initialize_weights(model, start, tokens, speech.adaptation.freeze)
    recipe.move_to_device(model, ranks)
    acceleration = recipe.plan_acceleration(speech, model, ranks)

    # Batches: augmented utterances of similar length, as many as suit the memory and the length of the run.
    sets = recipe.load_sets(config, data, language, start, model, ranks)
    batching = recipe.choose_batch_size(config, sets, model, acceleration, ranks)
    batches = recipe.SpeechBatches(config, sets, batching, model, acceleration, ranks)

    # Optimiser: the trainer builds --optimizer from these groups. By default, Muon takes the hidden matrices.
    adaptation = speech.adaptation
    groups = recipe.group_parameters(
        model, adaptation.output_lr_factor, adaptation.encoder_lr_factor, adaptation.head_lr_factor
    )
    return recipe.SpeechTask(config, start, model, acceleration, batches, groups, ranks)


if __name__ == "__main__":
    # Trainer: start the ranks, build the task on each, and train it or resume it. --dry-run prints the plan.
    fit_main(
        recipe.TrainConfig, build_task, recipe.recipe_defaults(HERE), CONF, load_plugin=recipe.load_plugin
    )
