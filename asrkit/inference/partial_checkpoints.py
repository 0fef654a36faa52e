"""Checkpoints that hold only what was trained. The rest of the encoder is read from the initial model."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asrkit.core.errors import AsrkitError
from asrkit.inference.locating import locate_model, open_family
from asrkit.inference.model_parts import Network
from asrkit.inference.neural_lms import sample_checksum

_DOWN, _UP = ".lora_A.default.weight", ".lora_B.default.weight"
"""peft's names for an adapter's factors A, [rank, inputs], and B, [outputs, rank]."""


def merged_name(name: str) -> str:
    """Return a weight's name in a model without adapters. An adapter gets that of the matrix that it adapts.

    >>> merged_name("q.lora_A.default.weight"), merged_name("q.base_layer.bias")
    ('q.weight', 'q.bias')
    """
    return re.sub(r"\.(base_layer|lora_[AB]\.default)\.", ".", name)


def describe_initial(network: Network, language: str | None, unsaved: Collection[str]) -> dict[str, Any]:
    """Return the entry `initial` of a checkpoint that leaves the weights `unsaved` to this network."""
    weights = {name: network.weights[name] for name in map(merged_name, unsaved)}
    return {
        "name": network.name,
        "language": language,
        "weights": list(weights),
        "checksum": sample_checksum(weights),
    }


def complete_weights(
    trained: Mapping[str, Tensor], initial: Mapping[str, Any], owner: str, load: Callable[[Path], Network]
) -> dict[str, Tensor]:
    """Return all weights of the checkpoint `owner`, with each adapter added to its matrix.

    `load` opens a checkpoint, as which the initial model may be a run's or an export's.
    """
    source = initial["name"]
    problem = f"{owner} holds only the weights that were trained, and takes the others from {source}"
    advice = "Put the original back there. An export is whole, and needs no other model."
    location = locate_model(source)
    if location is None:
        raise AsrkitError(f"{problem}, which is gone. {advice}")
    try:
        is_checkpoint = location.kind == "checkpoint"
        network = load(location.path) if is_checkpoint else open_family(location, initial["language"])
        network.load_weights()
        stored = network.weights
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
