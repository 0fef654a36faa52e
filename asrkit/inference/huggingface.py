"""What transformers reads for asrkit: any CTC model that it has a class for, and Whisper's weights."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from asrkit.core.devices import choose_device
from asrkit.core.errors import AsrkitError, machine_failure, some, suggestion
from asrkit.core.machine import fast_float32_products
from asrkit.data.audio.resampling import resample
from asrkit.data.features import FeatureConfig
from asrkit.decoding.ctc_decoder import TokenTable
from asrkit.decoding.result import NetworkOutput
from asrkit.inference.downloads import fetch_files, fetch_weights, folder_with
from asrkit.inference.locating import OneLanguageError
from asrkit.inference.model_parts import Capability, Network
from asrkit.lang.symbols import BLANK, WORD_START
from asrkit.models.acoustic import ModelConfig
from asrkit.models.encoders.huggingface import FAMILY, HuggingFaceConfig, import_transformers

_SHORTEST_SECONDS = 0.2
"""Shorter audio is padded, since the convolutions need some input."""
_DECODING: frozenset[Capability] = frozenset({"transcription", "frame scores", "alignment"})
_EXTRACTOR_FILES = ("preprocessor_config.json", "processor_config.json")
_VOCABULARY_FILES = ("vocab.json", "tokenizer.json")
_TOKENIZER_FILES = (
    *_VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_log = logging.getLogger(__name__)


@contextmanager
def _transformers(name: str) -> Iterator[Any]:
    """Yield the library, and turn its errors about the model `name` into one line."""
    hf = import_transformers(
        f"{name} is no export, exp/ folder or checkpoint. If it names a Hugging Face model"
    )
    try:
        yield hf
    except Exception as error:  # the errors of transformers, safetensors and tokenizers share no other base
        if isinstance(error, AsrkitError) or machine_failure(error):
            raise
        cause = str(error).strip().partition("\n")[0]
        raise AsrkitError(f"{name}: Hugging Face's library cannot load it: {cause}") from None


def load_tokenizer(name: str, folder: Path, **options: Any) -> Any:
    with _transformers(name) as hf:
        return hf.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)


def load_extractor(name: str) -> Any:
    folder = fetch_files(name, _EXTRACTOR_FILES)
    source = folder_with(folder, *_EXTRACTOR_FILES)
    if source is None:
        raise AsrkitError(f"{name} has no {_EXTRACTOR_FILES[0]}. Save the model's processor there too.")
    with _transformers(name) as hf:
        return hf.AutoFeatureExtractor.from_pretrained(source, trust_remote_code=False)


def load_model(
    name: str, class_name: str, folder: Path, optional: Collection[str] = (), dtype: Any = torch.float32
) -> tuple[Any, list[str]]:
    """Return the model and the weights that its files lack. Each of those must have one of `optional` in its name."""
    with _transformers(name) as hf:
        model, report = getattr(hf, class_name).from_pretrained(
            folder, dtype=dtype, weights_only=True, trust_remote_code=False, output_loading_info=True
        )
    missing = sorted(report["missing_keys"])
    if needed := [key for key in missing if not any(part in key for part in optional)]:
        raise AsrkitError(
            f"{name} lacks the weights {some(needed, 2)}. Save the whole model with transformers."
        )
    return model.eval(), missing


class PretrainedEncoder(NamedTuple):
    """An encoder that asrkit can train, under a head of its own. The fields are those of a `Network`."""

    config: ModelConfig
    features: FeatureConfig
    weights: Mapping[str, Any]

    @classmethod
    def of(cls, encoder: Any, extractor: Any) -> PretrainedEncoder:
        settings = encoder.config.to_dict() | {"do_normalize": getattr(extractor, "do_normalize", False)}
        return cls(
            ModelConfig("huggingface", HuggingFaceConfig(architecture=json.dumps(settings, sort_keys=True))),
            FeatureConfig("waveform", extractor.sampling_rate),
            {f"acoustic.encoder.{name}": weight for name, weight in encoder.state_dict().items()},
        )


def load_whisper_encoder(name: str) -> PretrainedEncoder:
    extractor = load_extractor(name)
    model, _ = load_model(
        name, "WhisperModel", fetch_weights(name, or_torch_files=True)[0].parent, ["decoder."]
    )
    return PretrainedEncoder.of(model.encoder, extractor)


def convert_whisper(
    name: str, folder: Path, tokenizer_folder: Path, language_ids: Sequence[int], precision: str, out: Path
) -> None:
    """Write the Whisper model in `folder` in CTranslate2's format, with its mel filters."""
    model, _ = load_model(name, "WhisperForConditionalGeneration", folder, dtype="auto")
    with _transformers(name) as hf:
        from ctranslate2.converters.transformers import TransformersConverter

        class Converter(TransformersConverter):
            def load_model(self, *_: Any, **__: Any) -> Any:
                return model

            def load_tokenizer(self, *_: Any, **__: Any) -> Any:
                return load_tokenizer(name, tokenizer_folder, config=model.config)

        # A fine-tuned model's generation_config.json may lack these.
        generation = model.generation_config
        generation.lang_to_id = dict(enumerate(language_ids))
        generation.suppress_tokens = generation.suppress_tokens or []
        generation.begin_suppress_tokens = generation.begin_suppress_tokens or []
        Converter(str(folder)).convert(str(out), quantization=precision)
        filters = hf.WhisperFeatureExtractor(feature_size=model.config.num_mel_bins).mel_filters
    np.save(out / "filters.npy", filters.astype(np.float32))


