"""What the voice detector lets a model hear, on real speech, music and noise."""

import subprocess
import sys

import numpy as np
import pytest
import soundfile
import soxr
from praatio import textgrid

from asrkit.data.audio.stream import AudioStream
from asrkit.decoding.timed.words import Transcription, shift_word
from asrkit.inference.vad import AudioProfile, SpeechSegmenter, VoiceDetector, measure_profile
from asrkit.inference.windows import WindowQueue, elapsed, recognize_by_window
from tests.programs import speak

RATE = 16000


@pytest.fixture(scope="module")
def utterances(unpacked):
    """Some utterances, each with the start and end of its words."""
    found = []
    for path in sorted(unpacked("word_times").glob("5652*.flac"))[:6]:
        words = textgrid.openTextgrid(path.with_suffix(".TextGrid"), False).getTier("words").entries
        found.append((soundfile.read(path, dtype="float32")[0], [(word.start, word.end) for word in words]))
    return found


@pytest.fixture(scope="module")
def word_clips(utterances):
    return [
        samples[round(start * RATE) : round(end * RATE)]
        for samples, words in utterances
        for start, end in words
        if end - start > 0.35
    ]


def noise(seconds, level=1e-4):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE)).astype(np.float32)


def heard(samples, profile=None, rate=RATE):
    """Return the spans that a model is given, and the transcription without words."""
    stream = AudioStream.of_samples(samples, rate)
    spans = []

    def recognize(windows):
        spans.extend((each.start, each.start + len(each.samples) / rate) for each in windows)
        return [[] for _ in windows]

    words, skipped = recognize_by_window(
        stream, WindowQueue(recognize), shift_word, SpeechSegmenter(rate, profile or AudioProfile())
    )
    return spans, Transcription(words(), elapsed(stream), skipped)


def joined(utterances):
    offsets = np.cumsum([0, *(len(samples) / RATE for samples, _ in utterances)])
    words = [np.add(words, offset) for (_, words), offset in zip(utterances, offsets)]
    return np.concatenate([samples for samples, _ in utterances]), np.concatenate(words)


@pytest.mark.parametrize(("snr", "gain", "rate"), [(60, 1, 44100), (0, 1, 16000), (5, 0.01, 8000)])
def test_long_speech_is_cut_between_words_and_none_is_lost_in_noise(utterances, snr, gain, rate):
    samples, words = joined(utterances)
    samples = gain * (samples + noise(len(samples) / RATE, samples.std() * 10 ** (-snr / 20)))
    spans, _ = heard(soxr.resample(samples, RATE, rate), rate=rate)
    assert len(spans) > 2
    for start, end in words:
        assert any(first <= start + 0.05 and end - 0.05 <= last for first, last in spans), (start, spans)


def test_music_noise_and_silence_around_speech_are_skipped_and_listed(utterances, unpacked):
    music = soundfile.read(unpacked("scenes") / "music" / "vibe_ace.wav", dtype="float32")[0][: 30 * RATE]
    speech, words = utterances[0]
    samples = np.concatenate([music, noise(10, 0.05), speech, np.zeros(40 * RATE, np.float32)])
    ((start, end),), transcription = heard(samples)
    assert (start, end) == pytest.approx((40 + words[0][0] - 0.3, 40 + words[-1][1] + 0.3), abs=0.25)
    assert np.allclose(transcription.skipped, [(0, start), (end, len(samples) / RATE)], atol=0.001)


def test_utterances_like_the_models_own_are_heard_whole(utterances, word_clips):
    for clips in ([samples for samples, _ in utterances], word_clips):
        profile = measure_profile((clip, RATE) for clip in clips)
        assert profile.is_speech
        assert all(heard(clip, profile)[0] == [(0, len(clip) / RATE)] for clip in clips)


@pytest.mark.parametrize("level", [0, 1e-4])
def test_a_model_of_tight_clips_does_not_hear_the_quiet_around_one(word_clips, level):
    profile = measure_profile((clip, RATE) for clip in word_clips[::2])
    errors = []
    for clip in word_clips[1::2]:
        ((start, end),), _ = heard(np.concatenate([noise(0.5, level), clip, noise(0.5, level)]), profile)
        errors += [abs(start - 0.5), abs(end - 0.5 - len(clip) / RATE)]
    assert np.median(errors) < 0.04 and max(errors) < 0.2


def test_a_corpus_of_tones_is_not_taken_for_speech_and_its_model_hears_tones():
    tones = speak(" ION HI LO NO LO ")
    profile = measure_profile([(tones, RATE), (speak(" HI NO "), RATE)])
    assert heard(tones, profile)[0] == [(0, len(tones) / RATE)]
    assert heard(tones)[0] == []


def test_overlapping_windows_give_the_segments_of_one_pass(utterances):
    samples = utterances[0][0]
    samples = 0.5 * samples / np.abs(samples[: 4 * RATE]).max()
    samples = samples.clip(-1, 1)
    detector = VoiceDetector(RATE)
    detector.find_segments(samples[: 4 * RATE + 77], 0, is_last=False)
    in_parts = np.array(detector.find_segments(samples[RATE:], RATE, is_last=True))
    assert np.allclose(
        in_parts + np.array([1, 1, 0]), VoiceDetector(RATE).find_segments(samples, 0, is_last=True)
    )


def test_the_detector_runs_without_importing_its_package():
    program = (
        "import sys, numpy; from asrkit.inference.vad import VoiceDetector;"
        "VoiceDetector(8000).find_segments(numpy.ones(8000), 0, True); assert 'silero_vad' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
