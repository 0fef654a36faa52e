import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asrkit.data.batches.augmentation import AugmentConfig, augment
from asrkit.data.batches.batching import BatchConfig, Batches, plan_batches
from asrkit.data.batches.loader import FeatureLoader
from asrkit.data.features import FeatureConfig, compute_features
from asrkit.data.utterances import Utterance

STRETCHING = AugmentConfig(time_stretch=0.2, frequency_stretch=0.1)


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


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_a_tone_has_the_same_features_at_any_rate(rate):
    def tone(rate):
        return compute_features(
            np.sin(2000 * np.pi * np.arange(rate) / rate).astype(np.float32), rate, FeatureConfig()
        )

    assert tone(rate).shape == (100, 80)
    np.testing.assert_allclose(tone(rate)[50, 25:30], tone(16000)[50, 25:30], atol=0.05)


@pytest.mark.parametrize("samples", [1, 100, 640])
@pytest.mark.parametrize(("kind", "size"), [("fbank", 128), ("mel", 128), ("mfcc", 20)])
def test_very_short_silence_gives_finite_features(samples, kind, size):
    features = compute_features(np.zeros(samples, np.float32), 16000, FeatureConfig(kind, num_mel_bins=128))
    assert features.shape == (max(1, round(samples / 160)), size) and np.isfinite(features).all()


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
