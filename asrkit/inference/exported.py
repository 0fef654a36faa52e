"""An export: its files, its description in export.json, and running its ONNX network without torch or lhotse."""

from __future__ import annotations

import dataclasses
import logging
import math
import os
import zipfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from asrkit.core.chunk_sizes import FRAME_MS, check_chunk_frames
from asrkit.core.errors import AsrkitError
from asrkit.core.machine import onnx_session
from asrkit.core.mapped_arrays import map_arrays
from asrkit.core.settings import flatten, restore_settings
from asrkit.core.textfile import read_json
from asrkit.core.upgrade import upgrade_export
from asrkit.data.features import FRAME_SHIFT, FeatureConfig, numpy_features
from asrkit.decoding.ngram_rescoring import EXPORTED_FOLDER, NgramScorer
from asrkit.decoding.pipeline import PipelineConfig
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.decoding.timed.calibration import WITH_LM
from asrkit.inference.locating import DESCRIPTION, ModelLocation
from asrkit.inference.model_parts import Language, Network, pad_chunk
from asrkit.inference.scorers import NGRAM_SCORERS
from asrkit.inference.vad import AudioProfile, profile_by_vocabulary
from asrkit.lang.directory import read_tokens
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.lexicon.tokenizer import Tokenizer

if TYPE_CHECKING:
    from asrkit.models.language.causal_lm import CausalLm

FORMAT_VERSION = 4
CHECKPOINT = "model.pt"
GRAPH = "graph.npz"
SEARCH_WEIGHTS = "search.npz"
WORD_LM = "lm.npz"
"""The n-gram LM that the graph was built from. Only adapting to another corpus reads it."""
ONNX_FILES = {"onnx": "model.onnx", "onnx-int8": "model.int8.onnx"}
"""The network's file for each runtime."""
HUGGING_FACE = "hugging-face"
"""The subfolder that transformers loads."""
_LARGEST_DEFAULT_ONNX = 200e6
"""Bytes. Beside a larger network importing torch counts for little, and torch may run it in lower precision."""
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
"""The files of NVIDIA's driver, AMD's and WSL's."""
_PROBE_FRAMES = 48
"""A multiple of every subsampling factor. Adding this many input frames shows a network's frame rate."""
_log = logging.getLogger(__name__)


def chunk_file(whole_file: Path) -> Path:
    """Return the file of the streaming form of one of `ONNX_FILES`."""
    return whole_file.with_name(whole_file.name.replace("model", "chunk"))


def read_description(folder: Path) -> dict[str, Any]:
    stored = read_json(folder / DESCRIPTION)
    if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int):
        raise AsrkitError(f"{folder / DESCRIPTION} was not written by asrkit export. Give another folder.")
    if stored["format_version"] > FORMAT_VERSION:
        raise AsrkitError(f"{folder} was exported by a newer asrkit. Upgrade, or export it again.")
    return stored


def is_open_export(location: ModelLocation) -> bool:
    return location.kind == "export" and "open_model" in read_description(location.path)


