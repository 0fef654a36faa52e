"""Batches for a task whose examples have numbers: by epochs, or by iterations with replacement."""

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
    """Make this many updates, each rank drawing with replacement from its own shard. They are shared out among
    num_epochs rounds, which each end with validation and a checkpoint."""


class Draw(NamedTuple):
    indices: np.ndarray
    counts: bool
    """False for a stand-in that only keeps a rank in step with the others. Its loss must count for nothing."""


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
        """Return this rank's batches of the examples with these sizes. Batch-mates are of similar size."""
        config, trainer, rank, world = self.config, self.trainer, self.ranks.rank, self.ranks.world_size
        if config.iterations is None:
            rng = np.random.default_rng([trainer.seed, epoch])
            return self._dealt(_grouped(rng.permutation(len(sizes)), sizes, config.batch_size * world, rng))
        if len(sizes) < world:
            raise AsrkitError(
                f"{len(sizes)} example(s) cannot give {world} ranks a shard each. Use fewer ranks."
            )
        done, due = (config.iterations * rounds // trainer.num_epochs for rounds in (epoch - 1, epoch))
        rng = np.random.default_rng([trainer.seed, epoch, rank])
        drawn = rng.choice(
            np.arange(rank, len(sizes), world), (due - done) * trainer.accum_grad * config.batch_size
        )
        return [Draw(group, True) for group in _grouped(drawn, sizes, config.batch_size, rng)]

    def validation(self, sizes: np.ndarray) -> list[Draw]:
        """Return this rank's batches. Between them, the ranks count each example once."""
        return self._dealt(
            _split(np.argsort(sizes, kind="stable"), self.config.batch_size * self.ranks.world_size)
        )

    def _dealt(self, groups: list[np.ndarray]) -> list[Draw]:
        shares = [group[self.ranks.rank :: self.ranks.world_size] for group in groups]
        return [
            Draw(share, True) if len(share) else Draw(group[:1], False)
            for share, group in zip(shares, groups)
        ]


def _split(indices: np.ndarray, size: int) -> list[np.ndarray]:
    return [indices[first : first + size] for first in range(0, len(indices), size)]


def _grouped(indices: np.ndarray, sizes: np.ndarray, size: int, rng: np.random.Generator) -> list[np.ndarray]:
    pools = (pool[np.argsort(sizes[pool], kind="stable")] for pool in _split(indices, _POOL * size))
    groups = [group for pool in pools for group in _split(pool, size)]
    return [groups[i] for i in rng.permutation(len(groups))]
