"""Writing an export's TorchScript and ONNX networks, and checking their outputs and their WER against the model's."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from asrkit.core.chunk_sizes import DEFAULT_CHUNK_MS
from asrkit.core.errors import AsrkitError
from asrkit.data.batching import collate
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.inference.exported import ONNX_FILES, OnnxNetwork, chunk_file
from asrkit.inference.prepared_sets import PreparedSets
from asrkit.inference.torch_network import TorchNetwork
from asrkit.models import portable
from asrkit.models.acoustic import AcousticModel
from asrkit.scoring.error_rates import ErrorCounts, count_pairs

SCRIPTED = "model.script.pt"
_CHECKED_FRAMES = (60 * portable.TRACED_FRAMES, 333, 1)
"""The lengths of the inputs on which each form of the network is checked."""
_TOLERANCE = 1e-3
"""The most that a float32 form may differ from eager mode, in probability."""
_SMALL_LOSS = 0.01
"""A rise in WER of up to one point is always accepted, however low the WER was."""
_FEW_ERRORS = 3
"""So is a rise of this many errors, which on a small tuning set is chance."""
_log = logging.getLogger(__name__)


def exported_chunk_frames(data: PreparedSets) -> int:
    """Return the input frames of the exported chunks; 0 if the model cannot stream."""
    if "streaming" not in data.network.capabilities:
        return 0
    return data.network.acoustic.chunk_frames(data.language.config.chunk_ms or DEFAULT_CHUNK_MS)


def write_networks(
    folder: Path, data: PreparedSets, pipeline: Pipeline, torchscript: bool, onnx: bool
) -> None:
    """Write the acoustic model, which must be on the CPU, in the forms that need no asrkit, and check each."""
    network = data.network
    acoustic = network.acoustic
    features = _real_features(data)
    if torchscript and not acoustic.is_open:
        path = folder / SCRIPTED
        portable.save_scripted(path, acoustic, list(network.tokens))
        _compare_outputs(path, portable.load_scripted(path), acoustic, features)
    if onnx:
        float_path = folder / ONNX_FILES["onnx"]
        int8_path = folder / ONNX_FILES["onnx-int8"]
        portable.save_onnx(
            float_path, acoustic, network.features.size, with_encoded=pipeline.search.needs_encoder
        )
        portable.quantize_onnx(float_path, int8_path)
        for path in (float_path, int8_path):
            _compare_outputs(path, portable.load_onnx(path), acoustic, features)
        if frames := exported_chunk_frames(data):
            _write_chunk_networks(float_path, int8_path, network, frames, features[1])


def _run_in_chunks(network: OnnxNetwork, features: np.ndarray, frames: int) -> NetworkOutput:
    state = None
    outputs = []
    for start in range(0, len(features), frames):
        output, state = network.run_chunk(features[start : start + frames], frames, state)
        outputs.append((output.log_probs, output.encoded))
    log_probs, encoded = map(np.concatenate, zip(*outputs))
    return NetworkOutput(log_probs, encoded)


def _write_chunk_networks(
    float_path: Path, int8_path: Path, network: TorchNetwork, frames: int, features: np.ndarray
) -> None:
    """Write the streaming ONNX networks, and check that chunk by chunk they give the model's outputs."""
    portable.save_chunk_onnx(chunk_file(float_path), network.acoustic, frames)
    portable.quantize_onnx(chunk_file(float_path), chunk_file(int8_path))

    exported = OnnxNetwork(float_path, network.features, network.chunk_multiple)
    found = _run_in_chunks(exported, features, frames).log_probs
    with torch.no_grad():
        encoded, _, _ = network.acoustic.encode_chunks(*collate([features]), frames)
        expected = network.acoustic.classify(encoded)[0].exp().numpy()
    if not np.abs(np.exp(found) - expected).max() <= _TOLERANCE:
        raise AsrkitError("chunk.onnx does not compute what the model does. Export with --onnx false.")


def _real_features(data: PreparedSets) -> list[np.ndarray]:
    """Return features of the tuning set, [frames, bins], joined or cut to each of `_CHECKED_FRAMES`."""
    loader = data.network.loader
    parts = []
    for utterance in data.utterances(data.sets.tuning):
        parts.append(loader(utterance))
        if sum(map(len, parts)) >= max(_CHECKED_FRAMES):
            break
    joined = np.concatenate(parts)
    return [np.resize(joined, (frames, joined.shape[1])) for frames in _CHECKED_FRAMES]


@torch.no_grad()
def _compare_outputs(
    path: Path, forward: portable.Forward, eager: AcousticModel, features: Sequence[np.ndarray]
) -> None:
    """Compare a stored network with eager mode, on one padded batch, if it takes one, and on inputs alone."""
    differences = []
    same_best_token = []
    batches = [[each] for each in features] if eager.takes_waveform else [features, features[-1:]]
    for batch in map(collate, batches):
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


def count_tuning_errors(
    data: PreparedSets, pipeline: Pipeline, outputs: Sequence[NetworkOutput] = ()
) -> ErrorCounts:
    """Return the errors on the tuning set, from `outputs` or else from the model's own."""
    utterances = data.tuning_utterances()
    results = pipeline.decode_all(outputs) if outputs else data.decode(utterances, pipeline)
    return count_pairs([data.normalize(each.text) for each in utterances], [each.words for each in results])


def compute_int8_outputs(folder: Path, data: PreparedSets) -> list[NetworkOutput]:
    """Return the 8-bit network's outputs for the tuning set. With --chunk-ms it runs in chunks, as the model does."""
    network = data.network
    int8 = OnnxNetwork(folder / ONNX_FILES["onnx-int8"], network.features, network.chunk_multiple)
    features = map(network.loader, data.tuning_utterances())
    if data.language.config.chunk_ms:
        return [_run_in_chunks(int8, each, exported_chunk_frames(data)) for each in features]
    int8.load_weights()
    return list(map(int8.run_features, features))


def check_wer_loss(
    form: str,
    found: ErrorCounts,
    own: ErrorCounts,
    sets: str,
    rate_name: str,
    max_loss: float,
    way_out: str = "Export with --onnx false",
) -> None:
    """Raise if a cheaper `form` of the model makes too many more errors than the model's `own`."""
    line = f"{form} has a {rate_name} of {found.rate:.2f} on {sets}, and the model {own.rate:.2f}"
    added = found.errors - own.errors
    own_errors = max(own.errors, 1)
    if added > max(max_loss * own_errors, _SMALL_LOSS * own.words, _FEW_ERRORS):
        loss = math.floor(100 * added / own_errors + 1) / 100
        raise AsrkitError(f"{line}. {way_out}, or accept that with --max-wer-loss {loss:.2f}.")
    _log.info(line)


def check_int8(folder: Path, data: PreparedSets, pipeline: Pipeline, max_loss: float) -> ErrorCounts:
    """Return the errors of the 8-bit network's first pass, unless they are too many."""
    first_pass = dataclasses.replace(pipeline, scorers=())

    def count() -> ErrorCounts:
        return count_tuning_errors(data, first_pass, compute_int8_outputs(folder, data))

    int8 = folder / ONNX_FILES["onnx-int8"]
    found = ErrorCounts(
        *data.cached_result("int8-errors", data.tuning_utterances(), first_pass, count, int8=int8)
    )
    sets = data.sets.tuning
    own = count_tuning_errors(data, first_pass)
    check_wer_loss(int8.name, found, own, ", ".join(sets), data.data.rate_name(sets), max_loss)
    return found
