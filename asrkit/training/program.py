"""The settings and the main function of a train.py, for any task."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from asrkit.core.checkpoint import peek_checkpoint
from asrkit.core.errors import AsrkitError, reported_errors
from asrkit.core.flags import parse_settings
from asrkit.core.resuming import StoredSettings, read_stored_file
from asrkit.core.settings import Given, as_path
from asrkit.core.upgrade import upgrade_run_settings
from asrkit.training.callbacks import Callback, start_logging
from asrkit.training.config import OF_ONE_START, TrainerConfig
from asrkit.training.dry_run import DryRunConfig, print_plan
from asrkit.training.experiment import Experiment
from asrkit.training.faults import lock_exp_dir, name_lost_ranks
from asrkit.training.launch import launch
from asrkit.training.loop import Trainer
from asrkit.training.placement import LaunchConfig, is_first_local_rank
from asrkit.training.ranks import Ranks
from asrkit.training.task import Task


@dataclass(frozen=True)
class RunConfig(StoredSettings):
    """Train a model. Run it with torchrun or with python; the same command continues the run."""

    FOLDER = "exp_dir"
    OF_ONE_START = OF_ONE_START | {"data_dir"}
    ONLY_WITH: ClassVar[Mapping[str, Sequence[str]]] = {
        "--sync compress|asp": ("threshold",),
        "--sync easgd|easgd_0": ("tau",),
        "--sync powersgd": ("powersgd_rank",),
    }
    HELP_GROUPS: ClassVar[Mapping[str, Sequence[str]]] = {
        "Most runs need only these": (
            "exp_dir",
            "num_epochs",
            "batch_size",
            "learning_rate",
            "seed",
            "world_size",
            "dry_run",
        )
    }

    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    """The run."""
    launch: LaunchConfig = field(default_factory=LaunchConfig)
    """Ranks and machines."""
    planning: DryRunConfig = field(default_factory=DryRunConfig)
    """The run."""

    @classmethod
    def read_stored(cls, folder: Path, given: Mapping[str, Given]) -> dict[str, Any]:
        if "start_epoch" in given and str(given["start_epoch"].value) == "1":
            return {}
        start = as_path(given["from_checkpoint"]) if "from_checkpoint" in given else None
        if start and start.is_file():
            checkpoint = peek_checkpoint(start)
            if "settings" not in checkpoint:
                raise AsrkitError(
                    f"{start} holds no training state, so no run can continue from it. Give a run's last.pt or "
                    "epoch-N.pt. To fine-tune a speech model, give it as --init-from."
                )
            return checkpoint["settings"]
        experiment = Experiment(folder)
        if not experiment.has_checkpoint():
            return {}
        stored = read_stored_file(experiment.settings_path)
        if not stored and (newest := experiment.newest()):
            return peek_checkpoint(newest)["settings"]
        return upgrade_run_settings(stored)

    def planned(self, given: Mapping[str, Given], may_read_data: bool) -> dict[str, Any]:
        if self.trainer.optimization.optimizer != "noam":
            return {}
        # The schedule counts as given where the optimiser was, so that as a flag it overrides a file's learning rate.
        return {"schedule": given["optimizer"]._replace(is_request=False)}


C = TypeVar("C", bound=RunConfig)


def fit(build: Callable[[C, Ranks], Task], config: C, callbacks: Sequence[Callback], ranks: Ranks) -> None:
    """Build the task and train it, on one rank."""
    folder = config.trainer.exp_dir
    Experiment(folder).check_replaceable()
    with name_lost_ranks(folder, ranks), lock_exp_dir(folder, ranks):
        start_logging(folder, ranks.rank)
        settings = config.to_store() | {"local_rank": None}
        Trainer(build(config, ranks), config.trainer, ranks, settings, callbacks).run()


def fit_main(
    settings: type[C],
    build: Callable[[C, Ranks], Task],
    defaults: Mapping[str, Any],
    conf: Path | None = None,
    callbacks: Sequence[Callback] = (),
    load_plugin: Callable[[Path], None] | None = None,
) -> None:
    """Read `settings` from the command line, start the ranks, and train the task that `build` makes on each.

    `settings` is `RunConfig` or a subclass. `defaults` holds the script's own defaults, such as its folders. `conf` is
    the default `--conf`, and wins over `defaults`.
    """
    with reported_errors():
        try:
            config = parse_settings(settings, sys.argv[1:], defaults, conf, load_plugin)
            if config.planning.dry_run:
                build_task = functools.partial(build, config)
                print_plan(build_task, config.trainer, config.launch, config.planning.gpu_memory)
            else:
                launch(functools.partial(fit, build, config, callbacks), config.launch)
        except AsrkitError:
            if not is_first_local_rank():
                # If all ranks have met this error, the first reports it and the launcher ends the rest.
                time.sleep(5)
            raise
