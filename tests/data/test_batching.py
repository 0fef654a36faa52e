import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from asrkit.data.augmentation.spec_augment import AugmentConfig, draw_augmentation
from asrkit.data.batching import BatchConfig, Batches, FeatureLoader, collate, plan_batches
from asrkit.data.features import FeatureConfig
from asrkit.data.utterances import Utterance

STRETCHING = AugmentConfig(time_stretch=0.2, frequency_stretch=0.1)


def augment(features, config, tempo, rng):
    frames = max(1, round(len(features) / tempo))
    drawn = draw_augmentation(config, [len(features)], [frames], (frames, features.shape[1]), [rng])
    return drawn.apply(torch.from_numpy(features)[None])[0].numpy()


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=80), st.integers(1, 8), st.sampled_from([None, 3]))
def test_every_utterance_is_in_one_batch_that_keeps_the_limits(frames, world_size, batch_size):
    frames = np.array(frames)
    groups = plan_batches(frames, BatchConfig(20, batch_size), world_size, np.random.default_rng(0))
    assert sorted(np.concatenate(groups)) == list(range(len(frames)))
    for share in (group[rank::world_size] for group in groups for rank in range(world_size)):
        assert len(share) <= 1 or (
            len(share) * frames[share].max() <= 2000 and len(share) <= (batch_size or 80)
        )


def test_batches_have_little_padding_and_change_with_the_epoch():
    frames = np.random.default_rng(0).integers(100, 1600, 3000)
    first, again, second = (
        plan_batches(frames, BatchConfig(100), 2, np.random.default_rng(seed)) for seed in (1, 1, 2)
    )
    assert sum(len(group) * frames[group].max() for group in first) < 1.03 * frames.sum()
    assert all(map(np.array_equal, first, again))
    assert len({frozenset(group) for group in first} & {frozenset(group) for group in second}) < 5


def test_augmentation_depends_on_the_position_alone_and_a_rank_without_data_gets_a_stand_in(tmp_path):
    np.save(tmp_path / "a.npy", np.random.default_rng(0).normal(size=(200, 20)).astype(np.float32))
    utterances = [Utterance(str(i), "", "", 200, "numpy_files", str(tmp_path), "a.npy") for i in range(3)]
    groups = [np.array([0, 1]), np.array([2])]
    loader = FeatureLoader(FeatureConfig(num_mel_bins=20))
    alone, second = (
        Batches(utterances, loader, groups, 0, 1, STRETCHING, (7,)),
        Batches(utterances, loader, groups, 1, 2, STRETCHING, (7,)),
    )
    assert [batch.counts for batch in second] == [True, False]
    assert torch.equal(alone[0].features[1], second[0].features[0])
    assert not torch.equal(alone[0].features[0], alone[0].features[1])


def test_stretching_interpolates_and_masks_hold_the_mean():
    ramp = np.add.outer(np.arange(101), np.zeros(20)).astype(np.float32)
    unmasked = AugmentConfig(frequency_masks=0, time_masks_per_second=0)
    np.testing.assert_allclose(
        augment(ramp, unmasked, 1.25, np.random.default_rng(0))[:, 3], np.linspace(0, 100, 81), atol=1e-4
    )
    masked = augment(
        ramp, AugmentConfig(frequency_mask_bins=5, time_masks_per_second=3), 1, np.random.default_rng(0)
    )
    assert (
        set(masked[masked != ramp]) == {50}
        and (masked == 50).all(0).any()
        and (masked == 50).all(1).sum() > 1
    )
    assert augment(ramp[:1], STRETCHING, 1.2, np.random.default_rng(0)).shape == (1, 20)


def test_a_batch_is_stretched_as_scipy_interpolates_each_row_and_is_padded_with_zeros():
    from scipy.ndimage import map_coordinates

    rows = [np.random.default_rng(frames).normal(size=(frames, 20)).astype(np.float32) for frames in (50, 31)]
    config = AugmentConfig(frequency_stretch=0.3, frequency_masks=0, time_masks_per_second=0)
    drawn = draw_augmentation(
        config, [50, 31], [44, 36], (48, 20), [np.random.default_rng(seed) for seed in (0, 2)]
    )
    for row, stretched, frames, seed in zip(rows, drawn.apply(collate(rows)[0]), (44, 36), (0, 2)):
        factor = 1 + np.random.default_rng(seed).uniform(-0.3, 0.3)
        grid = np.meshgrid(np.linspace(0, len(row) - 1, frames), np.arange(20) * factor, indexing="ij")
        np.testing.assert_allclose(
            stretched[:frames], map_coordinates(row, grid, order=1, mode="nearest"), atol=1e-4
        )
        assert not stretched[frames:].any()


def test_masks_have_every_width_up_to_the_limit_and_reach_both_edges():
    ramp = np.add.outer(np.arange(100), np.zeros(8)).astype(np.float32)
    config = AugmentConfig(frequency_masks=1, frequency_mask_bins=3, time_masks_per_second=0)
    masked = np.stack([augment(ramp, config, 1, np.random.default_rng(seed))[0] > 0 for seed in range(100)])
    assert set(masked.sum(1)) == {0, 1, 2, 3} and masked.any(0).all()


def test_time_warping_keeps_the_ends_and_the_order_and_moves_no_further_than_asked():
    ramp = np.add.outer(np.arange(400), np.zeros(3)).astype(np.float32)
    config = AugmentConfig(time_warp_frames=40, frequency_masks=0, time_masks_per_second=0)
    warped = np.stack([augment(ramp, config, 1, np.random.default_rng(seed))[:, 0] for seed in range(20)])
    assert (np.diff(warped) > 0).all() and (warped[:, [0, -1]] == [0, 399]).all()
    assert 20 < np.abs(warped - ramp[:, 0]).max() <= 40


def test_spectral_drift_is_smooth_and_of_the_size_asked_for():
    config = AugmentConfig(spectral_drift=2, frequency_masks=0, time_masks_per_second=0)
    drift = augment(np.zeros((9000, 80), np.float32), config, 1, np.random.default_rng(0))
    assert (
        1 < drift.std() < 2
        and np.abs(np.diff(drift, axis=0)).max() < 0.05
        and np.abs(np.diff(drift)).max() < 1.5
    )
