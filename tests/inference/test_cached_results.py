"""The cache of a run's outputs and words: what it saves, and that each change of an input reaches the result."""

import dataclasses
import shutil
import sys
from functools import partial

import numpy as np
import pytest
import torch

from asrkit.core.plugins import load_plugin
from asrkit.decoding.pipeline import Pipeline
from asrkit.inference import Model, Scorer
from asrkit.inference.torch_network import TorchNetwork
from asrkit.lang.lm.lm_files import convert_arpa
from asrkit.lang.lm.ngram import load_lm
from asrkit.lang.text.normalization import Normalizer
from tests.programs import run
from tests.variants import write


@pytest.fixture
def folder(recipe, trained, tmp_path):
    shutil.copytree(trained, tmp_path / "exp", ignore=shutil.ignore_patterns("decode"))
    shutil.copytree(recipe.data, tmp_path / "data")
    return tmp_path


@pytest.fixture
def calls(monkeypatch):
    """The names of the slow steps that have run."""
    names = []

    def count(owner, name):
        step = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: names.append(name) or step(*arguments))

    count(TorchNetwork, "run_utterances")
    count(Pipeline, "decode_all")
    return names


def decode(folder, calls, change=lambda pipeline: pipeline):
    """Return the words and the steps that ran for them, after comparing them with those of the network itself."""
    model = Model.load(folder / "exp", data_dir=folder / "data")
    data, pipeline = model.prepared_sets, change(model.build_pipeline())
    utterances = data.utterances(data.sets.test)
    calls.clear()
    words = [result.words for result in data.decode(utterances, pipeline)]
    steps = list(calls)
    outputs = model.network.run_utterances(utterances, model.language.config.batching)
    assert words == [result.words for result in pipeline.decode_all(outputs)]
    return words, steps


def test_the_same_decode_runs_nothing_and_other_scales_run_only_the_search(folder, calls):
    words, steps = decode(folder, calls)
    assert steps == ["run_utterances", "decode_all"]
    assert decode(folder, calls) == (words, [])
    other, steps = decode(folder, calls, lambda pipeline: pipeline.with_scales({"word_penalty": 50}))
    assert other != words and steps == ["decode_all"]


def test_outputs_that_are_too_large_or_of_another_precision_are_computed_again(folder, calls, monkeypatch):
    monkeypatch.setattr("asrkit.inference.prepared_sets._MOST_CACHED_BYTES", 100)
    for precision, penalty in [("float32", 0), ("float32", 1), ("bfloat16", 1)]:
        monkeypatch.setenv("ASRKIT_PRECISION", precision)
        _, steps = decode(folder, calls, partial(Pipeline.with_scales, scales={"word_penalty": penalty}))
        assert steps == ["run_utterances", "decode_all"]


def test_other_weights_or_features_under_the_same_names_give_other_words(folder, calls):
    first, _ = decode(folder, calls)
    model = Model.load(folder / "exp", data_dir=folder / "data")
    utterance = model.prepared_sets.utterances(model.prepared_sets.sets.test)[0]
    (archive,) = (folder / "data").glob("features/dev-clean-2/*/features.ark")
    features = utterance.load_features()
    archive.write_bytes(archive.read_bytes().replace(features.tobytes(), np.zeros_like(features).tobytes()))
    second, _ = decode(folder, calls)

    checkpoint = torch.load(model.name)
    for weight in checkpoint["model"].values():
        weight.copy_(weight.flip(0) if weight.ndim == 2 else weight)
    torch.save(checkpoint, model.name)
    third, _ = decode(folder, calls)
    assert first != second != third
    assert len(list(folder.glob("exp/decode/cache/outputs-*"))) == 1


def test_an_edited_plugin_runs_the_network_again_and_its_scorer_always_runs(folder, calls, request):
    plugin = folder / "edited.py"
    plugin.write_text("SCALE = 1\n")
    load_plugin(plugin)
    request.addfinalizer(lambda: sys.modules.pop("asrkit_plugin_edited"))
    decode(folder, calls)
    plugin.write_text("SCALE = 2\n")
    assert decode(folder, calls)[1] == ["run_utterances", "decode_all"]

    class Length(Scorer):
        name = "length"

        def score(self, paths, output):
            return np.array([len(labels) for labels in paths.labels], float)

    for _ in range(2):
        _, steps = decode(folder, calls, lambda pipeline: dataclasses.replace(pipeline, scorers=[Length()]))
        assert steps == ["decode_all"]


def test_a_script_counts_as_code_only_if_it_defines_something(tmp_path):
    text = "from asrkit.core.fingerprint import code_checksum\nprint(code_checksum())\n"
    bare = write(tmp_path / "bare.py", text)
    edited = write(tmp_path / "edited.py", f"class Encoder: ...\n{text}")
    assert run(sys.executable, "-c", text) == run(sys.executable, bare) != run(sys.executable, edited)


def test_an_arpa_file_is_converted_again_only_when_it_or_the_added_words_change(tmp_path):
    arpa = tmp_path / "lm.arpa"
    text = "\\data\\\nngram 1=3\n\n\\1-grams:\n-99 <s>\n-0.3 </s>\n-0.3 {}\n\n\\end\\\n"
    arpa.write_text(text.format("HI"))
    written = convert_arpa(arpa, Normalizer(), [], tmp_path).stat().st_mtime_ns
    assert convert_arpa(arpa, Normalizer(), [], tmp_path).stat().st_mtime_ns == written
    arpa.write_text(text.format("LO"))
    assert "LO" in load_lm(convert_arpa(arpa, Normalizer(), [], tmp_path)).vocabulary
    assert "MID" in load_lm(convert_arpa(arpa, Normalizer(), ["MID"], tmp_path)).vocabulary
