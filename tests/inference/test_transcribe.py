"""Exports, transcription and alignment, on tones whose times are known."""

import json
import os
import random
import shutil
import tracemalloc

import lhotse
import numpy as np
import pysubs2
import pytest
import soundfile
import torch
from praatio import textgrid

from asrkit.cli import main
from asrkit.core import AsrkitError
from asrkit.data.audio.speakers import split_speakers
from asrkit.data.audio.stream import AudioSource, AudioStream
from asrkit.decoding import Word
from asrkit.decoding.timed.words import shift_word
from asrkit.inference import Transcriber
from asrkit.inference.windows import WindowQueue, outputs_by_window, recognize_by_window
from tests.encoded import encode
from tests.programs import WORDS, speak
from tests.variants import every_way_of_saving, write


def asrkit(*words):
    main([str(word) for word in words])


@pytest.fixture(scope="session")
def exported(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    asrkit("export", trained, folder / "first", "--epoch", 8)
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="session")
def transcriber(exported):
    return Transcriber(exported)


def recorded(path, text, rate=16000, **options):
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, speak(text, rate), rate, **options)
    return path


@pytest.mark.parametrize(("runtime", "method"), [("torch", "1best"), ("onnx", "whole-lattice-rescoring")])
def test_an_export_gives_the_transcripts_of_decode(recipe, trained, tmp_path, runtime, method):
    flags = ["--epoch", 3, "--avg", 2, "--method", method]
    asrkit("export", trained, tmp_path / "model", *flags)
    recipe.decode(trained, *flags)
    audio = recipe.inputs[1] / "LibriSpeech" / "dev-clean-2"
    asrkit("transcribe", tmp_path / "model", audio, "--runtime", runtime, "--output", tmp_path / "hyp")
    expected = (trained / "decode" / f"epoch-3-avg-2-{method}" / "hyp-dev-clean-2.txt").read_text()
    assert sorted((tmp_path / "hyp").read_text().splitlines()) == sorted(expected.splitlines())


def test_the_default_runtime_is_onnx_unless_torch_has_a_gpu_or_is_needed(exported, tmp_path, monkeypatch):
    driver = tmp_path / "nvidiactl"
    monkeypatch.setattr("asrkit.inference.exported._GPU_DRIVERS", [driver])
    samples = speak(" HI ION ")
    default, in_torch = Transcriber(exported), Transcriber(exported, runtime="torch")
    assert default.transcribe(samples, 16000).text == in_torch.transcribe(samples, 16000).text == "HI ION"
    assert "training" in in_torch.model.capabilities - default.model.capabilities

    edited = shutil.copytree(exported, tmp_path / "model") / "export.json"
    write(edited, json.dumps(json.loads(edited.read_text()) | {"scorers": ["summed"]}))
    assert "training" in Transcriber(edited.parent).model.capabilities
    driver.touch()
    assert "training" in Transcriber(exported).model.capabilities


def test_an_export_replaces_only_an_export(trained, exported, tmp_path):
    folder, flags = (
        shutil.copytree(exported, tmp_path / "model"),
        ["--onnx", "false", "--torchscript", "false"],
    )
    asrkit("export", trained, folder, *flags)
    write(folder / "notes.txt", "mine")
    with pytest.raises(SystemExit, match=r"notes\.txt .* would be lost"):
        asrkit("export", trained, folder, *flags)
    with pytest.raises(AsrkitError, match=r"model\.onnx does not exist"):
        Transcriber(folder, runtime="onnx")
    write(folder / "export.json", '{"format_version": 99}')
    with pytest.raises(AsrkitError, match="exported by a newer asrkit"):
        Transcriber(folder)


def test_a_run_moved_with_its_data_transcribes(recipe, trained, tmp_path):
    shutil.copytree(recipe.data, tmp_path / "data")
    moved = Transcriber(shutil.copytree(trained, tmp_path / "exp"), epoch="best")
    assert moved.transcribe(speak(" HI LO "), 16000).text == "HI LO"


