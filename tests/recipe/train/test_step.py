"""What the training process does in a step, and what it leaves to others."""

import pytest
import torch
import yaml

from asrkit.core.flags import parse_settings
from asrkit.recipe.train.main import TrainConfig, build_task
from asrkit.training import Ranks
from asrkit.training.loading import load


@pytest.fixture
def task(recipe, tmp_path):
    flags = recipe.train_flags(tmp_path, "--att-rate", 0.3, "--num-decoder-layers", 1)
    return build_task(parse_settings(TrainConfig, flags, {}), Ranks())


def test_a_batch_from_a_worker_brings_its_graphs(task):
    task.model.eval()
    batches = task.train_batches(1)
    (batch,) = load(batches, len(batches) - 1, 1, task.ranks.device)
    words = [task.train.words[index] for index in batch.indices]
    targets = task.model.targets(words, [{}] * len(words), task.ranks.device)
    expected = task.model(batch.features, batch.lengths, targets, 10).total.double().sum()
    task.model.targets = None  # the step must not build them again
    assert torch.equal(task.loss(task.model, batch, 10).total, expected)


def test_an_epoch_with_features_from_the_device_ends_where_the_hosts_does(recipe, tmp_path):
    losses = []
    for choice in ("false", "true"):
        flags = ("--num-epochs", 1, "--optimizer", "adamw", "--learning-rate", 0.001, "--valid-wer", "false")
        exp = recipe.train(tmp_path / choice, *flags, "--on-the-fly-feats", "--device-features", choice)
        losses.append(yaml.safe_load((exp / "epoch-1-info").read_text())["valid_loss"])
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
