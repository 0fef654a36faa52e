"""An export: one movable folder with all that a trained system needs."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from asrkit.core.atomic import atomic_path, write_json
from asrkit.core.checkpoint import load_checkpoint, save_checkpoint
from asrkit.core.errors import AsrkitError
from asrkit.core.settings import flatten, restore_settings
from asrkit.core.textfile import read_json
from asrkit.data.batching import collate
from asrkit.data.loader import FeatureLoader
from asrkit.decoding.graph import DecodingGraph
from asrkit.decoding.lattice import Weights
from asrkit.decoding.rescoring import Rescorer
from asrkit.decoding.search import Scales, SearchConfig
from asrkit.decoding.word_finder import WordFinder
from asrkit.lang import directory
from asrkit.lang.normalization import RULES
from asrkit.lang.speller import BPE_MODEL, Speller
from asrkit.models import portable
from asrkit.recipe.evaluation import System, SystemConfig
from asrkit.recipe.trained_model import TrainedModel

FORMAT_VERSION = 1
DESCRIPTION = "export.json"
METHODS = ("1best", "ctc-decoding", "token-lm", "whole-lattice-rescoring")
ONNX_FILES = {"onnx": "model.onnx", "onnx-int8": "model.int8.onnx"}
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
        {DESCRIPTION, *_description(folder).get("files", ())} if (folder / DESCRIPTION).is_file() else set()
    )


def _description(folder: Path) -> dict[str, Any]:
    described = read_json(folder / DESCRIPTION)
    if not isinstance(described, dict) or not isinstance(described.get("format_version"), int):
        raise AsrkitError(f"{folder / DESCRIPTION} was not written by asrkit export. Give another folder.")
    if described["format_version"] > FORMAT_VERSION:
        raise AsrkitError(f"{folder} was exported by a newer asrkit. Upgrade, or export it again.")
    return described


class Export:
    def __init__(self, folder: Path) -> None:
        self.folder, self._described = folder, _description(folder)
        self.model = TrainedModel(load_checkpoint(folder / "model.pt"), str(folder / "model.pt"))
        self.speller = Speller.load(folder, self.model.token_set)
        self.model.check_tokens(self.speller.tokens, folder / "tokens.txt")

    def finder(self) -> WordFinder:
        folder, described, place = self.folder, self._described, str(self.folder / DESCRIPTION)
        if not (folder / "graph.npz").is_file():
            raise AsrkitError(f"{folder / 'graph.npz'} is missing. Copy the whole export.")
        graph = DecodingGraph.load(folder / "graph.npz")
        self.model.check_tokens(graph.tokens, folder / "graph.npz")
        try:
            search = restore_settings(SearchConfig, described["search"], place)
            scales = Scales(*(float(described["scales"][name]) for name in Scales._fields))
            weights = described["rescoring"] and Weights(
                *(float(described["rescoring"][n]) for n in Weights._fields)
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise AsrkitError(f"{place}: a setting is missing or no number ({error}). Correct it.") from None
        rescoring = (Rescorer(folder / "rescoring", graph.words), weights) if weights else None
        return WordFinder(graph, self.speller, search, scales, rescoring)
