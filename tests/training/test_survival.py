"""Kills, signals and faults, on real ranks."""

import functools
import random
import resource
import shutil
import time

import pytest
import torch
import yaml

from asrkit.core import AsrkitError
from asrkit.training import Callback, Ranks, faults
from asrkit.training.sync import STRATEGIES
from tests.training.toy import Pace, assert_same, log, on_ranks, ranks_running, train, trained

paced = functools.partial(train, callbacks=[Pace()])


def has_saved(exp, times):
    return (exp / "last.pt").exists() and log(exp).count("saved step") >= times


def wait_until(condition, processes):
    while not condition():
        assert all(process.is_alive() for process in processes)
        time.sleep(0.001)


@pytest.mark.parametrize("sync", [name for name in STRATEGIES if name != "bf16"])
def test_kills_change_no_bit(tmp_path, sync):
    """Three ranks for ddp, since only then does the order of a sum matter."""
    size, draw, exp = 3 if sync == "ddp" else 2, random.Random(sync), tmp_path / "killed"
    flags = ("--sync", sync, "--num-workers", 1, "--save-every-steps", 6)
    for saves, during_a_save in ((2, False), (3, True), (4, False)):
        with ranks_running(size, paced, exp, *flags) as (processes, _):
            wait_until(functools.partial(has_saved, exp, saves), processes)
            if during_a_save:
                wait_until(lambda: any(exp.glob(".partial*")), processes)
            else:
                time.sleep(draw.uniform(0, 0.05))
    assert_same(trained(size, exp, *flags), trained(size, tmp_path / "whole", "--sync", sync))
    assert log(exp).count("continuing at") == 3 and "bit-exact" not in log(exp)
    figures = [yaml.safe_load((folder / "epoch-1-info").read_text()) for folder in (exp, tmp_path / "whole")]
    assert figures[0]["train_loss"] == figures[1]["train_loss"] and len(list(exp.glob("ranks/*"))) == 1


@pytest.mark.parametrize(
    ("name", "step", "status", "saved"),
    [("SIGTERM", 4, 143, 5), ("SIGINT", 39, 130, 40), ("SIGTERM", -1, 143, 40)],
)
def test_a_signal_to_one_rank_saves_and_stops_all(tmp_path, name, step, status, saved):
    """Step 39 is the epoch's last, and -1 its validation, which has two batches."""
    flags = ("--sync", "asp", "--batch-size", 2)
    stopped = on_ranks(2, train, tmp_path / "a", *flags, "--fault", name, f"--fault-steps={step}")
    assert stopped == ["SystemExit: 143", f"SystemExit: {status}"]
    assert torch.load(tmp_path / "a" / "last.pt")["progress"]["step"] == saved
    assert not (tmp_path / "a" / "epoch-1.pt").exists()
    assert_same(trained(2, tmp_path / "a", *flags), trained(2, tmp_path / "b", *flags))
    assert (tmp_path / "a" / "epoch-1.pt").exists()


def test_sigusr1_and_the_clock_save_and_go_on(tmp_path):
    signalled = trained(2, tmp_path / "a", "--fault", "SIGUSR1")
    assert "saved step 5\n" in log(tmp_path / "a") and log(tmp_path / "a").count("saved step") == 3
    assert_same(signalled, trained(2, tmp_path / "b", "--save-every-minutes", 1e-9))
    assert "saved step 7\n" in log(tmp_path / "b")


@pytest.mark.parametrize(
    ("size", "sync", "reason"),
    [(3, "easgd", "had 2 rank(s) and now has 3"), (2, "asp", "strategy was Easgd")],
)
def test_other_ranks_or_another_strategy_resume_and_say_that_it_is_not_exact(tmp_path, size, sync, reason):
    trained(2, tmp_path, "--sync", "easgd", "--max-steps", 10)
    assert trained(size, tmp_path, "--sync", sync)["progress"]["epoch"] == 3
    assert (
        reason in log(tmp_path)
        and "not bit-exactly" in log(tmp_path)
        and "continuing at epoch 1, step 10" in log(tmp_path)
    )


def test_the_newest_whole_checkpoint_is_used(tmp_path):
    whole = trained(1, tmp_path / "whole")
    trained(1, tmp_path, "--max-steps", 50)
    (tmp_path / "last.pt").write_bytes((tmp_path / "last.pt").read_bytes()[:5000])
    assert_same(trained(1, tmp_path), whole)
    assert "last.pt is truncated or damaged" in log(tmp_path) and "continuing at epoch 2, step 40" in log(
        tmp_path
    )


