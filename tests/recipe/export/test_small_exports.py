"""Exports that run without torch, within a size, and in sherpa-onnx."""

import re
import sys

import numpy as np
import pytest
import sherpa_onnx
import soundfile

from asrkit.cli import main
from asrkit.core import AsrkitError
from asrkit.data.features import FeatureConfig, compute_features, numpy_features
from asrkit.inference import Model, Transcriber
from asrkit.recipe.export.size_limit import folder_bytes
from tests.programs import CONVNET, run, speak

TEXTS = {"a": "LO HI NO", "b": "ION ION LO", "c": "NO"}


@pytest.fixture
def recordings(tmp_path):
    for name, text in TEXTS.items():
        soundfile.write(tmp_path / f"{name}.wav", speak(f" {text} "), 16000)
    return sorted(tmp_path.glob("*.wav"))


def export(*words):
    main(["export", *map(str, words)])


@pytest.mark.parametrize("kind", ["fbank", "mfcc", "mel"])
@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_features_without_torch_are_those_of_training(kind, rate):
    if kind == "mel":
        pytest.importorskip("torchaudio")
    samples = np.random.default_rng(0).normal(0, 0.1, rate + 77).astype(np.float32)
    config = FeatureConfig(kind, 8000, 40)
    expected = compute_features(samples, rate, config)
    np.testing.assert_allclose(numpy_features(samples, rate, config), expected, atol=0.02)


@pytest.mark.parametrize("head", ["mmi", "transducer of characters"])
def test_onnx_imports_neither_torch_nor_lhotse(exports, recordings, head):
    program = "import sys; from asrkit.cli import main; main(sys.argv[1:]); print({'torch', 'lhotse'} & {*sys.modules})"
    command = ["transcribe", exports(head)[1], recordings[0], "--runtime", "onnx", "--phrases", "/dev/null"]
    printed = run(sys.executable, "-c", program, *command, "--vad", "true")
    assert "LO HI NO" in printed
    assert printed.endswith("set()\n")


def num_arcs(export):
    return len(np.load(export / "graph.npz")["target"])


def test_an_export_fits_its_size_and_says_what_that_costs(exports, tmp_path, capsys):
    exp, whole = exports("mmi")
    needed = [
        "model.int8.onnx",
        "chunk.int8.onnx",
        "graph.npz",
        "lexicon.txt",
        "tokens.txt",
        "normalization.yaml",
    ]
    needed += ["optional_silence.txt", *(path.name for path in whole.glob("g2p*"))]
    limit = sum((whole / name).stat().st_size for name in needed) + 4000 - 600
    export(exp, tmp_path / "compressed", "--max-size", limit / 1e6)
    assert folder_bytes(tmp_path / "compressed") <= limit
    assert num_arcs(tmp_path / "compressed") == num_arcs(whole)

    limit -= (
        (whole / "graph.npz").stat().st_size - (tmp_path / "compressed" / "graph.npz").stat().st_size - 570
    )
    export(exp, tmp_path / "small", "--max-size", limit / 1e6)
    assert re.search(r"MB: WER \S+ on dev-clean, and \S+ at full size", capsys.readouterr().out)
    assert folder_bytes(tmp_path / "small") <= limit
    assert num_arcs(tmp_path / "small") < num_arcs(whole)
    assert not (tmp_path / "small" / "model.pt").exists()
    assert Transcriber(tmp_path / "small", vad=False).transcribe(speak(" HI ION "), 16000).text == "HI ION"
    with pytest.raises(AsrkitError, match="only the 8-bit model"):
        Model.load(tmp_path / "small", needs=["training"])
    with pytest.raises(SystemExit, match="with a unigram LM the export still takes"):
        export(exp, tmp_path / "tiny", "--max-size", 0.01)
    assert not (tmp_path / "tiny").exists()


def sherpa_transcripts(folder, recordings, *flags):
    printed = run(sys.executable, "-I", folder / "sherpa-onnx" / "transcribe.py", *recordings, *flags)
    return dict(re.findall(r"^([abc]) (.*)$", printed, re.MULTILINE))


@pytest.mark.parametrize("head", ["mmi", "transducer of characters"])
@pytest.mark.parametrize("flags", [[], ["--int8"], ["--streaming"], ["--streaming", "--int8"]], ids=" ".join)
def test_sherpa_onnx_runs_an_export(exports, recordings, head, flags):
    assert sherpa_transcripts(exports(head)[1], recordings, *flags) == TEXTS


def test_sherpa_onnx_runs_ctc_without_a_graph(recipe, recordings, tmp_path):
    exp = recipe.train(
        tmp_path / "exp", "--loss", "ctc", "--tokens", "bpe_12", "--num-epochs", 20, base=CONVNET
    )
    export(exp, tmp_path / "out", "--sherpa-onnx", "--method", "ctc-decoding", "--torchscript", "false")
    assert not (tmp_path / "out" / "sherpa-onnx" / "HLG.fst").exists()
    assert sherpa_transcripts(tmp_path / "out", recordings) == TEXTS


def test_sherpa_onnx_batches_streams(exports):
    folder = exports("mmi")[1] / "sherpa-onnx"
    recognizer = sherpa_onnx.OnlineRecognizer.from_zipformer2_ctc(
        str(folder / "tokens.txt"), str(folder / "streaming-model.onnx"), ctc_graph=str(folder / "HLG.fst")
    )
    streams = [recognizer.create_stream() for _ in TEXTS]
    for stream, text in zip(streams, TEXTS.values()):
        stream.accept_waveform(16000, speak(f" {text}    "))
    while ready := [stream for stream in streams if recognizer.is_ready(stream)]:
        recognizer.decode_streams(ready)
    words = (folder / "words.txt").read_text().split()[::2]
    found = [
        " ".join(words[index] for index in recognizer.get_result_all(stream).words) for stream in streams
    ]
    assert found == list(TEXTS.values())


def test_what_sherpa_onnx_cannot_run_is_refused(exports, tmp_path):
    with pytest.raises(SystemExit, match="without a lexicon"):
        export(exports("transducer of phones")[0], tmp_path / "out", "--sherpa-onnx")
    with pytest.raises(SystemExit, match="no second pass"):
        export(exports("mmi")[0], tmp_path / "out", "--sherpa-onnx", "--method", "nbest")


def test_the_folder_for_sherpa_onnx_fits_the_size_by_itself(exports, recordings, tmp_path):
    exp, whole = exports("mmi")
    full = whole / "sherpa-onnx"
    in_float = sum(path.stat().st_size for path in full.glob("*.onnx") if "int8" not in path.name)
    limit = folder_bytes(full) - in_float - 300
    export(exp, tmp_path / "out", "--sherpa-onnx", "--torchscript", "false", "--max-size", limit / 1e6)
    assert folder_bytes(tmp_path / "out" / "sherpa-onnx") <= limit
    assert "| asrkit, with the LM of sherpa-onnx/ |" in (tmp_path / "out" / "README.md").read_text()
    assert sherpa_transcripts(tmp_path / "out", recordings, "--streaming") == TEXTS