class CtcNetwork(Network):
    """Any model that `AutoModelForCTC` loads. It runs on the features of its own extractor."""

    token_set = "char"
    tokens: Sequence[str] = ()

    def __init__(self, name: str, config: Mapping[str, Any], language: str | None) -> None:
        super().__init__(name)
        self._language = language
        model_type = config["model_type"]
        with _transformers(name):
            from transformers.models.auto.modeling_auto import MODEL_FOR_CTC_MAPPING_NAMES
        has_class = model_type in MODEL_FOR_CTC_MAPPING_NAMES
        has_head = any("CTC" in each for each in config.get("architectures") or ["CTC"])
        self.capabilities = _DECODING if has_class and has_head else frozenset()
        cannot_decode = f"{name} has no trained output layer for CTC. Give another model."
        if model_type in FAMILY:
            self.capabilities |= {"training"}
            cannot_decode = (
                f"{name} has no trained output layer for CTC. Fine-tune it with train.py --init-from."
            )
        elif not has_class:
            cannot_decode = (
                f"{name} is a {model_type} model, for which transformers has no CTC class. Give a CTC model, "
                "Parakeet or Whisper."
            )
        self.reasons = {
            **dict.fromkeys(_DECODING, cannot_decode),
            "training": f"a {model_type} model cannot be an encoder. Give one of whisper, {', '.join(FAMILY)}.",
        }

    def load_weights(self) -> None:
        name = self.name
        if not self.capabilities:
            raise AsrkitError(self.reasons["transcription"])
        self._extractor = load_extractor(name)
        tokenizer = self._load_tokenizer() if self.capabilities >= _DECODING else None
        self._choose_language(tokenizer)
        adapter = f"adapter.{self._language}.safetensors"
        folder = fetch_weights(name, [adapter] if self._language else [], or_torch_files=True)[0].parent
        self.model, missing = load_model(name, "AutoModelForCTC", folder, ["head", "masked_spec_embed"])
        if self._language:
            if not (folder / adapter).is_file():
                raise AsrkitError(f"{name} has no {adapter}. Choose another language.")
            with _transformers(name):
                self.model.load_adapter(self._language, use_safetensors=True)
        if tokenizer is None or any("head" in key for key in missing):
            self.capabilities -= _DECODING
        else:
            self._read_tokens(tokenizer)
        if "training" in self.capabilities:
            self.config, self.features, weights = PretrainedEncoder.of(self.model.base_model, self._extractor)
            head = self.model.lm_head.state_dict() if self.tokens else {}
            self.weights = {**weights, **{f"acoustic.output.{key}": head[key] for key in head}}

    def _load_tokenizer(self) -> Any:
        name = self.name
        folder = fetch_files(name, _TOKENIZER_FILES)
        source = folder_with(folder, *_VOCABULARY_FILES)
        if source is None:
            _log.warning(
                f"{name} has no vocab.json, nor has its parent folder, so its output layer is not used"
            )
            return None
        with _transformers(name) as hf:
            config = hf.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        return load_tokenizer(name, source, config=config)

    def _choose_language(self, tokenizer: Any) -> None:
        """For a model with a vocabulary and an adapter for each language, such as MMS, choose the vocabulary."""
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
            raise OneLanguageError(
                f'{name} has one vocabulary for all languages. Leave out the language "{language}".'
            )
        if language not in languages:
            raise AsrkitError(
                f'{name} has no language "{language}", only {some(languages)}.{suggestion(language, languages)}'
            )
        tokenizer.set_target_lang(language)

    def _read_tokens(self, tokenizer: Any) -> None:
        from tokenizers.decoders import ByteLevel

        config = self.model.config
        names = {column: token for token, column in tokenizer.get_vocab().items()}
        decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
        if isinstance(decoder, ByteLevel):  # a token that is only a part of a character is left out
            texts = {column: decoder.decode([token]) for column, token in names.items()}
            names = {
                column: re.sub(r"\s", WORD_START, text)
                for column, text in texts.items()
                if "\ufffd" not in text
            }
        tokens = [names.get(column, f"<{column}>") for column in range(config.vocab_size)]
        separator = str(getattr(tokenizer, "word_delimiter_token", " "))
        blank = getattr(config, "blank_token_id", config.pad_token_id)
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
        with torch.inference_mode(), fast_float32_products():
            return NetworkOutput(self.model(**inputs).logits[0].log_softmax(1).cpu().numpy())
