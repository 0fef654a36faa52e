"""Choosing between the GPUs and the CPU. A machine whose NVIDIA GPUs are unusable never falls back silently."""

from __future__ import annotations

import functools
import logging
import os
import warnings
from pathlib import Path

import torch

from asrkit.core.errors import AsrkitError

DEVICE_FILES = Path("/dev")
"""NVIDIA's driver makes a file nvidiaN there for each GPU, whichever torch is installed."""
_NO_GPUS = ("", "-1")
"""The values of CUDA_VISIBLE_DEVICES that choose the CPU."""
_log = logging.getLogger(__name__)


def _unusable(cause: str) -> AsrkitError:
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return AsrkitError(
        f"torch {torch.__version__}, built {build}, cannot use this machine's GPUs ({cause}). Check that nvidia-smi "
        "shows them to this job, and install a torch that suits them and their driver "
        "(https://pytorch.org/get-started). To use the CPU, set CUDA_VISIBLE_DEVICES= before the command."
    )


def usable_gpus() -> int:
    """Return the number of GPUs to use: 0 if the machine has none, or if CUDA_VISIBLE_DEVICES is empty.

    If the machine has GPUs that torch cannot use, raise an `AsrkitError` with torch's reason.
    """
    # device_count() alone would also count GPUs whose driver is too old for this torch.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in _NO_GPUS:
        return 0
    if not (any(DEVICE_FILES.glob("nvidia[0-9]*")) or torch.cuda.device_count()):
        return 0
    if caught:
        raise _unusable(str(caught[0].message).partition("\n")[0].partition(" (Triggered internally")[0])
    raise _unusable(f"it finds none with CUDA_VISIBLE_DEVICES={visible}" if visible else "it finds none")


def open_gpu(device: torch.device) -> torch.device:
    """Return the GPU `device`, checked and set up. If it has an index, it becomes the current device."""
    if device.index is not None:
        torch.cuda.set_device(device.index)
    if torch.version.cuda:
        try:
            torch.ones(1, device=device)  # is_available() does not check that torch has kernels for this GPU
        except RuntimeError as error:
            if "no kernel image" not in str(error):
                raise
            built_for = " ".join(torch.cuda.get_arch_list())
            raise _unusable(
                f"it has no kernels for the {torch.cuda.get_device_name(device)}, only for {built_for}"
            ) from None
    # On recent GPUs torch prefers cuDNN's attention, which takes about a second to plan each new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device


@functools.cache
def _warn_once(message: str) -> None:
    _log.warning(message)


def choose_device(*, strict: bool = True) -> torch.device:
    """Return the GPU if there is one, and else the CPU.

    GPUs that torch cannot use are an error. With `strict=False`, for work that is quick on a CPU too, they give
    one warning, and the CPU is returned.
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
