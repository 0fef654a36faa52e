"""Run depthwise convolutions whose code oneDNN never finishes generating in bfloat16, and check their values.

This is a program of its own because nothing interrupts that loop. It prints each case before it starts it.
"""

import copy

import torch
import torch.nn.functional as F

from asrkit.models.layers.depthwise import DepthwiseConv

CASES = [
    # threads, batch, frames, channels, taps
    (2, 11, 450, 144, 31),  # the last slice of 64 channels has 16
    (2, 3, 64, 80, 33),
    (2, 3, 64, 70, 15),
    (1, 1, 31, 16, 15),  # all channels fit one vector
    (1, 2, 40, 5, 87),
    (4, 5, 100, 64, 15),  # a vector for each thread
    (10, 11, 100, 160, 15),
    (16, 1, 96, 256, 31),
]


def assert_near(actual, exact):
    """bfloat16 keeps eight bits."""
    assert (actual - exact).abs().max() < 0.02 * exact.abs().max()


def check(batch, frames, channels, taps):
    layer = DepthwiseConv(channels, taps)
    x = torch.randn(batch, frames, channels, requires_grad=True)
    inputs = [x, *layer.parameters()]
    upstream = torch.randn_like(x)
    exact = F.conv1d(x.mT, layer.conv.weight, layer.conv.bias, padding=taps // 2, groups=channels).mT
    exact_grads = torch.autograd.grad(exact, inputs, upstream)

    for training in (True, False):
        with torch.autocast("cpu", torch.bfloat16):
            out = layer.train(training)(x)
        assert out.dtype == torch.bfloat16
        assert_near(out, exact)
        for grad, exact_grad in zip(torch.autograd.grad(out, inputs, upstream), exact_grads):
            assert_near(grad, exact_grad)

    half_layer = copy.deepcopy(layer).bfloat16()
    scripted = torch.jit.script(layer)
    with torch.no_grad():
        assert_near(half_layer(x.bfloat16()), exact)
        assert_near(torch.jit.script(half_layer)(x.bfloat16()), exact)
        assert torch.equal(scripted(x), layer(x))
        with torch.autocast("cpu", torch.bfloat16):
            assert_near(scripted(x), exact)
            assert_near(torch.jit.script(layer)(x), exact)


if __name__ == "__main__":
    torch.manual_seed(0)
    for threads, *shape in CASES:
        print(threads, shape, flush=True)
        torch.set_num_threads(threads)
        check(*shape)
