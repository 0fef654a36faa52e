"""One `Model` behind every command, and the two ways in which a plugin file adds to it."""

import json
import runpy
import shutil
import subprocess
import sys

import pytest
import torch

from asrkit.core import AsrkitError
from asrkit.data import data_dir
from asrkit.decoding import pipeline
from asrkit.inference import Model, Transcriber, model_parts, prepared_sets
from asrkit.models.heads.registry import HEADS
from tests.inference.test_neural_lm import train_lm
from tests.inference.test_one_pipeline import SCALES, asrkit, decoded, example, transcribed
from tests.inference.test_transcribe import recorded
from tests.programs import CONVNET, RECIPE, ROOT, TONES, error_counts, speak
from tests.variants import write

DURATION_FAMILY = '''
"""A network with no CTC layer, whose own search skips the frames that each token lasts."""
import numpy as np

from asrkit.decoding import HeadSearch, NetworkOutput, Word, register_search
from asrkit.decoding.result import DecodeResult
from asrkit.inference import Network, register_family


class DurationSearch(HeadSearch):
    needs_encoder = True

    def search_all(self, outputs, graph, config, scales, with_lattice):
        return [self.search_one(output.encoded.argmax(1), graph) for output in outputs]

    def search_one(self, tokens, graph):
        frames = [0]
        while frames[-1] < len(tokens):
            frames.append(frames[-1] + self.weights["durations"][tokens[frames[-1]]])
        frames = np.array([frame for frame in frames[:-1] if tokens[frame]], int)
        labels = np.array([graph.words.index(graph.tokens[token]) for token in tokens[frames]], int)
        return DecodeResult(graph.spell(labels), labels, frames, complete=True)


class Durations(Network):
    capabilities = frozenset({"transcription", "frame scores"})
    head_search = "durations"
    frame_seconds = 0.05

    def __init__(self, name, config, language):
        super().__init__(name)
        self.tokens = ["<blk>", *(f"\\N{LOWER ONE EIGHTH BLOCK}{name}" for name in config["pitches"])]
        self.bins = [round(pitch * self.frame_seconds) for pitch in config["pitches"].values()]

    def head_weights(self):
        return {"durations": np.array([1] + [3] * len(self.bins))}

    def compute_output(self, samples, rate):
        size = round(self.frame_seconds * rate)
        spectra = np.abs(np.fft.rfft(samples[: len(samples) // size * size].reshape(-1, size)))
        encoded = np.column_stack([np.full(len(spectra), 10.0), spectra[:, self.bins]])
        return NetworkOutput(np.empty((len(encoded), 0)), encoded)

    def time_words(self, result, output, pipeline, lexicon):
        starts = (result.label_frames * self.frame_seconds).tolist()
        return [Word(word, start, start + 0.15, 1.0) for word, start in zip(result.words, starts)]


register_search("durations", DurationSearch)
register_family("durations", Durations)
'''


@pytest.fixture(autouse=True)
def unload_plugins():
    """A command's plugins end with its process. These tests run commands in this one."""

    def unload():
        for registry in (HEADS, model_parts.FAMILIES, pipeline._SEARCHES):
            for name in ("two-layer", "pitch-names", "durations"):
                registry.pop(name, None)
        for name in ("my_search", "my_family"):
            sys.modules.pop(f"asrkit_plugin_{name}", None)

    unload()  # tests/test_manual.py runs the same examples
    yield unload
    unload()


@pytest.fixture
def exp(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "exp", ignore=lambda *_: ["decode"])


def model_folder(folder, model_type):
    folder.mkdir()
    write(folder / "config.json", json.dumps({"model_type": model_type, "pitches": TONES}))
    return folder


def test_the_manuals_family_transcribes_without_torch_and_refuses_what_needs_frame_scores(tmp_path):
    plugin = example("using.md", "my_family.py", tmp_path)
    audio = recorded(tmp_path / "a.wav", " HI NO ")
    model = [model_folder(tmp_path / "model", "pitch-names"), audio]
    program = "import sys, asrkit.cli; asrkit.cli.main(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", program, "transcribe", *model, "--plugin", plugin, "--vad", "false"]
    printed = subprocess.check_output([*command, "--format", "ctm"], cwd=ROOT, text=True)
    words = [(fields[4], float(fields[2])) for fields in map(str.split, printed.splitlines())]
    assert words == [("H", 0.15), ("I", 0.3), ("N", 0.6), ("O", 0.75)]

    text = write(tmp_path / "a.txt", "H I\n")
    for words, refusal in [
        (["transcribe", *model, "--lm", text], "has no frame scores"),
        (["transcribe", *model, "--phrases", text], "has no frame scores"),
        (["segment", *model, text, "--output-dir", tmp_path / "out"], "has no frame scores"),
        (["transcribe", *model, "--chunk-ms", 320], "cannot stream"),
        (["align", *model, text], "has no CTC layer"),
    ]:
        with pytest.raises(SystemExit, match=refusal):
            asrkit(*words, "--plugin", plugin)
    with pytest.raises(AsrkitError, match="cannot be trained"):
        Model.load(model[0], needs=["training"])


