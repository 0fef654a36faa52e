"""An export that ONNX Runtime runs. Nothing here needs torch or lhotse."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np

from asrkit.core.chunk_sizes import FRAME_MS, check_chunk_frames
from asrkit.core.compute.onnx_sessions import onnx_session
from asrkit.core.errors import AsrkitError
from asrkit.data.features import FRAME_SHIFT, FeatureConfig
from asrkit.data.numpy_features import numpy_features
from asrkit.decoding.ctc_decoder import TokenTable
from asrkit.decoding.result import NetworkOutput
from asrkit.inference.loading.exported import ONNX_FILES, Export, chunk_file
from asrkit.inference.loading.source import ChunkNetwork, Source, padded_chunk

_PROBE_FRAMES = 48
"""Added to an input, this many frames show the subsampling, which divides them."""


def onnx_chunks(path: Path, features: FeatureConfig, wanted_frames: int) -> ChunkNetwork:
    if not path.is_file():
        raise AsrkitError(f"{path} does not exist. Export again with --onnx true.")
    session = onnx_session(path)
    shapes = {each.name: each.shape for each in session.get_inputs()}
    frames = shapes["features"][1]
    if frames != wanted_frames:
        raise AsrkitError(
            f"{path} takes chunks of {FRAME_MS * frames} ms. Ask for those, export again with "
            f"--chunk-ms {FRAME_MS * wanted_frames}, or use --runtime torch."
        )

    def run(chunk: np.ndarray, state: Any) -> tuple[NetworkOutput, Any]:
        inputs = {"features": padded_chunk(chunk, frames), "lengths": np.array([len(chunk)]), "state": state}
        log_probs, lengths, encoded, state = session.run(None, inputs)
        return NetworkOutput(log_probs[0, : lengths[0]], encoded[0, : lengths[0]]), state

    return ChunkNetwork(features, numpy_features, frames, np.zeros(shapes["state"], np.float32), run)


def onnx_forward(session: Any, features: np.ndarray) -> NetworkOutput:
    """Return the output of a model of whole utterances for [frames, size]."""
    inputs = {"features": features[None], "lengths": np.array([len(features)])}
    log_probs, _, *encoded = session.run(None, inputs)
    return NetworkOutput(log_probs[0], encoded[0][0] if encoded else None)


def onnx_source(export: Export, runtime: str) -> Source:
    path = export.folder / ONNX_FILES[runtime]
    if export.features.feature_type == "waveform":
        raise AsrkitError(
            f"{export.folder} has a pretrained encoder, which has no ONNX form. Use --runtime torch."
        )
    if not path.is_file():
        raise AsrkitError(f"{path} does not exist. Export again with --onnx true, and without --max-size.")
    if "attention" in export.scorer_names:
        raise AsrkitError(
            f"{export.folder} rescores with its attention decoder, which {path.name} lacks. Use --runtime torch."
        )
    session = onnx_session(path)
    features = export.features
    speller = export.speller

    short = onnx_forward(session, np.zeros((_PROBE_FRAMES, features.size), np.float32)).log_probs
    long = onnx_forward(session, np.zeros((2 * _PROBE_FRAMES, features.size), np.float32)).log_probs
    if short.shape[1] != len(speller.tokens):
        raise AsrkitError(
            f"{path} and the tokens.txt beside it do not belong together. Copy the whole export."
        )

    @functools.cache
    def chunks(chunk_ms: int) -> ChunkNetwork:
        frames = check_chunk_frames(chunk_ms, export.chunk_multiple, str(export.folder))
        return onnx_chunks(chunk_file(path), features, frames)

    return Source(
        network=lambda samples, rate: onnx_forward(session, numpy_features(samples, rate, features)),
        frame_seconds=FRAME_SHIFT * round(_PROBE_FRAMES / (len(long) - len(short))),
        table=TokenTable(speller.tokens),
        speller=speller,
        pipeline=export.pipeline,
        profile=export.audio_profile,
        chunks=chunks,
        phrase_scale=export.phrase_scale,
    )
