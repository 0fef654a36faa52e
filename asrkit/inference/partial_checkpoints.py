"""Checkpoints that hold only what was trained. The rest of the encoder is read from the initial model.

Training and exporting replace their own files. So if the initial model is a run or an export, the rest is copied once
into the new run's folder.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asrkit.core.atomic import atomic_path
from asrkit.core.checkpoint import sample_checksum
from asrkit.core.errors import AsrkitError
from asrkit.inference.locating import ModelLocation, locate_model, open_family
from asrkit.inference.model_parts import Network

_COPY = ".safetensors"
_DOWN, _UP = ".lora_A.default.weight", ".lora_B.default.weight"
"""peft's names for an adapter's factors A, [rank, inputs], and B, [outputs, rank]."""


def merged_name(name: str) -> str:
    """Return a weight's name in a model without adapters. An adapter gets that of the matrix that it adapts.

    >>> merged_name("q.lora_A.default.weight"), merged_name("q.base_layer.bias")
    ('q.weight', 'q.bias')
    """
    return re.sub(r"\.(base_layer|lora_[AB]\.default)\.", ".", name)


def describe_initial(
    network: Network, init_from: Path, language: str | None, unsaved: Collection[str], exp_dir: Path
) -> dict[str, Any]:
    """Return the entry `initial` of a checkpoint in `exp_dir` that leaves the weights `unsaved` to this network."""
    weights = {name: network.weights[name] for name in map(merged_name, unsaved)}
    checksum = sample_checksum(weights)
    location = locate_model(init_from)
    name = network.name
    if location and location.kind != "huggingface":
        name = str(exp_dir.absolute() / f"initial-{checksum}{_COPY}")
    return {
        "name": name,
        "relative": os.path.relpath(name, exp_dir) if Path(name).is_absolute() else None,
        "language": language,
        "weights": list(weights),
        "checksum": checksum,
    }


def copy_initial_weights(network: Network, initial: Mapping[str, Any]) -> None:
    """Write the copy that `describe_initial` has named, if it has, and if that is not there yet."""
    from safetensors.torch import save_file

    path = Path(initial["name"])
    if path.suffix == _COPY and not path.exists():
        with atomic_path(path) as partial:
            save_file({name: network.weights[name].contiguous() for name in initial["weights"]}, partial)


def _read_source(source: str, language: str | None) -> Mapping[str, Tensor]:
    if not source.endswith(_COPY):
        network = open_family(ModelLocation("huggingface", Path(source), source), language)
        network.load_weights()
        return network.weights
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(source)
    except SafetensorError as error:
        raise AsrkitError(f"it is damaged ({error}). Copy it again.") from None


def complete_weights(
    trained: Mapping[str, Tensor], initial: Mapping[str, Any], owner: str
) -> dict[str, Tensor]:
    """Return all weights of the checkpoint at the path `owner`, with each adapter added to its matrix."""
    source = initial["name"]
    if initial.get("relative") and not Path(source).exists():  # both may have moved together
        moved = os.path.abspath(Path(owner).parent / initial["relative"])
        source = moved if os.path.exists(moved) else source
    problem = f"{owner} holds only the weights that were trained, and takes the others from {source}"
    advice = "Put the original back there. An export is whole, and needs no other model."
    if Path(source).is_absolute() and not Path(source).exists():
        raise AsrkitError(f"{problem}, which is gone. {advice}")
    try:
        stored = _read_source(source, initial["language"])
    except AsrkitError as error:
        raise AsrkitError(f"{problem}, which cannot be opened: {error}") from None
    weights = {name: stored[name] for name in initial["weights"] if name in stored}
    if sample_checksum(weights) != initial["checksum"]:
        raise AsrkitError(f"{problem}, which has changed since. {advice}")
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        for name, weight in trained.items():
            plain = merged_name(name)
            if name.endswith(_DOWN):
                weights[plain] = weights[plain].float().addmm(trained[name.removesuffix(_DOWN) + _UP], weight)
            elif not name.endswith(_UP):
                weights[plain] = weight
    return weights
