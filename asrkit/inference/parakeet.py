"""NVIDIA's Parakeet: a FastConformer under a token-and-duration transducer (TDT) or a CTC layer.

It is read from the files that transformers reads, but runs on asrkit's own encoder and search. Only `load_weights`
and `build_module` import torch, so an export can replace the encoder and keep the rest.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_json
from asrkit.data.features import PREEMPHASIS, FeatureConfig, numpy_features
from asrkit.decoding.alignment.coarse_times import refine_coarse_times
from asrkit.decoding.ctc_decoder import PieceTable
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.timed.words import Word
from asrkit.inference.downloads import fetch_files, fetch_weights
from asrkit.inference.model_parts import Network
from asrkit.lang.graphs.lm_graphs import is_special
from asrkit.lang.lexicon.pretrained import PRETRAINED
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.lang.symbols import BLANK
from asrkit.lang.text.alphabets import ALPHABETS

if TYPE_CHECKING:
    from torch import Tensor

    from asrkit.models.acoustic import ModelConfig
    from asrkit.models.encoders.fast_conformer import ProjectedFastConformer

RATE = 16000
_HOP, _WINDOW, _FFT = 160, 400, 512
"""In samples."""
_FIXED_FEATURES = {
    "sampling_rate": RATE,
    "hop_length": _HOP,
    "win_length": _WINDOW,
    "n_fft": _FFT,
    "preemphasis": PREEMPHASIS,
}
_FIXED_ENCODER = {
    "hidden_act": "silu",
    "subsampler_hidden_act": "relu",
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
}
_BATCHES_AT_ONCE = 12
"""Utterances for this many batches are sorted by length together."""
_BYTES_PER_PARAMETER = {"int8": 2.5, "float32": 5.5}
"""About the peak memory of a whole command, for the model of 0.6 billion."""
FORBIDDEN = -1e4
"""Added to the logit of a token that must not be written. It is finite, so that sums stay defined."""
BY_TOKEN = ("decoder.embedding.weight", "joint.head.weight", "joint.head.bias")
"""The transducer's weights that have a row for each token."""
_MOST_MISSING_LETTERS = 2
"""A model knows a language if it lacks at most this many of its letters."""