def test_one_file_adds_a_family_with_its_own_search_and_no_ctc_layer(tmp_path):
    runpy.run_path(write(tmp_path / "durations.py", DURATION_FAMILY))
    transcriber = Transcriber(model_folder(tmp_path / "model", "durations"), vad=False)
    result = transcriber.transcribe(speak(" HII NO "), 16000)
    assert result.text == "H I I N O"  # a CTC search would merge the two
    assert [word.start for word in result.words] == pytest.approx([0.15, 0.3, 0.45, 0.75, 0.9])
    with pytest.raises(AsrkitError, match="has no CTC layer"):
        transcriber.transcribe(speak(" HI "), 16000, grammar=["H I"])


def test_the_manuals_head_is_decoded_and_exported_with_its_own_search(
    recipe, tmp_path, capsys, unload_plugins
):
    plugin = ["--plugin", example("decoding.md", "my_search.py", tmp_path)]
    exp = recipe.train(tmp_path / "exp", *plugin, "--loss", "two-layer", "--hidden-dim", 32, base=CONVNET)
    asrkit("export", exp, tmp_path / "model", *plugin, *SCALES, "--torchscript", "false")

    # Without its CTC layer, only the head's own search can still recognise anything.
    checkpoint = torch.load(exp / "epoch-10.pt")
    checkpoint["model"]["acoustic.output.weight"].zero_()
    torch.save(checkpoint, exp / "epoch-10.pt")
    recipe.decode(exp, *plugin, *SCALES)
    errors, words = error_counts(capsys.readouterr().out)
    assert errors <= words / 10
    recipe.decode(exp, *plugin, *SCALES, "--method", "ctc-decoding")
    assert error_counts(capsys.readouterr().out)[0] > words / 2

    onnx = [tmp_path / "model", tmp_path, "--runtime", "onnx"]
    assert transcribed(recipe, *onnx, *plugin) == decoded(exp, "epoch-10-1best")
    with pytest.raises(SystemExit, match='sherpa-onnx lacks the search "two-layer"'):
        asrkit("export", exp, tmp_path / "sherpa", *plugin, "--sherpa-onnx")
    unload_plugins()
    with pytest.raises(SystemExit, match=r'needs the search "two-layer".*--plugin'):
        transcribed(recipe, *onnx)


def test_a_checkpoint_is_the_model_of_its_epoch_in_every_command(recipe, exp, tmp_path):
    recipe.decode(exp, "--epoch", 2, *SCALES)
    expected = decoded(exp, "epoch-2-1best")
    assert transcribed(recipe, exp / "epoch-2.pt", tmp_path, *SCALES) == expected
    asrkit(
        "export", exp / "epoch-2.pt", tmp_path / "model", *SCALES, "--onnx", "false", "--torchscript", "false"
    )
    assert transcribed(recipe, tmp_path / "model", tmp_path) == expected
    weights = Model.load(tmp_path / "model").network.weights
    assert all(map(torch.equal, weights.values(), torch.load(exp / "epoch-2.pt")["model"].values()))

    with pytest.raises(AsrkitError, match="epoch and avg apply to an exp/ folder"):
        Model.load(exp / "epoch-2.pt", epoch=3)
    with pytest.raises(AsrkitError, match="belongs to an export"):
        Model.load(tmp_path / "model" / "model.pt").build_pipeline()


def in_half_precision(checkpoint, path):
    """Save the weights in half precision, without the optimiser's state."""
    contents = {key: value for key, value in torch.load(checkpoint).items() if key != "sync"}
    model = {
        name: each.half() if each.is_floating_point() else each for name, each in contents["model"].items()
    }
    path.parent.mkdir(exist_ok=True)
    torch.save(contents | {"model": model}, path)
    return path


