import pytest
import torch
import torch.nn.functional as F

from asrkit.core import AsrkitError
from asrkit.core.settings import restore_settings
from asrkit.models.acoustic import AcousticModel, ModelConfig
from asrkit.models.attention import RelativeSelfAttention, sinusoids
from asrkit.models.depthwise import DepthwiseConv

SMALL = {
    "conformer": {"attention_dim": 32, "num_encoder_layers": 2, "feedforward_dim": 64, "kernel_size": 7},
    "convnet": {"width": 32, "num_encoder_layers": 2, "feedforward_dim": 64},
}


@pytest.fixture(params=SMALL)
def model(request):
    torch.manual_seed(0)
    return AcousticModel(
        restore_settings(ModelConfig, {"model_type": request.param, **SMALL[request.param]}, ""), 23, 6
    ).eval()


def test_output_lengths_are_right_for_every_input_length(model):
    for frames in range(1, 20):
        log_probs, lengths = model(torch.randn(1, frames, 23), torch.tensor([frames]))
        assert log_probs.shape[1] == lengths.item() == model.encoder.output_lengths(torch.tensor(frames)) > 0


def test_padding_and_batch_mates_do_not_change_the_output(model):
    features, lengths = torch.randn(4, 50, 23), torch.tensor([50, 1, 22, 37])
    features[torch.arange(50) >= lengths[:, None]] = torch.nan
    together, _ = model(features, lengths)
    for row, length in enumerate(lengths):
        alone, _ = model(features[row : row + 1, :length], length[None])
        torch.testing.assert_close(together[row, : alone.shape[1]], alone[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("amp", [False, True])
def test_every_parameter_gets_a_gradient(model, amp):
    with torch.autocast("cpu", torch.bfloat16, enabled=amp):
        log_probs, _ = model.train()(torch.randn(2, 40, 23), torch.tensor([40, 30]))
    assert log_probs.dtype == torch.float32
    log_probs[:, :, 1].sum().backward()
    assert [
        name for name, p in model.named_parameters() if p.grad is None or not 0 < p.grad.norm() < torch.inf
    ] == []


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_scripted_model_is_the_same(model):
    inputs = torch.randn(2, 33, 23), torch.tensor([33, 20])
    torch.testing.assert_close(torch.jit.script(model)(*inputs), model(*inputs))


@pytest.mark.parametrize("frames", [1, 9])
def test_our_depthwise_gradient_is_torchs(frames):
    layer, x = DepthwiseConv(20, 5), torch.randn(3, frames, 20, requires_grad=True)
    theirs = F.conv1d(x.transpose(1, 2), layer.conv.weight, layer.conv.bias, padding=2, groups=20).transpose(
        1, 2
    )
    upstream = torch.randn_like(theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(out, [x, *layer.parameters()], upstream) for out in (layer(x), theirs))
    )


def test_relative_attention_follows_its_formula():
    layer, x = RelativeSelfAttention(8, 2), torch.randn(1, 5, 8)
    for bias in (layer.content_bias, layer.position_bias):
        torch.nn.init.normal_(bias)
    q, k, v = (project(x[0]) for project in (layer.query, layer.key, layer.value))
    r = layer.position(sinusoids((torch.arange(5)[:, None] - torch.arange(5)).flatten(), 8)).view(5, 5, 8)
    products = (q + layer.content_bias)[:, None] * k + (q + layer.position_bias)[:, None] * r
    weights = (products.view(5, 5, 2, 4).sum(3) / 2).softmax(1)
    expected = layer.out(torch.einsum("ijh,jhd->ihd", weights, v.view(5, 2, 4)).flatten(1))
    torch.testing.assert_close(
        layer(x, sinusoids(torch.arange(4, -6, -1), 8), torch.ones(1, 5, dtype=torch.bool))[0], expected
    )


def test_heads_must_divide_the_width():
    with pytest.raises(AsrkitError, match="nhead 3 does not divide attention_dim 256"):
        restore_settings(ModelConfig, {"nhead": 3}, "")