def test_lost_rank_states_are_no_end(tmp_path):
    trained(2, tmp_path, "--sync", "compress", "--max-steps", 3)
    shutil.rmtree(tmp_path / "ranks")
    assert trained(2, tmp_path, "--sync", "compress", "--max-steps", 5)["progress"]["step"] == 5
    assert "not bit-exactly" in log(tmp_path)


@pytest.mark.parametrize(
    ("sync", "accumulate"), [("ddp", 1), ("ddp", 2), ("powersgd", 1), ("compress", 1), ("easgd", 2)]
)
def test_any_fault_on_one_rank_skips_the_step_on_all(tmp_path, sync, accumulate):
    flags = (
        "--sync",
        sync,
        "--accum-grad",
        accumulate,
        "--plain",
        "--max-steps",
        15,
        "--fault-steps",
        "0,12",
    )
    ends = [
        trained(2, tmp_path / fault, *flags, "--fault", fault)
        for fault in ("loss", "gradient", "forward", "backward")
    ]
    for end in ends[1:]:
        assert_same(end, ends[0])
    assert "step 13 was skipped on all ranks: one had a loss or a gradient that is not finite" in log(
        tmp_path / "loss"
    )
    assert log(tmp_path / "backward", 1).count("rank 1 ran out of memory on points [") == 2
    assert log(tmp_path / "backward").count("skipped on all ranks: one ran out of memory") == 2


def test_too_many_faults_in_a_row_stop_every_rank(tmp_path):
    errors = on_ranks(
        2, train, tmp_path, "--fault", "forward", "--fault-steps", "1,3,4,5", "--max-bad-steps", 3
    )
    assert errors == 2 * [
        "AsrkitError: 3 steps in a row were skipped; the last ran out of memory. Make the batches smaller."
    ]
    assert "step 6 was skipped" in log(tmp_path)


def test_a_dead_rank_is_named(tmp_path):
    with ranks_running(2, train, tmp_path, "--fault", "SIGKILL") as (_, result):
        assert result(0).startswith("AsrkitError: rank 1 has died")


def test_a_stalled_rank_is_named_and_its_log_says_where(tmp_path):
    with ranks_running(3, train, tmp_path, "--fault", "stall", timeout=8) as (_, result):
        assert all(result(rank).startswith("AsrkitError: rank 1 has ") for rank in (0, 2))
        assert "has stalled for 8 s" in result(0) + result(2)
    assert 'toy.py", line' in log(tmp_path, 1)


def on_a_full_disk(ranks, exp):
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
    train(ranks, exp, "--plain", "--max-steps", 6)


def test_a_failed_write_leaves_the_last_checkpoint_whole(tmp_path):
    before = trained(1, tmp_path, "--plain", "--max-steps", 3)
    (error,) = on_ranks(1, on_a_full_disk, tmp_path)
    assert error.startswith(f"AsrkitError: cannot write {tmp_path / 'last.pt'}: File too large")
    assert_same(torch.load(tmp_path / "last.pt"), before)
    assert not list(tmp_path.glob(".partial*"))


def test_a_second_run_in_the_same_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(faults, "GRACE_SECONDS", 0)
    with ranks_running(1, train, tmp_path, "--fault", "stall", "--fault-rank", 0) as (processes, _):
        wait_until((tmp_path / "hparams.yml").exists, processes)
        with pytest.raises(
            AsrkitError, match=rf"another run is training in .*\(process {processes[0].pid} on"
        ):
            train(Ranks(), tmp_path)


def test_eight_ranks_with_uneven_data_get_the_validation_loss_of_one(tmp_path):
    """The last training group has five examples, and so has the whole validation set."""
    flags = ("--plain", "--examples", 21, "--optimizer", "sgd", "--num-epochs", 1)
    losses = [
        trained(size, tmp_path / str(size), *flags, "--batch-size", 16 // size)["progress"]["best_loss"]
        for size in (1, 8)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


class Patience(Callback):
    """Counts validations across restarts, and stops the run from one rank at the third."""

    seen = 0

    def on_validation(self, run):
        self.seen += 1
        run.valid["doubled"] = 2 * run.valid["loss"]
        if self.seen == 3 and run.ranks.rank == 1:
            run.stop()

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def test_a_users_callback_adds_figures_keeps_state_and_stops_the_run(tmp_path):
    flags = ("--examples", 16, "--best-by", "doubled")
    trained(2, tmp_path, *flags, callbacks=[Patience()])
    assert trained(2, tmp_path, *flags, "--num-epochs", 9, callbacks=[Patience()])["progress"]["step"] == 6
    info = yaml.safe_load((tmp_path / "epoch-3-info").read_text())
    assert info["valid_doubled"] == 2 * info["valid_loss"]