def test_a_lone_checkpoint_in_half_precision_decodes_and_exports_and_nothing_is_written_beside_it(
    recipe, exp, tmp_path, capsys
):
    kept = in_half_precision(exp / "epoch-8.pt", tmp_path / "kept" / "best.pt")
    run = train_lm(tmp_path, 40 * ["LO HI", "NO ION"])
    lm = in_half_precision(run / "best_model.pt", kept.with_name("lm.pt"))
    results = tmp_path / "results"
    rescoring = ["--method", "whole-lattice-rescoring", "--num-paths", 5, "--neural-lm"]
    recipe.decode(exp, *rescoring, run)
    recipe.decode(results, "--checkpoint", kept, *rescoring, lm)
    method = "whole-lattice-rescoring-neural"
    assert decoded(results, f"best-{method}") == decoded(exp, f"epoch-8-{method}")

    recipe.decode(results, "--checkpoint", kept, "--adapt-to-speakers")
    errors, words = error_counts(capsys.readouterr().out)
    assert errors <= words / 10 and decoded(results, "best-1best-adapted")
    recipe.decode(results, "--checkpoint", kept, "--conditions", "--condition-utterances", 2)
    assert (results / "decode/best-1best/conditions-dev-clean-2.md").is_file()

    asrkit("export", kept, tmp_path / "model", "--data-dir", recipe.data, "--torchscript", "false")
    assert transcribed(recipe, tmp_path / "model", tmp_path) == decoded(results, "best-1best")
    assert set(kept.parent.iterdir()) == {kept, lm}
    with pytest.raises(SystemExit, match=r"absent\.pt is no export, no checkpoint"):
        recipe.decode(results, "--checkpoint", kept.with_name("absent.pt"))


def test_a_transducer_in_half_precision_gives_its_words(recipe, exports, tmp_path):
    exp, _ = exports("transducer of characters")
    kept = in_half_precision(exp / "last.pt", tmp_path / "kept" / "best.pt")
    assert transcribed(recipe, kept, tmp_path, *SCALES) == transcribed(recipe, exp, tmp_path, *SCALES)


def test_only_tune_decodes_the_tuning_set_and_no_attribute_does(exp):
    model = Model.load(exp)
    for part in (model, model.network, model.language, model.prepared_sets, Transcriber(model)):
        for name in dir(part):
            if not name.startswith("_"):
                getattr(part, name)
    untuned = model.build_pipeline()
    assert not untuned.given_scales and not (exp / "decode").exists()

    tuned = model.tune(untuned)
    (cached,) = exp.glob("decode/epoch-8-1best/tuned-*.json")
    assert tuned.given_scales["lm_scale"] == json.loads(cached.read_text())["lm_scale"]
    cached.write_text(json.dumps(json.loads(cached.read_text()) | {"lm_scale": 0.123}))
    assert Transcriber(exp).prepare_pipeline().scales["lm_scale"] == 0.123


def test_librispeechs_script_prints_and_writes_what_decode_main_does(
    recipe, exp, tmp_path, capsys, monkeypatch
):
    flags = ["--epoch", 3, "--avg", 2, "--cer", "--test-sets", "dev-clean,dev-clean-2", "--word-penalty", 1]
    flags += ["--phrases", write(tmp_path / "phrases.txt", "HI LO\n")]

    def results():
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("%")]
        paths = [path for path in exp.glob("decode/epoch-*/*") if path.suffix in (".txt", ".json")]
        return lines, {path: path.read_text() for path in paths}

    recipe.decode(exp, *flags)
    expected = results()
    shutil.rmtree(exp / "decode")
    monkeypatch.setattr(
        sys, "argv", list(map(str, ["decode.py", "--data-dir", recipe.data, "--exp-dir", exp, *flags]))
    )
    runpy.run_path(str(RECIPE / "decode.py"), run_name="__main__")
    assert len(expected[0]) == 4 and results() == expected


def test_the_training_speakers_are_read_once_for_all_test_sets(recipe, exp, capsys, monkeypatch):
    opened = []
    read = prepared_sets.read_manifest
    monkeypatch.setattr(prepared_sets, "read_manifest", lambda path: opened.append(path) or read(path))
    recipe.decode(exp, *SCALES, "--test-sets", "dev-clean,train-clean-5,dev-clean-2")
    assert opened == [data_dir.DataDir(recipe.data).supervisions_path("train-clean-5")]
    notes = [line for line in capsys.readouterr().out.splitlines() if "training has" in line]
    assert notes == ["train-clean-5: training has 1 of its 1 speaker(s), so new voices will do worse"]
