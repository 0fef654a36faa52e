"""A train.py for any task."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from asrkit.core.errors import AsrkitError, reported_errors
from asrkit.core.flags import parse_settings
from asrkit.core.settings import flatten
from asrkit.training.callbacks.events import Callback
from asrkit.training.callbacks.logs import start_logging
from asrkit.training.config import TrainerConfig
from asrkit.training.dry_run import DryRunConfig, print_plan
from asrkit.training.experiment import Experiment
from asrkit.training.launch.faults import name_lost_ranks, sole_use
from asrkit.training.launch.placement import LaunchConfig, is_first_local_rank
from asrkit.training.launch.starting import launch
from asrkit.training.loop import Trainer
from asrkit.training.ranks import Ranks
from asrkit.training.task import Task


@dataclass(frozen=True)
class RunConfig:
    """Train a model. Run it with torchrun or with python; the same command continues the run."""

    launch: LaunchConfig = field(default_factory=LaunchConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    planning: DryRunConfig = field(default_factory=DryRunConfig, kw_only=True)


C = TypeVar("C", bound=RunConfig)


def fit(build: Callable[[C, Ranks], Task], config: C, callbacks: Sequence[Callback], ranks: Ranks) -> None:
    folder = config.trainer.exp_dir
    Experiment(folder).check_replaceable()
    with name_lost_ranks(folder, ranks), sole_use(folder, ranks):
        start_logging(folder, ranks.rank)
        settings = flatten(config) | {"local_rank": None}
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

    `settings` is `RunConfig` with further fields. `conf` is the default `--conf`, and wins over `defaults`.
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