def test_every_format_rate_and_number_of_channels(exported, tmp_path, capsys):
    folder = tmp_path / "my audio"
    recorded(folder / "a b.wav", " HI NO ", 44101, subtype="PCM_24")
    recorded(folder / "b.FLAC", " HI NO ", 96000)
    recorded(folder / "c.ogg", " HI NO ", 22050)
    recorded(folder / "d.opus", " HI NO ", 48000, format="OGG", subtype="OPUS")
    recorded(folder / "deeper" / "e.mp3", " HI NO ", 44100)
    soundfile.write(folder / "f.wav", np.outer(speak(" HI NO "), [0, 0, 1]), 16000)
    soundfile.write(folder / "g.wav", np.outer(speak(" HI NO "), [1, -1]), 16000)
    encode(folder / "h.m4a", speak(" HI NO "), kind="a.m4a")
    encode(folder / "i.webm", speak(" HI NO "), kind="a.webm").rename(folder / "i.download")
    recorded(tmp_path / "elsewhere" / "j.wav", " HI NO ")
    (folder / "linked").symlink_to(tmp_path / "elsewhere")
    (folder / "deeper" / "loop").symlink_to(folder)
    write(folder / "notes.txt", "no audio")
    asrkit("transcribe", exported, folder, "--runtime", "onnx-int8")
    out, err = capsys.readouterr()
    assert out.splitlines() == [f"{key} HI NO" for key in ("a_b", *"bcdefghij")]
    assert "passed over what is hidden or is not audio: notes.txt\n" in err


def test_words_have_their_times(transcriber):
    text = " LO  ION   HI "
    for said in (
        transcriber.transcribe(speak(text), 16000),
        transcriber.align(speak(text), "lo, Ion hi!", 16000),
    ):
        for word, name in zip(said.words, text.split(), strict=True):
            assert [token.text for token in word.tokens] == list(name) and 0.3 < word.confidence <= 1
            for place, token in enumerate(word.tokens, text.index(name)):
                assert abs(token.start - 0.15 * (place + 0.5)) < 0.17
    assert said.text == "lo, Ion hi!"


def test_confidence_falls_where_the_sound_is_unclear(transcriber):
    def heard(share):
        mixture = (1 - share) * speak(" HI LO HI ") + share * speak(" HI NO HI ")
        return transcriber.transcribe(mixture, 16000).words

    low, high = 0.0, 1.0
    for _ in range(12):  # to where the middle word changes
        middle = (low + high) / 2
        low, high = (middle, high) if heard(middle)[1].text == "LO" else (low, middle)
    clear, blurred = heard(0), heard(low)
    assert (
        blurred[1].confidence < 0.7 < min(clear[1].confidence, blurred[0].confidence, blurred[-1].confidence)
    )


@pytest.mark.parametrize("seconds", [0, 0.001, 1, 50])
@pytest.mark.parametrize("level", [0, 1e-4, 0.05])
def test_silence_and_empty_audio_give_no_words(transcriber, tmp_path, seconds, level):
    soundfile.write(
        tmp_path / "a.wav", np.random.default_rng(0).normal(0, level, round(8000 * seconds)), 8000
    )
    said = transcriber.transcribe(tmp_path / "a.wav")
    assert (said.text, said.duration) == ("", seconds)


def test_long_pauses_and_digital_silence_change_no_word(transcriber):
    hush, zeros = speak(" ", pause=45), np.zeros(12000, np.float32)
    said = transcriber.transcribe(
        np.concatenate([hush, speak(" HI LO "), zeros, speak(" NO "), hush, speak(" ION ")]), 16000
    )
    assert said.text == "HI LO NO ION" and said.words[-1].start == pytest.approx(92.6, abs=0.2)


def test_json_lists_what_was_skipped_and_vad_false_skips_nothing(exported, tmp_path, capsys):
    soundfile.write(tmp_path / "a.wav", np.concatenate([speak(" ", pause=5), speak("HI LO ")]), 16000)
    asrkit("transcribe", exported, tmp_path / "a.wav", "--format", "json")
    out, err = capsys.readouterr()
    assert json.loads(out)["skipped"] == [{"start": 0, "end": pytest.approx(4.7, abs=0.11)}]
    assert "s without speech were skipped" in err
    asrkit("transcribe", exported, tmp_path / "a.wav", "--format", "json", "--vad", "false")
    assert json.loads(capsys.readouterr().out)["skipped"] == []


def test_an_export_knows_that_its_model_is_not_of_speech(exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "model")
    description = json.loads((folder / "export.json").read_text())
    assert description["audio"]["is_speech"] is False
    description["audio"]["is_speech"] = True
    write(folder / "export.json", json.dumps(description))
    assert Transcriber(folder).transcribe(speak(" ION HI LO NO LO "), 16000).text == ""
    assert (
        Transcriber(folder, vad=False).transcribe(speak(" ION HI LO NO LO "), 16000).text == "ION HI LO NO LO"
    )


