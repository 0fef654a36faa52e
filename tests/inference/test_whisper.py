"""Whisper through CTranslate2: openai/whisper-tiny on real speech and music, and tiny random models."""

import gzip
import json
import re
import shutil
import sys
from types import SimpleNamespace

import jiwer
import numpy as np
import pytest
import soundfile
import torch
import transformers as hf
from huggingface_hub.constants import HF_HUB_CACHE
from praatio import textgrid

from asrkit.core import AsrkitError
from asrkit.data.audio.resampling import resample
from asrkit.data.audio.stream import AudioStream
from asrkit.inference import Model, Transcriber
from asrkit.inference.downloads import fetch_files
from asrkit.inference.packing import pack, speech_pieces
from asrkit.inference.whisper import _RecordingDecoder, whisper_features
from tests.inference.test_transcribe import asrkit, recorded
from tests.programs import run
from tests.variants import write

TINY = "openai/whisper-tiny"
RATE = 16000


@pytest.fixture(scope="module")
def clips(unpacked):
    """Some utterances' paths and samples, and their words with times from the Montreal Forced Aligner."""
    return [
        (
            path,
            soundfile.read(path, dtype="float32")[0],
            textgrid.openTextgrid(path.with_suffix(".TextGrid"), False).getTier("words").entries,
        )
        for path in sorted(unpacked("word_times").glob("5652*.flac"))[:3]
    ]


def plain(words):
    return " ".join(re.sub(r"[^\w']", "", word).lower() for word in words)


@pytest.fixture
def weightless(tmp_path):
    """whisper-tiny's folder, without its weights."""
    source = fetch_files(TINY, ["tokenizer*.json"])
    (tmp_path / "model").mkdir()
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source / name, tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("bins", [80, 128])
def test_the_features_are_those_of_transformers(clips, bins):
    extractor = hf.WhisperFeatureExtractor(feature_size=bins)
    theirs = extractor(clips[0][1], sampling_rate=RATE).input_features[0]
    np.testing.assert_allclose(whisper_features(clips[0][1], extractor.mel_filters), theirs, atol=1e-4)


def test_speech_between_music_and_silence_gets_its_words_at_their_times_and_no_others(
    clips, unpacked, messages
):
    music = soundfile.read(unpacked("scenes") / "music" / "vibe_ace.wav", dtype="float32")[0][: 30 * RATE]
    parts, true = [], []
    for (_, samples, words), interlude in zip(clips, [music, np.zeros(40 * RATE), music[::-1]]):
        offset = sum(map(len, parts)) / RATE
        true += [(word.label, offset + word.start, offset + word.end) for word in words]
        parts += [samples, interlude]
    result = Transcriber(TINY).transcribe(resample(np.concatenate(parts, dtype="f"), RATE, 22050), 22050)
    assert "detected the language en; --language sets it" in messages
    silence = sum(map(len, parts[:3])) / RATE
    assert any(start < silence + 1 and silence + 39 < end for start, end in result.skipped)

    scored = jiwer.process_words(plain(word[0] for word in true), plain(word.text for word in result.words))
    assert scored.wer < 0.15
    right = {
        result.words[found]: true[index]
        for chunk in scored.alignments[0]
        if chunk.type == "equal"
        for found, index in enumerate(range(chunk.ref_start_idx, chunk.ref_end_idx), chunk.hyp_start_idx)
    }
    errors = [(word.start - start, word.end - end) for word, (_, start, end) in right.items()]
    assert np.abs(errors).mean() < 0.12  # seconds; this model's attention is about 0.07 late
    assert all(any(start - 0.5 < word.start < end + 0.5 for _, start, end in true) for word in result.words)
    wrong = [word.confidence for word in result.words if word not in right]
    assert np.mean(wrong) + 0.15 < np.mean([word.confidence for word in right]) <= 1


def test_label_writes_the_language_that_it_is_given(clips, tmp_path):
    """On some processors, Whisper writes the first clip in English though it is told Russian."""
    audio = tmp_path / "audio"
    audio.mkdir()
    for index, (_, samples, _) in enumerate(clips):
        soundfile.write(audio / f"{index}.wav", samples[: 3 * RATE], RATE)
    texts = {}
    for language in ("en", "ru"):
        flags = ("--output-dir", tmp_path / language, "--language", language, "--keep", 1)
        asrkit("label", TINY, audio, *flags)
        (manifest,) = (tmp_path / language).glob("*supervisions*.jsonl.gz")
        lines = gzip.decompress(manifest.read_bytes()).splitlines()
        texts[language] = " ".join(json.loads(line)["text"] for line in lines)
    assert plain(texts["en"].split()[:3]) == plain(word.label for word in clips[0][2][:3])
    assert re.search("[а-я]", texts["ru"]) and not re.search("[а-я]", texts["en"])


