"""The models that torch runs: an export, an exp/ folder or a Hugging Face model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from asrkit.data.features import FRAME_SHIFT, compute_features
from asrkit.decoding.ctc_decoder import FOREIGN_SCALES, TokenTable
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.search.graph_search import Scales
from asrkit.inference.audio_profiles import profile_of_data
from asrkit.inference.loading.exported import Export
from asrkit.inference.loading.pretrained import PretrainedModel
from asrkit.inference.loading.source import ChunkNetwork, Source, padded_chunk
from asrkit.inference.loading.trained_model import TrainedModel
from asrkit.inference.prepared.evaluation import System, SystemConfig
from asrkit.inference.vad.segmenter import AudioProfile, profile_by_vocabulary
from asrkit.lang.lexicon.speller import Speller


def torch_chunks(model: TrainedModel, chunk_ms: int) -> ChunkNetwork:
    frames = model.chunk_frames(chunk_ms)
    network = model.network

    @torch.inference_mode()
    def run(features: np.ndarray, state: Any) -> tuple[NetworkOutput, Any]:
        padded = torch.from_numpy(padded_chunk(features, frames)).to(model.device)
        encoded, lengths, state = network.forward_chunk(padded, torch.tensor([len(features)]), state)
        encoded = encoded[0, : int(lengths[0])]
        return NetworkOutput(network.classify(encoded[None])[0].cpu().numpy(), encoded.cpu().numpy()), state

    return ChunkNetwork(model.features, compute_features, frames, network.initial_state(), run)


def _own_source(
    model: TrainedModel,
    speller: Speller,
    pipeline: Callable[[], Pipeline],
    profile: Callable[[], AudioProfile],
) -> Source:
    def network(samples: np.ndarray, rate: int) -> NetworkOutput:
        features = torch.from_numpy(compute_features(samples, rate, model.features))[None]
        lengths = torch.tensor([features.shape[1]])
        return model.forward(features, lengths, with_encoded=bool(model.attention or model.joiner))[0]

    return Source(
        network=network,
        frame_seconds=FRAME_SHIFT * model.network.encoder.subsampling,
        table=TokenTable(model.tokens),
        speller=speller,
        pipeline=pipeline,
        profile=profile,
        token_lm=model.token_lm,
        chunks=functools.cache(functools.partial(torch_chunks, model)),
    )


def export_source(export: Export) -> Source:
    source = _own_source(export.model, export.speller, export.pipeline, export.audio_profile)
    return source._replace(phrase_scale=export.phrase_scale)


def run_source(
    folder: Path, epoch: str, avg: int, data_dir: Path | None, scales: Mapping[str, float]
) -> Source:
    """With all of the search's `scales`, nothing is tuned."""
    system = System(SystemConfig(epoch, avg, data_dir, folder))
    needs_tuning = not scales.keys() >= set(Scales._fields)
    source = _own_source(
        system.model,
        system.speller,
        lambda: system.pipeline if needs_tuning else system.untuned_pipeline,
        lambda: profile_of_data(system.data) or profile_by_vocabulary(system.speller),
    )
    return source._replace(phrase_scale=lambda: system.phrase_scale) if needs_tuning else source


def hub_source(name: str, language: str | None, with_lm: bool) -> Source:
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
