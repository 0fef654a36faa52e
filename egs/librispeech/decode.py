#!/usr/bin/env python3
"""Decode the test sets and print their word error rates. See --help.

Copy this file to change what no flag or plugin can. docs/decoding.md describes the parts.
"""

from pathlib import Path

from asrkit import recipe
from asrkit.inference import Model


def decode(config: recipe.DecodeConfig) -> None:
    # Model: the checkpoint's network, features and tokens, with the lexicon and the LM in data/.
    model = Model.load(
        config.checkpoint or config.exp_dir,
        epoch=config.epoch,
        avg=config.avg,
        data_dir=config.data_dir,
        exp_dir=config.exp_dir,
        decoding=config.decoding,
    )
    job = recipe.DecodeJob(model, config)

    # After --init-from, the weights are mixed with the initial ones, in a share that is chosen on the tuning set.
    model = job.mix_with_initial()

    # Pipeline: the graph and the second-pass scorers that --method names, and the search that the head names.
    # The default, 1best, searches H∘L∘G and has no second pass.
    pipeline = model.build_pipeline()

    # Tuning: the scales that were not given, such as --lm-scale, are chosen on the tuning set and cached.
    pipeline = model.tune(pipeline)
    pipeline = job.add_phrases(pipeline)

    for name in job.test_sets:
        # Decoding: the network runs in batches, and each thread searches one utterance at a time.
        # With --chunk-ms both run as a stream, and with --adapt-to-speakers they run twice.
        decoded = job.decode(name, pipeline)

        # Scoring: the transcripts, the errors and an HTML report go to exp/decode/.
        for line in job.score(decoded, pipeline):
            print(line, flush=True)

        # With --conditions, the set is decoded again in a room, in noise and over a telephone.
        if config.robustness.conditions:
            for line in job.test_conditions(name, pipeline):
                print(line, flush=True)


if __name__ == "__main__":
    # Settings: the dataclasses' defaults, then conf/decode.yaml if there is one (or --conf), then the flags.
    with recipe.decode_settings(Path(__file__).resolve().parent) as settings:
        # With --model, an open model such as Parakeet transcribes the sets in place of the checkpoint.
        (recipe.decode_open_model if settings.model else decode)(settings)
