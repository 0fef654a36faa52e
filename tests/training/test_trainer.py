"""The trainer on a task that is not speech."""

import pytest
import torch

from asrkit.core import AsrkitError
from asrkit.training.config import TrainerConfig
from asrkit.training.experiment import SavingConfig
from asrkit.training.loop import Trainer
from asrkit.training.optim.config import OptimizerConfig, learning_rate
from asrkit.training.optim.muon import Muon
from asrkit.training.ranks import Ranks
from asrkit.training.task import Loss, Metric


class Regression:
    """Written as the last release's examples were: with no base class, and with a plain pair for a metric."""

    work_unit, width, identity, metadata = "points", 4, {}, {}

    def __init__(self, bad_steps=()):
        torch.manual_seed(0)
        self.model, self.bad_steps = torch.nn.Linear(4, 4), bad_steps
        self.batches = list(torch.randn(30, 8, 4))

    def hidden_matrices(self):
        return [self.model.weight]

    def train_batches(self, epoch):
        self.epoch = epoch
        return self.batches

    def valid_batches(self):
        return self.batches[:2]

    def end_epoch(self, folder, epoch, validation):
        pass

    def loss(self, model, batch, step):
        total = (model(batch) - batch.flip(1)).float().square().sum() * (
            torch.nan if step in self.bad_steps else 1
        )
        return Loss(total, len(batch), {"luck": (abs(self.epoch - 2), 1)}, {"points": len(batch)})


def fit(task, folder, max_steps=None, saving=SavingConfig(), from_checkpoint=None, **settings):  # noqa: B008
    optimizer = settings.setdefault("optimizer", "noam")
    defaults = {"learning_rate": 0.05, "warm_step": 5, "lr_factor": 0.5, "weight_decay": 1e-6, "amp": False}
    optimization = OptimizerConfig(
        **{**defaults, "schedule": "noam" if optimizer == "noam" else "constant", **settings}
    )
    config = TrainerConfig(
        folder,
        4,
        None,
        from_checkpoint,
        max_steps,
        tensorboard=False,
        saving=saving,
        optimization=optimization,
    )
    trainer = Trainer(task, config, Ranks(), {})
    trainer.run()
    return trainer.progress


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("*.pt"))


def weights(path):
    return torch.load(path)["model"]


@pytest.mark.parametrize(
    ("optimizer", "schedule"),
    [("noam", "noam"), ("adam", "one_cycle"), ("adamw", "cosine"), ("sgd", "constant"), ("muon", "linear")],
)
def test_every_optimiser_and_schedule_resumes_where_it_was(tmp_path, optimizer, schedule):
    settings = {"optimizer": optimizer, "schedule": schedule, "learning_rate": 0.005}
    fit(Regression(), tmp_path / "whole", **settings)
    for steps in (41, 60, None):
        fit(Regression(), tmp_path / "parts", steps, **settings)
    torch.testing.assert_close(
        weights(tmp_path / "parts" / "last.pt"), weights(tmp_path / "whole" / "last.pt"), rtol=0, atol=0
    )


def test_one_cycle_is_torchs():
    config = OptimizerConfig(
        schedule="one_cycle", max_lr=0.5, pct_start=0.2, div_factor=10, final_div_factor=100
    )
    optimizer = torch.optim.SGD([torch.zeros(1)])
    theirs = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.5, 2000, pct_start=0.2, div_factor=10, final_div_factor=100
    )
    for step in range(1999):
        assert learning_rate(config, 1, step, step / 2000) == pytest.approx(theirs.get_last_lr()[0], abs=2e-3)
        optimizer.step()
        theirs.step()


def test_what_is_saved_follows_the_settings(tmp_path):
    progress = fit(
        Regression(), tmp_path / "a", saving=SavingConfig(save_every_epochs=3, best_by="luck", archive=True)
    )
    assert checkpoints(tmp_path / "a") == ["best_model.pt", "epoch-3.pt", "epoch-4.pt", "last.pt"]
    (archive,) = (tmp_path / "a" / "archive").iterdir()
    assert progress.best_epoch == 2 and [
        torch.load(archive / name)["progress"]["step"] for name in checkpoints(archive)
    ] == [60, 120]
    fit(Regression(), tmp_path / "b", saving=SavingConfig(keep_last=1))
    assert checkpoints(tmp_path / "b") == ["best_model.pt", "epoch-4.pt", "last.pt"]


