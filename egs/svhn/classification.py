"""Classifying digits, as a task for the trainer."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from mat_files import Digits, read_digits
from torch import Tensor, nn

from asrkit.training import Draw, Loss, Metric, Ranks, RunConfig, Sampler, SamplingConfig, Task

_MAX_HELD_OUT = 6000


@dataclass(frozen=True)
class Config(RunConfig):
    """Train a classifier of digits. Run it with torchrun or with python; the same command continues the run."""

    data_dir: Path = Path("data")
    """The folder of train_32x32.mat and test_32x32.mat."""
    use_extra: bool = False
    """Also train on extra_32x32.mat."""
    model_type: Literal["conv", "deep"] = "conv"
    """A convolutional network, or a perceptron of seven layers."""
    sampling: SamplingConfig = field(default_factory=SamplingConfig)


def network(model_type: str) -> nn.Module:
    layers: list[nn.Module] = [
        nn.GroupNorm(1, 3, affine=False)
    ]  # normalises each image's brightness and contrast
    if model_type == "conv":
        for before, after in ((3, 32), (32, 64), (64, 128)):
            layers += [
                nn.Conv2d(before, after, 3, padding=1),
                nn.MaxPool2d(2),
                nn.GroupNorm(8, after),
                nn.ReLU(),
            ]
        return nn.Sequential(
            *layers, nn.Flatten(), nn.Dropout(0.3), nn.Linear(2048, 256), nn.ReLU(), nn.Linear(256, 10)
        )
    layers.append(nn.Flatten())
    for before, after in zip((3072, 512, 512, 256, 256, 128), (512, 512, 256, 256, 128, 128)):
        layers += [nn.Linear(before, after), nn.LayerNorm(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(128, 10))


def scores(model: nn.Module, pictures: np.ndarray, device: torch.device) -> Tensor:
    return model(torch.from_numpy(pictures).to(device).float()).float()


class Classification(Task):
    work_unit = "pictures"

    def __init__(self, config: Config, ranks: Ranks) -> None:
        parts = [read_digits(config.data_dir, "train")]
        if config.use_extra:
            parts.append(read_digits(config.data_dir, "extra"))
        self.digits = Digits(*map(np.concatenate, zip(*parts)))
        order = np.random.default_rng(0).permutation(len(parts[0].labels))
        self.valid = order[: min(_MAX_HELD_OUT, math.ceil(len(order) / 10))]
        self.train = np.setdiff1d(np.arange(len(self.digits.labels)), self.valid)
        torch.manual_seed(config.trainer.seed)
        self.model = network(config.model_type).to(ranks.device)
        self.device = ranks.device
        self.sampler = Sampler(config.sampling, config.trainer, ranks)
        self.metadata = {"model_type": config.model_type}
        self.identity = self.metadata | {
            "data": f"{len(self.train)} pictures ({zlib.crc32(self.digits.labels):08x})"
        }

    def hidden_matrices(self) -> list[nn.Parameter]:
        return [weight for weight in self.model.parameters() if weight.dim() == 2][:-1]

    def train_batches(self, epoch: int) -> list[Draw]:
        return [
            Draw(self.train[i], counts)
            for i, counts in self.sampler.training(np.ones_like(self.train), epoch)
        ]

    def valid_batches(self) -> list[Draw]:
        return [
            Draw(self.valid[i], counts) for i, counts in self.sampler.validation(np.ones_like(self.valid))
        ]

    def loss(self, model: nn.Module, batch: Draw, step: int | None) -> Loss:
        logits = scores(model, self.digits.pictures[batch.indices], self.device)
        labels = torch.from_numpy(self.digits.labels[batch.indices]).to(self.device)
        count = len(logits) * batch.counts
        total = nn.functional.cross_entropy(logits, labels, reduction="sum") * batch.counts
        correct = (logits.argmax(1) == labels).sum() * batch.counts
        return Loss(
            total,
            count,
            {"accuracy": Metric(100 * correct, count, higher_is_better=True)},
            {self.work_unit: count},
        )

    def describe(self, batch: Draw) -> str:
        return f"pictures {', '.join(map(str, batch.indices))}"
