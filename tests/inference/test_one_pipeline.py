"""decode.py, exports and transcribe agree, on the model that they take and on its words."""

import json
import re
import shutil
import sys

import pytest
import torch

from asrkit.cli import main
from asrkit.inference import Transcriber, scorers
from asrkit.models.heads.registry import HEADS
from tests.programs import ROOT, error_counts, speak

ONLY_TORCH = ("--onnx", "false", "--torchscript", "false")
SCALES = ("--lm-scale", 1, "--blank-penalty", 0, "--word-penalty", 0)


def asrkit(*words):
    main([str(word) for word in words])


def example(page, name, folder):
    """Write the manual's example file `name` into `folder`."""
    (code,) = re.findall(
        rf"```python\n(# {name}.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.S
    )
    (folder / name).write_text(code)
    return folder / name


def transcribed(recipe, model, folder, *flags):
    audio = recipe.inputs[1] / "LibriSpeech" / "dev-clean-2"
    asrkit("transcribe", model, audio, "--vad", "false", "--output", folder / "hyp", *flags)
    return sorted((folder / "hyp").read_text().splitlines())


def decoded(exp, name):
    return sorted((exp / "decode" / name / "hyp-dev-clean-2.txt").read_text().splitlines())


@pytest.fixture
def exp(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "exp", ignore=lambda *_: ["decode"])


@pytest.fixture(scope="module")
def half_trained(recipe, tmp_path_factory):
    """It still errs, so that the methods differ."""
    attention = ["--att-rate", 0.3, "--num-decoder-layers", 1, "--decoder-feedforward-dim", 32]
    return recipe.train(tmp_path_factory.mktemp("exp"), "--num-epochs", 2, "--tokens", "char", *attention)


@pytest.mark.parametrize(
    "method",
    [
        "1best",
        "ctc-decoding",
        "ctc-decoding --prefix-beam 4",
        "token-lm",
        "nbest",
        "nbest-rescoring",
        "whole-lattice-rescoring",
        "attention-decoder",
    ],
)
def test_every_method_gives_the_same_words_through_an_export(recipe, half_trained, tmp_path, method):
    flags = ["--method", *method.split()]
    recipe.decode(half_trained, *flags)
    asrkit("export", half_trained, tmp_path / "model", *flags, *ONLY_TORCH)
    expected = decoded(half_trained, "epoch-2-" + method.replace(" --prefix-beam ", "-prefix-"))
    assert transcribed(recipe, tmp_path / "model", tmp_path) == expected
    assert sum(len(line.split()) - 1 for line in expected) >= 10
    if method == "1best":
        assert transcribed(recipe, half_trained, tmp_path) == expected


def test_the_oracle_cannot_be_exported(trained, tmp_path):
    with pytest.raises(SystemExit, match="reads the references"):
        asrkit("export", trained, tmp_path / "model", "--method", "nbest-oracle")


def test_the_manuals_own_head_trains_and_decodes(recipe, tmp_path, capsys):
    plugin = example("graphs.md", "my_head.py", tmp_path)
    small = ["--model-type", "convnet", "--width", 48, "--feedforward-dim", 96, "--num-encoder-layers", 2]
    small += [
        "--spectral-channels",
        0,
        "--kernel-size",
        3,
        "--max-duration",
        6,
        "--learning-rate",
        0.01,
        "--augment",
        "false",
    ]
    flags = ["--plugin", plugin, "--loss", "wildcard", "--wildcard-penalty", 6, "--num-epochs", 10]
    exp = recipe.train(tmp_path / "exp", *flags, base=small)
    del HEADS["wildcard"], sys.modules["asrkit_plugin_my_head"]
    recipe.decode(exp)
    errors, words = error_counts(capsys.readouterr().out)
    assert errors <= words / 10
    assert "wildcard_penalty: 6" in (exp / "hparams.yml").read_text()


def test_the_manuals_own_scorer_is_tuned_and_exported(recipe, exp, tmp_path, capsys):
    plugin = example("decoding.md", "my_scorer.py", tmp_path)
    wide = ["--plugin", plugin, "--beam", 60, "--lattice-beam", 60, "--scorers", "repeats", *SCALES]
    repeated = re.compile(r" (\w+) \1\b")
    recipe.decode(exp, *wide)
    assert "--scorer-scales repeats=" in capsys.readouterr().out
    assert any(map(repeated.search, decoded(exp, "epoch-8-1best-repeats")))

    recipe.decode(exp, *wide, "--scorer-scales", "repeats=1000")
    expected = decoded(exp, "epoch-8-1best-repeats")
    assert not any(map(repeated.search, expected))
    asrkit("export", exp, tmp_path / "model", *wide, "--scorer-scales", "repeats=1000", *ONLY_TORCH)
    del scorers._BUILDERS["repeats"], sys.modules["asrkit_plugin_my_scorer"]
    with pytest.raises(SystemExit, match=r'no scorer "repeats".*--plugin'):
        transcribed(recipe, tmp_path / "model", tmp_path)
    assert transcribed(recipe, tmp_path / "model", tmp_path, "--plugin", plugin) == expected
    del scorers._BUILDERS["repeats"], sys.modules["asrkit_plugin_my_scorer"]


