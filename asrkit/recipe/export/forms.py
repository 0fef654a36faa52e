"""The forms in which a family of open models runs outside asrkit: ONNX graphs, sherpa-onnx's folder and transformers'.

A family subclasses `Forms`, and registers it for its `Network` with `forms_of.register`.
"""

from __future__ import annotations

import functools
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.data.utterances import Utterance
from asrkit.inference.downloads import fetch_files, fetch_weights, folder_with
from asrkit.inference.model import Model
from asrkit.inference.model_parts import Network
from asrkit.inference.parakeet import FORBIDDEN
from asrkit.inference.transcriber import Transcriber
from asrkit.lang.graphs.lm_graphs import is_special
from asrkit.recipe.decode.open_model import transcribe_utterances

_MODEL_FILES = ("config.json", "generation_config.json", "README.md", "LICENSE")
_PROCESSOR_FILES = (
    *("preprocessor_config.json", "processor_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json", "normalizer.json"),
)
_Network = TypeVar("_Network", bound=Network)


class OnnxGraph(NamedTuple):
    """What is traced into NAME.onnx, and quantised into NAME.int8.onnx."""

    name: str
    module: nn.Module
    """It returns a tuple."""
    inputs: Callable[[int], dict[str, Tensor]]
    """Returns example inputs that grow with the argument. They are traced at one size, and checked at another."""
    outputs: list[str]
    axes: dict[str, dict[int, str]]
    metadata: Mapping[str, Any] = {}


class SherpaCall(NamedTuple):
    """How sherpa-onnx loads the graphs."""

    constructor: str
    """A class method of its `OfflineRecognizer`."""
    graphs: Mapping[str, str]
    """For each argument that is an ONNX file, the name of the graph."""
    options: Mapping[str, Any] = {}


class Forms(Generic[_Network]):
    onnx_network: str | None = None
    """The name in `ONNX_NETWORKS` of what runs the graphs in asrkit, if anything does."""
    onnx_interface = ""
    """A sentence for the model card."""

    def __init__(self, network: _Network, language: str | None) -> None:
        """The network's weights are not read yet."""
        self.network = network
        self.language = language

    def sherpa_call(self) -> SherpaCall:
        """Raise an `AsrkitError` if sherpa-onnx cannot run the model. It reads no weights."""
        raise NotImplementedError

    def graphs(self) -> Iterator[OnnxGraph]:
        """Yield the graphs, in the interface that sherpa-onnx expects. The one that takes the audio is "model"."""
        raise NotImplementedError

    def write_tokens(self, folder: Path) -> dict[str, Any]:
        """Write tokens.txt and whatever else `onnx_network` reads, and return its settings. It follows `graphs`."""
        raise NotImplementedError

    def transcribe_int8(self, export: Path, utterances: Sequence[Utterance]) -> list[str]:
        return transcribe_utterances(
            Transcriber(Model.load(export, runtime="onnx-int8"), vad=False), utterances
        )

    def pipeline_arguments(self) -> tuple[str, str]:
        """Return more arguments for transformers' `pipeline` and for calling it, each with a leading comma."""
        return "", ""

    def write_hugging_face(self, folder: Path, more_files: Sequence[str] = ()) -> None:
        """Copy the model's own files. Those of a training run, such as an optimiser's state, are left behind."""
        name = self.network.name
        weights = fetch_weights(name)
        source = fetch_files(name, [*_MODEL_FILES, *_PROCESSOR_FILES, *more_files])
        paths = [*weights, *(source / file for file in (*_MODEL_FILES, *more_files))]
        paths += [(folder_with(source, file) or source) / file for file in _PROCESSOR_FILES]
        if len(weights) > 1:
            paths.append(source / "model.safetensors.index.json")
        folder.mkdir()
        for path in filter(Path.is_file, paths):
            shutil.copyfile(path, folder / path.name)


@functools.singledispatch
def forms_of(network: Network, language: str | None) -> Forms[Any]:
    raise AsrkitError(
        f"the family of {network.name} has no forms to export. Copy the model's folder instead."
    )


def special_token_bias(tokens: Sequence[str]) -> Tensor:
    """Return what keeps any greedy search from tokens such as <unk>, as asrkit's graph does. Blank is first."""
    return torch.from_numpy(np.array([0, *(FORBIDDEN * is_special(each) for each in tokens[1:])], np.float32))
