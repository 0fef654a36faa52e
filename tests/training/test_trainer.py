"""The trainer on a task that is not speech."""

import pytest
import torch

from asrkit.core import AsrkitError
from asrkit.training import launch
from asrkit.training.loop import Trainer, TrainerConfig
from asrkit.training.optimization import OptimizerConfig, learning_rate
from asrkit.training.ranks import Ranks
from asrkit.training.task import Loss


class Regression:
    work_unit, width, identity, metadata = "points", 4, {}, {}

    def __init__(self, bad_steps=()):
        torch.manual_seed(0)
        self.model, self.bad_steps = torch.nn.Linear(4, 4), bad_steps
        self.batches = list(torch.randn(30, 8, 4))

    def hidden_matrices(self):
        return [self.model.weight]

    def train_batches(self, epoch):
        return self.batches

    def valid_batches(self):
        return self.batches[:2]

    def loss(self, model, batch, step):
        total = (model(batch) - batch.flip(1)).float().square().sum() * (
            torch.nan if step in self.bad_steps else 1
        )
        return Loss(total, len(batch), {}, {"points": len(batch)})


def fit(task, folder, max_steps=None, **settings):
    optimization = OptimizerConfig(
        **{"learning_rate": 0.05, "warm_step": 5, "lr_factor": 0.5, "amp": False, **settings}
    )
    trainer = Trainer(
        task,
        TrainerConfig(folder, 4, max_steps=max_steps, tensorboard=False, optimization=optimization),
        Ranks(),
        {},
    )
    trainer.run()
    return trainer.progress


@pytest.mark.parametrize("optimizer", ["noam", "adam", "adamw", "sgd", "muon"])
@pytest.mark.parametrize("amp", [False, True])
def test_every_optimiser_learns(tmp_path, optimizer, amp):
    assert fit(Regression(), tmp_path, optimizer=optimizer, amp=amp).best_loss < 0.05


def test_the_gradient_is_clipped_to_its_norm(tmp_path):
    task = Regression()
    before = torch.nn.utils.parameters_to_vector(task.model.parameters())
    fit(
        task,
        tmp_path,
        max_steps=1,
        optimizer="sgd",
        learning_rate=1,
        warm_step=0,
        grad_clip=0.125,
        weight_decay=0,
    )
    assert (
        torch.nn.utils.parameters_to_vector(task.model.parameters()) - before
    ).norm().item() == pytest.approx(0.125)


def test_a_bad_step_is_skipped_and_many_in_a_row_stop_the_run(tmp_path):
    assert fit(Regression(bad_steps=[3, 4]), tmp_path / "some").best_loss < 0.05
    with pytest.raises(AsrkitError, match="not been finite for 25 steps"):
        fit(Regression(bad_steps=range(3, 99)), tmp_path / "many")


def test_noam_follows_the_published_formula():
    for step in (1, 50, 100, 1000):
        expected = 2 * 256**-0.5 * min(step**-0.5, step * 100**-1.5)
        assert learning_rate(OptimizerConfig(lr_factor=2, warm_step=100), 256, step - 1, 0) == pytest.approx(
            expected
        )


def test_more_ranks_than_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(AsrkitError, match="4 ranks were asked for on a machine with 2 GPU"):
        launch.launch(print, launch.LaunchConfig(world_size=4))


def test_a_world_size_that_contradicts_slurm_is_refused(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "0")
    with pytest.raises(AsrkitError, match="--world-size is 8, but SLURM started 4 ranks"):
        launch.launch(print, launch.LaunchConfig(world_size=8))
