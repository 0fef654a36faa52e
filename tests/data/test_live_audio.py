import io

import numpy as np
import pytest
import soundfile

from asrkit.core import AsrkitError
from asrkit.data.audio.pipe import open_pipe
from asrkit.data.features import FeatureConfig, compute_features
from asrkit.data.live_features import LiveFeatures


@pytest.mark.parametrize("rate", [16000, 8000, 11025, 44100])
@pytest.mark.parametrize(
    "config", [FeatureConfig(), FeatureConfig("mfcc", 8000, 23, 13)], ids=["fbank", "mfcc"]
)
def test_live_features_are_those_of_the_whole_recording_however_it_is_cut(config, rate):
    rng = np.random.default_rng(0)
    samples = rng.normal(0, 0.1, round(1.234 * rate)).astype(np.float32)
    results = []
    for cuts in ([], np.sort(rng.integers(len(samples), size=60))):
        live = LiveFeatures(config, rate, 15)
        chunks = [chunk for part in np.split(samples, cuts) for chunk in live.accept(part)]
        assert len(chunks) == 8 and len(live._held) < 0.25 * rate
        results.append(np.concatenate([*chunks, *live.finish()]))
    assert np.array_equal(*results)
    assert np.allclose(results[0], compute_features(samples, rate, config), atol=2e-3)


class Trickle(io.RawIOBase):
    """A pipe that gives an odd number of bytes at a time."""

    def __init__(self, content):
        self.rest = io.BytesIO(content)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.rest.readinto(memoryview(buffer)[:333])


def saved(samples, container="WAV", subtype="PCM_16"):
    file = io.BytesIO()
    soundfile.write(file, samples, 8000, subtype, format=container)
    return file.getvalue()


def test_a_pipe_may_hold_bare_samples_or_wav_whose_header_does_not_know_its_length():
    samples = np.random.default_rng(0).integers(-9000, 9000, 2000, np.int16)
    stereo = saved(np.stack([samples, samples], 1))
    for content, rate in (
        (samples.tobytes(), 22050),
        (stereo, 8000),
        (stereo[:40] + bytes(4) + stereo[44:], 8000),
    ):
        audio = open_pipe(io.BufferedReader(Trickle(content)), 22050)
        assert audio.rate == rate
        assert np.array_equal(np.concatenate(list(audio.blocks())), samples / 2**15)


@pytest.mark.parametrize(
    ("container", "subtype", "cause"),
    [
        ("FLAC", "PCM_16", "read only from files"),
        ("WAV", "PCM_24", "24 bits"),
        ("WAV", "FLOAT", "header cannot be read"),
    ],
)
def test_other_audio_in_a_pipe_is_not_taken_for_samples(container, subtype, cause):
    with pytest.raises(AsrkitError, match=f"{cause}.*ffmpeg"):
        open_pipe(io.BufferedReader(Trickle(saved(np.zeros(100), container, subtype))), 16000)
