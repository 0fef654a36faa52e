"""What MODEL may name: an export, an exp/ folder or a Hugging Face model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from asrkit.core.errors import AsrkitError
from asrkit.core.exp_folder import ExpFolder
from asrkit.data.features import FRAME_SHIFT, compute_features
from asrkit.decoding.foreign import FOREIGN_SCALES, TokenTable, cached_word_graph
from asrkit.decoding.search.graph_search import Scales, SearchConfig
from asrkit.decoding.word_finder import WordFinder
from asrkit.fsa.token_lm import TokenLm
from asrkit.inference.loading.exported import DESCRIPTION, ONNX_FILES, Export
from asrkit.inference.loading.pretrained import PretrainedModel, is_hub_name
from asrkit.inference.loading.trained_model import TrainedModel, data_dir_of
from asrkit.inference.prepared.evaluation import System, SystemConfig
from asrkit.lang.lexicon.speller import Speller
from asrkit.models.portable import load_onnx

Network = Callable[[np.ndarray, int], np.ndarray]
"""From samples and their rate to [frames, tokens] log probabilities."""


class Source(NamedTuple):
    network: Network
    frame_seconds: float
    table: TokenTable
    speller: Speller
    finder: Callable[[], WordFinder]
    """Loads the graph, and may have to tune the scales. Alignment needs neither."""
    token_lm: TokenLm | None = None
    """The P that the model was trained with."""


def _own(
    model: TrainedModel, speller: Speller, finder: Callable[[], WordFinder], onnx: Path | None = None
) -> Source:
    forward = load_onnx(onnx) if onnx else model.network

    @torch.inference_mode()
    def network(samples: np.ndarray, rate: int) -> np.ndarray:
        features = torch.from_numpy(compute_features(samples, rate, model.features))[None].to(model.device)
        return forward(features, torch.tensor([features.shape[1]]))[0][0].cpu().numpy()

    seconds = FRAME_SHIFT * model.network.encoder.subsampling
    return Source(network, seconds, TokenTable(model.tokens), speller, finder, model.token_lm)


def _from_export(folder: Path, runtime: str) -> Source:
    export, onnx = Export(folder), folder / ONNX_FILES[runtime] if runtime in ONNX_FILES else None
    if onnx and not onnx.is_file():
        raise AsrkitError(f"{onnx} does not exist. Export again with --onnx true.")
    return _own(export.model, export.speller, export.finder, onnx)


def _from_experiment(folder: Path, epoch: str, avg: int, data_dir: Path | None) -> Source:
    system = System(SystemConfig(epoch, avg, data_dir or data_dir_of(folder), folder))
    lang_folder = system.data.lang_folder(system.model.token_set)
    speller = Speller.load(lang_folder, system.model.token_set)
    system.model.check_tokens(speller.tokens, lang_folder / "tokens.txt")
    return _own(
        system.model,
        speller,
        lambda: WordFinder(system.decoder.graph, speller, SearchConfig(), system.scales[0]),
    )


def _from_hub(name: str, with_lm: bool) -> Source:
    model = PretrainedModel(name)
    speller, scales = model.table.speller(), FOREIGN_SCALES if with_lm else Scales()
    finder = WordFinder(model.table.greedy_graph(), speller, SearchConfig(), scales)
    return Source(model, model.frame_seconds, model.table, speller, lambda: finder)


def open_source(
    name: str, lm: Path | None, epoch: str | None, avg: int, data_dir: Path | None, runtime: str
) -> Source:
    path = Path(name).expanduser()
    is_export, is_run, on_hub = (
        (path / DESCRIPTION).is_file(),
        ExpFolder(path).has_checkpoint(),
        is_hub_name(name, path),
    )
    if not (is_export or is_run or on_hub or (path / "config.json").is_file()):
        what = "give its folder, and --epoch" if path.suffix == ".pt" else "check the path"
        raise AsrkitError(
            f"{name} is no export, no exp/ folder with a checkpoint and no Hugging Face model: {what}."
        )
    if runtime != "torch" and not (is_export and runtime in ONNX_FILES):
        raise AsrkitError(
            f"runtime must be torch, or for an export {' or '.join(ONNX_FILES)}, not {runtime}."
        )
    if not is_run and (epoch or avg != 1 or data_dir):
        raise AsrkitError(
            f"epoch, avg and data_dir apply to an exp/ folder, and {name} is none. Leave them out."
        )
    if lm and not lm.is_file():
        raise AsrkitError(f"{lm}: there is no such file. Give the LM as an ARPA file or as plain text.")
    if is_export:
        source = _from_export(path, runtime)
    elif is_run:
        source = _from_experiment(path, epoch or "last", avg, data_dir)
    else:
        source = _from_hub(str(path) if path.exists() else name, with_lm=bool(lm))
    if lm is None:
        return source
    return source._replace(
        finder=lambda: dataclasses.replace(
            source.finder(), graph=cached_word_graph(lm, source.speller), rescoring=None
        )
    )