class ExportDescription(NamedTuple):
    """The contents of export.json, for a model that train.py made."""

    features: FeatureConfig
    token_set: str | None
    chunk_multiple: int
    """A chunk's input frames must be a multiple of this. It is 0 if the model cannot stream."""
    audio: AudioProfile | None
    decoding: PipelineConfig
    search_weights: str | None
    """The file with the weights of the head's search, if that has any."""
    files: list[str]

    def to_json(self) -> dict[str, Any]:
        """Return the fields as plain values, with those of `decoding` at the top level."""
        fields = self._asdict() | dataclasses.asdict(self.decoding)
        del fields["decoding"]
        settings = {"features": flatten(self.features), "audio": self.audio and flatten(self.audio)}
        return {"format_version": FORMAT_VERSION, **fields, **settings}

    @classmethod
    def read(cls, folder: Path) -> ExportDescription:
        path = folder / DESCRIPTION
        stored = read_description(folder)
        if "open_model" in stored:
            raise AsrkitError(
                f"{folder} holds an open model, with no lexicon and no LM. Give the export of a run."
            )
        try:
            stored = upgrade_export(stored)
            return cls(
                restore_settings(FeatureConfig, stored["features"], str(path)),
                stored["token_set"],
                int(stored["chunk_multiple"]),
                None
                if stored["audio"] is None
                else restore_settings(AudioProfile, stored["audio"], str(path)),
                _read_decoding(stored, str(path)),
                stored["search_weights"] and Path(stored["search_weights"]).name,
                list(stored["files"]),
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise AsrkitError(
                f"{path}: a setting is missing or has the wrong type ({error}). Correct it."
            ) from None


def _read_decoding(stored: Mapping[str, Any], place: str) -> PipelineConfig:
    scales = {name: float(value) for name, value in stored["scales"].items()}
    if not all(map(math.isfinite, scales.values())):
        raise ValueError("scales")
    calibration = tuple(map(float, stored["calibration"] or ()))
    if len(calibration) not in (0, len(WITH_LM)):
        raise ValueError("calibration")
    return PipelineConfig(
        method=str(stored["method"]),
        head_search=str(stored["head_search"]),
        search=restore_settings(SearchConfig, stored["search"], place),
        scales=scales,
        scorers=tuple(map(str, stored["scorers"])),
        num_paths=max(1, int(stored["num_paths"])),
        prefix_beam=max(0, int(stored["prefix_beam"])),
        calibration=calibration or None,
    )


def require_file(path: Path) -> Path:
    if not path.is_file():
        raise AsrkitError(f"{path} is missing. Copy the whole export.")
    return path


def read_search_weights(path: Path) -> Mapping[str, np.ndarray]:
    try:
        return map_arrays(require_file(path))
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise AsrkitError(f"{path} is damaged. Export again.") from None


def _mismatch(path: Path) -> AsrkitError:
    return AsrkitError(f"{path} and the tokens.txt beside it do not belong together. Copy the whole export.")


class OnnxNetwork(Network):
    def __init__(
        self, path: Path, features: FeatureConfig, chunk_multiple: int, search_weights: Path | None = None
    ) -> None:
        """`path` is one of an export's `ONNX_FILES`."""
        super().__init__(str(path.parent))
        self.features = features
        self.tokens, _ = read_tokens(path.parent)
        self.capabilities = frozenset({"transcription", "frame scores", "alignment"})
        if chunk_multiple:
            self.capabilities |= {"streaming"}
        self._path = path
        self._chunk_multiple = chunk_multiple
        self._search_weights = search_weights

    def load_weights(self) -> None:
        self._session = onnx_session(self._path)
        short, long = (
            self.run_features(np.zeros((frames, self.features.size), np.float32)).log_probs
            for frames in (_PROBE_FRAMES, 2 * _PROBE_FRAMES)
        )
        if short.shape[1] != len(self.tokens):
            raise _mismatch(self._path)
        self.frame_seconds = FRAME_SHIFT * round(_PROBE_FRAMES / (len(long) - len(short)))

    def head_weights(self) -> Mapping[str, np.ndarray]:
        return read_search_weights(self._search_weights) if self._search_weights else {}

    def run_features(self, features: np.ndarray) -> NetworkOutput:
        """Return the output for a whole utterance's features, [frames, size]."""
        inputs = {"features": features[None], "lengths": np.array([len(features)])}
        log_probs, _, *encoded = self._session.run(None, inputs)
        return NetworkOutput(log_probs[0], encoded[0][0] if encoded else None)

    def compute_features(self, samples: np.ndarray, rate: int, config: FeatureConfig) -> np.ndarray:
        return numpy_features(samples, rate, config)

    def compute_output(self, samples: np.ndarray, rate: int) -> NetworkOutput:
        return self.run_features(numpy_features(samples, rate, self.features))

    @cached_property
    def _chunk_session(self) -> Any:
        path = chunk_file(self._path)
        if not path.is_file():
            raise AsrkitError(f"{path} does not exist. Export again with --onnx true.")
        return onnx_session(path)

    def _chunk_input_shape(self, name: str) -> list[int]:
        return next(each.shape for each in self._chunk_session.get_inputs() if each.name == name)

    def chunk_frames(self, chunk_ms: int) -> int:
        wanted = check_chunk_frames(chunk_ms, self._chunk_multiple, self.name)
        exported = self._chunk_input_shape("features")[1]
        if exported != wanted:
            raise AsrkitError(
                f"{chunk_file(self._path)} takes chunks of {FRAME_MS * exported} ms. Ask for those, export again "
                f"with --chunk-ms {FRAME_MS * wanted}, or use --runtime torch."
            )
        return wanted

    def run_chunk(self, features: np.ndarray, frames: int, state: Any) -> tuple[NetworkOutput, Any]:
        if state is None:
            state = np.zeros(self._chunk_input_shape("state"), np.float32)
        inputs = {
            "features": pad_chunk(features, frames),
            "lengths": np.array([len(features)]),
            "state": state,
        }
        log_probs, lengths, encoded, state = self._chunk_session.run(None, inputs)
        return NetworkOutput(log_probs[0, : lengths[0]], encoded[0, : lengths[0]]), state


class ExportedLanguage(Language):
    def __init__(self, network: Network, folder: Path, description: ExportDescription) -> None:
        super().__init__(network)
        self.folder = folder
        self.decoding = description.decoding
        self._description = description

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder, self._description.token_set)

    @cached_property
    def graph(self) -> DecodingGraph:
        graph = DecodingGraph.load(require_file(self.folder / GRAPH))
        if list(graph.tokens) != list(self.network.tokens):
            raise _mismatch(self.folder / GRAPH)
        return graph

    def load_larger_lm(self) -> NgramScorer:
        return NgramScorer(self.folder / EXPORTED_FOLDER, self.graph.words, self.graph.first_piece)

    def load_neural_lm(self) -> CausalLm:
        from asrkit.inference.neural_lms import load_neural_lm  # it imports torch

        return load_neural_lm(self.folder, getattr(self.network, "device", None))

    def audio_profile(self) -> AudioProfile:
        return self._description.audio or profile_by_vocabulary(self.tokenizer)


