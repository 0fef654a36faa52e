"""A streaming model that takes one chunk at a time, in torch or in ONNX."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from asrkit.core.errors import AsrkitError
from asrkit.data.features import FRAME_SHIFT, FeatureConfig
from asrkit.decoding.result import NetworkOutput
from asrkit.inference.loading.trained_model import TrainedModel
from asrkit.models.portable import onnx_session


class ChunkNetwork(NamedTuple):
    features: FeatureConfig
    frames: int
    """The input frames of a chunk."""
    initial_state: Any
    run: Callable[[np.ndarray, Any], tuple[NetworkOutput, Any]]
    """From a chunk's features, [up to `frames`, size], and the state to its output and the next state."""


def _padded(features: np.ndarray, frames: int) -> np.ndarray:
    return np.pad(features, [(0, frames - len(features)), (0, 0)])[None]


def torch_chunks(model: TrainedModel, chunk_ms: int) -> ChunkNetwork:
    frames = model.chunk_frames(chunk_ms)
    network = model.network

    @torch.inference_mode()
    def run(features: np.ndarray, state: Any) -> tuple[NetworkOutput, Any]:
        padded = torch.from_numpy(_padded(features, frames)).to(model.device)
        encoded, lengths, state = network.forward_chunk(padded, torch.tensor([len(features)]), state)
        encoded = encoded[0, : int(lengths[0])]
        return NetworkOutput(network.classify(encoded[None])[0].cpu().numpy(), encoded.cpu().numpy()), state

    return ChunkNetwork(model.features, frames, network.initial_state(), run)


def onnx_chunks(model: TrainedModel, path: Path, chunk_ms: int) -> ChunkNetwork:
    wanted = model.chunk_frames(chunk_ms)
    if not path.is_file():
        raise AsrkitError(f"{path} does not exist. Export again with --onnx true.")
    session = onnx_session(path)
    shapes = {each.name: each.shape for each in session.get_inputs()}
    frames = shapes["features"][1]
    if frames != wanted:
        raise AsrkitError(
            f"{path} takes chunks of {1000 * frames * FRAME_SHIFT:.0f} ms. Ask for those, export again with "
            f"--chunk-ms {chunk_ms}, or use --runtime torch."
        )

    def run(features: np.ndarray, state: Any) -> tuple[NetworkOutput, Any]:
        inputs = {"features": _padded(features, frames), "lengths": np.array([len(features)]), "state": state}
        log_probs, lengths, encoded, state = session.run(None, inputs)
        return NetworkOutput(log_probs[0, : lengths[0]], encoded[0, : lengths[0]]), state

    return ChunkNetwork(model.features, frames, np.zeros(shapes["state"], np.float32), run)
