"""Machines with GPUs are stand-ins: a folder for /dev, and torch's answers."""

import warnings

import pytest
import torch

from asrkit.core import AsrkitError, devices
from asrkit.core.devices import choose_device, usable_gpus
from asrkit.training.launch import launch
from asrkit.training.placement import LaunchConfig

OLD_DRIVER = "CUDA initialization: The NVIDIA driver on your system is too old (found version 12040)."


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(gpus=1, cuda="13.0", warning=None, works=False, has_kernels=True):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name in ["nvidiactl", *(f"nvidia{index}" for index in range(gpus))]:
            (tmp_path / name).touch()

        def is_available():
            if warning:
                warnings.warn(f"{warning} (Triggered internally at CUDAFunctions.cpp:109.)", stacklevel=1)
            return works

        def ones(*_, device):
            if not has_kernels:
                raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

        monkeypatch.setattr(devices, "DEVICE_FILES", tmp_path)
        monkeypatch.setattr(torch, "ones", ones)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus if works else 0)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)

    yield build
    torch.backends.cuda.enable_cudnn_sdp(True)


def training_device():
    found = []
    launch(lambda ranks: found.append(ranks.device), LaunchConfig(num_threads=torch.get_num_threads()))
    return found[0]


every_way_to_a_device = pytest.mark.parametrize("choose", [choose_device, training_device])


@every_way_to_a_device
@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"warning": OLD_DRIVER, "gpus": 8}, r"built for CUDA 13.0.*too old \(found version 12040\).\)"),
        ({"cuda": None}, "built without CUDA"),
        ({"works": True, "has_kernels": False}, "no kernels for the Tesla V100, only for sm_75 sm_90"),
    ],
)
def test_unusable_gpus_are_an_error_with_torchs_reason(machine, choose, facts, message):
    machine(**facts)
    with pytest.raises(AsrkitError, match=f"{message}.*install a torch.*set CUDA_VISIBLE_DEVICES= "):
        choose()


@pytest.mark.parametrize("value", ["", "-1"])
def test_the_cpu_can_be_chosen_on_such_a_machine(machine, monkeypatch, value):
    machine(warning=OLD_DRIVER)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert choose_device() == torch.device("cpu")


def test_gpus_that_are_hidden_by_mistake_are_an_error(machine, monkeypatch):
    machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "9")
    with pytest.raises(AsrkitError, match="none with CUDA_VISIBLE_DEVICES=9"):
        usable_gpus()


@pytest.mark.parametrize("warning", [None, "CUDA driver is a stub library"])
def test_a_machine_without_gpus_uses_its_cpu(machine, warning):
    machine(gpus=0, warning=warning)
    assert usable_gpus() == 0


@every_way_to_a_device
def test_a_working_gpu_is_used_without_cudnns_attention(machine, choose):
    machine(works=True)
    torch.backends.cuda.enable_cudnn_sdp(True)
    assert choose().type == "cuda"
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_library_call_can_warn_once_and_go_on(machine, messages):
    machine(warning="driver 551 is too old")
    assert choose_device(strict=False) == choose_device(strict=False) == torch.device("cpu")
    assert sum("driver 551 is too old" in message for message in messages) == 1