def test_a_long_recording_loses_no_word_and_takes_no_more_memory(transcriber, tmp_path):
    peaks = []
    for count in (70, 900):  # the first is nearly the longest that is taken whole
        text = " ".join(random.Random(0).choices(WORDS, k=count))
        path = recorded(tmp_path / "long.wav", f" {text} ")
        tracemalloc.start()
        said = transcriber.transcribe(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert said.text == text
    assert peaks[1] < 1.2 * peaks[0]
    gaps = [
        one.start - other.start
        for one, other in zip(said.words, transcriber.align(path, text).words, strict=True)
    ]
    assert np.abs(gaps).max() < 0.15


def unscaled(values):
    return AudioStream(AudioSource(lambda: iter([values[:, None]]), 1000, 1, "values"))


def test_windows_give_each_word_once_even_without_pauses():
    """Each sample holds its own time, and words follow each other without a gap. A cut word is misheard."""
    wobble = np.repeat(np.random.default_rng(0).random(2000), 100) * np.resize([0, 0.01], 200_000)
    stream = unscaled(np.arange(200_000) / 1000 + wobble)

    def recognize(window):
        start, end = window.start, window.start + len(window.samples) / 1000
        spans = [(n, max(0.8 * n, start), min(0.8 * n + 0.8, end)) for n in range(250)]
        return [
            Word(str(n) if b - a > 0.79 else "cut", a - start, b - start, 1)
            for n, a, b in spans
            if b - a > 0.01
        ]

    queue = WindowQueue(lambda windows: list(map(recognize, windows)))
    words, _ = recognize_by_window(stream, queue, shift_word, None)
    assert [word.text for word in words()] == list(map(str, range(250)))
    frames = outputs_by_window(unscaled(np.arange(99_990.0)), lambda x: x[::40, None], 0.04)
    assert frames[:, 0].tolist() == list(range(0, 99_990, 40))


def test_bad_files_are_reported_and_the_rest_transcribed(exported, tmp_path, capsys):
    good, twin = (recorded(tmp_path / name / "x.wav", " LO ") for name in "ab")
    cut = write(tmp_path / "cut.flac", recorded(tmp_path / "cut.flac", " HI NO " * 9).read_bytes()[:90_000])
    bad = [write(tmp_path / "text.wav", "words"), tmp_path / "missing.wav", cut]
    with pytest.raises(SystemExit, match="3 of 6 failed"):
        asrkit(
            "transcribe",
            exported,
            *bad,
            good,
            twin,
            write(tmp_path / "empty.wav", ""),
            "--format",
            "srt",
            "--output-dir",
            tmp_path / "out",
        )
    errors = capsys.readouterr().err
    assert all(f"error: {path}: " in errors for path in bad)
    written = (tmp_path / "out").glob("*.srt")
    assert sorted("LO" in path.read_text() for path in written) == [False, False, True, True]
    assert "HI NO HI NO" in (tmp_path / "out" / "cut.srt").read_text()


def test_a_file_that_breaks_off_gives_its_words_and_its_error(exported, tmp_path):
    path = recorded(tmp_path / "a.wav", " HI LO  NO ION NO ION ")
    write(path, path.read_bytes()[: 44 + 2 * 16800])
    with pytest.raises(SystemExit, match=r"breaks off after 1\.05 s"):
        asrkit("transcribe", exported, path, "--output", tmp_path / "a.txt")
    assert (tmp_path / "a.txt").read_text() == "HI LO\n"
    with pytest.raises(SystemExit, match="2 of 2 failed"):
        asrkit("transcribe", exported, tmp_path / "b.wav", tmp_path / "c.wav", "--output", tmp_path / "a.txt")
    assert (tmp_path / "a.txt").read_text() == "HI LO\n"


@pytest.mark.parametrize("gain", [1e-6, 1e-3, 3e4])
def test_the_level_changes_no_word_even_beside_a_click(transcriber, tmp_path, gain):
    samples = speak(" HI LO NO ION ") * gain
    samples[100] = 0.9 if gain == 1e-3 else 0
    soundfile.write(tmp_path / "a.wav", samples, 16000, "FLOAT")
    assert transcriber.transcribe(tmp_path / "a.wav").text == "HI LO NO ION"


def test_a_call_has_a_speaker_on_each_channel_in_every_format(exported, tmp_path, capsys):
    first = speak(" HI LO NO" + 21 * " " + "HI LO ")
    second = np.roll(speak("    ION HI" + 26 * " "), 1000)
    soundfile.write(tmp_path / "call.wav", np.stack([first, 0.5 * second], 1), 16000)

    def written(format):
        asrkit("transcribe", exported, tmp_path / "call.wav", "--format", format, "--runtime", "onnx")
        return capsys.readouterr().out

    assert written("text") == "HI LO NO ION HI HI LO\n"
    assert [line.split()[1::3] for line in written("ctm").splitlines()] == [
        *(["1", word] for word in ("HI", "LO", "NO", "HI", "LO")),
        *(["2", word] for word in ("ION", "HI")),
    ]
    assert [word["speaker"][-1] for word in json.loads(written("json"))["words"]] == list("1112211")
    cues = ["Speaker 1: HI LO NO", "Speaker 2: ION HI", "Speaker 1: HI LO"]
    assert [cue.text for cue in pysubs2.SSAFile.from_string(written("srt"))] == cues
    vtt = written("vtt")
    assert vtt.startswith("WEBVTT\n\n1\n") and "\n<v Speaker 2>ION HI\n" in vtt
    grid = textgrid.openTextgrid(str(write(tmp_path / "a.TextGrid", written("textgrid"))), False)
    assert [entry.label for entry in grid.getTier("Speaker 2 - words").entries] == ["ION", "HI"]


def test_crosstalk_is_muted_and_a_speakers_own_sound_is_not():
    turns = np.zeros((80000, 2))
    turns[:24000, 0] = speak("HI LO NO I")
    turns[48000:72000, 1] = speak("ION HI LO ")
    mixed = turns @ [[1, 0.07], [0.07, 1]]
    speakers = split_speakers(AudioSource.of_samples(mixed, 16000))
    for own, channel, stream in zip(turns.T, mixed.T, speakers.values(), strict=True):
        assert np.allclose(stream.peek(60), channel * (own != 0), atol=1e-6)


@pytest.mark.parametrize(("gain", "delay"), [(1, 0), (-0.3, 0), (1, 37), (0, 0)])
def test_ordinary_stereo_stays_one(transcriber, gain, delay):
    left = speak(" HI LO NO ION ")
    right = gain * np.roll(left, delay) + np.random.default_rng(1).normal(0, 0.003, len(left))
    said = transcriber.transcribe(np.stack([left, right]), 16000)
    assert said.text == "HI LO NO ION" and {word.channel for word in said.words} == {None}


def test_results_replace_only_what_asrkit_wrote_and_nobody_changed(exported, tmp_path):
    audio = recorded(tmp_path / "a.wav", " HI LO ")
    text = write(tmp_path / "a.txt", "hi\n")
    subtitles = write(tmp_path / "a.srt", "hi lo\n")
    transcribe = ["transcribe", exported, audio, "--runtime", "onnx", "--output-dir", tmp_path]
    for command, cause in (
        (transcribe, "is not recorded as written by asrkit"),
        ([*transcribe, "--phrases", text], "is an input"),
        (["align", exported, audio, subtitles, "--format", "srt", "--output-dir", tmp_path], "is an input"),
        (["align", exported, tmp_path, "--output", text], "is an input"),
        (["transcribe", exported, audio, "--output", exported / "words.txt"], "is an input"),
    ):
        with pytest.raises(SystemExit, match=cause):
            asrkit(*command)
    assert (text.read_text(), subtitles.read_text()) == ("hi\n", "hi lo\n")

    write(text, "HI LO\n")  # as an earlier release left it
    asrkit(*transcribe)
    for said in (" NO ", " ION "):
        recorded(audio, said)
        asrkit(*transcribe)
        assert text.read_text().split() == said.split()
    write(text, "corrected\n")
    with pytest.raises(SystemExit, match="was changed after asrkit wrote it"):
        asrkit(*transcribe)


def test_another_lm_replaces_the_models_own(exported, tmp_path):
    heard = Transcriber(exported, write(tmp_path / "text", "hi no\nno hi bonjour\n")).transcribe(
        speak(" HI LO NO "), 16000
    )
    assert {word.text for word in heard.words} == {"HI", "NO"}


@every_way_of_saving
def test_align_reads_its_text_from_a_file(exported, tmp_path, capsys, saved):
    asrkit(
        "align",
        exported,
        recorded(tmp_path / "a.wav", " HI OIL NO "),
        write(tmp_path / "a.txt", saved("Hi, öl\nno.\n")),
    )
    out, err = capsys.readouterr()
    assert [line.split()[4] for line in out.splitlines()] == ["Hi,", "öl", "no."] and "cannot spell öl" in err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("...", "has no words"),
        ("bon jour", "no word of the text is in the model's lexicon"),
        ("ion " * 20, "20 words need at least 2.40 s"),
    ],
)
def test_text_that_cannot_be_aligned_says_why(transcriber, text, message):
    with pytest.raises(AsrkitError, match=message):
        transcriber.align(speak(" HI "), text, 16000)


