"""A batch is the same whether the worker or the device computes its features. Without --gpu, the device is the CPU."""

import dataclasses
import json

import numpy as np
import pytest
import soundfile
import torch

from asrkit.data.augmentation.conditions import ConditionConfig, NoiseConfig, make_augmenter
from asrkit.data.augmentation.spec_augment import AugmentConfig
from asrkit.data.batching import Batches, FeatureLoader
from asrkit.data.features import FeatureConfig, compute_features
from asrkit.data.utterances import Utterance
from asrkit.training.loading import load

EVERYTHING = AugmentConfig(
    time_stretch=0.2, frequency_stretch=0.1, spectral_drift=1, time_warp_frames=10, time_masks_per_second=2
)
SAMPLES = [1, 79, 400, 479, 3999, 16080, 16079, 56000]
"""Under a frame, under a window, on both sides of a rounding, and past a knot of the drift."""


@pytest.fixture
def device(request):
    return torch.device("cuda" if request.config.getoption("--gpu") else "cpu")


def make_utterances(folder, config, rate=16000):
    from lhotse import Recording

    rng = np.random.default_rng(0)
    utterances = []
    for number, count in enumerate(SAMPLES):
        path = folder / f"{number}.wav"
        samples = (rng.normal(0, 0.1, count) * (1.1 + np.sin(np.arange(count) / 900))).astype(np.float32)
        soundfile.write(path, samples, rate, "FLOAT")
        features = compute_features(samples, rate, config)
        np.save(folder / f"{number}.npy", features)
        audio = json.dumps(Recording.from_file(path).to_cut().to_dict())
        stored = ("numpy_files", str(folder), f"{number}.npy")
        utterances.append(Utterance(str(number), "", "", len(features), *stored, audio))
    return utterances


def make_noise(folder, config):
    rng = np.random.default_rng(1)
    soundfile.write(folder / "short.wav", rng.normal(0, 0.3, (700, 2)), 22050)
    soundfile.write(folder / "long.wav", rng.normal(0, 0.01, 80000), 16000)
    soundfile.write(folder / "silent.wav", np.zeros(100), 16000)
    paths = [str(folder / name) for name in ("short.wav", "long.wav", "silent.wav")]
    return make_augmenter(ConditionConfig(), config, paths, [])


def both_ways(utterances, loader, augmentation, seed=0):
    groups = [np.arange(len(utterances))]
    return [
        Batches(
            utterances, dataclasses.replace(loader, on_device=on_device), groups, 0, 1, augmentation, (seed,)
        )
        for on_device in (False, True)
    ]


def assert_same(on_host, for_device, device):
    assert on_host.pending is None
    assert torch.equal(for_device.lengths, on_host.lengths)
    with torch.autocast(device.type, torch.bfloat16):
        features = for_device.features_on(device)
    torch.testing.assert_close(features.cpu(), on_host.features, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("config", "rate"),
    [
        (FeatureConfig(), 16000),
        (FeatureConfig("mfcc"), 16000),
        (FeatureConfig("mel"), 16000),
        (FeatureConfig(sampling_rate=8000, num_mel_bins=40), 8000),
        (FeatureConfig(sampling_rate=22050), 22050),
        (FeatureConfig(), 8000),
    ],
)
@pytest.mark.parametrize("augmentation", [None, EVERYTHING], ids=["plain", "augmented"])
def test_features_from_audio_are_the_hosts(tmp_path, device, config, rate, augmentation):
    loader = FeatureLoader(config, True, augmenter=make_noise(tmp_path, NoiseConfig(musan_prob=0.8)))
    on_host, for_device = both_ways(make_utterances(tmp_path, config, rate), loader, augmentation)
    assert len(for_device[0].features) == 0
    assert_same(on_host[0], for_device[0], device)


@pytest.mark.parametrize("seed", range(3))
def test_a_batch_may_mix_stored_and_noisy_utterances_and_come_from_a_worker(tmp_path, device, seed):
    loader = FeatureLoader(
        FeatureConfig(), False, augmenter=make_noise(tmp_path, NoiseConfig(snr_range=(0, 10)))
    )
    on_host, for_device = both_ways(make_utterances(tmp_path, loader.features), loader, EVERYTHING, seed)
    (batch,) = load(for_device, 0, 1, device)
    assert 0 < len(batch.features) < len(SAMPLES)
    assert_same(on_host[0], batch, device)


def test_features_that_the_device_cannot_compute_stay_on_the_host(tmp_path):
    loader = FeatureLoader(FeatureConfig("waveform"), on_the_fly=True)
    on_host, for_device = both_ways(make_utterances(tmp_path, loader.features), loader, EVERYTHING)
    assert for_device[0].pending is None
    assert torch.equal(for_device[0].features, on_host[0].features)
