"""The built-in families of Hugging Face models: CTC models, and Whisper's encoder as a start for training."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from asrkit.core.devices import choose_device
from asrkit.core.errors import AsrkitError, machine_failure, some, suggestion
from asrkit.data.audio.resampling import resample
from asrkit.data.features import FeatureConfig
from asrkit.decoding.ctc_decoder import TokenTable
from asrkit.decoding.result import NetworkOutput
from asrkit.inference.model_parts import Capability, Family, Network
from asrkit.lang.symbols import BLANK, WORD_START
from asrkit.models.acoustic import ModelConfig
from asrkit.models.encoders.huggingface import FAMILY, HuggingFaceConfig, import_transformers

_SHORTEST_SECONDS = 0.1
"""Shorter audio is padded, since the convolutions need some input."""
_DECODING: frozenset[Capability] = frozenset({"transcription", "frame scores", "alignment"})
_log = logging.getLogger(__name__)


@contextmanager
def _transformers(name: str) -> Iterator[Any]:
    """Yield the library, and turn its errors about the model `name` into one line."""
    not_ours = f"{name} is no export, exp/ folder or checkpoint"
    hf = import_transformers(f"{not_ours}. If it names a Hugging Face model")
    try:
        yield hf
    except (OSError, ValueError, TypeError) as error:
        if machine_failure(error):
            raise
        cause = str(error).strip().splitlines()[0]
        raise AsrkitError(f"{not_ours}, and Hugging Face's library cannot load it: {cause}") from None


def download_config(name: str) -> dict[str, Any]:
    """Return the config.json of a model on the hub."""
    with _transformers(name) as hf:
        return hf.PretrainedConfig.get_config_dict(name)[0]


def _folder_with(name: str, *files: str) -> str | None:
    """Return `name` if it is on the hub. For a folder, return it or its parent, whichever has one of `files`.

    Hugging Face's Trainer keeps the tokenizer in the parent of its checkpoints.
    """
    if not Path(name).is_dir():
        return name
    for folder in (Path(name), Path(name).resolve().parent):
        if any((folder / file).is_file() for file in files):
            return str(folder)
    return None


class _PretrainedEncoder(Network):
    """A model whose encoder asrkit can train, under a head of its own."""

    capabilities: frozenset[Capability] = frozenset({"training"})
    token_set = "char"
    tokens: Sequence[str] = ()

    def __init__(self, name: str, config: Mapping[str, Any], language: str | None) -> None:
        super().__init__(name)
        self._language = language
        no_head = f"{name} has no trained output layer for CTC. Fine-tune it with train.py --init-from."
        self.reasons = dict.fromkeys(_DECODING, no_head)

    def _describe_encoder(self, encoder: Any, architecture: Any, extractor: Any) -> None:
        settings = architecture.to_dict() | {"do_normalize": getattr(extractor, "do_normalize", False)}
        self.config = ModelConfig(
            "huggingface", HuggingFaceConfig(architecture=json.dumps(settings, sort_keys=True))
        )
        self.features = FeatureConfig("waveform", extractor.sampling_rate)
        self.weights = {f"acoustic.encoder.{name}": weight for name, weight in encoder.state_dict().items()}


class WhisperEncoderOnly(_PretrainedEncoder):
    def load_weights(self) -> None:
        if self._language:
            raise AsrkitError(f"{self.name} has one encoder for all languages. Leave out --init-language.")
        with _transformers(self.name) as hf:
            encoder = hf.WhisperModel.from_pretrained(self.name, weights_only=True).encoder.float()
            extractor = hf.WhisperFeatureExtractor.from_pretrained(self.name)
        self._describe_encoder(encoder.base_model, encoder.config, extractor)


class CtcNetwork(_PretrainedEncoder):
    """Any model that `AutoModelForCTC` loads. It runs on the features of its own extractor."""

    def __init__(self, name: str, config: Mapping[str, Any], language: str | None) -> None:
        super().__init__(name, config, language)
        model_type = config.get("model_type")
        self.capabilities = _DECODING | self.capabilities if model_type in FAMILY else _DECODING
        self.reasons = {
            **self.reasons,
            "training": f"a {model_type} model cannot be an encoder. Give one of whisper, {', '.join(FAMILY)}.",
        }

    def load_weights(self) -> None:
        name = self.name
        with _transformers(name) as hf:
            model, report = hf.AutoModelForCTC.from_pretrained(
                name, weights_only=True, output_loading_info=True, trust_remote_code=False
            )
            source = _folder_with(name, "preprocessor_config.json", "processor_config.json") or name
            self._extractor = hf.AutoFeatureExtractor.from_pretrained(source, trust_remote_code=False)
            has_head = not any("head" in key for key in report["missing_keys"])
            tokenizer = None
            if has_head and (source_of_tokens := _folder_with(name, "vocab.json", "tokenizer.json")):
                tokenizer = hf.AutoTokenizer.from_pretrained(
                    source_of_tokens, config=model.config, trust_remote_code=False
                )
            elif has_head:
                _log.warning(
                    f"{name} has no vocab.json, nor has its parent folder, so its output layer is not used"
                )
        self.model = model.float().eval()
        self._choose_language(tokenizer)
        if tokenizer is None:
            self.capabilities -= _DECODING
        else:
            self._read_tokens(tokenizer)
        if "training" in self.capabilities:
            self._describe_encoder(model.base_model, model.config, self._extractor)
            head = model.lm_head.state_dict() if tokenizer is not None else {}
            self.weights = {**self.weights, **{f"acoustic.output.{key}": head[key] for key in head}}

    def _choose_language(self, tokenizer: Any) -> None:
        """For a model with a vocabulary and an adapter for each language, such as MMS, load the chosen ones."""
        name = self.name
        language = self._language
        languages = []
        if getattr(tokenizer, "target_lang", None) and isinstance(getattr(tokenizer, "vocab", None), dict):
            languages = [each for each, tokens in tokenizer.vocab.items() if isinstance(tokens, dict)]
        if language is None:
            if len(languages) > 1:
                _log.warning(
                    f'{name} is used for "{tokenizer.target_lang}". --language chooses among {some(languages)}, '
                    "as --init-language does in training."
                )
            return
        if not languages:
            raise AsrkitError(
                f'{name} has one vocabulary for all languages. Leave out the language "{language}".'
            )
        if language not in languages:
            raise AsrkitError(
                f'{name} has no language "{language}", only {some(languages)}.{suggestion(language, languages)}'
            )
        tokenizer.set_target_lang(language)
        try:
            self.model.load_adapter(language, use_safetensors=True)
        except (OSError, ValueError) as error:
            if machine_failure(error):
                raise
            raise AsrkitError(
                f"{name} has no usable adapter.{language}.safetensors. Choose another language."
            ) from None

    def _read_tokens(self, tokenizer: Any) -> None:
        names = {column: token for token, column in tokenizer.get_vocab().items()}
        tokens = [names.get(column, f"<{column}>") for column in range(self.model.config.vocab_size)]
        separator = str(getattr(tokenizer, "word_delimiter_token", None))
        blank = self.model.config.pad_token_id
        self.table = TokenTable(tokens, blank, separator if separator in tokens else None)
        tokens[blank] = BLANK
        self.tokens = [WORD_START if token == separator else token for token in tokens]

    @cached_property
    def _device(self) -> torch.device:
        """The model is moved there when it first runs, so that `weights` of an initial model stay on the CPU."""
        device = choose_device(strict=False)
        self.model.to(device)
        return device

    @cached_property
    def frame_seconds(self) -> float:  # type: ignore[override]
        rate = self._extractor.sampling_rate
        short, long = (
            len(self.compute_output(np.zeros(round(seconds * rate), np.float32), rate).log_probs)
            for seconds in (0.32, 0.96)
        )
        return 0.64 / (long - short)

    def compute_output(self, samples: np.ndarray, rate: int) -> NetworkOutput:
        own_rate = self._extractor.sampling_rate
        samples = resample(samples, rate, own_rate)
        samples = np.pad(samples, (0, max(0, round(_SHORTEST_SECONDS * own_rate) - len(samples))))
        inputs = self._extractor(samples, sampling_rate=own_rate, return_tensors="pt").to(self._device)
        with torch.inference_mode():
            return NetworkOutput(self.model(**inputs).logits[0].log_softmax(1).cpu().numpy())


def built_in_family(model_type: str) -> Family:
    return WhisperEncoderOnly if model_type == "whisper" else CtcNetwork
