"""--valid-every-steps. Alone, a rank has 40 steps an epoch, and two have 20."""

import functools

import pytest
import torch
import yaml
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from asrkit.inference.locating import choose_checkpoint
from asrkit.training import Callback, Ranks, loop
from tests.training.test_survival import has_saved, paced, wait_until
from tests.training.toy import assert_same, log, on_ranks, ranks_running, train, trained


class Distance(Callback):
    """Adds a figure that is lowest at step 30, and notes the events."""

    def __init__(self):
        self.events = []

    def on_step(self, run):
        assert run.task.model.training

    def on_validation(self, run):
        assert not run.task.model.training
        run.valid["distance"] = abs(run.progress.step - 30)

    def on_epoch_end(self, run):
        self.events.append("epoch")

    def on_validation_end(self, run):
        self.events.append(run.progress.step)


def by_distance(exp, *flags):
    distance = Distance()
    train(Ranks(), exp, "--best-by", "distance", *flags, callbacks=[distance])
    return distance.events


def info(path):
    return yaml.safe_load(path.read_text())


def validation_losses(exp):
    return {path.name: info(path)["valid_loss"] for path in exp.glob("*-info")}


@pytest.mark.usefixtures("messages")
def test_the_best_model_may_lie_within_an_epoch_and_every_record_shows_it(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, dpi: (figures.append(figure), path.touch()))
    exp = tmp_path / "exp"
    events = by_distance(exp, "--valid-every-steps", 10, "--tensorboard", "true")
    assert events == [10, 20, 30, "epoch", 40, 50, 60, 70, "epoch", 80]

    by_distance(tmp_path / "short", "--max-steps", 30)
    assert_same(torch.load(choose_checkpoint(exp, "best")), torch.load(tmp_path / "short" / "last.pt"))
    best = info(exp / "best-epoch-info")
    assert (best["epoch"], best["step"], best["valid_distance"]) == (1, 30, 0)
    assert sorted(path.name for path in exp.glob("epoch-*.pt")) == ["epoch-1.pt", "epoch-2.pt"]

    lines = [line for line in log(exp).splitlines() if ": validation " in line]
    assert [line.endswith("(best so far)") for line in lines] == 3 * [True] + 5 * [False]
    assert "epoch 1, after step 30:" in lines[2] and "epoch 1:" in lines[3]
    board = EventAccumulator(str(exp / "tensorboard")).Reload().Scalars("valid/distance")
    assert [(each.step, each.value) for each in board] == [(n, abs(n - 30)) for n in range(10, 81, 10)]
    (axes,) = [axes for axes in figures[0].axes if axes.get_title() == "distance"]
    curve, mark = axes.lines
    assert list(curve.get_xdata()) == [n / 4 for n in range(1, 9)] and mark.get_xdata()[0] == 0.75


@pytest.mark.usefixtures("messages")
@pytest.mark.parametrize(
    ("long_epoch", "flags", "events"),
    [
        (15, [], [15, 30, "epoch", 40]),
        (15, ["--valid-every-steps", 0], ["epoch", 40]),
        (45, [], ["epoch", 40]),
    ],
)
def test_by_default_only_a_long_epoch_is_validated_within(tmp_path, monkeypatch, long_epoch, flags, events):
    monkeypatch.setattr(loop, "_LONG_EPOCH", long_epoch)
    assert by_distance(tmp_path, "--max-steps", 50 if long_epoch > 40 else 44, *flags) == events


@pytest.mark.usefixtures("messages")
def test_going_back_keeps_an_earlier_best_model_and_moves_later_figures_aside(tmp_path):
    flags = ("--valid-every-steps", 15)
    assert by_distance(tmp_path, *flags, "--max-steps", 60)[-1] == 60
    by_distance(tmp_path, *flags, "--start-epoch", 2, "--max-steps", 41)
    assert set(validation_losses(tmp_path)) == {
        "step-15-info",
        "step-30-info",
        "epoch-1-info",
        "best-epoch-info",
    }
    assert torch.load(tmp_path / "best_model.pt")["progress"]["step"] == 30


@pytest.mark.parametrize("sync", ["ddp", "easgd"])
def test_neither_validating_nor_a_kill_changes_a_bit(tmp_path, sync):
    flags = ("--sync", sync, "--valid-every-steps", 7, "--num-workers", 1)
    killed = tmp_path / "killed"
    for saves in (1, 4):
        with ranks_running(2, paced, killed, *flags) as (processes, _):
            wait_until(functools.partial(has_saved, killed, saves), processes)
    plain = trained(2, tmp_path / "plain", "--sync", sync)
    assert_same(trained(2, killed, *flags), plain)
    assert_same(trained(2, tmp_path / "whole", *flags), plain)
    assert log(killed).count("continuing at") == 2
    assert validation_losses(killed) == validation_losses(tmp_path / "whole")
    assert_same(*(torch.load(exp / "best_model.pt") for exp in (killed, tmp_path / "whole")))


@pytest.mark.parametrize("step", [6, -1], ids=["before", "during"])
def test_a_validation_that_a_signal_puts_off_is_made_on_resuming(tmp_path, step):
    flags = ("--valid-every-steps", 7, "--batch-size", 2, "--max-steps", 9)
    stopped = on_ranks(2, train, tmp_path / "a", *flags, "--fault", "SIGTERM", f"--fault-steps={step}")
    assert stopped == 2 * ["SystemExit: 143"] and not validation_losses(tmp_path / "a")
    assert_same(trained(2, tmp_path / "a", *flags), trained(2, tmp_path / "b", *flags))
    assert validation_losses(tmp_path / "a") == validation_losses(tmp_path / "b") != {}


class Stop(Callback):
    def on_validation_end(self, run):
        if run.ranks.rank == 1:
            run.stop()


def test_a_callback_on_one_rank_stops_all_at_a_validation(tmp_path):
    assert trained(2, tmp_path, "--valid-every-steps", 7, callbacks=[Stop()])["progress"]["step"] == 7
