import json

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from asrkit.data.audio.cuts import make_cut, read_cut
from asrkit.data.audio.resampling import resample
from asrkit.data.features import FeatureConfig, compute_features
from asrkit.data.speed_copies import SPEEDS, SpeedChange, audio_at_speed, copy_frames

CONFIGS = [
    FeatureConfig(),
    FeatureConfig(sampling_rate=8000, num_mel_bins=40),
    FeatureConfig("mfcc", num_mel_bins=40),
    FeatureConfig("mel", num_mel_bins=128),
    FeatureConfig(num_mel_bins=160),  # some of these filters hold no Fourier bin
]


def manifests(path, rate, start, samples):
    recording = {
        "id": "r",
        "sources": [{"type": "file", "channels": [0], "source": str(path)}],
        "sampling_rate": rate,
        "num_samples": start + samples,
        "duration": (start + samples) / rate,
        "channel_ids": [0],
    }
    return recording, {"id": "u", "recording_id": "r", "start": start / rate, "duration": samples / rate}


def gliding_bands(rate):
    """Return 3 s of noise whose spectrum has ripples that move, as formants do."""
    from scipy.signal import istft, stft

    frequencies, times, spectrum = stft(np.random.default_rng(0).normal(0, 0.01, 3 * rate), rate)
    ripples = np.sin(5 * np.log1p(frequencies / 700)[:, None] * 2 + 9 * times)
    return istft(spectrum * np.exp(2 * ripples), rate)[1].astype(np.float32)


def smoothed(features):
    """Return means over 50 ms, in which the noise's own flicker counts less."""
    return features[: len(features) // 5 * 5].reshape(-1, 5, features.shape[1]).mean(1)


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("speed", SPEEDS)
def test_a_derived_copy_is_near_the_features_of_resampled_audio(config, speed):
    rate = config.sampling_rate
    samples = gliding_bands(rate)
    original = compute_features(samples, rate, config)
    expected = compute_features(resample(samples, round(speed * rate), rate, "lhotse"), rate, config)
    derived = SpeedChange(speed, config)(original, len(expected))
    only_stretched = original[np.minimum(np.arange(len(expected)) * speed, len(original) - 1).astype(int)]
    assert derived.shape == expected.shape and derived.dtype == np.float32
    error = np.abs(smoothed(derived - expected)).mean()
    assert error < np.abs(smoothed(only_stretched - expected)).mean() / 3


@pytest.mark.parametrize("speed", SPEEDS)
def test_white_noise_gets_the_level_of_a_true_copy_in_every_filter(speed):
    config = FeatureConfig(num_mel_bins=40)
    samples = np.random.default_rng(0).normal(0, 0.1, 30 * 16000).astype(np.float32)
    expected = compute_features(resample(samples, round(speed * 16000), 16000, "lhotse"), 16000, config)
    derived = SpeedChange(speed, config)(compute_features(samples, 16000, config), len(expected))
    np.testing.assert_allclose(derived.mean(0), expected.mean(0), atol=0.12)


def test_one_frame_is_enough():
    assert np.isfinite(SpeedChange(0.9, FeatureConfig())(np.ones((1, 80), np.float32), 2)).all()


@given(
    st.sampled_from([8000, 16000, 22050, 44100]),
    st.integers(0, 10**7),
    st.integers(1, 10**6),
    st.sampled_from(SPEEDS),
)
def test_a_copys_audio_is_described_as_lhotse_describes_it(rate, start, samples, speed):
    entries = manifests("a.wav", rate, start, samples)
    expected = make_cut(*entries, speed)
    found = audio_at_speed(make_cut(*entries), speed)
    del expected["supervisions"], found["supervisions"]
    assert json.dumps(found, sort_keys=True) == json.dumps(expected, sort_keys=True)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
@pytest.mark.parametrize("speed", SPEEDS)
def test_a_derived_copy_has_as_many_frames_as_a_stored_one(tmp_path, rate, speed):
    soundfile.write(tmp_path / "a.wav", np.zeros(rate), rate)
    edge = round(0.105 * rate * speed)  # from here on there is an eleventh frame
    counts = set()
    for samples in range(edge - 4, edge + 3):
        entries = manifests(tmp_path / "a.wav", rate, 50, samples)
        stored = compute_features(*read_cut(make_cut(*entries, speed)), FeatureConfig())
        cut = make_cut(*entries) | {"features": {"sampling_rate": 16000}}
        assert copy_frames(cut, speed) == len(stored)
        counts.add(len(stored))
    assert counts == {10, 11}
