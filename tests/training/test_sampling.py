import numpy as np

from asrkit.training import Ranks, Sampler, SamplingConfig
from asrkit.training.config import TrainerConfig

SIZES = np.random.default_rng(0).integers(1, 30, 103)


def sampler(rank, iterations=None):
    return Sampler(SamplingConfig(4, iterations), TrainerConfig(num_epochs=3, accum_grad=2), Ranks(rank, 5))


def test_an_epoch_and_a_validation_count_each_example_once_in_equally_many_batches():
    for batches in (
        [sampler(rank).training(SIZES, 1) for rank in range(5)],
        [sampler(rank).validation(SIZES) for rank in range(5)],
    ):
        assert {len(own) for own in batches} == {6}
        assert sorted(i for own in batches for draw in own if draw.counts for i in draw.indices) == list(
            range(103)
        )


def test_iterations_draw_with_replacement_from_the_ranks_own_shard():
    batches = [draw.indices for epoch in (1, 2, 3) for draw in sampler(2, 50).training(SIZES, epoch)]
    assert len(batches) == 50 * 2 and set(np.concatenate(batches)) == set(range(2, 103, 5))
    assert any(len(set(batch)) < 4 for batch in batches)
