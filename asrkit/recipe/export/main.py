"""Writing an export, and checking its networks against the trained one."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from asrkit.core.atomic import atomic_path, write_json
from asrkit.core.checkpoint import save_checkpoint
from asrkit.core.errors import AsrkitError
from asrkit.core.locking import locked_folder
from asrkit.core.settings import flatten
from asrkit.data.batches.batching import collate
from asrkit.data.batches.loader import FeatureLoader
from asrkit.data.features import FRAME_SHIFT
from asrkit.inference.audio_profiles import profile_of_data
from asrkit.inference.loading.chunk_networks import onnx_chunks
from asrkit.inference.loading.exported import (
    DESCRIPTION,
    ONNX_FILES,
    chunk_file,
    describe_pipeline,
    read_description,
)
from asrkit.inference.loading.trained_model import TrainedModel
from asrkit.inference.prepared.evaluation import System, SystemConfig
from asrkit.lang import directory
from asrkit.lang.g2p.model import G2P_FILE
from asrkit.lang.lexicon.speller import BPE_MODEL
from asrkit.lang.text.normalization import RULES
from asrkit.models import portable
from asrkit.models.acoustic import DEFAULT_CHUNK_MS

_CHECKED_FRAMES = (60 * portable.TRACED_FRAMES, 333, 1)
"""The lengths of the inputs on which each form of the network is checked."""
_TOLERANCE = 1e-3
"""The most that a float32 form may differ from eager mode, in probability."""
_LEAST_AGREEMENT = 0.9
"""The share of frames on which the int8 form should have eager mode's best token."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportConfig(SystemConfig):
    """asrkit export EXP OUT: write a trained model, its graph and its tuned scales to the folder OUT.

    The method may be any but nbest-oracle.
    """

    torchscript: bool = True
    """Also write the acoustic model as model.script.pt."""
    onnx: bool = True
    """Also write it as model.onnx and model.int8.onnx, and a streaming one for chunks of chunk_ms, or 320."""


def export(config: ExportConfig, out: Path) -> None:
    """Write the export to `out`, which must be new or an earlier export."""
    out = out.resolve()
    with locked_folder(out, beside=True):
        if _holds_other_files(out):
            raise AsrkitError(
                f"{out} holds something besides an export, which would be lost. Give a new folder."
            )
        system = System(config)
        if any(scorer.needs_ref for scorer in system.untuned_pipeline.scorers):
            raise AsrkitError(
                f"{system.method.name} reads the references, which an export has not. Choose another method."
            )
        with atomic_path(out) as folder:
            folder.mkdir()
            _write_export(folder, system, config)
    _log.info(f"exported {system.model.name} to {out}")


def _write_export(folder: Path, system: System, config: ExportConfig) -> None:
    pipeline = system.pipeline
    with_decoder = any(scorer.needs_encoder for scorer in pipeline.scorers)
    save_checkpoint(folder / "model.pt", system.model.exported_checkpoint(with_decoder=with_decoder))
    pipeline.graph.save(folder / "graph.npz")
    lang_files = [RULES, *directory.FILES]
    if system.model.token_set.startswith("bpe"):
        lang_files.append(BPE_MODEL)
    if (system.lang_dir / G2P_FILE).is_file():
        lang_files.append(G2P_FILE)
    for name in lang_files:
        shutil.copyfile(system.lang_dir / name, folder / name)
    for scorer in pipeline.scorers:
        scorer.save(folder)
    _write_networks(folder, system, config)

    profile = profile_of_data(system.data)
    description = {
        "method": system.method.name,
        "features": flatten(system.model.features),
        "audio": flatten(profile) if profile else None,
        **describe_pipeline(pipeline, system.method.scorer_names),
        "files": sorted(path.name for path in folder.iterdir()),
    }
    write_json(folder / DESCRIPTION, description)


def _holds_other_files(out: Path) -> bool:
    """Return whether replacing `out` would lose anything but an export."""
    if not out.is_dir():
        return out.exists()
    names = {path.name for path in out.iterdir()}
    if DESCRIPTION in names:
        names -= {DESCRIPTION, *read_description(out).get("files", ())}
    return bool(names)


def _write_networks(folder: Path, system: System, config: ExportConfig) -> None:
    """Write the acoustic model in the forms that need no asrkit, and check each."""
    model = system.model
    if model.network.takes_waveform:
        _log.info("a Hugging Face encoder is exported for asrkit only, without TorchScript and ONNX")
        return
    features = _real_features(system)
    network = model.network.cpu()
    if config.torchscript:
        path = folder / "model.script.pt"
        portable.save_scripted(path, network, model.tokens)
        _check(path, portable.load_scripted(path), network, features)
    if config.onnx:
        float_path = folder / ONNX_FILES["onnx"]
        int8_path = folder / ONNX_FILES["onnx-int8"]
        portable.save_onnx(float_path, network, model.features.size, with_encoded=bool(model.joiner))
        portable.quantize_onnx(float_path, int8_path)
        for path in (float_path, int8_path):
            _check(path, portable.load_onnx(path), network, features)
        if model.config.streaming:
            _write_chunk_networks(float_path, int8_path, model, config.chunk_ms, features[1])


def _write_chunk_networks(
    float_path: Path, int8_path: Path, model: TrainedModel, chunk_ms: int | None, features: np.ndarray
) -> None:
    """Write the streaming forms beside those for whole files, and check that a stream's outputs are the model's."""
    frames = model.network.chunk_frames(chunk_ms or DEFAULT_CHUNK_MS)
    portable.save_chunk_onnx(chunk_file(float_path), model.network, frames)
    portable.quantize_onnx(chunk_file(float_path), chunk_file(int8_path))

    network = onnx_chunks(model, chunk_file(float_path), round(1000 * FRAME_SHIFT * frames))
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
    loader = FeatureLoader(system.model.features, system.model.own_features)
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
    if agreement < _LEAST_AGREEMENT:
        _log.warning(f"{path.name} differs much from the model. Measure its error rate before you use it.")