def test_the_wrong_text_is_suspected(transcriber, messages):
    transcriber.align(speak(" HI HI HI "), "hi hi hi", 16000)
    assert not messages
    transcriber.align(speak(" HI HI HI "), "lo no lo", 16000)
    assert "fits the audio poorly" in messages[0]


def test_lhotse_reads_an_aligned_manifest(exported, tmp_path, capsys):
    recording = lhotse.Recording.from_file(recorded(tmp_path / "a.wav", " HI LO   NO ION "))
    said = [("one", 0, 1.05, "hi lo"), ("two", 1.2, 1.2, "no ion"), ("three", 0, 0.1, "hi lo no")]
    segments = lhotse.SupervisionSet.from_segments(
        lhotse.SupervisionSegment(key, "a", start, length, text=text) for key, start, length, text in said
    )
    recordings = lhotse.RecordingSet.from_recordings([recording])
    paths = [tmp_path / f"{name}.jsonl.gz" for name in ("recordings", "supervisions", "cuts")]
    cuts = lhotse.CutSet.from_manifests(recordings, segments).trim_to_supervisions(keep_overlapping=False)
    for path, manifest in zip(paths, (recordings, segments, cuts)):
        manifest.to_file(path)
    for inputs in (paths[:2], paths[2:]):
        with pytest.raises(SystemExit, match="1 of 3 failed"):
            asrkit("align", exported, *inputs, "--output", tmp_path / "out.jsonl.gz")
        items = lhotse.load_manifest(tmp_path / "out.jsonl.gz")
        found = {each.id: each.alignment for item in items for each in getattr(item, "supervisions", [item])}
        assert not found["three"] and [item.symbol for item in found["one"]["phone"]] == list("HILO")
        assert [(item.symbol, round(item.start / 0.45)) for item in found["two"]["word"]] == [
            ("no", 3),
            ("ion", 4),
        ]
        assert "three: 3 words need" in capsys.readouterr().err


