"""Several real ranks, started as users start them."""

import sys

import pytest
import torch
import yaml

from tests.programs import RECIPE, TORCHRUN, run, started, wait_for

pytestmark = pytest.mark.slow
TRAIN = RECIPE / "train.py"


def test_ranks_get_the_gradient_and_the_validation_loss_of_one(recipe, tmp_path):
    """Three ranks share 40 training and 5 validation utterances unevenly, and some get none in the last batch."""
    flags = (
        "--optimizer",
        "sgd",
        "--augment",
        "false",
        "--grad-clip",
        0,
        "--num-epochs",
        1,
        "--accum-grad",
        100,
    )
    flags += ("--learn-p", "--ctc-warmup-steps", 0, "--batch-size", 1)
    one = recipe.train(tmp_path / "one", *flags)
    run(
        *TORCHRUN,
        "--standalone",
        "--nproc-per-node",
        3,
        TRAIN,
        *recipe.train_flags(tmp_path / "three", *flags),
    )
    # After one step of SGD, the momentum is the gradient.
    gradients = [
        torch.load(exp / "epoch-1.pt")["sync"]["optimizer"]["moments"] for exp in (one, tmp_path / "three")
    ]
    assert len(gradients[0][0]) > 10
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)
    losses = [
        yaml.safe_load((exp / "epoch-1-info").read_text())["valid_loss"] for exp in (one, tmp_path / "three")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_the_full_size_recipe_runs_under_a_bare_torchrun(recipe, tmp_path):
    flags = (
        "--world-size",
        2,
        "--max-steps",
        2,
        "--data-dir",
        recipe.data,
        "--exp-dir",
        "exp",
        "--max-duration",
        4,
    )
    output = run(*TORCHRUN, TRAIN, *flags, cwd=tmp_path)
    assert "parameters: conformer" in output and "on 2 × cpu" in output
    settings = torch.load(tmp_path / "exp" / "last.pt")["model_settings"]
    assert (settings["num_encoder_layers"], settings["attention_dim"], settings["nhead"]) == (12, 256, 4)
    assert "step 1: loss" in (tmp_path / "exp" / "log" / "log-train-1").read_text()


def test_killing_torchrun_ends_every_rank_and_the_run_continues(recipe, tmp_path):
    flags = recipe.train_flags(
        tmp_path, "--world-size", 2, "--learn-p", "--context-weight", 0.1, "--num-workers", 1
    )
    with started(*TORCHRUN, TRAIN, *flags, "--num-epochs", 10_000) as process:
        wait_for((tmp_path / "epoch-1.pt").exists, process)
    stands = torch.load(tmp_path / "last.pt")["progress"]
    output = run(sys.executable, TRAIN, *flags, "--num-epochs", stands["epoch"])
    assert f"continuing at epoch {stands['epoch']}, step {stands['step']}" in output


def test_a_world_size_that_contradicts_the_launcher_is_one_error():
    output = run(*TORCHRUN, "--standalone", "--nproc-per-node", 2, TRAIN, "--world-size", 3, succeeds=False)
    assert output.count("error: --world-size is 3, but torchrun started 2 ranks. Leave --world-size out") == 1


def test_an_error_in_every_rank_is_shown_once_without_a_traceback(recipe, tmp_path):
    (tmp_path / "epoch-1.pt").write_bytes(b"PK")
    output = run(sys.executable, TRAIN, *recipe.train_flags(tmp_path, "--world-size", 2), succeeds=False)
    assert output.count("error: ") == 1 and "truncated or damaged" in output and "Traceback" not in output
