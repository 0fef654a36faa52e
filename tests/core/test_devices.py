"""Machines with GPUs are stand-ins: a script for nvidia-smi, a folder for the PCI bus, and torch's answers."""

import warnings

import pytest
import torch

from asrkit.core import AsrkitError
from asrkit.core.compute import devices
from asrkit.core.compute.devices import choose_device, usable_gpus
from asrkit.training.launch.placement import Placement
from asrkit.training.launch.starting import _take_device

CU130 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"
CU126 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(smi=None, cuda="13.0", on_the_bus=0, warning=None, works=False, gpu=(9, 0), built=CU130):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.delenv("SLURM_JOB_ID", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
        if smi:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{smi}'\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        others = [("0x10de", "0x040300"), ("0x1a03", "0x030000")]  # NVIDIA's sound, another maker's display
        for number, (vendor, kind) in enumerate(others + on_the_bus * [("0x10de", "0x030200")]):
            device = tmp_path / "pci" / str(number)
            device.mkdir(parents=True)
            (device / "vendor").write_text(f"{vendor}\n")
            (device / "class").write_text(f"{kind}\n")

        def is_available():
            if warning:
                warnings.warn(warning, stacklevel=1)
            return works

        monkeypatch.setattr(devices, "_PCI_DEVICES", tmp_path / "pci")
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 8 if works else 0)
        monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: gpu)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla")
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)

    yield build
    torch.backends.cuda.enable_cudnn_sdp(True)


UNUSABLE = {
    "old driver": (
        {"smi": 8 * "550.54.15\n"},
        r"8 NVIDIA GPU.*driver 550 is too old.*CUDA 13.0.*'torch==2.9",
    ),
    "older driver": ({"smi": "470.82\n", "cuda": "12.8"}, "470 is too old.*Update the driver to 580"),
    "CPU-only torch": ({"smi": "580.65\n", "cuda": None}, "has no CUDA.*pip install --force-reinstall torch"),
    "CPU-only torch, old driver": (
        {"smi": "535.1\n", "cuda": None},
        "has no CUDA.*a torch for CUDA 12, such",
    ),
    "driver just updated": (
        {"smi": "Failed to initialize NVML: Driver/library version mismatch\n", "on_the_bus": 2},
        "2 NVIDIA GPU.*version mismatch.*reboot",
    ),
    "no driver, or a container without it": (
        {"on_the_bus": 1},
        "1 NVIDIA GPU.*Install the driver.*--gpus all",
    ),
    "CUDA fails": ({"smi": "580.65\n", "warning": "Error 802: system not yet initialized"}, "Error 802"),
}


@pytest.mark.parametrize(("facts", "message"), UNUSABLE.values(), ids=UNUSABLE)
def test_gpus_that_cannot_be_used_are_an_error_unless_the_cpu_was_chosen(
    machine, monkeypatch, facts, message
):
    machine(**facts)
    with pytest.raises(AsrkitError, match=f"{message}.*set CUDA_VISIBLE_DEVICES= "):
        choose_device()
    for value in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
        assert choose_device() == torch.device("cpu")


@pytest.mark.parametrize(
    ("variable", "smi", "message"),
    [
        ("CUDA_VISIBLE_DEVICES", "580.65\n", "CUDA_VISIBLE_DEVICES=9 names none"),
        ("SLURM_JOB_ID", "No devices were found\n", "Ask SLURM for them"),
    ],
)
def test_gpus_that_are_hidden_by_mistake_are_an_error(machine, monkeypatch, variable, smi, message):
    machine(smi, on_the_bus=1)
    monkeypatch.setenv(variable, "9")
    with pytest.raises(AsrkitError, match=message):
        usable_gpus()


@pytest.mark.parametrize("smi", [None, "NVIDIA-SMI has failed\n"])
def test_a_machine_without_gpus_uses_its_cpu(machine, smi):
    machine(smi)
    assert usable_gpus() == 0


@pytest.mark.parametrize(
    ("gpu", "built"), [((9, 0), CU130), ((7, 5), CU130), ((8, 9), CU130), ((13, 0), CU130), ((6, 1), CU126)]
)
def test_working_gpus_are_used(machine, gpu, built):
    machine(works=True, gpu=gpu, built=built)
    assert usable_gpus() == 8
    assert choose_device() == torch.device("cuda")


def take_a_ranks_device():
    return _take_device(Placement("torchrun", 3, 8, 3, 8))


@pytest.mark.parametrize("choose", [choose_device, take_a_ranks_device])
@pytest.mark.parametrize(
    ("gpu", "built", "way_out"),
    [((7, 0), CU130, "whl/cu126"), ((10, 0), CU126, "a newer torch"), ((3, 7), CU126, "No torch")],
)
def test_a_gpu_that_torch_has_no_kernels_for_is_refused(machine, choose, gpu, built, way_out):
    machine(works=True, gpu=gpu, built=built)
    with pytest.raises(AsrkitError, match=f"Tesla, of compute capability {gpu[0]}.{gpu[1]}.*{way_out}"):
        choose()
    assert choose_device(strict=False) == torch.device("cpu")


@pytest.mark.parametrize("choose", [choose_device, take_a_ranks_device])
def test_whoever_takes_a_gpu_is_not_offered_cudnns_attention(machine, choose):
    machine(works=True)
    torch.backends.cuda.enable_cudnn_sdp(True)
    assert choose().type == "cuda"
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_library_call_can_warn_once_and_go_on(machine, monkeypatch):
    machine("551.1\n")
    messages = []
    monkeypatch.setattr(devices._log, "warning", messages.append)
    assert choose_device(strict=False) == choose_device(strict=False) == torch.device("cpu")
    assert len(messages) == 1
    assert "driver 551 is too old" in messages[0]
