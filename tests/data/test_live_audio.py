import io

import numpy as np
import pytest
import soundfile

from asrkit.data.audio.pipe import open_pipe
from asrkit.data.audio.stream import AudioStream
from asrkit.data.features import FeatureConfig, LiveFeatures, compute_features
from tests.encoded import KINDS, encode
from tests.programs import speak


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
        assert len(chunks) == 8 and len(live._buffer) < 0.25 * rate
        results.append(np.concatenate([chunk.features for chunk in (*chunks, *live.finish())]))
    assert np.array_equal(*results)
    assert np.allclose(results[0], compute_features(samples, rate, config), atol=2e-3)


class Trickle(io.RawIOBase):
    """A pipe that gives two bytes, and then an odd number at a time."""

    def __init__(self, content):
        self.rest = io.BytesIO(content)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.rest.readinto(memoryview(buffer)[: 333 if self.rest.tell() else 2])


def saved(samples, container="WAV", subtype="PCM_16"):
    file = io.BytesIO()
    soundfile.write(file, samples, 8000, subtype, format=container)
    return file.getvalue()


def piped(content, is_live):
    with open_pipe(io.BufferedReader(Trickle(content)), "stdin", 22050, is_live) as source:
        return source.rate, np.concatenate(list(AudioStream(source).blocks()))


@pytest.mark.parametrize("is_live", [False, True])
def test_a_pipe_may_hold_bare_samples_or_wav_whose_header_does_not_know_its_length(is_live, messages):
    samples = np.random.default_rng(0).integers(-9000, 9000, 6000, np.int16)
    stereo = saved(np.stack([samples, samples], 1))
    after_zeros = np.pad(samples, (9000, 0))
    for content, rate, expected in (
        (samples.tobytes(), 22050, samples),
        ((samples // 5000).tobytes(), 22050, samples // 5000),
        ((after_zeros / np.float32(2**15)).tobytes(), 22050, after_zeros),
        (stereo, 8000, samples),
        (stereo[:40] + bytes(4) + stereo[44:], 8000, samples),
        (saved(samples, "WAVEX"), 8000, samples),
    ):
        found_rate, found = piped(content, is_live)
        assert found_rate == rate and np.array_equal(found, expected / 2**15)
    assert not messages


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_pipe_gives_the_samples_of_the_same_file(tmp_path, kind, is_live):
    path = encode(tmp_path / kind, speak("LO HI NO ION "))
    file = AudioStream.open(path)
    expected = file.peek(60)
    rate, found = piped(path.read_bytes(), is_live)
    # Without seeking, a decoder does not learn of the padding at the end.
    assert rate == file.rate and 0 <= len(found) - len(expected) <= 0.1 * rate * is_live
    assert np.allclose(found[: len(expected)], expected, atol=1e-6)


@pytest.mark.parametrize("header_bytes", [0, 44])
def test_live_samples_are_handed_on_as_they_arrive(header_bytes):
    pipe = Trickle(saved(speak("LO HI NO ION " * 4))[44 - header_bytes :])
    with open_pipe(io.BufferedReader(pipe), "stdin", 8000, is_live=True) as source:
        count = 0
        for block in source.blocks():
            count += len(block)
            assert pipe.rest.tell() - 2 * count < 400


def test_a_pipe_of_no_known_format_is_warned_of(messages):
    piped(speak("LO HI NO").astype(np.float64).tobytes(), is_live=True)
    assert "no known format" in messages[0]