def test_from_checkpoint_continues_from_a_file_or_insists_on_the_last(tmp_path):
    with pytest.raises(AsrkitError, match="holds no checkpoint"):
        fit(Regression(), tmp_path / "a", from_checkpoint=True)
    fit(Regression(), tmp_path / "a")
    fit(Regression(), tmp_path / "b", 70, from_checkpoint=tmp_path / "a" / "epoch-2.pt")
    fit(Regression(), tmp_path / "b", from_checkpoint=True)
    assert "epoch-2.pt" not in checkpoints(tmp_path / "b")
    torch.testing.assert_close(
        weights(tmp_path / "b" / "epoch-4.pt"), weights(tmp_path / "a" / "epoch-4.pt"), rtol=0, atol=0
    )


def test_a_warm_up_longer_than_the_run_gets_a_warning(tmp_path, messages):
    fit(Regression(), tmp_path, max_steps=1, warm_step=500)
    assert any(
        "warm_step is 500, but 4 epochs have only about 120 updates" in message for message in messages
    )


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
    with pytest.raises(AsrkitError, match="25 steps in a row were skipped"):
        fit(Regression(bad_steps=range(3, 99)), tmp_path / "many")


def test_noam_follows_the_published_formula():
    for step in (1, 50, 100, 1000):
        expected = 2 * 256**-0.5 * min(step**-0.5, step * 100**-1.5)
        assert learning_rate(
            OptimizerConfig(schedule="noam", lr_factor=2, warm_step=100), 256, step - 1, 0
        ) == pytest.approx(expected)


def test_a_run_continued_in_another_folder_has_a_best_model_there(tmp_path):
    saving = SavingConfig(best_by="luck")
    fit(Regression(), tmp_path / "a", saving=saving)
    assert (
        fit(
            Regression(), tmp_path / "b", saving=saving, from_checkpoint=tmp_path / "a" / "epoch-2.pt"
        ).best_epoch
        == 3
    )
    assert "best_model.pt" in checkpoints(tmp_path / "b")


def test_muon_equals_torchs():
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in ((6, 10), (10, 6), (7, 7))]
    theirs, start = [torch.nn.Parameter(p.detach().clone()) for p in ours], [p.detach().clone() for p in ours]
    mine = Muon(ours, 0.1, torch.float32, Ranks())
    mine.param_groups[0]["lr"] = 0.01
    reference = torch.optim.Muon(theirs, 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        for one, other in zip(ours, theirs):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        mine.step()
        reference.step()
    for one, other, before in zip(ours, theirs, start):
        assert (one - other).norm() < 0.05 * (other - before).norm()  # torch's rounds to bfloat16


class Reporting(Regression):
    """Its metrics fall from epoch to epoch, and it omits an item of each batch."""

    def loss(self, model, batch, step):
        plain = super().loss(model, batch, step)
        value = 10 - self.epoch
        metrics = {"accuracy": (value, 1), "error": (value, 1), "f1": Metric(value, 1, higher_is_better=True)}
        return Loss(
            plain.total, plain.count, metrics, {"outliers": 2}, left_out={"gaps": 1}, seconds={"idle": 0.0}
        )


@pytest.mark.parametrize(("best_by", "best_epoch"), [("accuracy", 1), ("error", 4), ("f1", 1)])
def test_the_best_model_follows_a_metrics_direction(tmp_path, best_by, best_epoch):
    assert fit(Reporting(), tmp_path, saving=SavingConfig(best_by=best_by)).best_epoch == best_epoch


def test_each_field_of_a_loss_is_logged_in_its_own_way(tmp_path, messages):
    fit(Reporting(), tmp_path, max_steps=30)
    (line,) = [message for message in messages if message.startswith("epoch 1: training")]
    assert "f1 9.0000" in line and line.endswith("0.0% idle, 30 gaps left out, 60 outliers)")
    assert "the validation metrics do not cover the whole set: 2 gaps left out" in messages
