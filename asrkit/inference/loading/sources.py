"""Opening MODEL for recordings, whether it is an export, an exp/ folder or a Hugging Face model."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from asrkit.core.errors import AsrkitError
from asrkit.data.features import FRAME_SHIFT, compute_features
from asrkit.decoding.foreign import FOREIGN_SCALES, TokenTable, cached_word_graph
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.fsa.token_lm import TokenLm
from asrkit.inference.audio_profiles import profile_by_vocabulary, profile_of_data
from asrkit.inference.loading.chunk_networks import ChunkNetwork, onnx_chunks, torch_chunks
from asrkit.inference.loading.exported import ONNX_FILES, Export, chunk_file
from asrkit.inference.loading.locating import locate_model
from asrkit.inference.loading.pretrained import PretrainedModel
from asrkit.inference.loading.trained_model import TrainedModel
from asrkit.inference.prepared.evaluation import System, SystemConfig
from asrkit.inference.voice.speech_finder import AudioProfile
from asrkit.lang.lexicon.speller import Speller
from asrkit.models.portable import load_onnx

Network = Callable[[np.ndarray, int], NetworkOutput]
"""From samples and their rate to the output, whose columns `TokenTable.arrange` has yet to put in order."""


class Source(NamedTuple):
    network: Network
    frame_seconds: float
    table: TokenTable
    speller: Speller
    pipeline: Callable[[], Pipeline]
    """Loads the graph, and may have to tune the scales. Alignment needs neither."""
    profile: Callable[[], AudioProfile]
    token_lm: TokenLm | None = None
    """The P that the model was trained with."""
    chunks: Callable[[int], ChunkNetwork] | None = None
    """Returns the network for chunks of up to so many milliseconds."""


def _own_source(
    model: TrainedModel,
    speller: Speller,
    pipeline: Callable[[], Pipeline],
    profile: Callable[[], AudioProfile | None],
    onnx: Path | None = None,
) -> Source:
    onnx_forward = load_onnx(onnx) if onnx else None

    def network(samples: np.ndarray, rate: int) -> NetworkOutput:
        features = torch.from_numpy(compute_features(samples, rate, model.features))[None]
        lengths = torch.tensor([features.shape[1]])
        if onnx_forward is None:
            return model.forward(features, lengths, with_encoded=bool(model.attention or model.joiner))[0]
        log_probs, _, *encoded = onnx_forward(features, lengths)
        return NetworkOutput(log_probs[0].numpy(), encoded[0][0].numpy() if encoded else None)

    @functools.cache
    def chunks(chunk_ms: int) -> ChunkNetwork:
        return onnx_chunks(model, chunk_file(onnx), chunk_ms) if onnx else torch_chunks(model, chunk_ms)

    return Source(
        network=network,
        frame_seconds=FRAME_SHIFT * model.network.encoder.subsampling,
        table=TokenTable(model.tokens),
        speller=speller,
        pipeline=pipeline,
        profile=lambda: profile() or profile_by_vocabulary(speller),
        token_lm=model.token_lm,
        chunks=chunks,
    )


def _from_export(folder: Path, runtime: str) -> Source:
    export = Export(folder)
    onnx = folder / ONNX_FILES[runtime] if runtime in ONNX_FILES else None
    if onnx and not onnx.is_file():
        raise AsrkitError(f"{onnx} does not exist. Export again with --onnx true.")
    if onnx and export.model.attention:
        raise AsrkitError(
            f"{folder} rescores with its attention decoder, which {onnx.name} lacks. Use --runtime torch."
        )
    return _own_source(export.model, export.speller, export.pipeline, export.audio_profile, onnx)


def _from_run(folder: Path, epoch: str, avg: int, data_dir: Path | None) -> Source:
    system = System(SystemConfig(epoch, avg, data_dir, folder))
    speller = Speller.load(system.lang_dir, system.model.token_set)
    system.model.check_tokens(speller.tokens, system.lang_dir / "tokens.txt")
    return _own_source(system.model, speller, lambda: system.pipeline, lambda: profile_of_data(system.data))


def _from_hub(name: str, language: str | None, with_lm: bool) -> Source:
    model = PretrainedModel(name, language)
    scales = FOREIGN_SCALES._asdict() if with_lm else {}
    return Source(
        network=lambda samples, rate: NetworkOutput(model(samples, rate)),
        frame_seconds=model.frame_seconds,
        table=model.table,
        speller=model.table.speller(),
        pipeline=lambda: Pipeline(model.table.greedy_graph(), given_scales=scales),
        profile=AudioProfile,
    )


def _with_lm(source: Source, lm: Path) -> Source:
    """Return the source with the graph of `lm` in place of its own graph and scorers."""

    def pipeline() -> Pipeline:
        graph = cached_word_graph(lm, source.speller)
        own = source.pipeline()
        config = SearchConfig() if own.is_greedy else own.config
        return dataclasses.replace(own, graph=graph, config=config, scorers=(), prefix_beam=0)

    return source._replace(pipeline=pipeline)


def open_source(
    name: str,
    lm: Path | None = None,
    epoch: str | None = None,
    avg: int = 1,
    data_dir: Path | None = None,
    runtime: str = "torch",
    language: str | None = None,
) -> Source:
    """Return the model that `name` stands for. Of an exp/ folder that is by default the last checkpoint."""
    location = locate_model(name)
    if location is None or location.kind == "checkpoint":
        advice = "give its folder, and --epoch" if name.endswith(".pt") else "check the path"
        raise AsrkitError(
            f"{name} is no export, no exp/ folder with a checkpoint and no Hugging Face model: {advice}."
        )
    if runtime != "torch" and not (location.kind == "export" and runtime in ONNX_FILES):
        raise AsrkitError(
            f"runtime must be torch, or for an export {' or '.join(ONNX_FILES)}, not {runtime}."
        )
    if location.kind != "run" and (epoch or avg != 1 or data_dir):
        raise AsrkitError(
            f"epoch, avg and data_dir apply to an exp/ folder, and {name} is none. Leave them out."
        )
    if location.kind != "huggingface" and language:
        raise AsrkitError(f"language applies to a Hugging Face model, and {name} is none. Leave it out.")
    if lm and not lm.is_file():
        raise AsrkitError(f"{lm}: there is no such file. Give the LM as an ARPA file or as plain text.")

    if location.kind == "export":
        source = _from_export(location.path, runtime)
    elif location.kind == "run":
        source = _from_run(location.path, epoch or "last", avg, data_dir)
    else:
        source = _from_hub(location.name, language, with_lm=lm is not None)
    return _with_lm(source, lm) if lm else source
