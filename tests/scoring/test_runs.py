"""`asrkit runs` on runs of the toy task, with results in the form that decode.py writes."""

import hashlib
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaml

from asrkit.cli import main
from asrkit.core.plugins import load_plugin
from asrkit.training import Ranks
from tests.programs import ROOT, error_counts
from tests.training.toy import train


def train_toy(exp, *flags):
    train(Ranks(), exp, "--examples", 8, "--num-epochs", 1, *flags)


def add_results(exp, wers, name="epoch-1-1best", **settings):
    folder = exp / "decode" / name
    folder.mkdir(parents=True)
    (folder / "settings.json").write_text(json.dumps({"beam": 16.0, "exp_dir": str(exp), **settings}))
    for test_set, wer in wers.items():
        (folder / f"summary-{test_set}.txt").write_text(
            f"WER {wer:.2f} (95% interval 1.00 to 99.00)\nCER 1.00\n"
        )


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    exp = tmp_path_factory.mktemp("finished")
    train_toy(exp)
    return exp


@pytest.fixture
def make_run(finished, tmp_path, monkeypatch):
    """Return a function that copies the finished run to a relative path, with other settings."""
    monkeypatch.chdir(tmp_path)

    def make(name, **settings):
        exp = shutil.copytree(finished, tmp_path / name)
        stored = yaml.safe_load((exp / "hparams.yml").read_text())
        (exp / "hparams.yml").write_text(yaml.safe_dump(stored | {"exp_dir": name} | settings))
        return exp

    return make


@pytest.fixture
def table(capsys, tmp_path):
    """Return a function that gives the printed lines, with single spaces and without the folder."""

    def lines(*arguments):
        capsys.readouterr()
        main(["runs", str(tmp_path), *map(str, arguments)])
        return [
            " ".join(line.split())
            for line in capsys.readouterr().out.replace(f"{tmp_path}/", "").splitlines()
        ]

    return lines


def test_runs_that_differ_only_in_the_seed_are_averaged(make_run, table):
    wers = [20.0, 21.5, 24.25]
    for seed, wer in enumerate(wers):
        add_results(make_run(f"base/{seed}", seed=seed, num_workers=seed), {"test": wer}, lm_scale=seed)
    add_results(make_run("fast", seed=0, learning_rate=0.5), {"test": 30, "other": 40})
    assert table() == [
        "run epochs state decoding other test settings that differ",
        "base/0 1/1 finished epoch-1-1best - 20.00 learning_rate=0.01 seed=0",
        "base/1 1/1 finished epoch-1-1best - 21.50 learning_rate=0.01 seed=1",
        "base/2 1/1 finished epoch-1-1best - 24.25 learning_rate=0.01 seed=2",
        "fast 1/1 finished epoch-1-1best 40.00 30.00 learning_rate=0.5 seed=0",
        "",
        "Mean WER ± standard deviation over seeds",
        "seeds decoding other test settings",
        f"0,1,2 epoch-1-1best - {np.mean(wers):.2f} ± {np.std(wers, ddof=1):.2f} learning_rate=0.01",
    ]


def test_results_of_other_decoding_settings_are_not_mixed_into_a_mean(make_run, table):
    first, second = make_run("a", seed=1), make_run("b", seed=2)
    add_results(first, {"test": 10})
    add_results(second, {"test": 50}, beam=4.0)
    add_results(second, {"test": 12}, "epoch-1-1best-0123abcd")
    assert table()[-2:] == ["seeds decoding test settings", "1,2 epoch-1-1best 11.00 ± 1.41 decode.beam=16.0"]


def test_runs_of_other_code_are_averaged_only_if_it_is_ignored(make_run, table):
    for seed in (1, 2):
        exp = make_run(str(seed), seed=seed)
        (start,) = yaml.safe_load((exp / "starts.yml").read_text())
        start["asrkit"] = {"version": "1", "commit": str(seed) * 40, "uncommitted_changes": False}
        (exp / "starts.yml").write_text(yaml.safe_dump([start]))
        add_results(exp, {"test": 10 * seed})
    assert table()[-1] == "2 1/1 finished epoch-1-1best 20.00 seed=2 commit=2222222"
    assert table("--ignore", "commit")[-1] == "1,2 epoch-1-1best 15.00 ± 7.07"
    with pytest.raises(SystemExit, match="Did you mean commit"):
        table("--ignore", "comit")


def test_unfinished_undecoded_and_damaged_runs_are_shown_as_such_and_not_averaged(make_run, table):
    add_results(make_run("a"), {"test": 10})
    make_run("b")
    unfinished = make_run("c", seed=1)
    (unfinished / "starts.yml").write_text(
        (unfinished / "starts.yml").read_text().partition("  finished_at")[0]
    )
    for path in unfinished.glob("epoch-1*"):
        path.unlink()
    add_results(unfinished, {"test": 90}, "epoch-1-1best")
    damaged_files = ["hparams.yml", "starts.yml", "last.pt", "decode/epoch-1-1best/summary-test.txt"]
    for number, name in enumerate(damaged_files):
        exp = make_run(f"d{number}", seed=2 + number)
        add_results(exp, {"test": 50})
        (exp / name).write_text("{ broken")
    lines = table()
    states = ["a 1/1 finished", "b 1/1 not decoded", "c 0/1 unfinished", "d0 - damaged"]
    states += [f"d{number} 1/1 damaged" for number in (1, 2, 3)]
    assert [line[: len(state)] for line, state in zip(lines[1:], states)] == states
    assert lines[8:10] == ["", "Damaged"]
    assert [line.split()[0] for line in lines[10:]] == [
        f"d{n}/{name}" for n, name in enumerate(damaged_files)
    ]