def _load_torch_network(folder: Path, device: Any) -> Network:
    from asrkit.inference.torch_network import TorchNetwork  # importing torch takes seconds

    network = TorchNetwork.load(require_file(folder / CHECKPOINT), device=device)
    network.check_tokens(read_tokens(folder)[0], folder / "tokens.txt")
    return network


def _load_onnx_network(folder: Path, runtime: str, description: ExportDescription) -> Network:
    path = folder / ONNX_FILES[runtime]
    if not path.is_file():
        raise AsrkitError(f"{path} does not exist. Export again with --onnx true, and without --max-size.")
    if "attention" in description.decoding.scorers:
        raise AsrkitError(
            f"{folder} rescores with its attention decoder, which {path.name} lacks. Use --runtime torch."
        )
    search_weights = folder / description.search_weights if description.search_weights else None
    network = OnnxNetwork(path, description.features, description.chunk_multiple, search_weights)
    if description.decoding.prefix_beam:  # only the checkpoint has P, which the prefix search needs
        network.token_lm = _load_torch_network(folder, "cpu").token_lm
    return network


def fastest_runtime(name: str) -> str:
    """Return "onnx" for an export that it runs sooner than torch and with the same words, and otherwise "torch".

    Importing torch takes longer than a small network takes for minutes of speech. But only torch uses a GPU, streams in
    chunks of any size, and runs the prefix search's P and most scorers.
    """
    folder = Path(name).expanduser()
    path = folder / ONNX_FILES["onnx"]
    if not (path.is_file() and (folder / DESCRIPTION).is_file()) or "open_model" in read_description(folder):
        return "torch"
    description = ExportDescription.read(folder)
    decoding = description.decoding
    is_plain = (
        decoding.head_search in ("ctc", "transducer")
        and NGRAM_SCORERS.issuperset(decoding.scorers)
        and not (description.chunk_multiple or decoding.prefix_beam)
    )
    size = sum(file.stat().st_size for file in folder.glob(f"{path.name}*"))
    has_gpu = any(map(os.path.exists, _GPU_DRIVERS))
    return "onnx" if is_plain and size <= _LARGEST_DEFAULT_ONNX and not has_gpu else "torch"


def load_export(folder: Path, runtime: str, device: Any) -> ExportedLanguage:
    """Return an export's language, and in it the network that `runtime` runs."""
    description = ExportDescription.read(folder)
    if runtime != "torch":
        network = _load_onnx_network(folder, runtime, description)
    elif CHECKPOINT in description.files:
        network = _load_torch_network(folder, device)
    else:
        _log.info(f"{folder} holds only the 8-bit model, so the runtime is onnx-int8")
        network = _load_onnx_network(folder, "onnx-int8", description)
        network.reasons = {
            "training": f"{folder} holds only the 8-bit model, which cannot be trained. Export without --max-size."
        }
    return ExportedLanguage(network, folder, description)
