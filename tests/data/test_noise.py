import numpy as np
import pytest
import soundfile

from asrkit.data.batches.noise import NoiseConfig, NoiseFiles, find_noise, mix
from asrkit.data.features import FeatureConfig, compute_features

SPEECH = np.sin(np.arange(24000) / 9).astype(np.float32)


def snr(mixed):
    return 10 * np.log10(np.square(SPEECH).sum() / np.square(mixed - SPEECH).sum())


def add_noise(speech, rate, paths, config, rng):
    return mix(speech, *NoiseFiles(paths, config).draw(len(speech), rate, rng))


def test_a_file_is_drawn_in_proportion_to_its_duration(tmp_path):
    soundfile.write(tmp_path / "short.wav", np.full(8000, -0.5), 8000)
    soundfile.write(tmp_path / "long.wav", np.full(36000, 0.5), 4000)
    files = NoiseFiles([str(tmp_path / "short.wav"), str(tmp_path / "long.wav")], NoiseConfig())
    rng = np.random.default_rng(0)
    assert np.mean([files.draw(400, 8000, rng).samples.mean() > 0 for _ in range(500)]) == pytest.approx(
        0.9, abs=0.04
    )


def test_real_noise_is_mixed_within_the_range(unpacked):
    paths, config = [str(path) for path in find_noise(unpacked("musan"))], NoiseConfig(snr_range=(3, 9))
    ratios = [snr(add_noise(SPEECH, 8000, paths, config, np.random.default_rng(seed))) for seed in range(30)]
    assert len(paths) == 5 and 2.99 < min(ratios) < 5 < 7 < max(ratios) < 9.01


def test_short_stereo_noise_is_repeated(tmp_path):
    soundfile.write(tmp_path / "n.wav", np.random.default_rng(0).normal(0, 0.1, (500, 2)), 44100)
    mixed = add_noise(
        SPEECH, 16000, [str(tmp_path / "n.wav")], NoiseConfig(snr_range=(5, 5)), np.random.default_rng(0)
    )
    assert snr(mixed) == pytest.approx(5, abs=0.01) and (mixed != SPEECH)[-100:].any()


@pytest.mark.parametrize(
    ("speech", "noise"), [(SPEECH, 0 * SPEECH), (0 * SPEECH, SPEECH), (0 * SPEECH, 0 * SPEECH)]
)
def test_silence_on_either_side_keeps_the_features_finite(speech, noise):
    mixed = mix(speech, noise, 10)
    assert (
        np.array_equal(mixed, speech) and np.isfinite(compute_features(mixed, 16000, FeatureConfig())).all()
    )
