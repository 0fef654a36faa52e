"""Fixed shapes, replayed passes and checkpointing give the weights of a plain run."""

import pytest
import torch

from asrkit.core.flags import parse_settings
from asrkit.recipe.train.main import TrainConfig, build_task
from asrkit.training import Callback, Ranks
from tests.pretend_gpu import pretend_gpu
from tests.programs import RECIPE

CONFORMER = [
    "--conf",
    RECIPE / "conf" / "conformer_mmi_small.yaml",
    "--attention-dim",
    16,
    "--spectral-channels",
    4,
]
CONFORMER += ["--feedforward-dim", 16, "--num-encoder-layers", 2, "--max-duration", 5, "--valid-wer", "false"]
CONFORMER += ["--amp", "false", "--optimizer", "sgd", "--learning-rate", 0.02, "--batch-shapes", 4]
ON_GPU = ["--compile", "false", "--num-workers", 0]
CAPTURED = "a replay equals the plain pass"


def log_of(exp):
    return (exp / "log" / "log-train-0").read_text()


class Unpadded(Callback):
    """Takes from each batch the frames that only its fixed shape gave it."""

    def on_start(self, run):
        loss = run.task.loss
        run.task.loss = lambda model, batch, step: loss(
            model, batch._replace(features=batch.features[:, : batch.lengths.max()]), step
        )


@pytest.mark.parametrize("flags", [(), ("--accum-grad", 2), ("--streaming", "--sync", "easgd")], ids=str)
def test_fifty_replayed_steps_with_a_resume_give_the_plain_weights(recipe, tmp_path, weights, flags):
    plain = recipe.train(
        tmp_path / "plain", *flags, "--max-steps", 50, base=CONFORMER, callbacks=[Unpadded()]
    )
    first = weights(recipe.train(tmp_path / "first", *flags, "--max-steps", 1, base=CONFORMER) / "last.pt")
    for steps in (23, 50):
        replayed = recipe.train(
            tmp_path / "replayed", *flags, "--max-steps", steps, "--cuda-graphs", base=CONFORMER
        )
    assert log_of(replayed).count(CAPTURED) == 2 and CAPTURED not in log_of(plain)
    expected = weights(plain / "last.pt")
    torch.testing.assert_close(weights(replayed / "last.pt"), expected, rtol=0, atol=1e-4)
    assert max((expected[name] - first[name]).abs().max() for name in first) > 0.05


@pytest.mark.parametrize(
    ("flags", "bfloat16", "tolerance"),
    [
        (("--accum-grad", 3, "--streaming", "--train-chunks-ms", "120,240,0"), True, 1e-5),
        (("--consistency-weight", 0.2, "--dropout", 0.2, "--batch-size", 1), True, 1e-5),
        (("--amp", "true", "--freeze", "blocks.0"), False, 1e-3),
    ],
    ids=str,
)
def test_recorded_kernels_give_the_plain_weights(recipe, tmp_path, weights, flags, bfloat16, tolerance):
    """Unlike the stand-in, the pretend GPU's graphs run no Python again."""
    flags = (*ON_GPU, "--max-steps", 4, "--warm-step", 0, "--batch-shapes", 2, *flags)
    with pretend_gpu(bfloat16=bfloat16) as device:
        plain = recipe.train(
            tmp_path / "plain", *flags, "--cuda-graphs", "false", base=CONFORMER, device="cuda"
        )
        replayed = recipe.train(tmp_path / "replayed", *flags, base=CONFORMER, device="cuda")
    assert device.launches["graph"] == 2 + 2 * 4 * (3 if "--accum-grad" in flags else 1)
    assert "skipped" not in log_of(replayed)
    torch.testing.assert_close(
        weights(replayed / "last.pt"), weights(plain / "last.pt"), rtol=0, atol=tolerance
    )


class LacksMemory(Callback):
    """The loss of the second step finds no memory, after the encoder's forward pass."""

    def on_start(self, run):
        def fail(*_):
            if run.progress.step == 1:
                raise torch.OutOfMemoryError("CUDA out of memory")

        run.task.model.acoustic.output.register_forward_hook(fail)


