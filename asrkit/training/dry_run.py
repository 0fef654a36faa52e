"""Printing a run's plan without training, also for ranks that this machine does not have."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from asrkit.core.errors import AsrkitError
from asrkit.core.machine import available_cores, available_memory
from asrkit.core.settings import bounded
from asrkit.training.config import TrainerConfig
from asrkit.training.experiment import Experiment
from asrkit.training.optim.config import learning_rate
from asrkit.training.placement import LaunchConfig, find_placement
from asrkit.training.plan import make_plan, plan_task
from asrkit.training.ranks import Ranks
from asrkit.training.task import Task, as_task

_ASSUMED_GPU_GB = 80.0


@dataclass(frozen=True)
class DryRunConfig:
    ONLY_WITH: ClassVar[dict[str, tuple[str, ...]]] = {"--dry-run": ("gpu_memory",)}

    dry_run: bool = False
    """Print the plan and stop. No rank is started, so --world-size may be any number."""
    gpu_memory: float | None = bounded(None, 0)
    """Plan for GPUs with this many gigabytes, or with 0 for CPUs. If unset, plan for this machine's
    device, or for GPUs of 80 GB if the machine has no GPU and fewer cores than ranks."""


@dataclass(frozen=True)
class DryRunRanks(Ranks):
    """Rank 0 of a simulated job, on this machine's CPU. The other ranks are assumed to give the same results."""

    gpu_bytes: int = 0
    """The memory of each rank's GPU, or 0 for ranks on the CPU."""

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor.mul_(self.world_size)

    def all_gather(self, tensor: Tensor) -> Tensor:
        return tensor.expand(self.world_size, *tensor.shape).clone()

    @property
    def on_gpu(self) -> bool:
        return self.gpu_bytes > 0

    def device_memory(self) -> int:
        return self.gpu_bytes or available_memory() // self.local_size


def _dry_run_ranks(launch: LaunchConfig, gpu_memory: float | None) -> DryRunRanks:
    nodes = launch.nodes or 1
    if launch.world_size or launch.nodes:
        world_size = launch.world_size or nodes * (launch.num_proc or max(1, torch.cuda.device_count()))
        local_size = max(1, world_size // nodes)
    else:
        place = find_placement(launch)
        world_size = place.world_size
        local_size = place.local_size
    if gpu_memory is not None:
        gpu_bytes = gpu_memory * 1e9
    elif torch.cuda.is_available():
        gpu_bytes = torch.cuda.get_device_properties(0).total_memory
    elif local_size > available_cores():
        gpu_bytes = _ASSUMED_GPU_GB * 1e9
    else:
        gpu_bytes = 0
    return DryRunRanks(0, world_size, local_size, gpu_bytes=int(gpu_bytes))


def _describe_plan(task: Task, config: TrainerConfig, ranks: DryRunRanks) -> dict[str, Any]:
    """A run that is continued has today's length, but the warm-ups and the peak rate of its first start."""
    identity = {**task.identity, "optimizer": config.optimization.optimizer}
    path = checkpoint = None
    with suppress(AsrkitError):  # the folder may hold another run
        experiment = Experiment(config.exp_dir)
        path, checkpoint = experiment.starting_point(config.start_epoch, config.from_checkpoint, identity)
    plan, choices = plan_task(task, config, checkpoint and checkpoint["plan"])
    length = make_plan(config, len(task.train_batches(1)), plan.parameters) if checkpoint else plan
    optimization = plan.optimization
    peak_step = max(0, plan.warmup_updates - 1)
    peak_fraction = optimization.pct_start if optimization.schedule == "one_cycle" else 0.0
    peak_lr = learning_rate(optimization, task.width, peak_step, peak_fraction)
    final_lr = learning_rate(optimization, task.width, length.updates, 1.0)
    return {
        **({"continues": path} if path else {}),
        "ranks": ranks.world_size,
        "device": f"GPUs of {ranks.gpu_bytes / 1e9:.0f} GB" if ranks.gpu_bytes else "CPU",
        "parameters": plan.parameters,
        "epochs": length.epochs,
        "updates_per_epoch": length.updates_per_epoch,
        "updates": length.updates,
        "warmup_updates": plan.warmup_updates,
        "optimizer": optimization.optimizer,
        "schedule": optimization.schedule,
        "peak_rate": f"{peak_lr:.3g}",
        "final_rate": f"{final_lr:.3g}",
        "weight_decay": optimization.weight_decay,
        **choices,
        **({"max_steps": config.max_steps} if config.max_steps else {}),
    }


def print_plan(
    build: Callable[[Ranks], Task], config: TrainerConfig, launch: LaunchConfig, gpu_memory: float | None
) -> None:
    """Print the plan as `key: value` lines. Under a launcher, only rank 0 prints."""
    if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) != "0":
        return
    ranks = _dry_run_ranks(launch, gpu_memory)
    for key, value in _describe_plan(as_task(build(ranks)), config, ranks).items():
        print(f"{key}: {value}")
