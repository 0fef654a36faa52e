"""train.py: the speech task on the trainer."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.plugins import load_plugin
from asrkit.core.settings import Given, bounded
from asrkit.recipe.train.defaults import REVISION, with_defaults
from asrkit.recipe.train.speech_config import SpeechConfig
from asrkit.recipe.train.speech_task import SpeechTask
from asrkit.training import Callback, Ranks, RunConfig, fit_main

_HIGHEST_PRETRAINED_RATE = 5e-4
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainConfig(RunConfig):
    """Train an acoustic model. Run it with torchrun or with python; the same command continues the run."""

    speech: SpeechConfig = field(default_factory=SpeechConfig)
    defaults_revision: int = bounded(REVISION, 1, REVISION)
    """A record of the defaults under which the run began. It keeps their model, batches and schedule."""

    @staticmethod
    def completed(given: Mapping[str, Given]) -> dict[str, Given]:
        return with_defaults(given)


def _check_initial_model_is_kept(config: TrainConfig) -> None:
    initial = config.speech.adaptation.init_from
    if initial and config.trainer.exp_dir.resolve() in (initial.resolve(), initial.resolve().parent):
        raise AsrkitError(
            f"{initial} belongs to the run that this one would write over. Give another --exp-dir."
        )


def build_task(config: TrainConfig, ranks: Ranks) -> SpeechTask:
    _check_initial_model_is_kept(config)
    if config.defaults_revision < REVISION:
        _log.info(
            "this run began under earlier defaults, and keeps the model, the batches and the schedule of its "
            "hparams.yml. Flags change them; YAML files of a later revision do not."
        )
    trainer = config.trainer
    task = SpeechTask(config.speech, ranks, trainer.seed, trainer.num_epochs, trainer.exp_dir)

    optimization = config.trainer.optimization
    rate = optimization.base_rate if optimization.learning_rate is None else optimization.learning_rate
    if task.acoustic.takes_waveform and rate > _HIGHEST_PRETRAINED_RATE:
        _log.warning(
            f"a learning rate of {rate:g} may undo the pretraining. Try --optimizer adamw --learning-rate 1e-4 "
            "--output-lr-factor 50, as asrkit new --init-from chooses."
        )
    best_by = config.trainer.saving.best_by
    if best_by in ("wer", "cer") and not (task.recognizer and task.recognizer.pipeline):
        raise AsrkitError(f"best_by {best_by} needs valid_wer, and the graph of prepare.sh's stage 5.")
    return task


def train_main(recipe_dir: Path, conf: str | None = None, callbacks: Sequence[Callback] = ()) -> None:
    """Run train.py for the recipe in `recipe_dir`. `conf`, relative to that, is the default `--conf`."""
    defaults = {
        "data_dir": recipe_dir / "data",
        "exp_dir": recipe_dir / "exp",
        "ali_model_dir": recipe_dir / "exp-ali",
    }
    fit_main(TrainConfig, build_task, defaults, recipe_dir / conf if conf else None, callbacks, load_plugin)
