"""Batches of indices for a task with a list of examples: shuffled each epoch, or drawn with replacement."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.training.config import TrainerConfig
from asrkit.training.ranks import Ranks

_POOL = 50
"""Examples are sorted by size within this many batches."""


@dataclass(frozen=True)
class SamplingConfig:
    batch_size: int = bounded(32, 1)
    """Examples in one rank's batch."""
    iterations: int | None = bounded(None, 1)
    """Make this many updates, with each rank sampling with replacement from its own shard. The updates are divided
    into num_epochs rounds, each of which ends with validation and a checkpoint."""


class Draw(NamedTuple):
    indices: np.ndarray
    counts: bool
    """False for a dummy batch that only keeps this rank in step with the others. Multiply the loss by it."""


@dataclass(frozen=True)
class Sampler:
    config: SamplingConfig
    trainer: TrainerConfig
    ranks: Ranks

    def __post_init__(self) -> None:
        if (self.config.iterations or np.inf) < self.trainer.num_epochs:
            raise AsrkitError(
                f"{self.config.iterations} iterations cannot fill {self.trainer.num_epochs} rounds. Lower --num-epochs."
            )

    def training(self, sizes: np.ndarray, epoch: int) -> list[Draw]:
        """Return this rank's batches. `sizes` is [examples], and a batch holds examples of similar size."""
        batch_size = self.config.batch_size
        iterations = self.config.iterations
        rank = self.ranks.rank
        world_size = self.ranks.world_size
        if iterations is None:
            rng = np.random.default_rng([self.trainer.seed, epoch])
            groups = _group_by_size(rng.permutation(len(sizes)), sizes, batch_size * world_size, rng)
            return self._own_shares(groups)
        if len(sizes) < world_size:
            raise AsrkitError(
                f"{len(sizes)} example(s) cannot give {world_size} ranks a shard each. Use fewer ranks."
            )
        updates_before = iterations * (epoch - 1) // self.trainer.num_epochs
        updates_after = iterations * epoch // self.trainer.num_epochs
        examples = (updates_after - updates_before) * self.trainer.accum_grad * batch_size
        rng = np.random.default_rng([self.trainer.seed, epoch, rank])
        shard = np.arange(rank, len(sizes), world_size)
        drawn = rng.choice(shard, examples)
        return [Draw(group, True) for group in _group_by_size(drawn, sizes, batch_size, rng)]

    def validation(self, sizes: np.ndarray) -> list[Draw]:
        """Return this rank's batches. Together, the ranks count each example once."""
        by_size = np.argsort(sizes, kind="stable")
        return self._own_shares(_split(by_size, self.config.batch_size * self.ranks.world_size))

    def _own_shares(self, groups: list[np.ndarray]) -> list[Draw]:
        """Return this rank's share of each group, or a dummy batch if the group has too few examples."""
        draws = []
        for group in groups:
            share = group[self.ranks.rank :: self.ranks.world_size]
            draws.append(Draw(share, True) if len(share) else Draw(group[:1], False))
        return draws


def _split(indices: np.ndarray, size: int) -> list[np.ndarray]:
    return [indices[first : first + size] for first in range(0, len(indices), size)]


def _group_by_size(
    indices: np.ndarray, sizes: np.ndarray, size: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return groups of `size` examples with similar `sizes`, in random order."""
    groups = []
    for pool in _split(indices, _POOL * size):
        by_size = pool[np.argsort(sizes[pool], kind="stable")]
        groups += _split(by_size, size)
    return [groups[i] for i in rng.permutation(len(groups))]
