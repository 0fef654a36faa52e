"""The checkpoint file: a dictionary of tensors and plain values that `weights_only=True` can load."""

from __future__ import annotations

import pickle
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError, machine_failure
from asrkit.core.fingerprint import checksum
from asrkit.core.upgrade import upgrade_checkpoint_settings, upgrade_trainer_state

FORMAT_VERSION = 1
_DESCRIPTIVE_KEYS = ("progress", "settings", "model_settings")


class DamagedCheckpoint(AsrkitError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path}: the checkpoint is truncated or damaged. Copy it again, or delete it and use another epoch."
        )
        self.path = path


def save_checkpoint(path: Path, contents: Mapping[str, Any]) -> None:
    try:
        with atomic_path(path) as partial, partial.open("wb") as stream:
            torch.save({"format_version": FORMAT_VERSION, **contents}, stream)
    except (OSError, RuntimeError) as error:
        cause = (
            error if isinstance(error, OSError) else error.__context__
        )  # torch's writer raises a second error
        if not isinstance(cause, OSError):
            raise
        raise AsrkitError(
            f"cannot write {path}: {cause.strerror}. Earlier checkpoints are intact. Fix the cause, and run the "
            "same command again. --keep-last saves space."
        ) from None


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Return the checkpoint on the CPU, after checking the CRC of every tensor in it."""
    return _load(path, with_tensors=True)


def peek_checkpoint(path: Path) -> dict[str, Any]:
    """Return a checkpoint's progress and settings, without reading or checking any tensor."""
    contents = _load(path, with_tensors=False)
    return {key: contents[key] for key in _DESCRIPTIVE_KEYS if key in contents}


def _check_archive(path: Path, with_tensors: bool) -> None:
    with zipfile.ZipFile(path) as archive:
        if with_tensors:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
            return
        for name in archive.namelist():
            if name.endswith(".pkl"):
                archive.read(name)  # which checks its CRC


def _load(path: Path, with_tensors: bool) -> dict[str, Any]:
    try:
        _check_archive(path, with_tensors)
        contents = torch.load(str(path), map_location="cpu", weights_only=True, mmap=not with_tensors)
    except pickle.UnpicklingError:
        contents = None
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, UnicodeError) as error:
        if machine_failure(error):
            raise
        raise DamagedCheckpoint(path) from None
    if not isinstance(contents, dict) or "format_version" not in contents:
        raise AsrkitError(f"{path}: this is not an asrkit checkpoint. Give one that train.py wrote.")
    if contents["format_version"] > FORMAT_VERSION:
        raise AsrkitError(
            f"{path}: the checkpoint has format {contents['format_version']}, and this asrkit reads up to "
            f"{FORMAT_VERSION}. Upgrade asrkit."
        )
    return upgrade_trainer_state(upgrade_checkpoint_settings(contents), path)


def differences(stored: Mapping[str, Any], identity: Mapping[str, Any]) -> list[str]:
    """Return the keys that both have, with different values.

    A key that only one has depends on another key, as an encoder's settings depend on `model_type`.
    """
    return [key for key in identity if key in stored and stored[key] != identity[key]]


def same_shapes(stored: Mapping[str, torch.Tensor], weights: Mapping[str, torch.Tensor]) -> bool:
    """Return whether two state dictionaries have the same names, with the same shapes."""
    if stored.keys() != weights.keys():
        return False
    return all(stored[name].shape == weights[name].shape for name in stored)


def sample_checksum(weights: Mapping[str, torch.Tensor]) -> str:
    """Return a digest of the first values of each weight, which is quick even for a large model."""
    return checksum(weight.reshape(-1)[:1000].float().cpu().numpy() for weight in weights.values())


def load_averaged(paths: Sequence[Path]) -> dict[str, Any]:
    """Return the last checkpoint of `paths`, with the mean of all their weights as its model."""
    last = load_checkpoint(paths[-1])
    if len(paths) == 1:
        return last
    sums = {name: value.double() for name, value in last["model"].items() if value.is_floating_point()}
    for path in paths[:-1]:
        other = load_checkpoint(path)
        if differences(other["identity"], last["identity"]) or not same_shapes(other["model"], last["model"]):
            raise AsrkitError(
                f"{path} and {paths[-1]} come from different runs. Average the epochs of one run."
            )
        for name, total in sums.items():
            total += other["model"][name]
    for name, total in sums.items():
        last["model"][name] = (total / len(paths)).to(last["model"][name].dtype)
    return last
