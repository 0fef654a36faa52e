"""The export of an open model: its description in export.json, and running its ONNX graph without torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.machine import onnx_session
from asrkit.core.settings import flatten, restore_settings
from asrkit.core.textfile import read_json
from asrkit.data.audio.resampling import resample
from asrkit.decoding.ctc_decoder import TokenTable
from asrkit.decoding.pipeline import Pipeline, PipelineConfig
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.inference.downloads import fetch_config
from asrkit.inference.exported import (
    FORMAT_VERSION,
    GRAPH,
    HUGGING_FACE,
    ONNX_FILES,
    SEARCH_WEIGHTS,
    read_search_weights,
    require_file,
)
from asrkit.inference.locating import DESCRIPTION, ModelLocation, OneLanguageError, open_family
from asrkit.inference.model_parts import Language, Network
from asrkit.inference.parakeet import ParakeetNetwork
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.letters import PieceTokenizer
from asrkit.lang.symbols import BLANK, WORD_START, read_symbols

_SHORTEST_SECONDS = 0.2


class OpenExport(NamedTuple):
    """The entry "open_model" of export.json."""

    language: str | None
    onnx_network: str | None
    """One of `ONNX_NETWORKS`, or None if asrkit does not run the graphs."""
    onnx_settings: Mapping[str, Any]
    decoding: Mapping[str, Any] | None = None
    """From `save_decoding`, if the model does not decode as it does by itself."""

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "open_model": self._asdict()}


def save_decoding(folder: Path, pipeline: Pipeline) -> dict[str, Any]:
    """Write the graph of the pipeline's LM, if it has one, and return the settings that `OpenLanguage` takes."""
    if pipeline.has_lm:
        (pipeline.graph.letters or pipeline.graph).save(folder / GRAPH)
    scales = {name: pipeline.scales[name] for name in pipeline.search_scale_names}
    return {"has_lm": pipeline.has_lm, "search": flatten(pipeline.config), "scales": scales}


class OpenLanguage(Language):
    """An open model's tokens, with the user's LM or with tuned scales."""

    def __init__(
        self,
        network: Network,
        folder: Path,
        has_lm: bool,
        search: Mapping[str, Any],
        scales: Mapping[str, float],
    ) -> None:
        super().__init__(network)
        self.folder = folder
        self._has_lm = has_lm
        self.decoding = PipelineConfig(
            "1best" if has_lm else "greedy-search",
            network.head_search,
            restore_settings(SearchConfig, search, str(folder / DESCRIPTION)),
            {name: float(value) for name, value in scales.items()},
        )

    @cached_property
    def graph(self) -> DecodingGraph:
        loop = self.network.table.greedy_graph()
        if not self._has_lm:
            return loop
        stored = DecodingGraph.load(require_file(self.folder / GRAPH))
        return (
            dataclasses.replace(loop, letters=stored)
            if isinstance(self.tokenizer, PieceTokenizer)
            else stored
        )


class OnnxParakeet(ParakeetNetwork):
    def __init__(self, path: Path, language: str | None) -> None:
        name = str(path.parent / HUGGING_FACE)
        super().__init__(name, fetch_config(name), language)
        self._path = path
        self.capabilities -= {"training"}
        self.reasons = {
            **self.reasons,
            "training": f"{path} cannot be trained. Export without --max-size, and leave out --runtime.",
        }

    def load_weights(self) -> None:
        session = onnx_session(self._path)
        # The graph has asrkit's order, with blank moved last.
        columns = (np.argsort(self.order) - 1) % len(self.order)

        def run(features: np.ndarray) -> np.ndarray:
            output = session.run(
                None, {"audio_signal": features.T[None], "length": np.array([len(features)])}
            )[0][0]
            return output[:, columns] if self.is_ctc else np.ascontiguousarray(output.T)

        self.run_encoder = lambda batch: list(map(run, batch))

    def head_weights(self) -> Mapping[str, np.ndarray]:
        if self.is_ctc:
            return {}
        weights = dict(read_search_weights(self._path.with_name(SEARCH_WEIGHTS)))
        bias = np.pad(self.language_bias, (0, len(weights["durations"])))
        return weights | {"joint.head.bias": weights["joint.head.bias"] + bias}


class OnnxCtc(Network):
    """A model that takes other features than the samples needs transformers, for its feature extractor."""

    capabilities = frozenset({"transcription", "frame scores", "alignment"})

    def __init__(
        self,
        path: Path,
        language: str | None,
        sampling_rate: int,
        takes_samples: bool,
        frame_seconds: float,
        has_separator: bool,
    ) -> None:
        super().__init__(str(path.parent))
        self._path = path
        self._rate = sampling_rate
        self._takes_samples = takes_samples
        self.frame_seconds = frame_seconds
        self.tokens = [BLANK, *read_symbols(require_file(path.with_name("tokens.txt")))[1:]]
        self.table = TokenTable(self.tokens, 0, WORD_START if has_separator else None)

    def load_weights(self) -> None:
        self._session = onnx_session(self._path)

    @cached_property
    def _extractor(self) -> Any:
        from asrkit.inference.huggingface import load_extractor  # it imports torch

        return load_extractor(str(self._path.with_name(HUGGING_FACE)))

    def compute_output(self, samples: np.ndarray, rate: int) -> NetworkOutput:
        x = resample(samples, rate, self._rate).astype(np.float32)
        x = np.pad(x, (0, max(0, round(_SHORTEST_SECONDS * self._rate) - len(x))))[None]
        names = [each.name for each in self._session.get_inputs()]
        if not self._takes_samples:
            x = self._extractor(x[0], sampling_rate=self._rate, return_tensors="np")[names[0]]
        return NetworkOutput(self._session.run(None, dict(zip(names, [x, np.array([x.shape[1]])])))[0][0])


ONNX_NETWORKS: dict[str, Callable[..., Network]] = {"parakeet": OnnxParakeet, "ctc": OnnxCtc}


def _load_network(folder: Path, stored: OpenExport, runtime: str, language: str | None) -> Network:
    if language and stored.language not in (None, language):
        raise AsrkitError(
            f'{folder} was exported for the language "{stored.language}". Leave out the language.'
        )
    if language and not stored.language and stored.onnx_network == "ctc" and runtime != "torch":
        raise OneLanguageError(f"the graph in {folder} has one vocabulary. Leave out the language.")
    language = language or stored.language
    own = require_file(folder / HUGGING_FACE / "config.json").parent
    if runtime == "torch" and any(own.glob("*.safetensors")):
        return open_family(ModelLocation("huggingface", own, str(own)), language)
    if stored.onnx_network is None:
        raise AsrkitError(f"asrkit runs {folder} from {HUGGING_FACE}/, and not as ONNX. Leave out --runtime.")
    graph = folder / ONNX_FILES.get(runtime, ONNX_FILES["onnx-int8"])
    if not graph.is_file():
        raise AsrkitError(f"{graph} does not exist. Export again with --onnx true, and without --max-size.")
    return ONNX_NETWORKS[stored.onnx_network](graph, language, **stored.onnx_settings)


def load_open_export(folder: Path, runtime: str, language: str | None) -> Language:
    """Return an export's language, and in it the network that `runtime` runs. One made for a language keeps to it."""
    path = folder / DESCRIPTION
    try:
        stored = OpenExport(**read_json(path)["open_model"])
        network = _load_network(folder, stored, runtime, language)
        return OpenLanguage(network, folder, **stored.decoding) if stored.decoding else Language(network)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise AsrkitError(
            f"{path}: a setting is missing or has the wrong type ({error}). Correct it."
        ) from None
