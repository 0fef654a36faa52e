"""Choosing between the GPUs and the CPU, and never taking the CPU in silence on a machine with NVIDIA GPUs."""

from __future__ import annotations

import functools
import logging
import os
import re
import subprocess
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from asrkit.core.errors import AsrkitError

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"
_LOWEST_DRIVER = {12: 525, 13: 580}
"""For each major version of CUDA. No torch that asrkit supports was built for an older one."""
_TORCH_FOR_OLD_GPUS = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
"""The one build with kernels for compute capabilities 5.0 to 7.0."""
_NO_GPUS = ("", "-1")
"""The values of CUDA_VISIBLE_DEVICES that choose the CPU."""
_USE_THE_CPU = "To use the CPU, set CUDA_VISIBLE_DEVICES= before the command."
_log = logging.getLogger(__name__)


class _Driver(NamedTuple):
    gpus: int
    version: int
    """Its major part, such as 550; 0 if the driver shows no GPU."""
    complaint: str
    """What nvidia-smi printed if it failed."""


def _ask_driver() -> _Driver:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    except subprocess.TimeoutExpired:
        return _Driver(0, 0, "no answer in a minute")
    except OSError:
        return _Driver(0, 0, "")
    majors = [line.partition(".")[0] for line in answer.stdout.splitlines()]
    versions = [int(major) for major in majors if major.isdecimal()]
    if versions:
        return _Driver(len(versions), versions[0], "")
    complaint = (answer.stdout + answer.stderr).strip().partition("\n")[0]
    return _Driver(0, 0, complaint.rstrip("."))


def _gpus_on_the_bus() -> int:
    """Return the number of NVIDIA GPUs in the machine, with a driver or without."""
    count = 0
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor = (device / "vendor").read_text().strip()
            kind = (device / "class").read_text()
            if vendor == _NVIDIA and kind.startswith(_DISPLAY_CLASS):
                count += 1
    return count


def _torch_for(driver_version: int) -> str:
    """Return a sentence that says which torch to install."""
    if driver_version >= _LOWEST_DRIVER[13]:
        return "Install a torch for CUDA 12 or 13, such as PyPI's: pip install --force-reinstall torch"
    if driver_version >= _LOWEST_DRIVER[12]:
        return (
            "Install a torch for CUDA 12, such as PyPI's 2.9: "
            "pip install --force-reinstall 'torch==2.9.*' 'torchaudio==2.9.*'"
        )
    return f"No torch that asrkit supports runs on it. Update the driver to {_LOWEST_DRIVER[13]} or newer"


def _why_unusable(torch_warning: str) -> str | None:
    """Return why torch cannot use this machine's GPUs and what to do about it, or None if it has none."""
    driver = _ask_driver()
    gpus = driver.gpus or _gpus_on_the_bus() or torch.cuda.device_count()
    if gpus == 0:
        return None
    machine = f"this machine has {gpus} NVIDIA GPU(s)"
    build = f"torch {torch.__version__}"
    if driver.gpus == 0:
        detail = driver.complaint or torch_warning or "nvidia-smi is not installed"
        if "SLURM_JOB_ID" in os.environ:
            way_out = "Ask SLURM for them, with --gpus-per-node"
        else:
            way_out = (
                "Install the driver, reboot if it was just updated, or start the container with --gpus all"
            )
        return f"{machine}, but no driver offers them ({detail}). {way_out}"
    if torch.version.cuda is None:
        return f"{machine} and driver {driver.version}, but {build} has no CUDA. {_torch_for(driver.version)}"
    cuda_major = int(torch.version.cuda.partition(".")[0])
    if driver.version < _LOWEST_DRIVER.get(cuda_major, 0) or "too old" in torch_warning:
        return (
            f"{machine}, but driver {driver.version} is too old for {build}, which was built for CUDA "
            f"{torch.version.cuda}. {_torch_for(driver.version)}"
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and not torch_warning:
        return f"{machine}, but CUDA_VISIBLE_DEVICES={visible} names none of them. Correct it, or unset it"
    return (
        f"{machine}, but {build} cannot start CUDA ({torch_warning or 'it gives no reason'}). "
        "Check the driver with nvidia-smi, or reboot"
    )


def usable_gpus() -> int:
    """Return the number of GPUs to use: 0 if the machine has none, or if CUDA_VISIBLE_DEVICES is empty.

    If it has GPUs that torch cannot use, raise an `AsrkitError` that says why, and which torch to install.
    """
    # Not device_count() alone: that asks the driver, and counts GPUs on which this torch cannot run.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if available:
        return torch.cuda.device_count()
    if os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip() in _NO_GPUS:
        return 0
    torch_warning = ""
    if caught:
        torch_warning = str(caught[0].message).partition("\n")[0].partition(" (Triggered internally")[0]
    reason = _why_unusable(torch_warning)
    if reason:
        raise AsrkitError(f"{reason}. {_USE_THE_CPU}")
    return 0


def _check_architecture(device: torch.device) -> None:
    """Refuse a GPU for which this torch has no kernels. `torch.cuda.is_available` does not look at that."""
    major, minor = torch.cuda.get_device_capability(device)
    capability = 10 * major + minor
    names = " ".join(torch.cuda.get_arch_list())
    binaries = [int(number) for number in re.findall(r"sm_(\d+)", names)]
    ptx = [int(number) for number in re.findall(r"compute_(\d+)", names)]
    # A binary runs on later GPUs of its own major version. The driver compiles PTX for any later GPU.
    if any(10 * major <= each <= capability for each in binaries) or any(each <= capability for each in ptx):
        return
    if capability > min(binaries + ptx):
        way_out = "Install a newer torch: pip install --upgrade --force-reinstall torch"
    elif major >= 5:
        way_out = f"Install the torch for CUDA 12.6: {_TORCH_FOR_OLD_GPUS}"
    else:
        way_out = "No torch that asrkit supports runs on it"
    raise AsrkitError(
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}, of compute "
        f"capability {major}.{minor}, only for {names}. {way_out}. {_USE_THE_CPU}"
    )


def open_gpu(device: torch.device) -> torch.device:
    """Return `device`, a GPU, checked and set up. If it has an index, it becomes the current one."""
    if torch.version.cuda:  # AMD's GPUs have other architectures
        _check_architecture(device)
    if device.index is not None:
        torch.cuda.set_device(device.index)
    # torch prefers cuDNN's attention on recent GPUs. It plans for about a second on each new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device


@functools.cache
def _warn_once(message: str) -> None:
    _log.warning(message)


def choose_device(*, strict: bool = True) -> torch.device:
    """Return the GPU if there is one, and else the CPU.

    GPUs that torch cannot use are an error, as in `usable_gpus` and `open_gpu`. Without `strict`, which suits a
    library call that is quick on a CPU too, they give one warning and the CPU.
    """
    try:
        return open_gpu(torch.device("cuda")) if usable_gpus() else torch.device("cpu")
    except AsrkitError as error:
        if strict:
            raise
        _warn_once(f"running on the CPU: {error}")
        return torch.device("cpu")


def take_gpu(local_rank: int) -> None:
    """Make this rank's GPU the one that `choose_device` returns, if there are any."""
    if count := usable_gpus():
        torch.cuda.set_device(local_rank % count)
