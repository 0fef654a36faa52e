"""train.py: the speech task on the trainer."""

from __future__ import annotations

import logging
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError
from asrkit.core.exp_folder import ExpFolder
from asrkit.core.outputs import OutputFolder
from asrkit.core.plugins import load_plugin
from asrkit.core.settings import Given, bounded, build_settings, flatten, read_yaml_settings, restore_settings
from asrkit.data.data_dir import DataDir
from asrkit.inference.prepared.leaks import TRAINED_SPLIT
from asrkit.recipe.train.defaults import REVISION, epoch_hours, with_defaults
from asrkit.recipe.train.planning.made_up_data import with_made_up_data
from asrkit.recipe.train.planning.requirements import check_requirements
from asrkit.recipe.train.speech_config import SpeechConfig
from asrkit.recipe.train.speech_task import SpeechTask
from asrkit.training import Callback, Ranks, RunConfig, fit_main
from asrkit.training.optim.optimization import autocast_type

_HIGHEST_PRETRAINED_RATE = 5e-4
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainConfig(RunConfig):
    """Train an acoustic model. Run it with torchrun or with python; the same command continues the run."""

    speech: SpeechConfig = field(default_factory=SpeechConfig)
    defaults_revision: int = bounded(REVISION, 1, REVISION)
    """A record of the defaults under which the run began. It keeps their model, batches and schedule."""
    kept_flags: tuple[str, ...] = ()
    """A record of the settings that were given as flags. They hold in later starts until they are given anew."""
    hours: float | None = bounded(None, 0, 100_000, above=True)
    """For --dry-run: plan for so many hours of speech, in utterances like LibriSpeech's, and read no data."""
    hours_get_copies: bool = False
    """Add speed copies to those hours. The default is speed_perturb in the recipe's conf/prepare.yaml."""

    def __post_init__(self) -> None:
        if self.hours and not self.planning.dry_run:
            raise AsrkitError("--hours is for --dry-run. A run trains on all that prepare.sh has made.")

    @staticmethod
    def completed(given: Mapping[str, Given]) -> dict[str, Given]:
        completed = with_defaults(given)
        if "defaults_revision" not in given:  # a run's hparams.yml has every setting
            config = build_settings(TrainConfig, completed)
            settings = flatten(config) | {"schedule": config.trainer.optimization.course}
            check_requirements(settings, flatten(restore_settings(TrainConfig, {}, "")), given)
        return completed


def _check_initial_model_is_kept(config: TrainConfig) -> None:
    initial = config.speech.adaptation.init_from
    if initial and config.trainer.exp_dir.resolve() in (initial.resolve(), initial.resolve().parent):
        raise AsrkitError(
            f"{initial} belongs to the run that this one would write over. Give another --exp-dir."
        )


def _keep_split(config: TrainConfig) -> None:
    """Copy an imported corpus's split into a run that begins, so that no later division can test on its training."""
    split = DataDir(config.speech.data_dir).split_path
    trainer = config.trainer
    begins = trainer.start_epoch == 1 or not ExpFolder(trainer.exp_dir).has_checkpoint()
    if begins and split.is_file():
        path = trainer.exp_dir / TRAINED_SPLIT
        with OutputFolder(trainer.exp_dir, "--exp-dir").writing(path), atomic_path(path) as partial:
            shutil.copyfile(split, partial)


def build_task(config: TrainConfig, ranks: Ranks) -> SpeechTask:
    _check_initial_model_is_kept(config)
    if config.defaults_revision < REVISION:
        _log.info(
            "this run began under earlier defaults, and keeps the model, the batches and the schedule of its "
            "hparams.yml. Flags change them; YAML files of a later revision do not."
        )
    trainer = config.trainer
    if config.hours:
        with tempfile.TemporaryDirectory() as folder:
            hours = epoch_hours(config.hours, config.hours_get_copies)
            speech = with_made_up_data(config.speech, hours, Path(folder))
            return SpeechTask(speech, ranks, trainer.seed, trainer.num_epochs, trainer.exp_dir)
    task = SpeechTask(config.speech, ranks, trainer.seed, trainer.num_epochs, trainer.exp_dir)

    optimization = config.trainer.optimization
    rate = optimization.base_rate if optimization.learning_rate is None else optimization.learning_rate
    if task.acoustic.takes_waveform and rate > _HIGHEST_PRETRAINED_RATE:
        _log.warning(
            f"a learning rate of {rate:g} may undo the pretraining. Without --learning-rate and --base-rate, "
            "it is 0.0001."
        )
    best_by = config.trainer.saving.best_by
    if best_by in ("wer", "cer") and not (task.recognizer and task.recognizer.pipeline):
        raise AsrkitError(f"best_by {best_by} needs valid_wer, and the graph of prepare.sh's stage 5.")
    if not config.planning.dry_run:
        if ranks.rank == 0:
            _keep_split(config)
        task.accelerate(autocast_type(optimization.amp, ranks.device))
    return task


def train_main(recipe_dir: Path, conf: str | None = None, callbacks: Sequence[Callback] = ()) -> None:
    """Run train.py for the recipe in `recipe_dir`. `conf`, relative to that, is the default `--conf`."""
    defaults: dict[str, object] = {
        "data_dir": recipe_dir / "data",
        "exp_dir": recipe_dir / "exp",
        "ali_model_dir": recipe_dir / "exp-ali",
    }
    preparation = recipe_dir / "conf" / "prepare.yaml"
    if preparation.is_file() and (given := read_yaml_settings(preparation).get("speed_perturb")):
        defaults["hours_get_copies"] = given.value
    fit_main(TrainConfig, build_task, defaults, recipe_dir / conf if conf else None, callbacks, load_plugin)
