"""Writing an export's networks, and checking them against the trained one."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from asrkit.core.chunk_sizes import DEFAULT_CHUNK_MS
from asrkit.core.errors import AsrkitError
from asrkit.data.batches.batching import collate
from asrkit.inference.loading.exported import (
    ONNX_FILES,
    chunk_file,
)
from asrkit.inference.loading.onnx_sources import onnx_chunks
from asrkit.inference.loading.trained_model import TrainedModel
from asrkit.inference.prepared.evaluation import System
from asrkit.models import portable

SCRIPTED = "model.script.pt"
_CHECKED_FRAMES = (60 * portable.TRACED_FRAMES, 333, 1)
"""The lengths of the inputs on which each form of the network is checked."""
_TOLERANCE = 1e-3
"""The most that a float32 form may differ from eager mode, in probability."""
_log = logging.getLogger(__name__)


def chunk_frames(system: System) -> int:
    """Return the input frames of the exported chunks; 0 if the model cannot stream."""
    model = system.model
    return (
        model.network.chunk_frames(system.config.chunk_ms or DEFAULT_CHUNK_MS)
        if model.config.streaming
        else 0
    )


def write_networks(folder: Path, system: System, torchscript: bool, onnx: bool) -> None:
    """Write the acoustic model, which must be on the CPU, in the forms that need no asrkit, and check each."""
    model = system.model
    if model.network.takes_waveform:
        _log.info("a Hugging Face encoder is exported for asrkit only, without TorchScript and ONNX")
        return
    features = _real_features(system)
    network = model.network
    if torchscript:
        path = folder / SCRIPTED
        portable.save_scripted(path, network, model.tokens)
        _check(path, portable.load_scripted(path), network, features)
    if onnx:
        float_path = folder / ONNX_FILES["onnx"]
        int8_path = folder / ONNX_FILES["onnx-int8"]
        portable.save_onnx(float_path, network, model.features.size, with_encoded=bool(model.joiner))
        portable.quantize_onnx(float_path, int8_path)
        for path in (float_path, int8_path):
            _check(path, portable.load_onnx(path), network, features)
        if model.config.streaming:
            _write_chunk_networks(float_path, int8_path, model, chunk_frames(system), features[1])


def _write_chunk_networks(
    float_path: Path, int8_path: Path, model: TrainedModel, frames: int, features: np.ndarray
) -> None:
    """Write the streaming forms beside those for whole files, and check that a stream's outputs are the model's."""
    portable.save_chunk_onnx(chunk_file(float_path), model.network, frames)
    portable.quantize_onnx(chunk_file(float_path), chunk_file(int8_path))

    network = onnx_chunks(chunk_file(float_path), model.features, frames)
    state = network.initial_state
    found = []
    for start in range(0, len(features), frames):
        output, state = network.run(features[start : start + frames], state)
        found.append(output.log_probs)
    with torch.no_grad():
        encoded, _, _ = model.network.encode_chunks(*collate([features]), frames)
        expected = model.network.classify(encoded)[0].exp().numpy()
    if not np.abs(np.exp(np.concatenate(found)) - expected).max() <= _TOLERANCE:
        raise AsrkitError("chunk.onnx does not compute what the model does. Export with --onnx false.")


def _real_features(system: System) -> list[np.ndarray]:
    """Return features of the tuning set, [frames, bins], joined or cut to each of `_CHECKED_FRAMES`."""
    loader = system.model.loader
    parts = []
    for utterance in system.utterances(system.sets.tuning):
        parts.append(loader(utterance))
        if sum(map(len, parts)) >= max(_CHECKED_FRAMES):
            break
    joined = np.concatenate(parts)
    return [np.resize(joined, (frames, joined.shape[1])) for frames in _CHECKED_FRAMES]


@torch.no_grad()
def _check(
    path: Path, forward: portable.Forward, eager: portable.Forward, features: Sequence[np.ndarray]
) -> None:
    """Compare a stored network with eager mode, on one padded batch and on its shortest input alone."""
    differences = []
    same_best_token = []
    for batch in (collate(features), collate(features[-1:])):
        expected, expected_lengths = eager(*batch)  # [batch, frames, tokens] and [batch]
        found, found_lengths, *_ = forward(*batch)
        if found.shape != expected.shape or found_lengths.tolist() != expected_lengths.tolist():
            raise AsrkitError(f"{path.name} gives other lengths than the model. Export without that form.")
        valid = torch.arange(expected.shape[1]) < expected_lengths[:, None]
        differences.append((found.exp() - expected.exp())[valid].abs().max())
        same_best_token.append((found.argmax(2) == expected.argmax(2))[valid])
    difference = float(torch.stack(differences).max())
    agreement = float(torch.cat(same_best_token).float().mean())
    _log.info(
        f"{path.name}: {path.stat().st_size / 1e6:.1f} MB; on up to {max(_CHECKED_FRAMES):,} frames its probabilities "
        f"are within {difference:.0e} of eager mode's, with the same best token on {agreement:.1%}"
    )
    if path.name != ONNX_FILES["onnx-int8"] and not difference <= _TOLERANCE:
        raise AsrkitError(f"{path.name} does not compute what the model does. Export without that form.")
