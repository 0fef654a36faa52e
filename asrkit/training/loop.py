"""The training loop."""

from __future__ import annotations

import logging
import math
import signal
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from asrkit.core.checkpoint import DamagedCheckpoint, differences, peek_checkpoint, same_shapes
from asrkit.core.errors import AsrkitError
from asrkit.core.starts import record_finish, record_start
from asrkit.training import rank_states
from asrkit.training.callbacks import (
    Callback,
    Measurements,
    ProgressBar,
    Run,
    TensorBoard,
    TextLog,
    Validation,
)
from asrkit.training.config import OF_ONE_START, TrainerConfig
from asrkit.training.experiment import Experiment, Progress, write_yaml
from asrkit.training.faults import Requests, log_path, stall_watchdog
from asrkit.training.loading import default_workers, load
from asrkit.training.optim.optimization import Optimizer
from asrkit.training.plan import plan_task
from asrkit.training.ranks import Ranks
from asrkit.training.step import take_step
from asrkit.training.sync import STRATEGIES
from asrkit.training.task import Task, as_task

_LONG_EPOCH = 5000
"""The default of `valid_every_steps`, for epochs that have more updates than this."""
_log = logging.getLogger(__name__)


class _Interrupted(Exception):
    """Raised on all ranks when a signal stops the run during validation."""


