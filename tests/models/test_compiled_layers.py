"""What compiled blocks run on a GPU, against torch's own layers. Without --gpu, Triton is interpreted."""

import pytest
import torch
import torch.nn.functional as F

from asrkit.models.layers.depthwise import _convolve_in_triton
from asrkit.models.layers.dropout import _fusable_dropout


@pytest.fixture
def compiled(request, triton):
    """Return the device, and a function that compiles for it. On a CPU it only traces both passes."""
    on_gpu = request.config.getoption("--gpu")
    options = {"backend": "inductor" if on_gpu else "aot_eager", "dynamic": True, "fullgraph": True}
    return "cuda" if on_gpu else "cpu", lambda function: torch.compile(function, **options)


@pytest.mark.parametrize(("frames", "channels", "taps", "dilation"), [(133, 40, 5, 2), (3, 16, 31, 1)])
def test_triton_gives_torchs_depthwise_convolution_and_gradients(compiled, frames, channels, taps, dilation):
    device, compile = compiled
    torch.manual_seed(0)
    shapes = [(2, frames, channels), (channels, 1, taps), (channels,)]
    x, weight, bias = inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    found = compile(_convolve_in_triton)(x, weight, bias, dilation)
    expected = F.conv1d(
        x.mT.double(), weight.double(), bias.double(), 1, "same", dilation, channels
    ).mT.float()
    upstream = torch.randn_like(found)
    torch.testing.assert_close(
        (found, *torch.autograd.grad(found, inputs, upstream)),
        (expected, *torch.autograd.grad(expected, inputs, upstream)),
    )


def test_dropout_drops_its_share_independently_and_the_gradient_has_the_same_mask(compiled):
    device, compile = compiled
    torch.manual_seed(0)
    x = torch.ones(4, 256, 256, device=device, requires_grad=True)
    first, second = (compile(_fusable_dropout)(x, 0.2) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1.25])
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first)

    dropped = first == 0
    assert dropped.float().mean().item() == pytest.approx(0.2, abs=0.004)
    for other in (second == 0, dropped.roll(1, 0), dropped.roll(1, 1), dropped.roll(1, 2)):
        assert (dropped & other).float().mean().item() == pytest.approx(0.04, abs=0.002)