def test_a_model_of_128_mels_that_only_loops_gives_no_words(weightless, clips):
    torch.manual_seed(0)
    sizes = {"d_model": 8, "num_mel_bins": 128, "encoder_layers": 1, "decoder_layers": 1}
    sizes |= {
        f"{part}_{size}": 2 for part in ("encoder", "decoder") for size in ("attention_heads", "ffn_dim")
    }
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**sizes))
    model.model.decoder.embed_tokens.weight.data[264, 0] = model.model.decoder.layer_norm.bias.data[0] = 100
    model.save_pretrained(weightless)
    assert Transcriber(weightless, language="en").transcribe(clips[0][1][: 2 * RATE], RATE).words == ()


def test_a_script_without_spaces_is_timed_by_whole_characters_and_written_without_spaces():
    network = Model.load(TINY).network
    tokens = network.tokenizer.encode("你好，饕餮 ok, then", add_special_tokens=False).ids
    path = [(row, 5 * row) for row in range(len(tokens) + 1)]
    alignment = SimpleNamespace(alignments=path, text_token_probs=[0.9] * len(tokens))
    words = _RecordingDecoder(network, None)._time_words(tokens, alignment)
    assert [(word.text, word.after) for word in words] == [
        *[("你好，", ""), ("饕", ""), ("餮", None), ("ok,", None), ("then", None)]
    ]
    assert words[1].end == words[2].start and words[-1].end == pytest.approx(0.1 * len(tokens))


@pytest.mark.parametrize("seconds", [0.001, 30, 36, 100.5])
def test_without_the_detector_the_windows_hold_every_sample_once_and_end_in_pauses(seconds):
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, round(seconds * RATE)).astype("f")
    samples[np.arange(len(samples)) % (7 * RATE) < RATE // 2] *= 0.01
    windows = list(pack(speech_pieces(AudioStream.of_samples(samples, RATE), None, 30), 30))
    assert np.array_equal(np.concatenate([piece.samples for window in windows for piece in window]), samples)
    assert all(sum(piece.seconds for piece in window) <= 30 for window in windows)
    assert all(window[0].start % 7 < 0.5 for window in windows) and len(windows) <= seconds // 20 + 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["align", "a.wav", "hi"], "has no CTC layer"),
        (["segment", "a.wav", "a.txt", "--output-dir", "out"], "has no frame scores"),
        (["transcribe", "a.wav", "--lm", "a.txt"], "has no frame scores"),
        (["transcribe", "a.wav", "--phrases", "a.txt"], "has no frame scores"),
        (["transcribe", "a.wav", "--grammar", "a.txt"], "has no frame scores"),
        (["transcribe", "a.wav", "--chunk-ms", "320"], "cannot stream"),
        (
            ["transcribe", "a.wav", "--language", "german"],
            'has no language "german". Give its code: en, zh, de',
        ),
    ],
)
def test_what_it_cannot_do_is_refused_without_its_weights(weightless, monkeypatch, words, message):
    monkeypatch.chdir(weightless.parent)
    recorded(weightless.parent / "a.wav", " HI ")
    write(weightless.parent / "a.txt", "hi")
    with pytest.raises(SystemExit, match=message):
        asrkit(words[0], "model", *words[1:])


def test_an_english_model_takes_no_other_language_and_an_encoder_takes_none(weightless):
    write(weightless / "config.json", '{"model_type": "whisper", "vocab_size": 51864}')
    assert "transcription" in Model.load(weightless, language="en-GB").capabilities
    with pytest.raises(AsrkitError, match=r'no language "de"\. Give its code: en\.'):
        Model.load(weightless, language="de")
    with pytest.raises(AsrkitError, match="Leave out --init-language"):
        Model.load(weightless, language="en", needs=["training"])


def test_the_flag_holds_every_runtime_to_one_thread(clips):
    """CTranslate2 computes on a thread of its own, while the main one waits."""
    program = (
        "import glob, threadpoolctl; from asrkit.cli import main; main()\n"
        "ticks = [int(open(path).read().split()[13]) for path in glob.glob('/proc/self/task/*/stat')]\n"
        "print(sum(each > 8 for each in ticks), {pool['num_threads'] for pool in threadpoolctl.threadpool_info()})"
    )
    words = ["transcribe", TINY, clips[0][0], "--num-threads", 1]
    output = run(
        sys.executable, "-c", program, *words, env={"OMP_NUM_THREADS": "2", "HF_HUB_CACHE": HF_HUB_CACHE}
    )
    assert output.splitlines()[-1] in ("1 {1}", "2 {1}")