class Trainer:
    def __init__(
        self,
        task: Task,
        config: TrainerConfig,
        ranks: Ranks,
        settings: Mapping[str, Any],
        callbacks: Sequence[Callback] = (),
    ) -> None:
        """`settings` has all of the command's settings. They go into hparams.yml and the checkpoints."""
        self.task = task = as_task(task)
        task.setup()
        self.config = config
        self.ranks = ranks
        self.settings = dict(task.recorded(settings))
        self.experiment = Experiment(config.exp_dir)
        self.requests = Requests()
        self.identity = {**task.identity, "optimizer": config.optimization.optimizer}
        self.workers = default_workers(ranks) if config.num_workers is None else config.num_workers
        self.callbacks: list[Callback] = [
            Measurements(config.log_interval),
            Validation(self.workers, lambda: self.optimizer.autocast(), self._before_validation_batch),
            *callbacks,
            ProgressBar(),
            TextLog(),
        ]
        if config.tensorboard and ranks.rank == 0:
            self.callbacks.append(TensorBoard())
        self._resume()
        self.state = Run(task, ranks, config.exp_dir, self.progress, self.requests)

    def run(self) -> None:
        """Train to the end. After a signal to stop, save and exit with that signal's status."""
        config = self.config
        progress = self.progress
        ranks = self.ranks
        if self._done():
            if ranks.rank == 0:
                self.experiment.complete()
            _log.info(
                f"{config.exp_dir} already holds {progress.epoch - 1} epochs and {progress.step} steps. "
                "Raise --num-epochs or --max-steps to go on, or give another --exp-dir."
            )
            return

        self._record_start()
        with ExitStack() as stack:
            stack.enter_context(self.requests.from_signals())
            watchdog = stall_watchdog(log_path(config.exp_dir, ranks.rank), 0.9 * ranks.timeout)
            self._reset_watchdog = stack.enter_context(watchdog)
            stack.callback(self._call, "on_end")
            self._call("on_start")
            self._saved_at = time.monotonic()
            while not self._must_end():
                self._train_epoch()
            ranks.barrier()  # wait for rank 0's checkpoint, since a launcher ends all ranks when one exits

        if self.requests.any_signal and not self._done():
            _log.info(f"stopped at step {progress.step}, with a checkpoint. The same command continues.")
            raise SystemExit(128 + (self.requests.signal or signal.SIGTERM))
        if ranks.rank == 0:
            self.experiment.finish(config.saving)
            record_finish(config.exp_dir, progress.step)
        _log.info(
            f"finished after {progress.step} steps and {progress.seconds / 60:.1f} minutes; the checkpoint "
            f"is {self.experiment.last_path}"
        )

    def _train_epoch(self) -> None:
        """Train on the rest of the epoch, or until the run must end, and save."""
        progress = self.progress
        batches = self.task.train_batches(progress.epoch)
        # With another batch size or number of ranks, a resumed epoch goes on from the same fraction.
        progress.position = progress.position * len(batches) // max(1, progress.batches)
        progress.batches = len(batches)
        self.state.learning_rate = self._learning_rate()
        self._call("on_epoch_start")

        self.sync.wrapped.train()
        with closing(load(batches, progress.position, self.workers, self.ranks.device)) as stream:
            while progress.position < len(batches) and not self._must_end():
                if self._validation_is_due():
                    self._save(validate=True)
                    self.requests.all_reduce(self.ranks)
                    self.sync.wrapped.train()
                    continue
                self._reset_watchdog()
                self._request_save_if_overdue()
                self.state.learning_rate = self._learning_rate()
                take_step(stream, self.state, self.sync, self.requests, self.config)
                self._call("on_step")
                save_follows = self._must_end() or self._validation_is_due()
                if self._checkpoint_is_due() and not save_follows:
                    self._save()

        self._call("on_training_end")
        self._save(validate=progress.position == len(batches) and not self.requests.any_stop)
        self.requests.all_reduce(self.ranks)

    def _learning_rate(self) -> float:
        progress = self.progress
        return self.plan.lr_at(self.task.width, progress.step, self._epochs_done(), self.config.num_epochs)

    def _epochs_done(self) -> float:
        return self.progress.epoch - 1 + self.progress.position / self.progress.batches

    def _validation_is_due(self) -> bool:
        """Return whether a mid-epoch validation is due, which includes one that a signal interrupted."""
        progress = self.progress
        every = self.config.saving.valid_every_steps
        if every is None:
            every = _LONG_EPOCH if progress.batches > _LONG_EPOCH * self.config.accum_grad else 0
        is_due = every > 0 and progress.step % every == 0 and progress.valid_step < progress.step
        return is_due and 0 < progress.position < progress.batches

    def _done(self) -> bool:
        """Return whether the run has reached `num_epochs` or `max_steps`."""
        progress = self.progress
        if progress.epoch > self.config.num_epochs:
            return True
        awaits_validation = 0 < progress.position == progress.batches or self._validation_is_due()
        return progress.step >= (self.config.max_steps or math.inf) and not awaits_validation

    def _must_end(self) -> bool:
        return self._done() or self.requests.any_stop

    def _request_save_if_overdue(self) -> None:
        """This only makes a request: the ranks' clocks differ, and all ranks must save after the same step."""
        minutes = self.config.saving.save_every_minutes
        if minutes and time.monotonic() - self._saved_at > 60 * minutes:
            self.requests.save = True

    def _checkpoint_is_due(self) -> bool:
        every = self.config.saving.save_every_steps
        return self.requests.any_save or bool(every and self.progress.step % every == 0)

    def _save(self, validate: bool = False) -> None:
        """Write a checkpoint. With `validate`, validate first, unless a signal interrupts the validation."""
        self._reset_watchdog()
        self.requests.save = False
        sync_entry = rank_states.save_states(self.config.exp_dir, self.sync)
        with self.sync.model_to_save():
            info = self._validate() if validate else {}
            if self.ranks.rank == 0:
                contents = self._checkpoint(sync_entry)
                self.experiment.save(contents, self.progress, info, self.config.saving, self._done())
                rank_states.delete_older_states(self.config.exp_dir, sync_entry)
        self._saved_at = time.monotonic()
        _log.debug(f"saved step {self.progress.step}")

    def _saved_weights(self) -> dict[str, torch.Tensor]:
        weights = self.task.model.state_dict()
        for name in self.task.unsaved:
            del weights[name]
        return weights

    def _checkpoint(self, sync_entry: Mapping[str, Any]) -> dict[str, Any]:
        states = {name: callback.state_dict() for name, callback in self._named_callbacks().items()}
        return {
            "model": self._saved_weights(),
            "sync": sync_entry,
            **self.task.metadata,
            "callbacks": {name: state for name, state in states.items() if state},
            "plan": {"epochs": self.plan.epochs, "updates_per_epoch": self.plan.updates_per_epoch},
            "identity": self.identity,
            "settings": self.settings,
        }

    def _validate(self) -> dict[str, Any]:
        """Validate, and return `_info`, or {} if interrupted. At an epoch's end, advance to the next epoch."""
        progress = self.progress
        self.task.model.eval()
        self.state.valid = {}
        try:
            self._call("on_validation")
        except _Interrupted:
            return {}
        progress.valid_step = progress.step
        self._update_best()
        if progress.position < progress.batches:
            self._call("on_validation_end")
            return self._info() | {"epochs_done": self._epochs_done()}

        self._call("on_epoch_end")
        self._call("on_validation_end")
        if self.ranks.rank == 0:
            self.task.end_epoch(self.config.exp_dir, progress.epoch, self.state.valid)

        info = self._info()
        progress.epoch += 1
        progress.position = 0
        progress.sums = {}
        return info

    def _before_validation_batch(self) -> None:
        self._reset_watchdog()
        self.requests.all_reduce(self.ranks)
        if self.requests.any_signal:
            raise _Interrupted

    def _update_best(self) -> None:
        progress = self.progress
        valid = self.state.valid
        name = progress.best_by
        if name not in valid:
            raise AsrkitError(f'best_by must be one of {", ".join(valid)}, not "{name}".')
        value = -valid[name] if self.state.higher_is_better.get(name) else valid[name]
        if value < progress.best_loss:
            progress.best_epoch = progress.epoch
            progress.best_step = progress.step
            progress.best_loss = value

    def _info(self) -> dict[str, Any]:
        """Return the contents of `epoch-N-info` or `step-N-info`."""
        state = self.state
        info: dict[str, Any] = {"epoch": self.progress.epoch, "step": self.progress.step}
        for name, value in state.epoch.items():
            if name != "throughput":
                info[f"train_{name}"] = float(value)
        info["learning_rate"] = float(state.learning_rate)
        info["throughput"] = float(state.epoch["throughput"])
        for name, value in state.valid.items():
            info[f"valid_{name}"] = float(value)
        info["seconds"] = self.progress.seconds
        return info

    def _changed_settings(self, earlier: Mapping[str, Any]) -> list[str]:
        """Return the keys of the run's settings that differ from the `earlier` settings."""
        return [key for key in differences(earlier, self.settings) if key not in OF_ONE_START]

    def _must_rewind(self) -> bool:
        """Return whether to go back to `start_epoch` or `from_checkpoint`. The same command does so only once."""
        if not (self.config.start_epoch or isinstance(self.config.from_checkpoint, Path)):
            return False
        try:
            earlier = peek_checkpoint(self.experiment.last_path)["settings"]
        except (FileNotFoundError, DamagedCheckpoint):
            return True
        is_same_start = all(
            key in earlier and earlier[key] == self.settings.get(key)
            for key in ("start_epoch", "from_checkpoint")
        )
        return not is_same_start or bool(self._changed_settings(earlier))

    def _resume(self) -> None:
        """Set `progress`, `plan`, `optimizer` and `sync`, from the checkpoint to continue if there is one."""
        config = self.config
        ranks = self.ranks
        task = self.task
        rewinds = self._must_rewind()
        start = (
            (config.start_epoch, config.from_checkpoint) if rewinds else (None, bool(config.from_checkpoint))
        )
        path, checkpoint = self.experiment.starting_point(*start, self.identity)
        self._earlier_settings = checkpoint["settings"] if checkpoint else {}
        self.progress = Progress(**checkpoint["progress"]) if checkpoint else Progress()
        if ranks.minimum(self.progress.step) != -ranks.minimum(-self.progress.step):
            raise AsrkitError(
                f"the ranks find different checkpoints in {config.exp_dir}. Put it on a file system that all share."
            )
        self.plan, _ = plan_task(task, config, checkpoint and checkpoint["plan"])
        if checkpoint:
            if not same_shapes(checkpoint["model"], self._saved_weights()):
                raise AsrkitError(
                    f"{path} holds another architecture. Continue it with its hparams.yml as --conf, or give "
                    "another --exp-dir."
                )
            task.model.load_state_dict(checkpoint["model"], strict=False)

        strategy = STRATEGIES[config.syncing.sync]
        self.optimizer = Optimizer(
            config.optimization,
            task.model,
            task.hidden_matrices(),
            ranks,
            strategy.local,
            task.rate_factors(),
        )
        self.sync = strategy(task.model, self.optimizer, ranks, config.syncing.strategy)
        if path and checkpoint:
            rank_states.load_states(path.parent, checkpoint["sync"], self.sync)
            for name, callback in self._named_callbacks().items():
                if name in checkpoint["callbacks"]:
                    callback.load_state_dict(checkpoint["callbacks"][name])
        if self.progress.best_by != config.saving.best_by:
            self.progress.best_by = config.saving.best_by
            self.progress.best_loss = math.inf

        ranks.barrier()  # no rank is still reading when rank 0 starts to write
        if ranks.rank == 0 and rewinds and not self._done():
            self.experiment.rewind(self.progress, checkpoint)

    def _record_start(self) -> None:
        config = self.config
        progress = self.progress
        ranks = self.ranks
        plan = self.plan
        earlier = self._earlier_settings
        changes = [
            f"{key} was {earlier[key]}, and is now {self.settings[key]}"
            for key in self._changed_settings(earlier)
        ]
        if changes:
            _log.warning(f"from step {progress.step} on, the run has other settings: {'; '.join(changes)}")
        if ranks.rank == 0:
            if changes:
                write_yaml(config.exp_dir / f"hparams-until-step-{progress.step}.yml", earlier)
            self.experiment.write_settings(self.settings)
            record_start(config.exp_dir, progress.step, ranks.world_size)
        verb = "continuing" if progress.step else "starting"
        precision = str(self.optimizer.dtype or torch.float32).removeprefix("torch.")
        _log.info(
            f"{verb} at epoch {progress.epoch}, step {progress.step}, on {ranks.world_size} × {ranks.device.type} "
            f"with {torch.get_num_threads()} thread(s) each, in {precision}, with {config.syncing.sync}"
        )
        planned = "keeps the warm-ups and the peak rate of its start, for" if progress.step else "has"
        _log.info(
            f"the run {planned} about {plan.updates:,} updates, of which {plan.warmup_updates:,} warm up"
        )
        updates = config.num_epochs * plan.updates_per_epoch
        if plan.warmup_updates > updates:
            _log.warning(
                f"warm_step is {plan.warmup_updates}, but {config.num_epochs} epochs have only about "
                f"{updates} updates, so the learning rate never reaches its peak. Lower --warm-step."
            )

    def _call(self, event: str) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(self.state)

    def _named_callbacks(self) -> dict[str, Callback]:
        """Return the callbacks by their names in a checkpoint: the class, and a number within that class."""
        named = {}
        seen: Counter[str] = Counter()
        for callback in self.callbacks:
            kind = type(callback).__name__
            named[f"{kind} {seen[kind]}"] = callback
            seen[kind] += 1
        return named
