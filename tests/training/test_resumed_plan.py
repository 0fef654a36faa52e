"""A resumed run keeps the plan that it began with."""

import pytest
import torch

from asrkit.core.flags import parse_settings
from asrkit.core.settings import flatten
from asrkit.training import Callback, Ranks
from asrkit.training.loop import Trainer
from tests.training.toy import DEFAULTS, Config, Toy, trained


class Following(Toy):
    def follow(self, plan):
        self.updates = plan.updates
        return {}


class Rates(Callback):
    def __init__(self):
        self.rates = []

    def on_step(self, run):
        self.rates.append(run.learning_rate)


def train(exp, *flags):
    """Return the rate of each step, and the updates that the task was told. An epoch has 10 batches of 4."""
    defaults = DEFAULTS | {"learning_rate": None, "warm_step": None, "examples": 40, "optimizer": "adam"}
    defaults["base_rate"] = 0.008
    config = parse_settings(Config, [str(word) for word in ("--exp-dir", exp, *flags)], defaults)
    task = Following(config, Ranks())
    rates = Rates()
    Trainer(task, config.trainer, Ranks(), flatten(config), [rates]).run()
    return rates.rates, task.updates


def as_the_last_release_wrote(exp):
    for path in exp.glob("*.pt"):
        checkpoint = torch.load(path)
        del checkpoint["plan"], checkpoint["progress"]["valid_step"], checkpoint["progress"]["best_step"]
        torch.save(checkpoint, path)


@pytest.mark.parametrize("old", [False, True], ids=["new", "old"])
@pytest.mark.parametrize("steps", [8, 13])
def test_smaller_batches_begin_no_warm_up_again_and_keep_the_peak_rate(tmp_path, old, steps):
    """Planned anew, the 4,000 updates would have 20 of warm-up, and a peak of 0.007."""
    flags = ("--num-epochs", 100, "--schedule", "constant", "--warm-share", 0.005)
    before, updates = train(tmp_path, *flags, "--max-steps", steps)
    assert before[:5] == pytest.approx([0.0016, 0.0032, 0.0048, 0.0064, 0.008]) and updates == 1000
    if old:
        as_the_last_release_wrote(tmp_path)
    for last in (15, 17):
        after, updates = train(tmp_path, *flags, "--batch-size", 1, "--max-steps", last)
        assert set(after) == {0.008} and updates == 1000


def test_fewer_ranks_keep_the_plan(tmp_path):
    trained(2, tmp_path, "--examples", 40, "--optimizer", "adam", "--num-epochs", 9, "--max-steps", 7)
    assert train(tmp_path, "--num-epochs", 9, "--max-steps", 9)[1] == 9 * 5


@pytest.mark.parametrize("schedule", ["linear", "one_cycle"])
def test_more_epochs_stretch_the_decay_and_the_rate_falls_from_there(tmp_path, schedule):
    before, _ = train(tmp_path, "--schedule", schedule, "--num-epochs", 1)
    after, updates = train(tmp_path, "--schedule", schedule, "--num-epochs", 30, "--max-steps", 20)
    assert updates == 10
    assert after == sorted(set(after), reverse=True)
    assert before[-1] < 0.9 * max(before) < after[-1]


def test_a_rate_given_on_resuming_still_counts(tmp_path):
    train(tmp_path, "--schedule", "constant", "--max-steps", 5)
    rates, _ = train(tmp_path, "--schedule", "constant", "--max-steps", 6, "--learning-rate", 0.02)
    assert rates == [0.02]
