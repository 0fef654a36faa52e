"""The training loop."""

from __future__ import annotations

import logging
import math
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from asrkit.core.checkpoint import same_shapes
from asrkit.core.errors import AsrkitError
from asrkit.training import rank_states
from asrkit.training.callbacks.board import TensorBoard
from asrkit.training.callbacks.events import Callback, Run
from asrkit.training.callbacks.logs import ProgressBar, RankLog, TextLog, log_path
from asrkit.training.callbacks.measuring import Metrics, Throughput, Timing
from asrkit.training.callbacks.validation import Validation
from asrkit.training.config import TrainerConfig
from asrkit.training.experiment import Experiment, Progress, write_yaml
from asrkit.training.launch.faults import stack_on_stall
from asrkit.training.launch.interruptions import Requests
from asrkit.training.loading import load
from asrkit.training.optim.optimization import Optimizer, learning_rate
from asrkit.training.plan import plan_task
from asrkit.training.ranks import Ranks
from asrkit.training.step import take_step
from asrkit.training.sync import STRATEGIES
from asrkit.training.task import Task

_log = logging.getLogger(__name__)


class _Interrupted(Exception):
    """All ranks leave validation."""


class Trainer:
    def __init__(
        self,
        task: Task,
        config: TrainerConfig,
        ranks: Ranks,
        settings: Mapping[str, Any],
        callbacks: Sequence[Callback] = (),
    ) -> None:
        """`settings` is the whole command's, for the record."""
        self.task, self.config, self.ranks, self.settings = task, config, ranks, dict(settings)
        self.experiment, self.requests = Experiment(config.exp_dir), Requests()
        self.identity = {**task.identity, "optimizer": config.optimization.optimizer}
        self.workers = 2 * (ranks.device.type == "cuda") if config.num_workers is None else config.num_workers
        self.callbacks: list[Callback] = [
            Timing(),
            Metrics(config.log_interval),
            Throughput(),
            Validation(self.workers, lambda: self.optimizer.autocast(), self._before_validation_batch),
            *callbacks,
            RankLog(),
            ProgressBar(),
            TextLog(),
            *([TensorBoard()] if config.tensorboard and ranks.rank == 0 else []),
        ]
        self.plan, _ = plan_task(task, config)
        self._resume()
        self.state = Run(task, ranks, config.exp_dir, self.progress, self.requests)

    def _resume(self) -> None:
        config, ranks, task = self.config, self.ranks, self.task
        path, checkpoint = self.experiment.starting_point(
            config.start_epoch, config.from_checkpoint, self.identity
        )
        self.progress = Progress(**checkpoint["progress"]) if checkpoint else Progress()
        if ranks.least(self.progress.step) != -ranks.least(-self.progress.step):
            raise AsrkitError(
                f"the ranks find different checkpoints in {config.exp_dir}. Put it on a file system that all share."
            )
        if checkpoint:
            if not same_shapes(checkpoint["model"], task.model.state_dict()):
                raise AsrkitError(
                    f"{path} holds another architecture. Continue it with its hparams.yml as --conf, or give "
                    "another --exp-dir."
                )
            task.model.load_state_dict(checkpoint["model"])
        strategy = STRATEGIES[config.syncing.sync]
        factors = task.rate_factors() if hasattr(task, "rate_factors") else None
        self.optimizer = Optimizer(
            config.optimization, task.model, task.hidden_matrices(), ranks, strategy.local, factors
        )
        self.sync = strategy(task.model, self.optimizer, ranks, config.syncing.strategy)
        if path and checkpoint:
            rank_states.load_states(path.parent, checkpoint["sync"], self.sync)
            for name, callback in self._named_callbacks().items():
                if name in checkpoint.get("callbacks", ()):
                    callback.load_state_dict(checkpoint["callbacks"][name])
        if self.progress.best_by != config.saving.best_by:
            self.progress.best_by, self.progress.best_loss = config.saving.best_by, math.inf
        ranks.wait()  # no rank is still reading when rank 0 starts to write
        if (
            ranks.rank == 0
            and (config.start_epoch or isinstance(config.from_checkpoint, Path))
            and not self._done()
        ):
            self.experiment.rewind(self.progress, checkpoint)

    def run(self) -> None:
        """Train to the end. After a signal to stop, save and exit with that signal's status."""
        config, progress, ranks = self.config, self.progress, self.ranks
        if self._done():
            _log.info(
                f"{config.exp_dir} already holds {progress.epoch - 1} epochs and {progress.step} steps. "
                "Raise --num-epochs or --max-steps to go on, or give another --exp-dir."
            )
            return
        self._announce()
        with ExitStack() as stack:
            stack.enter_context(self.requests.from_signals())
            self._alive = stack.enter_context(
                stack_on_stall(log_path(config.exp_dir, ranks.rank), 0.9 * ranks.timeout)
            )
            stack.callback(self._call, "on_end")
            self._call("on_start")
            self._saved_at = time.monotonic()
            while not (self._done() or self.requests.stopping):
                self._epoch()
            ranks.wait()  # for the last checkpoint, since a launcher ends all ranks when one exits
        if self.requests.signalled and not self._done():
            _log.info(f"stopped at step {progress.step}, with a checkpoint. The same command continues.")
            raise SystemExit(128 + (self.requests.signal or signal.SIGTERM))
        if ranks.rank == 0:
            self.experiment.finish(config.saving)
        _log.info(
            f"finished after {progress.step} steps and {progress.seconds / 60:.1f} minutes; the checkpoint "
            f"is {self.experiment.last_path}"
        )

    def _epoch(self) -> None:
        progress, requests, saving = self.progress, self.requests, self.config.saving
        batches = self.task.train_batches(progress.epoch)
        # With another batch size or number of ranks, a resumed epoch goes on from the same fraction.
        progress.position = progress.position * len(batches) // max(1, progress.batches)
        progress.batches = len(batches)
        self.state.learning_rate = self._rate()
        self._call("on_epoch_start")
        self.sync.wrapped.train()
        with closing(load(batches, progress.position, self.workers, self.ranks.device)) as stream:
            while progress.position < len(batches) and not (self._done() or requests.stopping):
                self._alive()
                if time.monotonic() - self._saved_at > 60 * (saving.save_every_minutes or math.inf):
                    requests.save = True
                self.state.learning_rate = self._rate()
                take_step(stream, self.state, self.sync, requests, self.config)
                self._call("on_step")
                due = requests.saving or progress.step % (saving.save_every_steps or math.inf) == 0
                if due and not (self._done() or requests.stopping):  # or the save below follows at once
                    self._save()
        self._call("on_training_end")
        self._save(validate=progress.position == len(batches) and not requests.stopping)
        requests.agree(self.ranks)

    def _rate(self) -> float:
        progress = self.progress
        fraction = (progress.epoch - 1 + progress.position / progress.batches) / self.config.num_epochs
        return learning_rate(self.plan.optimization, self.task.width, progress.step, fraction)

    def _save(self, validate: bool = False) -> None:
        """Write a checkpoint. With `validate`, end the epoch first, unless a signal comes between."""
        self._alive()
        self.requests.save = False
        entry = rank_states.save_states(self.config.exp_dir, self.sync)
        with self.sync.agreed():
            info = self._validate() if validate else {}
            if self.ranks.rank == 0:
                states = {name: callback.state_dict() for name, callback in self._named_callbacks().items()}
                contents = {"model": self.task.model.state_dict(), "sync": entry, **self.task.metadata}
                contents |= {"callbacks": {name: state for name, state in states.items() if state}}
                contents |= {"identity": self.identity, "settings": self.settings}
                self.experiment.save(contents, self.progress, info, self.config.saving, self._done())
                rank_states.drop_other_states(self.config.exp_dir, entry)
        self._saved_at = time.monotonic()
        _log.debug(f"saved step {self.progress.step}")

    def _validate(self) -> dict[str, Any]:
        """Return the epoch's figures, and move on to the next epoch."""
        progress, state = self.progress, self.state
        self.task.model.eval()
        state.valid = {}
        try:
            self._call("on_validation")
        except _Interrupted:
            return {}
        if progress.best_by not in state.valid:
            raise AsrkitError(f'best_by must be one of {", ".join(state.valid)}, not "{progress.best_by}".')
        figure = state.valid[progress.best_by] * (-1 if progress.best_by.endswith("accuracy") else 1)
        if figure < progress.best_loss:
            progress.best_epoch, progress.best_loss = progress.epoch, figure
        self._call("on_epoch_end")
        if self.ranks.rank == 0:
            self.task.end_epoch(self.config.exp_dir, progress.epoch, state.valid)
        info = {"epoch": progress.epoch, "step": progress.step}
        figures = {f"train_{name}": value for name, value in state.epoch.items() if name != "throughput"}
        figures |= {"learning_rate": state.learning_rate, "throughput": state.epoch["throughput"]}
        figures |= {f"valid_{name}": value for name, value in state.valid.items()}
        progress.epoch, progress.position, progress.sums = progress.epoch + 1, 0, {}
        return info | {name: float(value) for name, value in figures.items()} | {"seconds": progress.seconds}

    def _before_validation_batch(self) -> None:
        self._alive()
        self.requests.agree(self.ranks)
        if self.requests.signalled:
            raise _Interrupted

    def _call(self, event: str) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(self.state)

    def _named_callbacks(self) -> dict[str, Callback]:
        names = [type(callback).__name__ for callback in self.callbacks]
        return {f"{name} {names[:i].count(name)}": self.callbacks[i] for i, name in enumerate(names)}

    def _done(self) -> bool:
        progress = self.progress
        unvalidated = 0 < progress.position == progress.batches
        out_of_steps = progress.step >= (self.config.max_steps or math.inf) and not unvalidated
        return progress.epoch > self.config.num_epochs or out_of_steps

    def _announce(self) -> None:
        config, progress, ranks = self.config, self.progress, self.ranks
        if ranks.rank == 0:
            write_yaml(config.exp_dir / "hparams.yml", self.settings)
        _log.info(
            f"{'continuing' if progress.step else 'starting'} at epoch {progress.epoch}, step {progress.step}, on "
            f"{ranks.world_size} × {ranks.device.type} with {torch.get_num_threads()} thread(s) each, in "
            f"{str(self.optimizer.dtype or torch.float32).removeprefix('torch.')}, with {config.syncing.sync}"
        )
        plan = self.plan
        _log.info(f"the run has about {plan.updates:,} updates, of which {plan.warmup_updates:,} warm up")
        if plan.warmup_updates > plan.updates:
            _log.warning(
                f"warm_step is {plan.warmup_updates}, but {config.num_epochs} epochs have only about "
                f"{plan.updates} updates, so the learning rate never reaches its peak. Lower --warm-step."
            )
