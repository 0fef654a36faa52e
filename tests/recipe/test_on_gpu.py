"""The whole recipe on a GPU: on the real one with --gpu, and otherwise on the pretend one."""

import json
import socket
import sys
import warnings
from contextlib import ExitStack

import pytest
import soundfile
import torch
import yaml

from asrkit.cli import main
from asrkit.inference import Transcriber
from asrkit.models.encoders.registry import ENCODERS
from asrkit.training import Callback
from asrkit.training.sync import STRATEGIES
from tests.programs import CONVNET, HEADS, RECIPE, ROOT, error_counts, speak, started

pytestmark = pytest.mark.gpu
QUICK = ["--batch-shapes", 2, "--compile", "false", "--num-workers", 0]
CAPTURED = "a replay equals the plain pass"
SMALL = {
    "conformer": ["--attention-dim", 16, "--feedforward-dim", 16, "--num-encoder-layers", 2],
    "transformer": ["--attention-dim", 16, "--feedforward-dim", 16, "--num-encoder-layers", 2],
    "zipformer": ["--stack-strides", "1,2", "--stack-layers", "1,1", "--stack-dims", "16,24"],
}
SMALL["zipformer"] += [
    "--stack-feedforward-dims",
    "16,16",
    "--stack-heads",
    "2,2",
    "--stack-kernel-sizes",
    "5,5",
]


def valid_loss(exp, epoch):
    return yaml.safe_load((exp / f"epoch-{epoch}-info").read_text())["valid_loss"]


def log_of(exp):
    return (exp / "log" / "log-train-0").read_text()