def test_a_command_in_a_manifest_is_not_run(exported, tmp_path, capsys):
    cut = lhotse.Recording.from_file(recorded(tmp_path / "a.wav", " HI ")).to_cut().to_dict()
    cut["supervisions"] = [{"id": "a", "recording_id": "a", "start": 0, "duration": 0.5, "text": "hi"}]
    cut["recording"]["sources"][0].update(type="command", source=f"touch {tmp_path / 'ran'}")
    with pytest.raises(SystemExit, match="1 of 1 failed"):
        asrkit("align", exported, write(tmp_path / "cuts.jsonl", json.dumps(cut)))
    assert "comes from a command" in capsys.readouterr().err and not (tmp_path / "ran").exists()


def test_a_hugging_face_model_gives_what_its_own_library_does(monkeypatch, tmp_path):
    import transformers as hf

    vocabulary = {token: index for index, token in enumerate(["|", *"abcde", "<pad>"])}
    tokenizer = hf.Wav2Vec2CTCTokenizer(write(tmp_path / "vocab.json", json.dumps(vocabulary)))
    processor = hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(), tokenizer)
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "conv_dim": [16] * 7,
    }
    model = hf.Wav2Vec2ForCTC(
        hf.Wav2Vec2Config(vocab_size=7, pad_token_id=6, initializer_range=1.0, **sizes)
    ).eval()
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    samples = speak(" HI LO ION ")
    best = model(**processor(samples, sampling_rate=16000, return_tensors="pt")).logits.argmax(2)
    expected, transcriber = processor.batch_decode(best)[0].split(), Transcriber(tmp_path, vad=False)
    said = transcriber.transcribe(samples, 16000)
    assert len(expected) > 2 and said.text.split() == expected
    first_letter = int(torch.nonzero((best[0] > 0) & (best[0] < 6))[0])
    start = said.words[0].start
    assert start == transcriber.align(samples, said.text, 16000).words[0].start
    assert start == pytest.approx(0.02 * first_letter, abs=0.06)
    assert transcriber.align(samples, "a 42", 16000).words[1].tokens[0].text == "SPN"

    soundfile.write(tmp_path / "a.wav", samples, 16000, "FLOAT")
    command = ["transcribe", tmp_path, tmp_path / "a.wav", "--vad", "false", "--output", tmp_path / "a.txt"]
    with pytest.raises(SystemExit, match="Leave out --chunk-ms"):
        asrkit(*command, "--chunk-ms", 320)
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    asrkit(*command, "--num-threads", torch.get_num_threads())
    assert (tmp_path / "a.txt").read_text().split() == expected
    assert os.environ["OMP_NUM_THREADS"] == str(torch.get_num_threads())