def parakeet_features(samples: np.ndarray, rate: int, bins: int) -> np.ndarray:
    """Return log mel features, [whole frames of 10 ms, bins], each bin normalised over the utterance."""
    config = FeatureConfig("nemo", RATE, bins)
    x = config.resample(samples, rate).astype(np.float32)
    x = np.pad(x, (0, max(0, 2 * _HOP - len(x))))  # a deviation needs two frames
    mel = numpy_features(x, RATE, config)[: len(x) // _HOP].astype(np.float64)
    return ((mel - mel.mean(0)) / (mel.std(0, ddof=1) + 1e-5)).astype(np.float32)


def search_weights(
    head: Mapping[str, np.ndarray], durations: Sequence[int], max_symbols: int | None = None
) -> dict[str, np.ndarray]:
    """Return the weights of `models.heads.tdt` as the search takes them: the durations' rows follow the tokens'."""
    weights = dict(head)
    for kind in ("weight", "bias"):
        rows = [head[f"joint.head.{kind}"], weights.pop(f"joint.durations.{kind}")]
        weights[f"joint.head.{kind}"] = np.concatenate(rows)
    return weights | {"durations": np.array(durations), "max_symbols_per_step": np.array(max_symbols or 10)}


class ParakeetNetwork(Network):
    """The family of the model types parakeet_tdt and parakeet_ctc."""

    capabilities = frozenset({"transcription", "frame scores", "alignment", "training"})
    aligns_by_letters = True
    token_set = PRETRAINED

    def __init__(self, name: str, config: Mapping[str, Any], language: str | None) -> None:
        super().__init__(name)
        self.settings = config
        """The contents of config.json."""
        self.is_ctc = config["model_type"] == "parakeet_ctc"
        self.head_search = "piece-ctc" if self.is_ctc else "tdt"
        self.reasons = {
            "streaming": f"{name} attends to the whole utterance, and cannot stream. Leave out --chunk-ms."
        }
        encoder = config.get("encoder_config")
        needed = (
            ["vocab_size", "pad_token_id"] if self.is_ctc else ["vocab_size", "blank_token_id", "durations"]
        )
        if not isinstance(encoder, dict) or any(key not in config for key in needed):
            raise AsrkitError(
                f"the config.json of {name} needs encoder_config, {', '.join(needed)}. Restore it."
            )
        self._require(
            encoder, _FIXED_ENCODER | {"num_key_value_heads": encoder.get("num_attention_heads", 8)}
        )
        self._require(config, {} if self.is_ctc else {"hidden_act": "relu"})
        self.num_mel_bins: int = encoder.get("num_mel_bins", 80)
        self.features = FeatureConfig("nemo", RATE, self.num_mel_bins)
        self.subsampling: int = encoder.get("subsampling_factor", 8)
        self.frame_seconds = self.subsampling * _HOP / RATE
        blank = config["pad_token_id" if self.is_ctc else "blank_token_id"]
        self.order = [blank, *(index for index in range(config["vocab_size"]) if index != blank)]
        """The model's own id of each of `tokens`."""
        self.language = language and language.replace("_", "-").partition("-")[0].lower()
        if self.language and self.language not in ALPHABETS:
            raise AsrkitError(
                f'{name} has no language "{language}". Give one of {", ".join(sorted(ALPHABETS))}, or use Whisper.'
            )

    def _require(self, found: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
        for key, value in fixed.items():
            if found.get(key, value) != value:
                raise AsrkitError(
                    f"{self.name} has {key} {found[key]}, and asrkit's Parakeet needs {value}. Give another model."
                )

    @cached_property
    def folder(self) -> Path:  # type: ignore[override]
        """Where the model's files are. A model on the hub is downloaded, but for its weights."""
        return fetch_files(self.name, ["*.json"])

    @cached_property
    def weight_files(self) -> list[Path]:
        return fetch_weights(self.name)

    @cached_property
    def tokens(self) -> Sequence[str]:  # type: ignore[override]
        path = self.folder / "tokenizer.json"
        if not path.is_file():
            raise AsrkitError(f"{self.name} has no tokenizer.json. Save the model's processor there too.")
        tokenizer = read_json(path)
        try:
            vocab = tokenizer["model"]["vocab"]  # BPE maps pieces to ids, and a unigram model lists them
            pieces = (
                vocab.items() if isinstance(vocab, dict) else ((each[0], i) for i, each in enumerate(vocab))
            )
            names = {index: piece for piece, index in pieces}
            names |= {added["id"]: added["content"] for added in tokenizer["added_tokens"]}
        except (KeyError, TypeError):
            raise AsrkitError(f"{path} has no vocabulary. Restore it.") from None
        return [BLANK, *(names.get(index, f"<{index}>") for index in self.order[1:])]

    @cached_property
    def table(self) -> PieceTable:
        return PieceTable(self.tokens)

    @cached_property
    def language_bias(self) -> np.ndarray:
        """What holds the model to the letters of its language: a term for the logit of each of `tokens`."""
        if not self.language:
            return np.zeros(len(self.tokens), np.float32)
        alphabet = set(ALPHABETS[self.language])
        letters = [
            set() if is_special(token) else set(filter(str.isalpha, token.lower())) for token in self.tokens
        ]
        if len(missing := sorted(alphabet.difference(*letters))) > _MOST_MISSING_LETTERS:
            raise AsrkitError(
                f'{self.name} cannot write the language "{self.language}": it lacks {" ".join(missing)}. '
                "Give another model."
            )
        return np.array([0 if each <= alphabet else FORBIDDEN for each in letters], np.float32)

    def build_module(self) -> ProjectedFastConformer:
        """Return the encoder with its projection, on the meta device. Its weights are those of `weight_files`."""
        import torch

        from asrkit.models.encoders.fast_conformer import FastConformerConfig, ProjectedFastConformer

        config = FastConformerConfig.of(self.settings["encoder_config"])
        outputs = len(self.order) if self.is_ctc else self.settings.get("decoder_hidden_size", 640)
        with torch.device("meta"):
            return ProjectedFastConformer(config, outputs, self.is_ctc)

    def load_weights(self) -> None:
        from asrkit.core.devices import choose_device
        from asrkit.models.precision import batch_frames, choose_precision

        for path in self.folder.glob("p*rocessor_config.json"):
            settings = read_json(path)
            self._require(settings.get("feature_extractor", settings), _FIXED_FEATURES)
        self.language_bias  # noqa: B018 (a language that the tokens lack is refused before the weights are read)
        self._device = choose_device(strict=False)
        self._precision = choose_precision(self._device)
        self.weight_files = fetch_weights(
            self.name, bytes_per_parameter=_BYTES_PER_PARAMETER.get(self._precision, 3.5)
        )
        self.batch_seconds = _BATCHES_AT_ONCE * batch_frames(self._device) * _HOP / RATE

    def prepare_inference(self) -> None:
        self.run_encoder  # noqa: B018 (damaged weights are refused now, and not at the first audio)

    @contextmanager
    def _reading_weights(self) -> Iterator[None]:
        from safetensors import SafetensorError

        try:
            yield
        except SafetensorError as error:
            raise AsrkitError(
                f"the weights in {self.folder} are damaged ({error}). Get them again."
            ) from None

    @cached_property
    def run_encoder(self) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
        """From each utterance's features to the output of `build_module`, [frames, outputs]."""
        from asrkit.models.precision import QuickEncoder

        with self._reading_weights():
            encoder = QuickEncoder(self.build_module(), self.weight_files, self._device, self._precision)
        return functools.partial(encoder, subsampling=self.subsampling)

    @cached_property
    def config(self) -> ModelConfig:  # type: ignore[override]
        from asrkit.models.acoustic import ModelConfig
        from asrkit.models.encoders.huggingface import HuggingFaceConfig

        architecture = self.settings["encoder_config"] | {"model_type": "parakeet_encoder"}
        return ModelConfig(
            "huggingface", HuggingFaceConfig(architecture=json.dumps(architecture, sort_keys=True))
        )

    @cached_property
    def weights(self) -> Mapping[str, Tensor]:  # type: ignore[override]
        """In float32. If the files have that type, the tensors are mapped, and take no memory until they are read."""
        from safetensors.torch import load_file

        with self._reading_weights():
            stored = {name: each for path in self.weight_files for name, each in load_file(path).items()}
        stored |= {name: each.float() for name, each in stored.items() if each.is_floating_point()}
        weights = {
            f"acoustic.encoder.{name}": stored[name] for name in sorted(stored) if name.startswith("encoder.")
        }
        if self.is_ctc:
            return weights | {
                "acoustic.output.weight": stored["ctc_head.weight"][self.order, :, 0],
                "acoustic.output.bias": stored["ctc_head.bias"][self.order],
            }
        return weights | {f"loss.{name}": each for name, each in self._read_head().items()}

    def _read_head(self) -> dict[str, Tensor]:
        """Return a transducer's weights as `models.heads.tdt` has them, with the tokens in asrkit's order."""
        from asrkit.models.precision import read_weights

        head = dict(read_weights(self.weight_files, ("encoder_projector.", "decoder.", "joint.")))
        for kind in ("weight", "bias"):
            head[f"joint.durations.{kind}"] = head[f"joint.head.{kind}"][len(self.order) :]
        return head | {name: head[name][self.order] for name in BY_TOKEN}

    @cached_property
    def head_settings(self) -> Mapping[str, Any]:  # type: ignore[override]
        if self.is_ctc:
            return {"loss": "ctc"}
        return {
            "loss": "tdt",
            "predictor_dim": self.settings.get("decoder_hidden_size", 640),
            "predictor_layers": self.settings.get("num_decoder_layers", 2),
            "durations": self.settings["durations"],
        }

    def head_weights(self) -> Mapping[str, np.ndarray]:
        """Return a transducer's predictor and joint under transformers' names, with the classes in asrkit's order."""
        if self.is_ctc:
            return {}
        head = {
            name: each.numpy() for name, each in self._read_head().items() if not name.startswith("encoder")
        }
        head["joint.head.bias"] += self.language_bias
        return search_weights(head, self.settings["durations"], self.settings.get("max_symbols_per_step"))

    def compute_output(self, samples: np.ndarray, rate: int) -> NetworkOutput:
        return self.compute_outputs([(samples, rate)])[0]

    def compute_outputs(self, audio: Sequence[tuple[np.ndarray, int]]) -> list[NetworkOutput]:
        outputs = self.run_encoder([parakeet_features(*each, self.num_mel_bins) for each in audio])
        if not self.is_ctc:
            return [NetworkOutput(each[:, :0], each) for each in outputs]
        from scipy.special import log_softmax

        return [NetworkOutput(log_softmax(each[:, self.order] + self.language_bias, 1)) for each in outputs]

    def refine_times(self, words: list[Word], cues: np.ndarray, tokenizer: Tokenizer) -> list[Word]:
        return refine_coarse_times(words, cues)
