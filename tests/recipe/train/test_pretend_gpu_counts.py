"""What a step and a decode cost the host, counted on the pretend GPU."""

from contextlib import contextmanager

import pytest
import torch

from asrkit.core.devices import choose_device
from asrkit.core.flags import parse_settings
from asrkit.models.acoustic import AcousticModel
from asrkit.models.encoders.registry import ENCODERS
from asrkit.recipe.train.main import TrainConfig
from asrkit.training import Callback
from tests.pretend_gpu import pretend_gpu
from tests.pretend_gpu.device import CountingMode
from tests.programs import RECIPE

DEFAULT = ["--conf", RECIPE / "conf" / "conformer_mmi.yaml", "--attention-dim", 16, "--feedforward-dim", 64]
"""The default Conformer's operations, on narrower tensors."""
STEPS = ["--max-duration", 3, "--ctc-warmup-steps", 0, "--max-steps", 3, "--num-workers", 0, "--amp", "true"]


class SecondStep(Callback):
    def __init__(self, counter):
        self.counter = counter

    def on_step(self, run):
        if run.progress.step == 2:
            self.launches = +self.counter.launches
        self.counter.launches.clear()


@contextmanager
def counting(device):
    with pretend_gpu(triton="skipped") if device == "cuda" else CountingMode() as counter:
        yield SecondStep(counter)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_plain_step_of_the_default_conformer_has_at_most_2000_operations(recipe, tmp_path, device):
    with counting(device) as step:
        recipe.train(
            tmp_path,
            *STEPS,
            "--cuda-graphs",
            "false",
            "--compile",
            "false",
            base=DEFAULT,
            device=device,
            callbacks=[step],
        )
    norms = 12 * 5 + 1
    assert step.launches["native_layer_norm"] == (norms if device == "cuda" else 0)  # a CPU's run in numba
    assert norms < step.launches.total() <= 2000, step.launches


def test_at_most_250_launches_lie_outside_the_graphs(recipe, tmp_path):
    with counting("cuda") as step:
        recipe.train(tmp_path, *STEPS, "--batch-shapes", 2, base=DEFAULT, device="cuda", callbacks=[step])
    assert step.launches["graph"] == 2
    assert step.launches.total() - 2 <= 250, step.launches


def acoustic_model(*flags):
    config = parse_settings(TrainConfig, [str(word) for word in flags], {"exp_dir": "/nowhere"})
    return AcousticModel(config.speech.model, 16, 5)


@pytest.mark.parametrize(
    "flags",
    [*(("--model-type", name) for name in ENCODERS), ("--vgg-frontend",), ("--spectral-channels", 8)],
    ids=str,
)
def test_decoding_makes_cudnn_plan_nothing_and_gives_the_cpus_outputs(flags):
    model = acoustic_model(*flags).eval()
    features, lengths = torch.randn(2, 21, 16), torch.tensor([21, 9])
    expected = model(features, lengths)[0]
    with pretend_gpu() as device:
        model.to(choose_device())
        torch.testing.assert_close(model(features.cuda(), lengths)[0].cpu(), expected, rtol=1e-3, atol=1e-4)
        with torch.autocast("cuda", torch.bfloat16):
            model(features.cuda(), lengths)
    assert not device.plans


def test_training_makes_cudnn_plan_only_before_the_first_step(recipe, tmp_path):
    class AfterTheStart(Callback):
        def on_start(self, run):
            assert device.plans
            device.plans.clear()

    flags = ("--num-encoder-layers", 1, "--batch-shapes", 3, "--max-duration", 8, "--num-epochs", 1)
    with pretend_gpu() as device:
        recipe.train(
            tmp_path, *flags, "--time-stretch", 0.2, base=DEFAULT, device="cuda", callbacks=[AfterTheStart()]
        )
    assert not device.plans


def test_the_zipformer_keeps_its_wide_tensors_in_half_precision():
    model = acoustic_model("--model-type", "zipformer", "--stack-layers", "1,1,1,1,1,1")
    kept = []

    def note(tensor):
        kept.append((tensor.dtype, tensor.numel()))
        return tensor

    with (
        pretend_gpu(),
        torch.autocast("cuda", torch.bfloat16),
        torch.autograd.graph.saved_tensors_hooks(note, lambda x: x),
    ):
        model.cuda().encoder(torch.randn(2, 64, 16, device="cuda"), torch.tensor([64, 40]))
    narrowest = 2 * 4 * 512
    assert sum(size >= narrowest for _, size in kept) > 100
    assert {dtype for dtype, size in kept if size >= narrowest} == {torch.bfloat16, torch.bool}


def test_the_next_batch_is_on_the_device_before_the_step_waits(recipe, tmp_path):
    class Order(Callback):
        def on_start(self, run):
            loader = run.task.loader
            read = type(loader).read
            object.__setattr__(
                loader, "read", lambda *arguments: device.waits.append("read") or read(loader, *arguments)
            )
            device.waits.clear()

        def on_step(self, run):
            device.waits.append("step")

    with pretend_gpu(triton="skipped") as device:
        recipe.train(
            tmp_path, *STEPS, "--batch-size", 1, "--batch-shapes", 1, device="cuda", callbacks=[Order()]
        )
    events = [event if event in ("read", "step") else "wait" for event in device.waits]
    assert events[:7] == ["read", "read", "wait", "step", "read", "wait", "step"]