def test_a_run_that_went_back_loses_the_results_of_its_later_checkpoints(tmp_path, table):
    exp = tmp_path / "exp"
    train(Ranks(), exp, "--examples", 8, "--num-epochs", 2)
    for wer, name in enumerate(["epoch-1-1best", "epoch-2-1best", "epoch-2-avg-2-1best", "last-1best"]):
        add_results(exp, {"test": wer}, name)
    train(Ranks(), exp, "--examples", 8, "--num-epochs", 2, "--start-epoch", 2, "--grad-clip", 1)
    assert table()[1:] == ["exp 2/2 finished epoch-1-1best 0.00"]
    assert len(list(exp.glob("superseded/*/*-1best/summary-test.txt"))) == 3


def test_a_folder_without_runs_is_an_error(table, tmp_path):
    with pytest.raises(SystemExit, match="there is no run in"):
        table()
    with pytest.raises(SystemExit, match="missing does not exist"):
        main(["runs", str(tmp_path / "missing")])


def test_the_releases_runs_are_listed_without_torch():
    program = "import sys, asrkit.cli; asrkit.cli.main(['runs', 'tests/releases']); assert 'torch' not in sys.modules"
    lines = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).splitlines()
    stored = sorted(
        str(path.parent.relative_to(ROOT)) for path in ROOT.glob("tests/releases/v*/*/hparams.yml")
    )
    assert [line.split()[0] for line in lines[1:]] == stored
    assert lines[1].split()[1:3] == ["100/200", "unfinished"] and "model_type=convnet" in lines[1]


def test_each_start_records_its_command_commit_and_plugins(tmp_path, monkeypatch, table):
    def git(*arguments):
        command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "--exp-dir", "my run: #1"])
    kept, edited = tmp_path / "kept.py", tmp_path / "edited.py"
    kept.write_text("# one\n")
    edited.write_text("# two\n")
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Add plugins")
    exp = tmp_path / "exp"
    try:
        load_plugin(kept)
        train_toy(exp, "--max-steps", 1)
        assert table()[1].startswith("exp 0/1 not decoded")
        edited.write_text("# three\n")
        load_plugin(edited)
        train_toy(exp)
    finally:
        for name in ("kept", "edited"):
            sys.modules.pop(f"asrkit_plugin_{name}", None)

    first, second = yaml.safe_load((exp / "starts.yml").read_text())
    assert first["command"] == "python train.py --exp-dir 'my run: #1'"
    assert [(start["step"], start["finished_at_step"]) for start in (first, second)] == [(0, 1), (1, 2)]
    assert first["plugins"][-1] == {
        "path": str(kept),
        "sha256": hashlib.sha256(b"# one\n").hexdigest(),
        "commit": git("rev-parse", "HEAD"),
        "uncommitted_changes": False,
    }
    assert second["plugins"][-1]["sha256"] == hashlib.sha256(b"# three\n").hexdigest()
    assert second["plugins"][-1]["uncommitted_changes"]
    if (ROOT / ".git").exists():
        assert first["asrkit"]["commit"] == git("-C", ROOT, "rev-parse", "HEAD")


def test_the_wer_is_the_one_that_decode_printed(recipe, trained, tmp_path, capsys, table):
    """The copy has another seed and other scales. Neither that nor its folder keeps it out of the mean."""
    wers = []
    for seed, word_penalty in ((1, 0), (2, 1000)):
        exp = shutil.copytree(trained, tmp_path / str(seed), ignore=lambda *_: ["decode"])
        settings = yaml.safe_load((exp / "hparams.yml").read_text())
        (exp / "hparams.yml").write_text(yaml.safe_dump(settings | {"seed": seed}))
        recipe.decode(exp, "--lm-scale", 1, "--blank-penalty", 0, "--word-penalty", word_penalty)
        errors, words = error_counts(capsys.readouterr().out)
        wers.append(round(100 * errors / words, 2))
    lines = table()
    assert wers[0] != wers[1]
    assert [line.split()[-2:] for line in lines[1:3]] == [
        [f"{wers[0]:.2f}", "seed=1"],
        [f"{wers[1]:.2f}", "seed=2"],
    ]
    assert lines[-1].endswith(f" ± {np.std(wers, ddof=1):.2f}")


def test_results_of_a_checkpoint_that_training_has_replaced_are_marked(recipe, tmp_path, table):
    recipe.decode(recipe.train(tmp_path, "--max-steps", 1), "--lm-scale", 1)
    assert "last-1best" in table()[1] and "stale" not in table()[1]
    recipe.train(tmp_path, "--max-steps", 2)
    assert "last-1best (stale)" in table()[1]
