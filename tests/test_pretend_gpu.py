"""The pretend GPU refuses and counts what a real one does. Otherwise the tests that run on it could not fail."""

import pytest
import torch
import torch.nn.functional as F

from tests.pretend_gpu import pretend_gpu


@pytest.fixture
def device():
    with pretend_gpu() as device:
        yield device


def test_devices_cannot_be_mixed(device):
    layer = torch.nn.Linear(3, 3).to("cuda")
    layer(torch.ones(3, device="cuda")).sum().backward()
    assert layer.weight.is_cuda and layer.weight.grad.device == torch.device("cuda", 0)
    with pytest.raises(RuntimeError, match="same device"):
        layer(torch.ones(3))
    with pytest.raises(TypeError, match="numpy"):
        layer.weight.detach().numpy()
    with pytest.raises(RuntimeError, match="same device"):
        layer.cpu()(torch.ones(3, device="cuda"))


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x.cpu(),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x[torch.tensor([0])],
        lambda x: torch.ones(2).cuda(),
        lambda x: torch.tensor([1.0], device="cuda"),
    ],
)
def test_each_wait_is_counted(device, wait):
    x = torch.ones(2).to("cuda", non_blocking=True) * torch.tensor(2.0)
    assert not device.waits
    wait(x)
    assert len(device.waits) == 1


def test_autocast_follows_the_lists_for_cuda(device):
    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda", torch.float16):
        assert (x @ x).dtype == torch.float16
        assert F.layer_norm(x @ x, [2]).dtype == torch.float32
        assert (x.cpu() @ x.cpu()).dtype == torch.float32


def test_a_list_takes_one_launch_only_if_its_layouts_agree(device):
    matrices = [torch.ones(2, 3, device="cuda") for _ in range(4)]
    transposed = [torch.ones(3, 2, device="cuda").T for _ in range(4)]
    device.launches.clear()
    torch._foreach_add_(matrices, matrices)
    torch._foreach_sub_(matrices, transposed)
    assert +device.launches == {"_foreach_add_": 1, "_foreach_sub_": 4}


def test_a_graph_replays_its_kernels_and_not_its_python(device):
    x = torch.ones(2, device="cuda")
    factor = 2
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.mul_(factor)
    assert x.tolist() == [1, 1]
    factor = 10
    graph.replay()
    graph.replay()
    assert x.tolist() == [4, 4]


def test_a_depthwise_convolution_is_planned_only_with_its_channels_last(device):
    image, weight = torch.ones(1, 4, 2, 9, device="cuda"), torch.ones(4, 1, 1, 3, device="cuda")
    F.conv2d(image, weight, groups=4)
    assert not device.plans
    F.conv2d(image.contiguous(memory_format=torch.channels_last), weight, groups=4)
    assert len(device.plans) == 1
