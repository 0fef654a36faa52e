"""Exports of open models and of their descendants, in the real sherpa-onnx and in plain transformers."""

import difflib
import json
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch

from asrkit.cli import main
from asrkit.core.errors import AsrkitError
from asrkit.core.machine import onnx_session
from asrkit.inference import Model, Transcriber
from asrkit.models import portable
from tests.inference.test_parakeet import RATE, sound, write_model
from tests.programs import RECIPE, ROOT, speak
from tests.recipe.train.test_adapting import hugging_face_model

hf = pytest.importorskip("transformers")
SCALES = ["--lm-scale", "0.1", "--blank-penalty", "0", "--word-penalty", "0"]


def export(source, out, *flags):
    main([str(word) for word in ("export", source, out, *flags)])
    return out


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        export(*arguments)
    assert not arguments[1].exists()
    return f"{stop.value}{capsys.readouterr().err}"


def in_sherpa(out, samples, int8=False):
    """Return the words that the export's own script finds."""
    script = runpy.run_path(str(out / "sherpa-onnx" / "transcribe.py"))
    settings = json.loads((out / "sherpa-onnx" / "settings.json").read_text())
    result = script["recognize"](script["load_recognizer"](settings, False, int8), samples, RATE, 0)
    return script["read_words"](result)


def in_transformers(out, samples):
    text = hf.pipeline("automatic-speech-recognition", str(out / "hugging-face"))(samples)["text"]
    return text.split()


def in_asrkit(model, samples, **options):
    return Transcriber(model, vad=False, **options).transcribe(samples, RATE).text.split()


def scores(model, samples, **options):
    network = Model.load(model, **options).network
    output = network.compute_output(samples, RATE)
    return np.exp(network.table.arrange(output.log_probs)) if output.log_probs.size else output.encoded


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected - expected.mean(0))


def letters_in_common(first, second):
    return difflib.SequenceMatcher(None, " ".join(first), " ".join(second), autojunk=False).ratio()


