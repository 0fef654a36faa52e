"""One update, which all ranks make or all skip."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asrkit.core.errors import AsrkitError
from asrkit.training.callbacks.events import Run
from asrkit.training.callbacks.logs import FROM_ANY_RANK
from asrkit.training.config import TrainerConfig
from asrkit.training.launch.faults import is_out_of_memory
from asrkit.training.launch.interruptions import Requests
from asrkit.training.loading import BatchStream
from asrkit.training.sums import WAITING, add_loss
from asrkit.training.sync.strategy import Strategy

_NO_MEMORY = "ran out of memory"
_NOT_FINITE = "had a loss or a gradient that is not finite"
_REMEDIES = {
    _NO_MEMORY: "Make the batches smaller",
    _NOT_FINITE: "Lower the learning rate, or try --amp false",
}
_NORM = "own: gradient norm"
_MESSAGE_SIZE = 48
"""Numbers in a step's one exchange. A task with more figures than fit costs a second one."""
_log = logging.getLogger(__name__)


def take_step(
    stream: BatchStream, run: Run, sync: Strategy, requests: Requests, config: TrainerConfig
) -> None:
    """Train on the next `accum_grad` batches of `stream`, and bring `run` up to date."""
    progress = run.progress
    ranks = run.ranks
    # Seeding each step makes dropout a function of the position too: there is no generator to restore.
    _seed(ranks.device, config.seed, ranks.rank, progress.step)
    batches = min(config.accum_grad, progress.batches - progress.position)
    sums, total = _accumulate(stream, batches, run, sync)
    if sums:
        asked = time.perf_counter()
        stream.prefetch()  # while the device works on the backward pass
        sums[WAITING] += time.perf_counter() - asked
    faults, run.sums, norm = _exchange(sums, total, sync, requests)
    if faults:
        run.gradient_norm = math.nan
        sync.skip()
    else:
        divisor = (run.sums["count"] or 1) / ranks.world_size  # every strategy averages over the ranks
        run.gradient_norm = norm / divisor
        sync.optimizer.set_rate(run.learning_rate)
        sync.step(progress.step, divisor, run.gradient_norm * divisor)
    progress.step += 1
    progress.position += batches
    progress.bad_steps = progress.bad_steps + 1 if faults else 0
    if faults:
        _log.warning(f"step {progress.step} was skipped on all ranks: one {faults[0]}")
    if progress.bad_steps >= config.max_bad_steps:
        raise AsrkitError(
            f"{progress.bad_steps} steps in a row were skipped; the last {faults[0]}. {_REMEDIES[faults[0]]}."
        )


def _exchange(
    sums: dict[str, Any], total: Any, sync: Strategy, requests: Requests
) -> tuple[list[str], dict[str, float], float]:
    """Return what went wrong on any rank, the sums over all, and this rank's gradient norm.

    This is a step's one wait for the device. The message has a fixed size, because a rank that ran out of
    memory has no sums.
    """
    norm = sync.optimizer.unscale()
    zero_or_nan = 0 * (norm + total)
    flags = {_NO_MEMORY: not sums, _NOT_FINITE: zero_or_nan, **requests.asked()}
    items = list(sums.items())
    room = _MESSAGE_SIZE - len(flags)
    found = sync.ranks.sum(flags | dict(items[:room]), _MESSAGE_SIZE, {_NORM: norm})
    requests.learn(found)
    faults = [fault for fault in _REMEDIES if found[fault] != 0]
    if faults:
        return faults, {"steps skipped": 1}, math.nan
    if len(items) > room:
        found |= sync.ranks.sum(dict(items[room:]))
    return [], {name: found[name] for name in sums}, found[_NORM]


def _accumulate(stream: Iterator[Any], batches: int, run: Run, sync: Strategy) -> tuple[dict[str, Any], Any]:
    """Return this rank's sums, which are empty if memory ran out, and its loss."""
    sums: dict[str, Any] = {WAITING: 0.0}
    total: Any = 0.0
    run.shown = {}

    def both_passes(batch: Any, index: int) -> Tensor:  # a function, so that a failure frees its tensors
        with sync.accumulating(last=index == batches - 1):
            with sync.optimizer.autocast():
                loss = run.task.loss(sync.wrapped, batch, run.progress.step)
            sync.optimizer.backward(loss.total)
        add_loss(sums, loss)
        if run.progress.position + index == 0:
            run.shown = loss.shown
        return loss.total.detach()

    for index in range(batches):
        asked = time.perf_counter()
        batch = next(stream)
        if not sums:
            continue
        sums[WAITING] += time.perf_counter() - asked
        try:
            loss = both_passes(batch, index)
            total = total + loss if index else loss
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            _log.warning(
                f"rank {run.ranks.rank} {_NO_MEMORY} on {run.task.describe(batch)}", extra=FROM_ANY_RANK
            )
            sums.clear()
    if not sums:
        sync.abandon()
    return sums, total


def _seed(device: torch.device, *numbers: int) -> None:
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
