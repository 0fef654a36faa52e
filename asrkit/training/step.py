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
from asrkit.training.callbacks import FROM_ANY_RANK, Run
from asrkit.training.config import TrainerConfig
from asrkit.training.faults import Requests, is_out_of_memory
from asrkit.training.loading import BatchStream
from asrkit.training.sums import WAITING, add_loss
from asrkit.training.sync import Strategy

_NO_MEMORY = "ran out of memory"
_NOT_FINITE = "had a loss or a gradient that is not finite"
_REMEDIES = {
    _NO_MEMORY: "Make the batches smaller",
    _NOT_FINITE: "Lower the learning rate, or try --amp false",
}
_NORM = "own: gradient norm"
_MESSAGE_SIZE = 48
"""The numbers in a step's all-reduce of sums and flags. A task with more metrics than fit costs a second all-reduce."""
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
        start = time.perf_counter()
        stream.prefetch()  # while the device works on the backward pass
        sums[WAITING] += time.perf_counter() - start
    faults, run.sums, norm = _all_reduce_sums(sums, total, sync, requests)
    if faults:
        run.gradient_norm = math.nan
        sync.skip()
    else:
        divisor = (run.sums["count"] or 1) / ranks.world_size  # every strategy averages over the ranks
        run.gradient_norm = norm / divisor
        sync.optimizer.set_lr(run.learning_rate)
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


def _all_reduce_sums(
    sums: dict[str, Any], total: Any, sync: Strategy, requests: Requests
) -> tuple[list[str], dict[str, float], float]:
    """Return the faults of any rank, the sums over all ranks, and this rank's gradient norm.

    This is the step's only synchronisation with the device. The message has a fixed size, because a rank that
    ran out of memory has no sums.
    """
    norm = sync.optimizer.unscale()
    zero_or_nan = 0 * (norm + total)
    flags = {_NO_MEMORY: not sums, _NOT_FINITE: zero_or_nan, **requests.flags()}
    items = list(sums.items())
    room = _MESSAGE_SIZE - len(flags)
    reduced = sync.ranks.sum(flags | dict(items[:room]), _MESSAGE_SIZE, {_NORM: norm})
    requests.set_from_sums(reduced)
    faults = [fault for fault in _REMEDIES if reduced[fault] != 0]
    if faults:
        return faults, {"steps skipped": 1}, math.nan
    if len(items) > room:
        reduced |= sync.ranks.sum(dict(items[room:]))
    return [], {name: reduced[name] for name in sums}, reduced[_NORM]


def _accumulate(stream: Iterator[Any], batches: int, run: Run, sync: Strategy) -> tuple[dict[str, Any], Any]:
    """Return this rank's sums, which are empty if memory ran out, and its loss."""
    sums: dict[str, Any] = {WAITING: 0.0}
    total: Any = 0.0
    run.shown = {}

    def forward_and_backward(batch: Any, index: int) -> Tensor:  # its tensors are freed if it fails
        with sync.accumulating(last=index == batches - 1):
            with sync.optimizer.autocast():
                loss = run.task.loss(sync.wrapped, batch, run.progress.step)
            sync.optimizer.backward(loss.total)
        add_loss(sums, loss)
        if run.progress.position + index == 0:
            run.shown = loss.shown
        return loss.total.detach()

    for index in range(batches):
        start = time.perf_counter()
        batch = next(stream)
        if not sums:
            continue
        sums[WAITING] += time.perf_counter() - start
        try:
            loss = forward_and_backward(batch, index)
            total = total + loss if index else loss
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            _log.warning(
                f"rank {run.ranks.rank} {_NO_MEMORY} on {run.task.describe(batch)}", extra=FROM_ANY_RANK
            )
            sums.clear()
    if not sums:
        sync.finish_failed_pass()
    return sums, total


def _seed(device: torch.device, *numbers: int) -> None:
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