def test_a_step_without_memory_is_skipped_and_the_replays_go_on(recipe, tmp_path, weights):
    for graphs in ("false", "true"):
        flags = ("--max-steps", 5, "--cuda-graphs", graphs)
        exp = recipe.train(tmp_path / graphs, *flags, base=CONFORMER, callbacks=[LacksMemory()])
        assert log_of(exp).count("was skipped on all ranks") == 1
    torch.testing.assert_close(
        *(weights(tmp_path / each / "last.pt") for each in ("false", "true")), rtol=0, atol=1e-5
    )


PLUGIN = """
import random
from dataclasses import dataclass

import torch
from asrkit.models import register_encoder


class Encoder(torch.nn.Module):
    output_dim, subsampling = 8, 1

    def __init__(self, num_features):
        super().__init__()
        self.linear = torch.nn.Linear(num_features, 8)
        self.norm = torch.nn.BatchNorm1d(8)
        self.calls = 0

    def forward(self, features, lengths):
        x = self.norm(self.linear(features).mT).mT
        self.calls += 1
        {line}
        return x, lengths


@dataclass(frozen=True)
class Settings:
    def build(self, num_features):
        return Encoder(num_features)


register_encoder("{name}", Settings)
"""


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("sound", "pass", CAPTURED),
        ("waits", "x = x / x.abs().max().item()", "without CUDA graphs: it makes the host wait"),
        (
            "draws",
            "x = x * (1 + 1e-6 * random.random())",
            "without CUDA graphs: it draws random numbers on the host",
        ),
        ("counts", "x = x * self.calls", "without CUDA graphs: a replay's output differs"),
        (
            "greedy",
            "if x.is_cuda and torch.cuda.is_current_stream_capturing(): raise torch.OutOfMemoryError('out of memory')",
            "without CUDA graphs: out of memory",
        ),
    ],
)
def test_an_encoder_that_cannot_be_captured_runs_plainly(
    recipe, tmp_path, weights, monkeypatch, name, line, message
):
    from asrkit.models.encoders.registry import ENCODERS

    (tmp_path / "plugin.py").write_text(PLUGIN.format(name=name, line=line))
    flags = [
        "--plugin",
        tmp_path / "plugin.py",
        "--model-type",
        name,
        "--max-duration",
        5,
        "--max-steps",
        3,
        *ON_GPU,
    ]
    try:
        with pretend_gpu():
            exp = recipe.train(tmp_path / "exp", base=flags, device="cuda")
    finally:
        ENCODERS.pop(name, None)
    assert message in log_of(exp) and "finished after 3 steps" in log_of(exp)
    assert weights(exp / "last.pt")["acoustic.encoder.norm.num_batches_tracked"] == 3


def test_a_failing_compiler_leaves_the_blocks_as_they_are(recipe, tmp_path, monkeypatch):
    def failing(*_):
        raise AssertionError("no tiling found")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: failing)
    exp = recipe.train(tmp_path, "--max-steps", 2, "--compile", base=CONFORMER)
    assert "without compilation, which failed: no tiling found" in log_of(exp)
    assert "finished after 2 steps" in log_of(exp)


@pytest.mark.parametrize("flags", [(), ("--streaming", "--amp", "true")], ids=str)
def test_checkpointing_keeps_less_and_changes_nothing(recipe, tmp_path, flags):
    gradients, kept = [], []
    for choice in ("false", "true"):
        options = (*flags, "--dropout", 0.2, "--num-encoder-layers", 6, "--gradient-checkpointing", choice)
        config = parse_settings(TrainConfig, recipe.train_flags(tmp_path, *options, base=CONFORMER), {})
        task = build_task(config, Ranks())
        sizes = []
        with (
            torch.autocast("cpu", enabled=bool(flags)),
            torch.autograd.graph.saved_tensors_hooks(
                lambda x, sizes=sizes: sizes.append(x.numel()) or x, lambda x: x
            ),
        ):
            loss = task.loss(task.model, task.train_batches(1)[0], 0)
        gradients.append(torch.autograd.grad(loss.total, list(task.model.parameters())))
        kept.append(sum(sizes))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    assert kept[1] < 0.6 * kept[0]
