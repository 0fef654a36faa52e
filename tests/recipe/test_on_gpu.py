"""The whole recipe on a real GPU."""

import socket
import sys
import warnings
from contextlib import ExitStack

import pytest
import torch
import yaml

from asrkit.core.flags import parse_settings
from asrkit.models.encoders.registry import ENCODERS
from asrkit.recipe.train.main import TrainConfig, build_task
from asrkit.training import Callback, Ranks
from asrkit.training.program import fit
from asrkit.training.sync import STRATEGIES
from tests.programs import RECIPE, ROOT, error_counts, started

pytestmark = pytest.mark.gpu
GPU = Ranks(device=torch.device("cuda", 0))


def train(recipe, exp, *flags, callbacks=(), **options):
    fit(
        build_task,
        parse_settings(TrainConfig, recipe.train_flags(exp, *flags, **options), {}),
        callbacks,
        GPU,
    )
    return exp


def valid_loss(exp, epoch):
    return yaml.safe_load((exp / f"epoch-{epoch}-info").read_text())["valid_loss"]


class Waits(Callback):
    """Notes where each step waits for the device."""

    def __init__(self, caught):
        self.caught, self.steps = caught, []

    def on_step(self, run):
        self.steps.append(
            [f"{w.filename}:{w.lineno}" for w in self.caught if "synchronizing" in str(w.message)]
        )
        self.caught.clear()


@pytest.mark.parametrize(
    ("encoder", "flags"),
    [
        *((encoder, ()) for encoder in ENCODERS),
        ("conformer", ("--loss", "ctc", "--optimizer", "adamw", "--accum-grad", 2)),
        ("conformer", ("--learn-p", "--att-rate", 0.3)),
        ("conformer", ("--on-the-fly-feats",)),
        ("zipformer", ("--streaming", "--consistency-weight", 0.2)),
        ("convnet", ("--loss", "transducer")),
    ],
)
def test_a_step_waits_for_the_device_once(recipe, tmp_path, encoder, flags):
    base = ["--conf", ROOT / "egs" / "an4" / "conf" / f"{encoder.replace('convnet', 'small')}.yaml"]
    if encoder == "zipformer":
        base = ["--conf", ROOT / "egs" / "librispeech" / "conf" / "zipformer_small.yaml"]
    warm_up = "--transducer-warmup-steps" if "transducer" in flags else "--ctc-warmup-steps"
    flags = ("--max-duration", 4, warm_up, 0, "--max-steps", 6, "--num-workers", 0, *flags)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        waits = Waits(caught)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            train(recipe, tmp_path, *flags, callbacks=[waits], base=base)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert [len(places) for places in waits.steps[2:]] == [1] * 4, waits.steps[-1]


@pytest.mark.parametrize("amp", ["false", "bfloat16", "float16"])
def test_it_learns_resumes_and_decodes(recipe, tmp_path, capsys, monkeypatch, amp):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: amp == "bfloat16")
    flags = ("--num-epochs", 8, "--amp", amp != "false", "--tensorboard", "true")
    train(recipe, tmp_path, *flags, "--max-steps", 20)
    recipe.decode(train(recipe, tmp_path, *flags))
    assert error_counts(capsys.readouterr().out)[0] <= 2


def test_an_epoch_ends_where_it_does_on_the_cpu(recipe, tmp_path):
    flags = ("--num-epochs", 1, "--optimizer", "adamw", "--learning-rate", 0.001)
    on_gpu, on_cpu = train(recipe, tmp_path / "gpu", *flags), recipe.train(tmp_path / "cpu", *flags)
    assert valid_loss(on_gpu, 1) == pytest.approx(valid_loss(on_cpu, 1), rel=2e-3)


def test_the_default_batch_fits(recipe, tmp_path):
    assert valid_loss(train(recipe, tmp_path, "--num-epochs", 1, base=[]), 1) < 100


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_ranks_learn_over_nccl(recipe, tmp_path, strategy):
    """NCCL lets them share a GPU if they pose as two machines."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = recipe.train_flags(tmp_path, "--sync", strategy, "--num-epochs", 6, "--max-duration", 3)
    flags += ["--nodes", 2, "--num-proc", 1, "--master-addr", "127.0.0.1", "--master-port", port]
    flags += ["--timeout", 90, "--num-workers", 0, "--num-threads", 1]
    env = {"CUDA_VISIBLE_DEVICES": "0", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(
                started(
                    sys.executable,
                    RECIPE / "train.py",
                    *flags,
                    "--node-rank",
                    node,
                    env=env | {"NCCL_HOSTID": node},
                )
            )
            for node in "01"
        ]
        outputs = [rank.communicate(timeout=200)[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], outputs
    assert "2 × cuda" in outputs[0] and valid_loss(tmp_path, 6) < 0.6 * valid_loss(tmp_path, 1)
