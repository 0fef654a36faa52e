"""One short run of each recipe's own scripts, from another folder."""

import os
import re
import shutil
import sys

import numpy as np
import pytest
import soundfile
import torch

from asrkit.recipe.demo.espeak import Synthesizer
from tests.egs.small_corpora import make_an4, make_vctk
from tests.local.synthetic_mls import make_mls
from tests.programs import ROOT, SMALL_CONVNET, TINY, TORCHRUN, error_counts, make_corpus, run

pytestmark = pytest.mark.slow
ACTIVE = {"VIRTUAL_ENV": sys.prefix}


def three_commands(name, folder, prepare_flags, train_flags):
    recipe, options = ROOT / "egs" / name, {"cwd": folder, "env": ACTIVE}
    run(recipe / "prepare.sh", *prepare_flags, "--data-dir", "data", "--num-jobs", 1, **options)
    launcher = TORCHRUN if name == "librispeech" else [sys.executable]
    train_flags = [*train_flags, "--tensorboard", "false", "--valid-wer", "false"]
    run(*launcher, recipe / "train.py", *train_flags, "--data-dir", "data", "--exp-dir", "exp", **options)
    return run(sys.executable, recipe / "decode.py", "--data-dir", "data", "--exp-dir", "exp", **options)


def test_librispeech(tmp_path):
    errors, words = error_counts(
        three_commands(
            "librispeech", tmp_path, make_corpus(tmp_path), [*TINY, "--world-size", 2, "--num-epochs", 6]
        )
    )
    assert errors <= words / 10


def test_yesno(tmp_path, unpacked):
    errors, words = error_counts(three_commands("yesno", tmp_path, ["--corpus-dir", unpacked("yesno")], []))
    assert words == 240 and errors <= 5


def test_an4_on_tones(tmp_path):
    make_an4(tmp_path / "an4", 30)
    train_flags = [*SMALL_CONVNET, "--num-epochs", 6, "--max-duration", 6, "--augment", "false"]
    errors, words = error_counts(three_commands("an4", tmp_path, ["--corpus-dir", "an4"], train_flags))
    assert words == 60 and errors <= words / 20


def test_mls_on_synthetic_german(tmp_path):
    make_mls(tmp_path, "german", "opus", 100)
    train_flags = [
        "--conf",
        ROOT / "egs" / "mls" / "conf" / "small.yaml",
        "--max-duration",
        6,
        "--num-epochs",
        8,
    ]
    train_flags += ["--width", 64, "--num-rnn-layers", 1, "--augment", "false"]
    output = three_commands("mls", tmp_path, ["--corpus-dir", "."], train_flags)
    errors, words = error_counts(output)
    assert "%CER" in output and errors <= words / 3  # it makes 8 in 36
    assert set("äöüß") <= set(torch.load(tmp_path / "exp" / "last.pt")["tokens"])
    assert set("äöüß") & set(next(tmp_path.glob("exp/decode/*/hyp-test.txt")).read_text(encoding="utf-8"))


def test_vctk_on_synthetic_english(tmp_path):
    make_vctk(tmp_path)
    train_flags = [
        "--conf",
        ROOT / "egs" / "vctk" / "conf" / "small.yaml",
        "--max-duration",
        6,
        "--num-epochs",
        8,
    ]
    train_flags += ["--num-stacks", 1, "--augment", "false"]
    output = three_commands("vctk", tmp_path, ["--corpus-dir", "."], train_flags)
    errors, words = error_counts(output)
    assert "%CER" in output and errors <= words / 10


def follow_the_page_on_biasing(folder, monkeypatch):
    """`folder` holds the demo's work, which is the page's first command."""
    page = (ROOT / "docs" / "own-words.md").read_text(encoding="utf-8")
    commands = re.search(r"```bash\nasrkit demo\n(.*?)```", page, re.S)[1]
    run("bash", "-ec", commands, cwd=folder, env={"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"})
    synthesizer = Synthesizer()
    for name, text in zip(("note", "command", "talk"), re.findall(r'^# "(.*)"', page, re.M), strict=True):
        samples = 0.7 * synthesizer.speak(text, "en-us+m3", 160, 50)
        noise = np.random.default_rng(0).normal(0, 0.003, len(samples))
        soundfile.write(folder / f"{name}.wav", samples + noise, synthesizer.sampling_rate)
    monkeypatch.chdir(folder)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), {})


def test_the_demo_learns_and_takes_phrases_and_grammars(tmp_path, monkeypatch):
    asrkit = shutil.which("asrkit", path=os.path.dirname(sys.executable))
    output = run(asrkit, "demo", "--num-sentences", 250, "--num-epochs", 7, cwd=tmp_path)
    errors, words = error_counts(output)
    assert "synthetic" in output and "on 2 × cpu" in output and errors < words / 5
    follow_the_page_on_biasing(tmp_path, monkeypatch)