@pytest.mark.parametrize("flag", ["--add-words", "--add-text"])
def test_rescoring_knows_what_prepare_added(fresh, tmp_path, flag):
    added = tmp_path / "added.txt"
    added.write_text("HILO\n")
    fresh.prepare("--tokens", "char", flag, added)
    added.unlink()
    exp = fresh.train(tmp_path / "exp", "--max-steps", 1, "--tokens", "char")
    scales = [*SCALES, "--rescoring-scale", 1, "--rescoring-penalty", 0]
    asrkit("export", exp, tmp_path / "model", "--method", "whole-lattice-rescoring", *scales, *ONLY_TORCH)
    assert "HILO" in json.loads((tmp_path / "model" / "rescoring" / "lm.json").read_text())["vocabulary"]


def test_each_command_says_which_checkpoint_it_took(recipe, exp, tmp_path, capsys):
    recipe.decode(exp, *SCALES)
    assert f"taking {exp / 'epoch-8.pt'}, the run's last" in capsys.readouterr().out
    recipe.train(tmp_path / "next", "--init-from", exp, "--max-steps", 1)
    assert f"taking {exp / 'best_model.pt'}, the run's best" in capsys.readouterr().out


def test_a_checkpoint_is_read_once_and_a_damaged_one_stops_no_other(exp, tmp_path, monkeypatch):
    (exp / "last.pt").write_bytes((exp / "last.pt").read_bytes()[:10_000])
    opened = []
    load = torch.load
    monkeypatch.setattr(torch, "load", lambda path, **options: opened.append(path) or load(path, **options))
    assert Transcriber(exp, epoch=7).transcribe(speak(" HI LO "), 16000).text == "HI LO"
    asrkit("export", exp, tmp_path / "model", "--epoch", 7, *ONLY_TORCH)
    assert opened == [str(exp / "epoch-7.pt")] * 2


def test_results_of_other_settings_are_moved_aside_and_come_back(recipe, exp):
    def by_beam():
        paths = exp.glob("decode/*/settings.json")
        return {json.loads(path.read_text())["beam"]: path.parent for path in paths}

    recipe.decode(exp, *SCALES, "--beam", 12, "--test-sets", "dev-clean")
    recipe.decode(exp, *SCALES, "--beam", 9)
    folders = by_beam()
    assert folders[9].name == "epoch-8-1best"
    assert [path.name for path in folders[9].glob("hyp-*")] == ["hyp-dev-clean-2.txt"]
    assert [path.name for path in folders[12].glob("hyp-*")] == ["hyp-dev-clean.txt"]

    recipe.decode(exp, *SCALES, "--beam", 12)
    folders = by_beam()
    assert folders[12].name == "epoch-8-1best" and len(list(folders[12].glob("hyp-*"))) == 2
    assert (folders[9] / "hyp-dev-clean-2.txt").is_file() and len(list(exp.glob("decode/e*"))) == 2


def test_a_users_file_stays_beside_the_results_and_a_corrected_one_is_refused(recipe, exp):
    recipe.decode(exp, *SCALES, "--beam", 12)
    folder = exp / "decode" / "epoch-8-1best"
    (folder / ".asrkit-files").unlink()  # as an earlier release left it
    (folder / "notes.txt").write_text("mine")
    recipe.decode(exp, *SCALES, "--beam", 9)
    assert (folder / "notes.txt").read_text() == "mine"
    assert len(list(exp.glob("decode/*/hyp-dev-clean-2.txt"))) == 2

    (folder / "ref-dev-clean-2.txt").write_text("corrected")
    with pytest.raises(SystemExit, match=r"ref-dev-clean-2\.txt was changed"):
        recipe.decode(exp, *SCALES, "--beam", 9)
    assert (folder / "ref-dev-clean-2.txt").read_text() == "corrected"


def test_equal_ids_in_two_tuning_sets_are_both_counted(recipe, exp, tmp_path, capsys):
    recipe.decode(exp)
    words = int(re.search(r"errors in (\d+) words", capsys.readouterr().out)[1])
    data = shutil.copytree(recipe.data, tmp_path / "data")
    shutil.copy(data / "features" / "cuts_dev-clean.jsonl.gz", data / "features" / "cuts_twin.jsonl.gz")
    shutil.copytree(data / "features" / "dev-clean", data / "features" / "twin")
    sets = json.loads((data / "corpus.json").read_text())
    (data / "corpus.json").write_text(json.dumps(sets | {"tuning": ["dev-clean", "twin"]}))
    recipe.decode(exp, "--data-dir", data)
    assert f"errors in {2 * words} words" in capsys.readouterr().out


def test_num_threads_sets_torchs(recipe, exp):
    before = torch.get_num_threads()
    try:
        recipe.decode(exp, *SCALES, "--num-threads", 3)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
