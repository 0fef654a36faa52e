"""Opening MODEL for recordings, whether it is an export, an exp/ folder or a Hugging Face model."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.decoding.ctc_decoder import cached_word_graph
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.inference.loading.exported import ONNX_FILES, Export
from asrkit.inference.loading.locating import locate_model
from asrkit.inference.loading.onnx_sources import onnx_source
from asrkit.inference.loading.source import Source

_log = logging.getLogger(__name__)


def _with_lm(source: Source, lm: Path) -> Source:
    """Return the source with the graph of `lm` in place of its own graph and scorers."""

    def pipeline() -> Pipeline:
        graph = cached_word_graph(lm, source.speller)
        own = source.pipeline()
        config = SearchConfig() if own.is_greedy else own.config
        return dataclasses.replace(
            own, graph=graph, config=config, scorers=(), prefix_beam=0, fitted_calibration=None
        )

    return source._replace(pipeline=pipeline)


def open_source(
    name: str,
    lm: Path | None = None,
    epoch: str | None = None,
    avg: int = 1,
    data_dir: Path | None = None,
    runtime: str = "torch",
    language: str | None = None,
    scales: Mapping[str, float] | None = None,
) -> Source:
    """Return the model that `name` stands for. Of an exp/ folder that is by default the last checkpoint.

    `scales` are those that the caller will set, and that need no tuning.
    """
    location = locate_model(name)
    if location is None or location.kind == "checkpoint":
        advice = "check the path"
        if name.endswith(".pt"):
            advice = "give its folder, and --epoch"
        elif location:
            advice = "asrkit reads no other toolkit's files, so give one of those"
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

    export = Export(location.path) if location.kind == "export" else None
    if export and runtime == "torch" and export.is_8_bit_only:
        _log.info(f"{name} holds only the 8-bit model, so the runtime is onnx-int8")
        runtime = "onnx-int8"
    if export and runtime in ONNX_FILES:
        source = onnx_source(export, runtime)
    else:
        from asrkit.inference.loading import torch_sources  # importing torch takes seconds

        if export:
            source = torch_sources.export_source(export)
        elif location.kind == "run":
            source = torch_sources.run_source(location.path, epoch or "last", avg, data_dir, scales or {})
        else:
            source = torch_sources.hub_source(location.name, language, with_lm=lm is not None)
    return _with_lm(source, lm) if lm else source
