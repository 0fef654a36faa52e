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
from asrkit.core.settings import flatten
from asrkit.data.batches.batching import collate
from asrkit.data.batches.loader import FeatureLoader
from asrkit.inference.loading.exported import DESCRIPTION, FORMAT_VERSION, ONNX_FILES, read_description
from asrkit.inference.prepared.evaluation import System, SystemConfig
from asrkit.lang import directory
from asrkit.lang.lexicon.speller import BPE_MODEL
from asrkit.lang.text.normalization import RULES
from asrkit.models import portable

METHODS = ("1best", "ctc-decoding", "token-lm", "whole-lattice-rescoring")
_CHECKED_FRAMES = (60 * portable.TRACED_FRAMES, 333, 1)
_TOLERANCE, _LEAST_AGREEMENT = 1e-3, 0.9
"""In probability; and for int8, the share of frames with the same best token."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportConfig(SystemConfig):
    """asrkit export EXP OUT: write a trained model, its graph and its tuned scales to the folder OUT.

    The method may be 1best, ctc-decoding, token-lm or whole-lattice-rescoring.
    """

    torchscript: bool = True
    """Also write the acoustic model as model.script.pt."""
    onnx: bool = True
    """Also write it as model.onnx and model.int8.onnx."""


def _real_features(system: System) -> list[np.ndarray]:
    loader, parts = FeatureLoader(system.model.features, system.model.own_features), []
    for utterance in system.utterances(system.data.sets().tuning):
        parts.append(loader(utterance))
        if sum(map(len, parts)) >= max(_CHECKED_FRAMES):
            break
    return [np.resize(np.concatenate(parts), (frames, parts[0].shape[1])) for frames in _CHECKED_FRAMES]


@torch.no_grad()
def _check(
    path: Path, forward: portable.Forward, eager: portable.Forward, features: Sequence[np.ndarray]
) -> None:
    """Compare with eager mode, on one padded batch and on its shortest input alone."""
    gaps, same = [], []
    for batch in (collate(features), collate(features[-1:])):
        (expected, frames), (found, found_frames) = eager(*batch), forward(*batch)
        if found.shape != expected.shape or found_frames.tolist() != frames.tolist():
            raise AsrkitError(f"{path.name} gives other lengths than the model. Export without that form.")
        valid = torch.arange(expected.shape[1]) < frames[:, None]
        gaps.append((found.exp() - expected.exp())[valid].abs().max())
        same.append((found.argmax(2) == expected.argmax(2))[valid])
    gap, agreement = float(torch.stack(gaps).max()), float(torch.cat(same).float().mean())
    _log.info(
        f"{path.name}: {path.stat().st_size / 1e6:.1f} MB; on up to {max(_CHECKED_FRAMES):,} frames its probabilities "
        f"are within {gap:.0e} of eager mode's, with the same best token on {agreement:.1%}"
    )
    if path.name != ONNX_FILES["onnx-int8"] and not gap <= _TOLERANCE:
        raise AsrkitError(f"{path.name} does not compute what the model does. Export without that form.")
    if agreement < _LEAST_AGREEMENT:
        _log.warning(f"{path.name} differs much from the model. Measure its error rate before you use it.")


def _write_networks(folder: Path, system: System, config: ExportConfig) -> None:
    if system.model.network.takes_waveform:
        _log.info("a Hugging Face encoder is exported for asrkit only, without TorchScript and ONNX")
        return
    model, features = system.model, _real_features(system)
    network = model.network.cpu()
    if config.torchscript:
        path = folder / "model.script.pt"
        portable.save_scripted(path, network, model.tokens)
        _check(path, portable.load_scripted(path), network, features)
    if config.onnx:
        plain, small = (folder / name for name in ONNX_FILES.values())
        portable.save_onnx(plain, network, model.features.size)
        portable.quantize_onnx(plain, small)
        for path in (plain, small):
            _check(path, portable.load_onnx(path), network, features)


def export(config: ExportConfig, out: Path) -> None:
    if config.decoding.method not in METHODS or config.decoding.prefix_beam:
        raise AsrkitError(f"an export takes one of the methods {', '.join(METHODS)}, without --prefix-beam.")
    out = out.resolve()
    if out.exists() and (not out.is_dir() or {path.name for path in out.iterdir()} - _own_files(out)):
        raise AsrkitError(f"{out} holds something besides an export, which would be lost. Give a new folder.")
    system = System(config)
    decoder, (scales, weights) = system.decoder, system.scales
    with atomic_path(out) as folder:
        folder.mkdir()
        save_checkpoint(folder / "model.pt", system.model.acoustic_checkpoint())
        decoder.graph.save(folder / "graph.npz")
        for name in (RULES, *directory.FILES, *[BPE_MODEL] * system.model.token_set.startswith("bpe")):
            shutil.copyfile(decoder.folder / name, folder / name)
        if decoder.rescorer:
            shutil.copytree(decoder.rescorer.folder, folder / "rescoring")
        _write_networks(folder, system, config)
        described = {
            "format_version": FORMAT_VERSION,
            "method": config.decoding.method,
            "features": flatten(system.model.features),
            "search": flatten(config.decoding.search),
            "scales": scales._asdict(),
            "rescoring": weights._asdict() if decoder.rescorer else None,
            "files": sorted(path.name for path in folder.iterdir()),
        }
        write_json(folder / DESCRIPTION, described)
    _log.info(f"exported {system.model.name} to {out}")


def _own_files(folder: Path) -> set[str]:
    return (
        {DESCRIPTION, *read_description(folder).get("files", ())}
        if (folder / DESCRIPTION).is_file()
        else set()
    )