@pytest.mark.parametrize("kind", ["tdt", "ctc"])
def test_parakeet_gives_its_words_as_onnx_and_in_sherpa_onnx(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("ASRKIT_PRECISION", "float32")
    write_model(source := tmp_path / "source", kind)
    out = export(source, tmp_path / "out", "--sherpa-onnx", "--language", "en")
    samples = sound(3)
    words = in_asrkit(source, samples, language="en")
    expected = scores(source, samples, language="en")
    shutil.rmtree(source)
    assert len("".join(words)) > 10
    assert in_asrkit(out, samples) == in_asrkit(out, samples, runtime="onnx") == words
    assert 1e-4 < relative_error(scores(out, samples, runtime="onnx-int8"), expected) < 0.15
    # Its features differ a little, and are centred 80 samples later. A random model notices both.
    assert letters_in_common(in_sherpa(out, np.pad(samples, (80, 0))[:-80]), words) > 0.7
    assert in_sherpa(out, samples, int8=True)
    for path in out.glob("*.int8.onnx"):
        assert b"QuantizeLinear" in path.read_bytes(), path
    with pytest.raises(AsrkitError, match='exported for the language "en"'):
        Model.load(out, language="ru")


def test_the_transducers_predictor_and_joiner_compute_the_logits_of_transformers(tmp_path):
    model = write_model(source := tmp_path / "source", "tdt")
    out = export(source, tmp_path / "out")
    predictor, joiner = (onnx_session(out / f"{name}.onnx") for name in ("decoder", "joiner"))
    tokens = [model.config.blank_token_id, 5, 9]
    states = [np.zeros((model.decoder.lstm.num_layers, 1, 24), np.float32)] * 2
    for token in tokens:
        values = [np.int32([[token]]), np.int32([1]), *states]
        predicted, _, *states = predictor.run(
            None, dict(zip((each.name for each in predictor.get_inputs()), values))
        )
    frame = torch.randn(1, 24, 1)
    (logits,) = joiner.run(None, {"encoder_outputs": frame.numpy(), "decoder_outputs": predicted})
    with torch.no_grad():
        theirs = model.joint.head((frame[0, :, 0] + model.decoder(torch.tensor([tokens]))[0, -1]).relu())
    np.testing.assert_allclose(logits.ravel()[1:], theirs[1:], atol=1e-4)  # <unk> is forbidden


def test_a_graph_too_large_for_one_file_keeps_its_weights_beside_it(tmp_path, monkeypatch):
    monkeypatch.setenv("ASRKIT_PRECISION", "float32")
    monkeypatch.setattr(portable, "_MOST_ONNX_BYTES", 500_000)
    write_model(source := tmp_path / "source", "ctc")
    out = export(source, tmp_path / "out", "--sherpa-onnx").rename(tmp_path / "moved")
    assert (out / "model.int8.onnx").stat().st_size < 0.6 * (out / "model.onnx.data").stat().st_size
    samples = sound(2)
    expected = scores(source, samples)
    assert relative_error(scores(out, samples, runtime="onnx"), expected) < 1e-3
    assert relative_error(scores(out, samples, runtime="onnx-int8"), expected) < 0.15
    assert letters_in_common(in_sherpa(out, samples), in_sherpa(out, samples, int8=True)) > 0.6


def w2v_bert(folder):
    hugging_face_model(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = hf.Wav2Vec2BertConfig(vocab_size=7, pad_token_id=6, **sizes)
    for part in (hf.Wav2Vec2BertForCTC(config), hf.SeamlessM4TFeatureExtractor()):
        part.save_pretrained(folder)


@pytest.mark.parametrize("write", [hugging_face_model, w2v_bert])
def test_a_ctc_model_gives_the_same_words_in_every_form(tmp_path, write):
    write(source := tmp_path / "source")
    (source / "optimizer.pt").write_text("private")
    out = export(source, tmp_path / "out", "--sherpa-onnx", "--hugging-face")
    samples = sound(1.015)
    words = in_asrkit(source, samples)
    assert len("".join(words)) > 5 and not list(out.rglob("optimizer.pt"))
    assert in_asrkit(out, samples) == in_asrkit(out, samples, runtime="onnx") == words
    assert in_sherpa(out, samples) == in_transformers(out, samples) == words
    assert "None was measured" in (out / "README.md").read_text()


def test_a_small_export_has_a_card_with_its_licence_and_wer_and_runs_without_torch(recipe, tmp_path, capsys):
    hugging_face_model(source := tmp_path / "source")
    (source / "README.md").write_text("---\nlicense: mit\ndatasets: [tones, '<script>']\n---\n")
    full = export(source, tmp_path / "full")
    size = sum(path.stat().st_size for path in full.rglob("*") if "safetensors" not in path.name)
    size -= (full / "model.onnx").stat().st_size
    out = export(source, tmp_path / "out", "--data-dir", recipe.data, "--max-size", size / 1e6 + 0.01)
    assert not (out / "model.onnx").exists() and not list(out.rglob("*.safetensors"))

    capsys.readouterr()
    recipe.decode(tmp_path / "exp", "--model", source, "--test-sets", "dev-clean")
    rate = capsys.readouterr().out.partition("%WER ")[2].split()[0]
    card = (out / "README.md").read_text()
    assert f"| asrkit | {rate} |" in card and "| model.int8.onnx | " in card
    assert "licence is mit" in card and "`source`: tones\n" in card and str(tmp_path) not in card

    program = (
        "import sys, numpy; from asrkit.inference import Model;"
        f"Model.load({str(out)!r}).network.compute_output(numpy.ones(9), 8000); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_what_a_format_cannot_hold_is_refused_before_the_weights_are_read(trained, tmp_path, capsys):
    hugging_face_model(source := tmp_path / "source")
    (source / "model.safetensors").unlink()
    hf.Wav2Vec2FeatureExtractor(sampling_rate=8000).save_pretrained(source)
    out = tmp_path / "out"
    assert "sherpa-onnx does not compute the input" in refusal(capsys, source, out, "--sherpa-onnx")
    assert "--avg applies to a run of train.py" in refusal(capsys, source, out, "--avg", 2)
    assert "has no Hugging Face form" in refusal(capsys, trained, out, "--hugging-face")


def test_whisper_gives_its_words_in_sherpa_onnx_and_in_transformers(unpacked, tmp_path):
    samples, _ = soundfile.read(min(unpacked("word_times").glob("5652*.flac")), dtype="float32")
    out = export("openai/whisper-tiny", tmp_path / "out", "--sherpa-onnx")
    theirs = in_transformers(out, samples)
    assert len(theirs) > 1 and in_sherpa(out, samples) == theirs
    assert letters_in_common(in_asrkit(out, samples), theirs) > 0.8
    assert "huggingface.co/openai/whisper-tiny" in (out / "README.md").read_text()
    with pytest.raises(AsrkitError, match="not as ONNX"):
        Model.load(out, runtime="onnx")


def fine_tune(recipe, source, tokens):
    flags = (
        "--init-from",
        source,
        "--loss",
        "ctc",
        "--tokens",
        tokens,
        "--num-epochs",
        1,
        "--learning-rate",
        1e-6,
    )
    return recipe.train(source.with_name("exp"), *flags, "--valid-wer", "false", base=[])


@pytest.mark.parametrize(("tokens", "method"), [("char", "1best"), ("bpe_12", "ctc-decoding")])
def test_a_fine_tuned_wav2vec2_gives_the_same_words_in_every_form(recipe, tmp_path, tokens, method):
    hugging_face_model(source := tmp_path / "source")
    (source / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    exp = fine_tune(recipe, source, tokens)
    flags = [
        "--method",
        method,
        *SCALES[2 * (method != "1best") :],
        "--max-wer-loss",
        100,
        "--trained-share",
        1,
    ]
    out = export(exp, tmp_path / "out", "--sherpa-onnx", "--hugging-face", *flags)
    samples = np.concatenate([speak("HI NO LO"), sound(1)])[: 2 * RATE - 320]
    words = in_asrkit(out, samples)
    assert words and in_asrkit(out, samples, runtime="onnx") == words
    assert [word.upper() for word in in_sherpa(out, samples)] == words  # it writes <unk>

    own = scores(out, samples)
    assert relative_error(scores(out, samples, runtime="onnx-int8"), own) < 0.15
    processor = hf.AutoProcessor.from_pretrained(out / "hugging-face")
    model = hf.AutoModelForCTC.from_pretrained(out / "hugging-face")
    with torch.no_grad():  # asrkit pads the last frame's window
        logits = model(**processor(np.pad(samples, (0, 80)), sampling_rate=RATE, return_tensors="pt")).logits[
            0
        ]
    assert relative_error(logits.softmax(1).numpy(), own) < 0.02
    names = Model.load(out).tokens
    best = logits.argmax(1)
    spelt = "".join(names[each] for each in best.unique_consecutive() if each)
    assert processor.decode(best).split() == spelt.replace("▁", " ").split()
    card = (out / "README.md").read_text()
    assert "fine-tuned from `source`" in card and "license: apache-2.0" in card and "| hugging-face/" in card


def test_a_wav2vec2_with_a_raised_frame_rate_has_no_hugging_face_form(recipe, tmp_path, capsys):
    hugging_face_model(source := tmp_path / "source")
    flags = ["--init-from", source, "--loss", "ctc", "--tokens", "char", "--upsampling", 2, "--max-steps", 1]
    exp = recipe.train(tmp_path / "exp", *flags, "--valid-wer", "false", base=["--model-type", "huggingface"])
    assert "raise the frame rate" in refusal(
        capsys, exp, tmp_path / "out", "--hugging-face", "--trained-share", 1
    )


def test_a_fine_tuned_whisper_encoder_runs_as_onnx(recipe, tmp_path, capsys):
    sizes = {
        "d_model": 24,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 24,
        "decoder_ffn_dim": 24,
    }
    for part in (hf.WhisperModel(hf.WhisperConfig(**sizes)), hf.WhisperFeatureExtractor()):
        part.save_pretrained(source := tmp_path / "source")
    exp = fine_tune(recipe, source, "char")
    assert "has no class for a whisper encoder" in refusal(capsys, exp, tmp_path / "out", "--hugging-face")
    assert "only if it is a wav2vec2" in refusal(capsys, exp, tmp_path / "out", "--sherpa-onnx")
    out = export(exp, tmp_path / "out", *SCALES, "--max-wer-loss", 100)
    samples = sound(1.3)
    assert relative_error(scores(out, samples, runtime="onnx"), scores(out, samples)) < 1e-3
    assert relative_error(scores(out, samples, runtime="onnx-int8"), scores(out, samples)) < 0.15


def test_decode_scores_an_open_model_as_asrkit_score_does(recipe, tmp_path, capsys, monkeypatch):
    hugging_face_model(source := tmp_path / "source")
    flags = ["--data-dir", str(recipe.data), "--exp-dir", str(tmp_path / "exp"), "--model", str(source)]
    monkeypatch.setattr(sys, "argv", ["decode.py", *flags])
    runpy.run_path(str(RECIPE / "decode.py"), run_name="__main__")
    line, note = capsys.readouterr().out.splitlines()[-2:]
    folder = tmp_path / "exp" / "open-models" / "source"
    main(["score", *(str(folder / f"{kind}-dev-clean-2.txt") for kind in ("ref", "hyp")), "--normalize"])
    assert capsys.readouterr().out.strip() == line and "stand apart" in note

    key, *heard = (folder / "hyp-dev-clean-2.txt").read_text().splitlines()[0].split()
    audio = next(recipe.folder.rglob(f"{key}.flac"))
    assert heard and Transcriber(source, vad=False).transcribe(audio).text.split() == heard
    with pytest.raises(SystemExit) as stop:
        recipe.decode(tmp_path / "exp", "--model", source, "--method", "nbest")
    assert "method does nothing with model" in f"{stop.value}{capsys.readouterr().err}"
