"""Parakeet as a `Model`: tiny random models against transformers, and the timing and alignment of given words."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch

from asrkit.cli import main
from asrkit.core.errors import AsrkitError
from asrkit.decoding.alignment.coarse_times import refine_coarse_times
from asrkit.decoding.alignment.text_alignment import align_text, spell_text
from asrkit.decoding.timed.words import Token, Word
from asrkit.inference import Transcriber
from asrkit.inference.letters import alignment_model
from asrkit.inference.model import Model
from asrkit.inference.model_parts import audio_cues
from asrkit.inference.parakeet import parakeet_features
from tests.pretend_gpu import pretend_gpu

transformers = pytest.importorskip("transformers")
RATE = 16000
PIECES = ["<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz", "▁The", "▁a", "▁on", ".", "▁да", "▁нет", "ж", "ü"]


def write_model(folder, kind, cyrillic_bias=0):
    encoder = {
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 256,
        "subsampling_conv_channels": 8,
        "num_mel_bins": 32,
        "attention_bias": kind == "ctc",
        "convolution_bias": kind == "ctc",
        "scale_input": kind == "ctc",
    }
    blank = len(PIECES)
    torch.manual_seed(0)
    if kind == "ctc":
        config = transformers.ParakeetCTCConfig(
            encoder_config=encoder, vocab_size=blank + 1, pad_token_id=blank
        )
        model = transformers.ParakeetForCTC(config)
    else:
        config = transformers.ParakeetTDTConfig(
            encoder_config=encoder,
            vocab_size=blank + 1,
            blank_token_id=blank,
            pad_token_id=0,
            decoder_hidden_size=24,
            durations=[0, 1, 2],
        )
        model = transformers.ParakeetForTDT(config)
        model.generation_config.decoder_start_token_id = blank
        model.generation_config.suppress_tokens = [blank + 1, blank + 2, blank + 3]
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            if weight.dim() > 1:
                weight.normal_(std=weight[0].numel() ** -0.5)
            elif weight.is_floating_point():
                weight += 0.2 * torch.rand_like(weight)
            if name in ("ctc_head.bias", "joint.head.bias"):
                weight[0] = -100  # asrkit never outputs <unk>
                weight[blank + 1 : blank + 2] = -100  # transformers may never leave a frame after duration 0
                weight[PIECES.index("ж")] += cyrillic_bias
    model.eval().save_pretrained(folder)
    vocab = {piece: index for index, piece in enumerate(PIECES)}
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocab}, "added_tokens": []}))
    return model


@pytest.fixture(scope="module", params=["tdt", "ctc"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, write_model(folder, request.param)


@pytest.fixture
def float32(monkeypatch):
    monkeypatch.setenv("ASRKIT_PRECISION", "float32")


def sound(seconds, seed=0):
    """Return noise whose level and colour keep changing."""
    rng = np.random.default_rng(seed)
    parts = [
        np.convolve(rng.normal(size=800), rng.normal(size=4), "same") for _ in range(int(20 * seconds) + 1)
    ]
    return 0.03 * np.concatenate(parts)[: round(seconds * RATE)].astype(np.float32)


def their_inputs(samples, bins=32):
    return transformers.ParakeetFeatureExtractor(bins)(samples, sampling_rate=RATE, return_tensors="pt")


def their_output(model, samples):
    inputs = their_inputs(samples)
    with torch.no_grad():
        if model.config.model_type == "parakeet_ctc":
            output = model(**inputs).logits[0].log_softmax(1).roll(1, 1)
        else:
            output = model.get_audio_features(**inputs).pooler_output[0]
    return output[: -(-int(inputs.attention_mask.sum()) // 8)].numpy()


def own_outputs(folder, audio):
    outputs = Model.load(folder).network.compute_outputs([(samples, RATE) for samples in audio])
    return [output.log_probs if output.encoded is None else output.encoded for output in outputs]


def relative_errors(saved, audio):
    pairs = zip(own_outputs(saved[0], audio), (their_output(saved[1], samples) for samples in audio))
    return [np.linalg.norm(own - theirs) / np.linalg.norm(theirs - theirs.mean(0)) for own, theirs in pairs]


@pytest.mark.parametrize("bins", [80, 128])
def test_features_equal_those_of_transformers(bins):
    samples = sound(1.003)
    theirs = their_inputs(samples, bins).input_features[0, :-1]
    np.testing.assert_allclose(parakeet_features(samples, RATE, bins), theirs, atol=2e-3)


def test_each_output_of_a_padded_batch_equals_that_of_transformers(saved, float32):
    assert max(relative_errors(saved, [sound(each) for each in (0.77, 4.1, 0.15, 1.3, 1.28)])) < 1e-3


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_a_lower_precision_is_close_and_is_converted_once(saved, precision, monkeypatch, messages):
    monkeypatch.setenv("ASRKIT_PRECISION", precision)
    for _ in range(2):
        assert 1e-3 < max(relative_errors(saved, [sound(0.8), sound(1.3)])) < 0.1
    assert sum("converting" in message for message in messages) == 1


def test_changed_weights_are_converted_again(tmp_path, monkeypatch):
    monkeypatch.setenv("ASRKIT_PRECISION", "int8")
    model = write_model(tmp_path, "ctc")
    Model.load(tmp_path)
    model.ctc_head.weight.data.neg_()
    model.save_pretrained(tmp_path)
    assert relative_errors((tmp_path, model), [sound(1)])[0] < 0.1


@pytest.mark.parametrize("bfloat16", [True, False])
def test_a_gpu_runs_one_batch_in_half_precision(saved, bfloat16):
    audio = [sound(each) for each in (0.5, 4, 1.3)]
    expected = [their_output(saved[1], samples) for samples in audio]
    with pretend_gpu(bfloat16=bfloat16) as gpu:
        network = Model.load(saved[0]).network
        before = len(gpu.waits)
        outputs = network.compute_outputs([(samples, RATE) for samples in audio])
        waits = len(gpu.waits) - before
    assert 1 <= waits <= 2  # the features go there, and the output comes back
    for output, theirs in zip(outputs, expected):
        own = output.log_probs if output.encoded is None else output.encoded
        assert 1e-4 < np.linalg.norm(own - theirs) / np.linalg.norm(theirs - theirs.mean(0)) < 0.1


def test_the_words_are_those_of_transformers(saved, float32):
    folder, model = saved
    samples = sound(3.01)
    ids = model.generate(**their_inputs(samples), return_dict_in_generate=True, max_new_tokens=99).sequences[
        0
    ]
    if model.config.model_type == "parakeet_ctc":
        ids = ids.unique_consecutive()
    expected = "".join(PIECES[each] for each in ids if each < len(PIECES)).replace("▁", " ").split()
    words = Transcriber(folder, vad=False).transcribe(samples, RATE).words
    assert [word.text for word in words] == expected
    assert len("".join(expected)) > 10
    times = [time for word in words for time in (word.start, word.end)]
    assert times == sorted(times)


@pytest.mark.parametrize("kind", ["tdt", "ctc"])
def test_a_language_keeps_out_the_letters_of_others(kind, tmp_path):
    write_model(tmp_path, kind, cyrillic_bias=10)

    def letters(language):
        transcriber = Transcriber(tmp_path, vad=False, language=language)
        return set(transcriber.transcribe(sound(5), RATE).text)

    assert "ж" in letters(None)
    english = "".join(letters("en-GB"))
    assert english.strip()
    assert english.isascii()


@pytest.mark.parametrize("length", [0, 1, 319, 400])
def test_the_shortest_audio_gives_finite_outputs(saved, length):
    assert np.isfinite(own_outputs(saved[0], [sound(1)[:length]])[0]).all()


def test_files_that_share_batches_get_their_own_words_and_errors(saved, float32, tmp_path, capsys):
    paths = [tmp_path / f"{index}.wav" for index in range(4)]
    for index, seconds in ((0, 2), (2, 1.5), (3, 50)):
        soundfile.write(paths[index], sound(seconds, index), RATE)
    paths[1].write_text("no audio")
    with pytest.raises(SystemExit, match="1 of 4 failed"):
        main(["transcribe", str(saved[0]), *map(str, paths), "--vad", "false"])
    printed = capsys.readouterr()
    transcriber = Transcriber(saved[0], vad=False)
    assert printed.out.splitlines() == [f"{i} {transcriber.transcribe(paths[i]).text}" for i in (0, 2, 3)]
    assert "1.wav: the file is not audio" in printed.err


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"needs": ["streaming"]}, "cannot stream"),
        ({}, {"language": "zh"}, 'no language "zh"'),
        ({}, {"language": "ru"}, "cannot write the language"),
        ({"hidden_act": "gelu"}, {}, "hidden_act gelu"),
        ({}, {}, "has no model.safetensors"),
    ],
)
def test_what_it_cannot_do_is_refused_without_weights(saved, tmp_path, change, options, message):
    config = json.loads((saved[0] / "config.json").read_text())
    config["encoder_config"] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    shutil.copy(saved[0] / "tokenizer.json", tmp_path)
    with pytest.raises(AsrkitError, match=message):
        Model.load(tmp_path, **options)


def test_truncated_weights_and_those_of_another_size_are_named(saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    config["encoder_config"]["intermediate_size"] = 128
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(AsrkitError, match="do not match"):
        Model.load(folder)
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(AsrkitError, match="damaged"):
        Model.load(folder)


def test_a_text_is_aligned_whatever_the_model_wrote_for_it(saved):
    model = alignment_model(Model.load(saved[0]))
    heard = [
        ("Mister", 0.2, 0.6),
        ("Kwilter", 0.6, 1.2),
        ("sold", 1.8, 2.2),
        ("21", 2.2, 3.0),
        ("apples.", 3.0, 3.6),
    ]
    scores = model.network.score_letters([Word(*each, 0.9) for each in heard], 200)
    written = spell_text("MISTER QUILTER, SOLD TWENTY-ONE APPLES", model.tokenizer, "text")
    words = align_text(scores, written, model.tokenizer, model.network.frame_seconds, "text").words
    times = [(word.start, word.end) for word in words]
    np.testing.assert_allclose(times, [each[1:] for each in heard], atol=0.03)
    assert [word.confidence < 0.99 for word in words] == [False, True, False, False, False]


def test_check_ranks_last_the_transcript_that_the_model_hears(saved, float32, tmp_path, capsys):
    transcriber = Transcriber(saved[0], vad=False)
    for index in range(3):
        soundfile.write(tmp_path / f"{index}.wav", sound(2, index), RATE, "FLOAT")
        heard = transcriber.transcribe(tmp_path / f"{index}.wav").text
        (tmp_path / f"{index}.txt").write_text(heard.upper() if index == 1 else "Quickly judge my vox")
    main(["check", str(tmp_path), "--model", str(saved[0]), "--worst", "3"])
    ranking = capsys.readouterr().out.split("fit worst")[1].splitlines()[1:4]
    assert ["Quickly" in line for line in ranking] == [True, True, False]


def test_times_on_frames_of_80_ms_are_refined_to_the_sounds(unpacked):
    from praatio import textgrid

    rng = np.random.default_rng(0)
    errors = {"coarse": [], "refined": []}
    for path in sorted(unpacked("word_times").glob("5652*.TextGrid"))[:5]:
        true = textgrid.openTextgrid(str(path), includeEmptyIntervals=False).getTier("words").entries
        times = np.array([entry[:2] for entry in true])
        coarse = np.sort(
            np.round((times + rng.normal(0.03, 0.07, times.shape)).ravel() / 0.08) * 0.08
        ).reshape(-1, 2)
        words = [
            Word(entry.label, *each, 1, (Token(entry.label, *each),)) for entry, each in zip(true, coarse)
        ]
        refined = refine_coarse_times(
            words, audio_cues(*soundfile.read(path.with_suffix(".flac"), dtype="float32"))
        )
        errors["coarse"] += list(abs(coarse - times))
        errors["refined"] += list(abs([(word.start, word.end) for word in refined] - times))
    assert np.mean(errors["refined"]) < 0.04 < 0.05 < np.mean(errors["coarse"])
