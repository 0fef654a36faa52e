"""CTC models from the Hugging Face hub, or from a folder in its layout."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from asrkit.core.compute.devices import choose_device
from asrkit.core.errors import AsrkitError, machine_failure, some, suggestion
from asrkit.data.features import resample
from asrkit.decoding.ctc_decoder import TokenTable
from asrkit.models.encoders.huggingface import import_transformers

_SHORTEST_SECONDS = 0.1
"""Less is padded, since convolutions need some input."""
_log = logging.getLogger(__name__)


class Pretrained(NamedTuple):
    model: Any
    extractor: Any
    tokenizer: Any
    """None if the output layer is untrained, or as with Whisper there is none for CTC."""


def _languages(tokenizer: Any) -> list[str]:
    """Return the languages of a tokenizer with a vocabulary for each, such as MMS's, and else none."""
    vocabulary = getattr(tokenizer, "vocab", None)
    if getattr(tokenizer, "target_lang", None) and isinstance(vocabulary, dict):
        return [language for language, tokens in vocabulary.items() if isinstance(tokens, dict)]
    return []


def _choose_language(pretrained: Pretrained, name: str, language: str | None, flag: str) -> None:
    """Load the vocabulary and the adapter of `language`, or say which are in use."""
    model, _, tokenizer = pretrained
    languages = _languages(tokenizer)
    if not languages:
        if language:
            raise AsrkitError(f"{name} has one vocabulary for all that it hears. Leave {flag} out.")
        return
    if language is None:
        if len(languages) > 1:
            _log.warning(
                f'{name} is used for "{tokenizer.target_lang}". {flag} chooses among {some(languages)}.'
            )
        return
    if language not in languages:
        raise AsrkitError(
            f'{name} has no language "{language}", only {some(languages)}.{suggestion(language, languages)}'
        )
    tokenizer.set_target_lang(language)
    try:
        model.load_adapter(language, use_safetensors=True)
    except (OSError, ValueError) as error:
        if machine_failure(error):
            raise
        raise AsrkitError(
            f"{name} has no usable adapter.{language}.safetensors. Choose another {flag}."
        ) from None


def _load_whisper(hf: Any, name: str, language: str | None, flag: str) -> Pretrained:
    if language and flag != "--language":  # a command with that flag cannot use Whisper at all, and says so
        raise AsrkitError(f"{name} has one encoder for all languages. Leave {flag} out.")
    model = hf.WhisperModel.from_pretrained(name, weights_only=True)
    return Pretrained(model.encoder.float(), hf.WhisperFeatureExtractor.from_pretrained(name), None)


def _holding(name: str, *files: str) -> str | None:
    """Return `name` if it is on the hub. Of a folder and the one above it, return the first with one of `files`.

    Hugging Face's Trainer keeps the tokenizer above its checkpoints.
    """
    if not Path(name).is_dir():
        return name
    for folder in (Path(name), Path(name).resolve().parent):
        if any((folder / file).is_file() for file in files):
            return str(folder)
    return None


def load_pretrained(
    name: str, not_found: str, language: str | None = None, flag: str = "--language"
) -> Pretrained:
    """Return a model with its feature extractor and its tokenizer.

    `not_found` says what else `name` could have been, and is not. `flag` is the one that gives `language`.
    """
    hf = import_transformers(f"{not_found}. If it names a Hugging Face model")
    try:
        if hf.AutoConfig.from_pretrained(name, trust_remote_code=False).model_type == "whisper":
            return _load_whisper(hf, name, language, flag)
        model, report = hf.AutoModelForCTC.from_pretrained(
            name, weights_only=True, output_loading_info=True, trust_remote_code=False
        )
        source = _holding(name, "preprocessor_config.json", "processor_config.json") or name
        extractor = hf.AutoFeatureExtractor.from_pretrained(source, trust_remote_code=False)
        has_head = not any("head" in key for key in report["missing_keys"])
        tokenizer = None
        if has_head and (vocabulary := _holding(name, "vocab.json", "tokenizer.json")):
            tokenizer = hf.AutoTokenizer.from_pretrained(
                vocabulary, config=model.config, trust_remote_code=False
            )
        elif has_head:
            _log.warning(
                f"{name} has no vocab.json, nor has the folder above it, so its output layer is of no use"
            )
    except (OSError, ValueError, TypeError) as error:
        if machine_failure(error):
            raise
        cause = str(error).strip().splitlines()[0]
        raise AsrkitError(f"{not_found}, and Hugging Face's library cannot load it: {cause}") from None
    pretrained = Pretrained(model.float(), extractor, tokenizer)
    _choose_language(pretrained, name, language, flag)
    return pretrained


class PretrainedModel:
    def __init__(self, name: str, language: str | None = None) -> None:
        model, extractor, tokenizer = load_pretrained(name, f"{name} is no export or exp/ folder", language)
        if tokenizer is None:
            raise AsrkitError(
                f"{name} has no trained output layer for CTC. Fine-tune it with train.py --init-from."
            )
        self._device = choose_device(strict=False)
        self._model = model.to(self._device).eval()
        self._extractor = extractor
        self.sampling_rate = extractor.sampling_rate

        short = self._output_for_silence(0.32)
        long = self._output_for_silence(0.96)
        self.frame_seconds = 0.64 / (len(long) - len(short))

        names = {index: token for token, index in tokenizer.get_vocab().items()}
        tokens = [names.get(column, f"<{column}>") for column in range(short.shape[1])]
        separator = str(getattr(tokenizer, "word_delimiter_token", None))
        self.table = TokenTable(tokens, model.config.pad_token_id, separator if separator in tokens else None)

    def _output_for_silence(self, seconds: float) -> np.ndarray:
        return self(np.zeros(round(seconds * self.sampling_rate), np.float32), self.sampling_rate)

    @torch.inference_mode()
    def __call__(self, samples: np.ndarray, rate: int) -> np.ndarray:
        """Return [frames, tokens] log probabilities, in the model's own order."""
        samples = resample(samples, rate, self.sampling_rate)
        missing = round(_SHORTEST_SECONDS * self.sampling_rate) - len(samples)
        samples = np.pad(samples, (0, max(0, missing)))
        inputs = self._extractor(samples, sampling_rate=self.sampling_rate, return_tensors="pt")
        logits = self._model(**inputs.to(self._device)).logits
        return logits[0].log_softmax(1).cpu().numpy()
