"""A stream's model hears speech and not the quiet around it, and streaming models train with such quiet."""

import json
import shutil

import numpy as np
import pytest
import soundfile

from asrkit.core.flags import parse_settings
from asrkit.data.features import FeatureConfig, LiveFeatures, compute_features
from asrkit.inference import Transcriber
from asrkit.inference.vad import SpeechGate
from asrkit.recipe.train.main import TrainConfig, build_task
from asrkit.training import Ranks
from tests.programs import CONVNET

RATE = 16000


def hiss(seconds, level=3e-4):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE)).astype(np.float32)


@pytest.fixture(scope="module")
def model(exports, tmp_path_factory):
    """A model of tones that takes itself for one of speech. What it finds in speech is nonsense, but repeatable."""
    export = shutil.copytree(exports("mmi")[1], tmp_path_factory.mktemp("speech") / "export")
    description = json.loads((export / "export.json").read_text())
    description["audio"]["is_speech"] = True
    (export / "export.json").write_text(json.dumps(description))
    return export


@pytest.fixture(scope="module")
def speech(unpacked):
    return soundfile.read(sorted(unpacked("word_times").glob("5652*.flac"))[0], dtype="float32")[0][
        : 5 * RATE
    ]


def streamed(model, samples, piece=RATE, **options):
    stream = Transcriber(model, word_penalty=-20, **options).stream(RATE, chunk_ms=320)
    for start in range(0, len(samples), piece):
        stream.accept(samples[start : start + piece])
    return stream.finish().words


def test_a_long_pause_changes_no_word_and_only_shifts_the_times(model, speech):
    """The pauses differ by 40 chunks of 320 ms, and are as long as the detector needs to forget its start."""
    early, late = (
        streamed(model, np.concatenate([hiss(15.36)[-round(seconds * RATE) :], speech, hiss(2)]))
        for seconds in (2.56, 15.36)
    )
    assert early and [word.text for word in late] == [word.text for word in early]
    assert [word.start - 12.8 for word in late] == pytest.approx([word.start for word in early], abs=2e-3)
    assert early[0].start > 2.56 - 0.6 and early[-1].end < 7.56 + 0.7


def test_how_the_samples_are_cut_changes_nothing(model, speech):
    samples = np.concatenate([hiss(2), speech[: 2 * RATE], hiss(3), speech[2 * RATE :]])
    words = streamed(model, samples, piece=len(samples))
    assert words == streamed(model, samples, piece=777)
    assert words[0].start < 4 and words[-1].start > 7
    assert not [word for word in words if 4.9 < word.start < 6.4]


def test_very_faint_speech_is_heard_at_a_usual_level(speech):
    def heard(samples):
        gate, live = SpeechGate(RATE), LiveFeatures(FeatureConfig(), RATE, 32)
        gate.accept(samples)
        chunks = (gate.admit(chunk, 0.32 * n, 0.32 * (n + 1)) for n, chunk in enumerate(live.accept(samples)))
        return np.concatenate([chunk.features for admitted in chunks for chunk in admitted if chunk])[-300:]

    ordinary = heard(speech)
    np.testing.assert_allclose(ordinary, compute_features(speech, RATE, FeatureConfig())[180:480], atol=2e-3)
    # 60 dB are 13.8 in the features' units.
    faint = speech / 1000
    assert abs(heard(faint).mean() - ordinary.mean()) < 2.5
    faint[100] = 1.0
    assert abs(heard(faint).mean() - ordinary.mean()) < 2.5


def test_silence_hiss_and_hum_give_no_word(model):
    hum = 0.01 * np.sin(2 * np.pi * 50 * np.arange(4 * RATE) / RATE).astype(np.float32)
    samples = np.concatenate([hiss(4, 0), hiss(4, 1e-3), hum])
    assert streamed(model, samples, vad=False)
    assert not streamed(model, samples)


@pytest.mark.parametrize("flags", [(), ("--on-the-fly-feats",)], ids=str)
def test_training_has_quiet_before_within_and_in_place_of_speech(recipe, tmp_path, flags):
    flags = recipe.train_flags(tmp_path, "--streaming", "--augment", "--pause-prob", 1, *flags, base=CONVNET)
    task = build_task(parse_settings(TrainConfig, flags, {}), Ranks())
    batches = task.train_batches(1)
    kinds = set()
    for paused, plain in zip(batches.utterances, task.train.utterances):
        features, speech = task.loader(paused), task.loader(plain)
        assert abs(len(features) - paused.frames) <= 1
        if not paused.text:
            kinds.add("in place")
            assert features.max() < speech.max() - 3
        elif paused.frames > plain.frames:
            assert paused.text == plain.text
            np.testing.assert_allclose(features[-5:], speech[-5:], atol=0.01)
            kinds.add("within" if np.allclose(features[:5], speech[:5], atol=0.01) else "before")
    assert kinds == {"before", "within", "in place"}
    assert all(task.loss(task.model, batch, 10).total.isfinite() for batch in batches)
