"""train.py: the speech task on the trainer."""

from __future__ import annotations

import functools
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from asrkit.core.errors import AsrkitError, reported_errors
from asrkit.core.flags import parse_settings
from asrkit.core.settings import flatten
from asrkit.models.encoders import load_plugin
from asrkit.recipe.data_dir import DataDir
from asrkit.recipe.speech_task import SpeechConfig, SpeechTask
from asrkit.training.launch import LaunchConfig, is_first_local_rank, launch
from asrkit.training.loop import Trainer, TrainerConfig
from asrkit.training.ranks import Ranks
from asrkit.training.reporting import start_logging


@dataclass(frozen=True)
class TrainConfig:
    """Train an acoustic model. Run it with torchrun or with python; the same command continues the run."""

    launch: LaunchConfig = field(default_factory=LaunchConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    speech: SpeechConfig = field(default_factory=SpeechConfig)


def train(config: TrainConfig, ranks: Ranks) -> None:
    DataDir(config.speech.data_dir).sets()  # before exp/ is made
    start_logging(config.trainer.exp_dir, ranks.rank)
    task = SpeechTask(config.speech, ranks, config.trainer.seed)
    if config.trainer.saving.best_by in ("wer", "cer") and not (task.recognizer and task.recognizer.graph):
        raise AsrkitError(
            f"best_by {config.trainer.saving.best_by} needs valid_wer, and the graph of prepare.sh's stage 5."
        )
    Trainer(task, config.trainer, ranks, flatten(config)).run()


def train_main(recipe_dir: Path, conf: str | None = None) -> None:
    """Run train.py for the recipe in `recipe_dir`. `conf`, relative to that, is the default `--conf`."""
    with reported_errors():
        try:
            defaults = {
                "data_dir": recipe_dir / "data",
                "exp_dir": recipe_dir / "exp",
                "ali_model_dir": recipe_dir / "exp-ali",
            }
            config = parse_settings(
                TrainConfig, sys.argv[1:], defaults, recipe_dir / conf if conf else None, load_plugin
            )
            launch(functools.partial(train, config), config.launch)
        except AsrkitError:
            if not is_first_local_rank():
                # If all ranks have met this error, the first reports it and the launcher ends the rest.
                time.sleep(5)
            raise
