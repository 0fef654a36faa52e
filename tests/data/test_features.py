"""The two implementations of the features agree with each other, with lhotse and with torchaudio."""

import json

import numpy as np
import pytest
import torch

from asrkit.core.upgrade import upgrade_feature_settings
from asrkit.data.audio.resampling import resample
from asrkit.data.extraction import check_resampler
from asrkit.data.features import (
    FeatureConfig,
    batch_features,
    compute_features,
    numpy_features,
    pad_for_framing,
)

BOTH = pytest.mark.parametrize("compute", [compute_features, numpy_features])


def noise(count):
    """Return noise with a DC offset and a level that changes."""
    return (0.2 + np.random.default_rng(0).normal(0, 0.1, count) * np.linspace(0.01, 1, count)).astype(
        np.float32
    )


@BOTH
@pytest.mark.parametrize("kind", ["fbank", "mfcc"])
@pytest.mark.parametrize(("rate", "bins"), [(16000, 80), (8000, 40), (22050, 80), (16000, 160)])
@pytest.mark.parametrize("count", [700, 8079, 8080])
def test_fbank_and_mfcc_are_lhotses(compute, kind, rate, bins, count):
    from lhotse import Fbank, FbankConfig, Mfcc, MfccConfig

    extractor = Fbank(FbankConfig(sampling_rate=rate, num_mel_bins=bins))
    if kind == "mfcc":
        extractor = Mfcc(MfccConfig(sampling_rate=rate, num_mel_bins=bins, num_ceps=20))
    features = compute(noise(count), rate, FeatureConfig(kind, rate, bins))
    assert features.dtype == np.float32
    np.testing.assert_allclose(features, extractor.extract(noise(count), rate), atol=0.01)


@BOTH
@pytest.mark.parametrize(("rate", "length", "fft_size"), [(16000, 400, 1024), (22050, 551, 2048)])
def test_mel_is_torchaudios(compute, rate, length, fft_size):
    transforms = pytest.importorskip("torchaudio.transforms")
    spectrogram = transforms.MelSpectrogram(
        rate, n_fft=fft_size, win_length=length, hop_length=round(rate / 100), n_mels=128, pad_mode="constant"
    )
    expected = spectrogram(torch.from_numpy(noise(rate))).T.add(1e-7).log()[:100]
    np.testing.assert_allclose(
        compute(noise(rate), rate, FeatureConfig("mel", rate, 128)), expected, atol=0.01
    )


@pytest.mark.parametrize("kind", ["fbank", "mfcc", "mel"])
def test_each_row_of_a_batch_has_the_features_that_numpy_gives(kind):
    config = FeatureConfig(kind)
    rows = [noise(count) for count in (1, 79, 479, 16080, 3999)]
    padded = [torch.from_numpy(pad_for_framing(row, config)) for row in rows]
    batch = batch_features(torch.nn.utils.rnn.pad_sequence(padded, batch_first=True), config)
    for row, features, frames in zip(rows, batch, (1, 1, 3, 101, 25)):
        np.testing.assert_allclose(features[:frames], numpy_features(row, 16000, config), atol=0.01)


@pytest.mark.parametrize(("rate", "wanted"), [(8000, 16000), (48000, 16000), (44100, 16000), (22050, 8000)])
def test_the_lhotse_resampler_is_lhotses_filter_and_soxr_gives_as_many_samples(rate, wanted):
    from lhotse.augmentation.resample import Resample

    samples = noise(5003)
    expected = Resample(rate, wanted)(torch.from_numpy(samples)[None])[0]
    np.testing.assert_allclose(resample(samples, rate, wanted, "lhotse"), expected, atol=1e-4)
    assert len(resample(samples, rate, wanted)) == len(expected)


@BOTH
def test_settings_that_a_release_stored_give_the_features_of_lhotses_filter(compute):
    from lhotse import Fbank
    from lhotse.augmentation.resample import Resample

    stored = {"feature_type": "fbank", "sampling_rate": 16000, "num_mel_bins": 80, "num_ceps": 20}
    expected = Fbank().extract(Resample(8000, 16000)(torch.from_numpy(noise(4000))[None])[0].numpy(), 16000)
    old = compute(noise(4000), 8000, FeatureConfig(**upgrade_feature_settings(stored)))
    np.testing.assert_allclose(old, expected, atol=0.05)
    assert np.abs(compute(noise(4000), 8000, FeatureConfig(**stored)) - expected).max() > 1


@pytest.mark.parametrize("resampler", ["soxr", "lhotse"])
@pytest.mark.parametrize("rate", [8000, 16000, 44100, 44101])
def test_a_tone_has_the_same_features_at_any_rate(rate, resampler):
    def tone(rate):
        samples = np.sin(2000 * np.pi * np.arange(rate) / rate).astype(np.float32)
        return compute_features(samples, rate, FeatureConfig(resampler=resampler))

    assert tone(rate).shape == (100, 80)
    np.testing.assert_allclose(tone(rate)[50, 25:30], tone(16000)[50, 25:30], atol=0.05)


@pytest.mark.parametrize("samples", [1, 100, 640])
@pytest.mark.parametrize(("kind", "size"), [("fbank", 128), ("mel", 128), ("mfcc", 20)])
def test_very_short_silence_gives_finite_features(samples, kind, size):
    features = compute_features(np.zeros(samples, np.float32), 16000, FeatureConfig(kind, num_mel_bins=128))
    assert features.shape == (max(1, round(samples / 160)), size) and np.isfinite(features).all()


def test_another_resampler_than_the_models_is_reported_only_if_audio_was_resampled(tmp_path, messages):
    for rate in (16000, 8000):
        (tmp_path / f"{rate}.jsonl").write_text(json.dumps({"sampling_rate": rate}))
    old = FeatureConfig(resampler="lhotse")
    check_resampler(old, FeatureConfig(), [tmp_path / "16000.jsonl"])
    check_resampler(old, old, [tmp_path / "8000.jsonl"])
    assert not messages
    check_resampler(old, FeatureConfig(), [tmp_path / "16000.jsonl", tmp_path / "8000.jsonl"])
    assert "8000.jsonl was resampled by soxr" in messages[0] and "--resampler lhotse" in messages[0]