class Waits(Callback):
    """Notes where each step waits for the device."""

    def __init__(self, caught):
        self.caught, self.steps = caught, []

    def on_start(self, run):
        torch.cuda.set_sync_debug_mode("warn")

    def on_step(self, run):
        self.steps.append(
            [f"{w.filename}:{w.lineno} {w.message}" for w in self.caught if "a synchr" in str(w.message)]
        )
        self.caught.clear()

    def on_end(self, run):
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("encoder", "flags"),
    [
        *((encoder, ()) for encoder in ENCODERS),
        ("conformer", ("--cuda-graphs", "false", "--batch-shapes", 0)),
        ("conformer", ("--loss", "ctc", "--optimizer", "adamw", "--accum-grad", 2)),
        ("conformer", ("--learn-p", "--att-rate", 0.3, "--num-decoder-layers", 1)),
        ("conformer", ("--on-the-fly-feats",)),
        ("conformer", ("--context-weight", 0.1, "--consistency-weight", 0.2)),
        ("zipformer", ("--streaming", "--train-chunks-ms", "320,0", "--consistency-weight", 0.2)),
        ("convnet", ("--loss", "transducer")),
    ],
)
def test_a_step_is_captured_and_waits_for_the_device_once(gpu, recipe, tmp_path, encoder, flags):
    base = ["--conf", ROOT / "egs" / "an4" / "conf" / f"{encoder.replace('convnet', 'small')}.yaml"]
    if encoder == "zipformer":
        base = ["--model-type", "zipformer"]
    warm_up = "--transducer-warmup-steps" if "transducer" in flags else "--ctc-warmup-steps"
    flags = (*QUICK, *SMALL.get(encoder, ()), "--max-duration", 3, warm_up, 0, "--max-steps", 4, *flags)
    with gpu(triton="skipped"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        waits = Waits(caught)
        recipe.train(tmp_path, *flags, base=base, device="cuda", callbacks=[waits])
    assert [len(places) for places in waits.steps[1:]] == [1] * 3, waits.steps[-1]
    assert (CAPTURED in log_of(tmp_path)) == ("--cuda-graphs" not in flags), log_of(tmp_path)


@pytest.mark.parametrize(
    ("head", "bfloat16"), [("mmi", True), ("mmi", False), ("transducer of phones", True)], ids=str
)
def test_it_learns_resumes_decodes_adapts_exports_twice_and_transcribes(
    gpu, recipe, tmp_path, capsys, head, bfloat16
):
    exp = tmp_path / "exp"
    flags = (*HEADS[head], *QUICK, "--amp", "true", "--tensorboard", "true")
    soundfile.write(tmp_path / "a.wav", speak(" NO HI LO "), 16000)
    with gpu(bfloat16=bfloat16):
        recipe.train(exp, *flags, "--max-steps", 20, base=CONVNET, device="cuda")
        recipe.train(exp, *flags, base=CONVNET, device="cuda")
        assert log_of(exp).count(CAPTURED) == 2
        assert f"in {'bfloat16' if bfloat16 else 'float16'}" in log_of(exp)
        for options in ((), ("--adapt-to-speakers",)):
            recipe.decode(exp, "--epoch", "last", *options)
            assert error_counts(capsys.readouterr().out)[0] <= 2
        for _ in range(2):
            main(["export", str(exp), str(tmp_path / "export"), "--torchscript", "false"])
        for model in (exp, tmp_path / "export"):
            assert Transcriber(model).transcribe(tmp_path / "a.wav").text == "NO HI LO"


def test_steps_through_triton_end_where_they_do_on_the_cpu(gpu, recipe, tmp_path, weights):
    flags = (*QUICK, "--optimizer", "sgd", "--max-steps", 2, "--ctc-warmup-steps", 1, "--max-duration", 1)
    on_cpu = recipe.train(tmp_path / "cpu", *flags, "--learning-rate", 0.3)
    with gpu(triton="interpreted"):
        on_gpu = recipe.train(tmp_path / "gpu", *flags, "--learning-rate", 0.3, device="cuda")
    torch.testing.assert_close(weights(on_gpu / "last.pt"), weights(on_cpu / "last.pt"), rtol=0, atol=1e-4)


def test_an_epoch_ends_where_it_does_on_the_cpu(gpu, recipe, tmp_path):
    """The GPU has its default workers, which are forked and must leave it alone."""
    flags = ("--num-epochs", 1, "--optimizer", "adamw", "--learning-rate", 0.001, "--batch-shapes", 3)
    on_cpu = recipe.train(tmp_path / "cpu", *flags)
    with gpu():
        on_gpu = recipe.train(tmp_path / "gpu", *flags, device="cuda")
    assert valid_loss(on_gpu, 1) == pytest.approx(valid_loss(on_cpu, 1), rel=2e-3)


def test_the_default_batch_fits(gpu, recipe, tmp_path):
    flags = ("--num-epochs", 1, "--num-encoder-layers", 2, "--min-step-duration", 10, *QUICK)
    with gpu():
        recipe.train(tmp_path, *flags, base=["--conf", RECIPE / "conf" / "conformer_mmi.yaml"], device="cuda")
    assert valid_loss(tmp_path, 1) < 100
    assert "skipped" not in log_of(tmp_path)


@pytest.mark.slow
def test_two_ranks_learn_over_nccl_and_replays_change_nothing(request, recipe, tmp_path, weights):
    """NCCL lets them share a GPU if they pose as two machines. Without one, the long runs take the quicker CPU."""
    pretends = not request.config.getoption("--gpu")
    runs = []
    for strategy in STRATEGIES:
        steps = 12 if strategy == "powersgd" else 3  # it begins with ten dense ones
        short = ("--max-steps", steps, "--accum-grad", 2, "--optimizer", "sgd", "--num-encoder-layers", 1)
        for name, flags in (
            ("learnt", ("--num-epochs", 6, "--cuda-graphs")),
            ("replayed", short),
            ("plain", (*short, "--cuda-graphs", "false")),
        ):
            with socket.create_server(("127.0.0.1", 0)) as free:
                flags += ("--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1])
            flags += ("--sync", strategy, "--max-duration", 3, "--timeout", 90, "--num-threads", 1, *QUICK)
            flags = recipe.train_flags(tmp_path / strategy / name, *flags, "--valid-wer", "false")
            runs.append((pretends and name != "learnt", flags))

    env = {"CUDA_VISIBLE_DEVICES": "0", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    command = [sys.executable, "-m", "tests.recipe.train.one_of_two_ranks"]
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(
                started(*command, node, json.dumps(runs), cwd=ROOT, env=env | {"NCCL_HOSTID": node})
            )
            for node in "01"
        ]
        outputs = [rank.communicate(timeout=900)[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], [output[-3000:] for output in outputs]

    ratios = {}
    for strategy in STRATEGIES:
        learnt, replayed, plain = (tmp_path / strategy / name for name in ("learnt", "replayed", "plain"))
        assert (
            "2 × cuda" in log_of(replayed) and CAPTURED in log_of(replayed) and CAPTURED not in log_of(plain)
        )
        torch.testing.assert_close(
            weights(replayed / "last.pt"), weights(plain / "last.pt"), rtol=0, atol=1e-4
        )
        ratios[strategy] = valid_loss(learnt, 6) / valid_loss(learnt, 1)
    assert max(ratios.values()) < 0.6, ratios
