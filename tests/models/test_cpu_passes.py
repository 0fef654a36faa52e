import sys

import pytest
import torch
from torch import nn

from asrkit.models.layers.dropout import Dropout
from asrkit.models.layers.feed_forward import FeedForward
from asrkit.models.layers.subsampling import ConvSubsampling
from tests.programs import ROOT, started


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_masks_have_the_rate_are_independent_and_follow_torchs_seed(dtype):
    x = torch.ones(1024, 600, dtype=dtype, requires_grad=True)
    torch.manual_seed(0)
    first, second = (Dropout(0.25)(x.T) for _ in range(2))
    torch.manual_seed(0)
    assert torch.equal(Dropout(0.25)(x.T), first) and torch.equal(Dropout(0.25).eval()(x), x)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0].T, first)
    assert first.float().mean().item() == pytest.approx(1, abs=0.01)
    for other in (second, first.roll(1, 0), first.roll(1, 1), first.roll(256, 0)):
        assert ((first == 0) & (other == 0)).float().mean().item() == pytest.approx(0.25**2, abs=0.002)


@pytest.mark.parametrize("rate", [0, 0.3])
def test_the_fused_feed_forward_equals_its_layers_one_by_one(rate):
    module, x = FeedForward(8, 32, nn.SiLU(), rate), torch.randn(3, 5, 8, requires_grad=True)
    results = []
    for forward in (module, nn.Sequential(*module)):
        torch.manual_seed(1)
        y = forward(x)
        results.append((y, *torch.autograd.grad(y.square().sum(), [x, *module.parameters()])))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("frames", "bins"), [(1, 80), (12, 13), (23, 20)])
def test_the_front_end_trains_as_torchs_convolutions_do(frames, bins, monkeypatch):
    monkeypatch.setattr("asrkit.models.layers.subsampling_cpu._VALUES_AT_ONCE", 250)
    module, x, results = ConvSubsampling(bins, 6, 4).double(), torch.randn(2, frames, bins).double(), []
    for training in (True, False):
        y, lengths = module.train(training)(x, torch.tensor([frames, frames // 2 + 1]))
        results.append((y, lengths, *torch.autograd.grad(y.square().sum(), list(module.parameters()))))
    torch.testing.assert_close(*results)


def test_no_depthwise_convolution_hangs_in_bfloat16():
    program = ROOT / "tests" / "models" / "depthwise_shapes.py"
    with started(sys.executable, program, env={"OMP_WAIT_POLICY": "passive"}) as process:
        output, _ = process.communicate(timeout=120)
    assert process.returncode == 0, output
