import sys

import pytest
import torch
from torch import nn

from asrkit.core.machine import fast_float32_products
from asrkit.models.acoustic import AcousticModel, ModelConfig
from asrkit.models.encoders.conformer import ConformerConfig
from asrkit.models.encoders.convnet import ConvNetConfig
from asrkit.models.layers.attention_cpu import attend_on_cpu
from asrkit.models.layers.dropout import Dropout
from asrkit.models.layers.feed_forward import FeedForward
from asrkit.models.layers.layer_norm import LayerNorm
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


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 2**-8)])
def test_the_layer_norm_trains_as_torchs_does_in_float64(dtype, error):
    ours, theirs = LayerNorm(160), nn.LayerNorm(160).double()
    nn.init.normal_(ours.weight), nn.init.normal_(ours.bias)
    theirs.load_state_dict(ours.state_dict())
    x, upstream = (
        (30 + torch.randn(1201, 3, 160)).to(dtype).transpose(0, 1),
        torch.randn(3, 1201, 160).to(dtype),
    )
    results = []
    for norm, own in ((ours, x), (theirs, x.double())):  # enough rows for two pieces
        y = norm(own.requires_grad_())
        results.append((y, *torch.autograd.grad(y, [own, *norm.parameters()], upstream.to(y.dtype))))
    assert results[0][0].dtype == dtype and "Cpu" in results[0][0].grad_fn.name()
    for found, exact in zip(*results):
        torch.testing.assert_close(found.double(), exact, rtol=error, atol=1e-3)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("frames", [1, 16, 37])
def test_attention_with_relative_positions_trains_as_its_formula_does_in_float64(dtype, error, frames):
    torch.manual_seed(0)
    parts = [*torch.randn(4, 2, 3, frames, 8), torch.randn(1, 3, 2 * frames, 8)]
    parts = [(part / 2).to(dtype).requires_grad_() for part in parts]
    bias = torch.zeros(2, 1, 1, frames)
    bias[1, :, :, frames // 2 + 1 :] = -1e4
    query, key, value, position_query, position_key = (part.double() for part in parts)
    place = frames - 1 - torch.arange(frames)[:, None] + torch.arange(frames)
    by_position = torch.einsum("bhid,hijd->bhij", position_query, position_key[0][:, place])
    exact = (query @ key.mT + by_position + bias).softmax(3) @ value
    found = attend_on_cpu(*parts[:3], bias, tuple(parts[3:])).double()
    upstream = torch.randn_like(exact)
    results = [(y, *torch.autograd.grad(y, parts, upstream)) for y in (found, exact)]
    torch.testing.assert_close(*results, rtol=error, atol=error)


_SMALL_CONFORMER = {
    "attention_dim": 32,
    "nhead": 2,
    "num_encoder_layers": 2,
    "feedforward_dim": 48,
    "dropout": 0,
}


@pytest.mark.parametrize(
    ("name", "encoder", "chunk_ms"),
    [
        ("convnet", ConvNetConfig(32, 2, 48, spectral_channels=4, context_every=1), 0),
        ("convnet", ConvNetConfig(24, 2, 48, spectral_channels=4, context_every=1), 120),
        ("conformer", ConformerConfig(**_SMALL_CONFORMER, spectral_channels=4), 160),
        ("conformer", ConformerConfig(**_SMALL_CONFORMER, spectral_channels=0, rotary_positions=False), 0),
    ],
)
def test_an_encoder_trains_with_the_gradients_of_torchs_own_operations(name, encoder, chunk_ms):
    """Outside training, no layer uses a kernel."""
    torch.manual_seed(0)
    model = AcousticModel(ModelConfig(name, encoder, "global", streaming=chunk_ms > 0), 16, 5)
    features, lengths, upstream = torch.randn(3, 57, 16), torch.tensor([57, 30, 1]), torch.randn(3, 15, 1)
    results = []
    for training in (True, False):
        encoded, _ = model.train(training).encode_at_latency(features, lengths, chunk_ms)
        loss = (encoded.sin() * upstream).sum()
        results.append((encoded, *torch.autograd.grad(loss, list(model.encoder.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-3, atol=2e-4)


def test_fast_products_keep_the_precision_of_float32_and_torchs_setting():
    x = torch.randn(200, 256)
    with fast_float32_products():
        product = x @ x.T
    assert (product - x.double() @ x.double().T).abs().max() < 1e-3  # bfloat16's error is 0.3
    assert torch.get_float32_matmul_precision() == "highest"


def test_no_depthwise_convolution_hangs_in_bfloat16():
    program = ROOT / "tests" / "models" / "depthwise_shapes.py"
    with started(sys.executable, program, env={"OMP_WAIT_POLICY": "passive"}) as process:
        output, _ = process.communicate(timeout=120)
    assert process.returncode == 0, output
