"""A small task with dropout, running statistics and augmentation, faults to order, and real ranks that start quickly.

It also runs as a train.py.
"""

import functools
import multiprocessing
import os
import signal
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import nn

from asrkit.core.flags import parse_settings
from asrkit.training import Callback, Loss, RunConfig, Sampler, SamplingConfig, Task, fit_main
from asrkit.training.launch import run_rank
from asrkit.training.placement import JOB_FOLDER, LaunchConfig, Placement
from asrkit.training.program import fit

DEFAULTS = {"optimizer": "muon", "schedule": "linear", "learning_rate": 0.01, "warm_step": 3, "amp": False}
DEFAULTS |= {
    "tensorboard": False,
    "num_epochs": 2,
    "batch_size": 4,
    "threshold": 0.1,
    "tau": 3,
    "powersgd_rank": 1,
}
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["asrkit.training", "torch._dynamo", "pytest", "matplotlib.figure"])


@dataclass(frozen=True)
class Config(RunConfig):
    OF_ONE_START = RunConfig.OF_ONE_START | {"fault", "fault_steps", "fault_rank"}

    examples: int = 157
    plain: bool = False
    """Without dropout and running statistics, which depend on how a batch is split."""
    fault: str | None = None
    fault_steps: tuple[int, ...] = (4,)
    fault_rank: int = 1
    sampling: SamplingConfig = field(default_factory=SamplingConfig)


class Batches:
    def __init__(self, points, draws, epoch):
        self.points, self.draws, self.epoch = points, draws, epoch

    def __len__(self):
        return len(self.draws)

    def __getitem__(self, position):
        draw = self.draws[position]
        noise = np.stack([np.random.default_rng([self.epoch, i]).normal(0, 0.1, 8) for i in draw.indices])
        return draw, self.points[draw.indices] + torch.from_numpy(noise).float()


def exhaust_memory(*_):
    torch.empty(2**60, dtype=torch.uint8)


class Toy(Task):
    work_unit = "points"
    width = 4

    def __init__(self, config, ranks):
        torch.manual_seed(0)
        self.config, self.ranks, self.sampler = config, ranks, Sampler(config.sampling, config.trainer, ranks)
        self.points = torch.randn(config.examples, 8)
        irregular = [] if config.plain else [nn.GroupNorm(1, 600), nn.Dropout(0.1), Statistics(600)]
        # The middle layer fills one of DDP's buckets.
        self.model = nn.Sequential(
            nn.Linear(8, 600), *irregular, nn.Linear(600, 450), nn.Tanh(), nn.Linear(450, 8)
        )

    def hidden_matrices(self):
        return [self.model[-1].weight]

    def train_batches(self, epoch):
        return Batches(self.points, self.sampler.training(np.ones(len(self.points)), epoch), epoch)

    def valid_batches(self):
        return Batches(self.points, self.sampler.validation(np.ones(5)), 0)

    def loss(self, model, batch, step):
        config, (draw, points) = self.config, batch
        due = (-1 if step is None else step) in config.fault_steps and self.ranks.rank == config.fault_rank
        fault = config.fault if due else None
        if fault == "forward":
            exhaust_memory()
        elif fault == "stall":
            time.sleep(1000)
        elif fault and fault.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, fault))
        elif fault == "backward":  # when the later layers' gradients are already on their way

            def spoil(_, __, output):
                output.register_hook(exhaust_memory)
                hook.remove()

            hook = self.model[0].register_forward_hook(spoil)
        total = (model(points) - points.flip(1)).square().sum() * draw.counts
        if fault == "gradient":
            total.register_hook(lambda gradient: gradient * torch.nan)
        count = len(points) * draw.counts
        return Loss(total + (torch.inf if fault == "loss" else 0), count, {}, {"points": count})

    def describe(self, batch):
        return f"points {batch[0].indices.tolist()}"


class Statistics(nn.Module):
    """Has a buffer that differs between the ranks, as batch norm's do, and that training depends on."""

    def __init__(self, size):
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.detach().mean(0), 0.1)
        return x - self.mean


class Pace(Callback):
    def on_step(self, run):
        time.sleep(0.01)


def train(ranks, exp, *flags, callbacks=()):
    fit(
        Toy,
        parse_settings(Config, [str(word) for word in ("--exp-dir", exp, *flags)], DEFAULTS),
        callbacks,
        ranks,
    )


def _rank(function, arguments, rank, size, folder, timeout):
    os.environ[JOB_FOLDER] = folder

    def run(ranks):
        torch.save(function(ranks, *arguments), Path(folder, f"result-{rank}"))

    try:
        run_rank(
            run, LaunchConfig(num_threads=1, timeout=timeout), Placement("asrkit", rank, size, rank, size)
        )
    except (Exception, SystemExit) as error:
        torch.save(f"{type(error).__name__}: {error}", Path(folder, f"result-{rank}"))


@contextmanager
def ranks_running(size, function, *arguments, timeout=120):
    """Yield the processes, and a function that waits for a rank and gives its result, or its error as text."""
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            CONTEXT.Process(target=_rank, args=(function, arguments, rank, size, folder, timeout))
            for rank in range(size)
        ]
        for process in processes:
            process.start()

        def result(rank):
            processes[rank].join(300)
            return torch.load(Path(folder, f"result-{rank}"))

        try:
            yield processes, result
        finally:
            for process in processes:
                process.kill()
                process.join()


def on_ranks(size, function, *arguments):
    with ranks_running(size, function, *arguments) as (_, result):
        return [result(rank) for rank in range(size)]


def trained(size, exp, *flags, callbacks=()):
    assert on_ranks(size, functools.partial(train, callbacks=callbacks), exp, *flags) == [None] * size
    return torch.load(exp / "last.pt")


def log(exp, rank=0):
    return (exp / "log" / f"log-train-{rank}").read_text()


def assert_same(one, other):
    assert one["progress"]["step"] == other["progress"]["step"]
    torch.testing.assert_close(one["model"], other["model"], rtol=0, atol=0)


if __name__ == "__main__":
    fit_main(Config, Toy, DEFAULTS, callbacks=[Pace()])
