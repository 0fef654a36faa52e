"""Starting from a trained model: its architecture, its features and its weights."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from asrkit.core.checkpoint import load_checkpoint
from asrkit.core.errors import AsrkitError, some
from asrkit.core.fingerprint import fingerprint
from asrkit.core.settings import bounded, flatten
from asrkit.data.features import FeatureConfig
from asrkit.inference.loading.locating import locate_model
from asrkit.inference.loading.pretrained import load_pretrained
from asrkit.inference.loading.runs import choose_checkpoint
from asrkit.inference.loading.trained_model import TrainedModel
from asrkit.lang.symbols import BLANK, WORD_START
from asrkit.models.acoustic import ModelConfig
from asrkit.models.encoders.huggingface import HuggingFaceConfig, check_encoder_kind

_OUTPUT = "acoustic.output."
_BY_TOKEN = (_OUTPUT, "decoder.embed.", "decoder.output.", "loss.")
_NOT_BY_TOKEN = ("loss.transducer.from_", "loss.transducer.last_gain", "loss.transducer.earlier_gain")
"""Among the first and not the second, a weight with as many rows as there are tokens has one for each."""
_BIGRAM = "loss.p_logits"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdaptConfig:
    init_from: Path | None = None
    """Start from a checkpoint, an exp/ folder's best model, an export or Hugging Face's Whisper or wav2vec2 family.
    The architecture and the features are that model's; the tokens may be new."""
    init_language: str | None = None
    """For a Hugging Face model with a vocabulary for each language: the one to start from, such as spa."""
    init_overrides: tuple[str, ...] = ()
    """A record of the model's settings that were given for the --init-from model itself. Those that leave its
    weights' meaning alone, such as dropout, replace its own."""
    freeze: tuple[str, ...] = ()
    """Parts that are not trained, such as embed,blocks.0-3. A wrong name lists the right ones."""
    output_lr_factor: float = bounded(1.0, 0, above=True)
    """The output layer learns this many times as fast as the rest, which suits new tokens."""


class InitialModel(NamedTuple):
    """A model to start from."""

    name: str
    model: ModelConfig
    features: FeatureConfig
    token_set: str
    tokens: Sequence[str]
    weights: Mapping[str, Tensor]
    decoder_settings: Mapping[str, Any] = {}
    """Of its attention decoder, if it has one."""

    def version(self) -> str:
        """Return a fingerprint of the weights."""
        samples = [weight.reshape(-1)[:1000].float().numpy() for weight in self.weights.values()]
        return fingerprint(*samples)

    def model_with(self, asked: ModelConfig, overrides: Collection[str] = ()) -> ModelConfig:
        """Return this architecture, with those of the `asked` settings that leave the weights' meaning alone.

        If `asked` is of another encoder, only its `overrides` count. Overrides that cannot apply get a warning.
        """
        own = flatten(self.model)
        wanted = flatten(asked)
        free_keys = {"dropout", "mask_share"}
        if self.model.model_type == "huggingface":
            free_keys.add("num_encoder_layers")
        if asked.model_type != self.model.model_type:
            free_keys &= set(overrides)
        changes = {key: wanted[key] for key in free_keys if key in own and wanted.get(key) is not None}

        model = dataclasses.replace(self.model, encoder=dataclasses.replace(self.model.encoder, **changes))
        if asked.streaming:  # chunks need no other weights
            norm = model.feature_norm if model.streaming else asked.feature_norm
            model = dataclasses.replace(
                model, streaming=True, left_context_ms=asked.left_context_ms, feature_norm=norm
            )
            own = flatten(model)

        for key in overrides:
            if key not in changes and wanted.get(key) not in (None, own.get(key)):
                kept = f"its {key} is {own[key]}" if key in own else f"it has no {key}"
                _log.warning(f"{key} {wanted[key]} is not used: the model is that of {self.name}, and {kept}")
        return model

    def first_layers(self, count: int) -> ModelConfig:
        """Return the architecture without the layers after the first `count`."""
        encoder = self.model.encoder
        if not isinstance(encoder, HuggingFaceConfig):
            raise AsrkitError(f"{self.name} is no Hugging Face model, so only its last layer can be taken.")
        if not any(f"layers.{count - 1}." in name for name in self.weights):
            raise AsrkitError(f"{self.name} has fewer than {count} layers. Choose an earlier one.")
        return dataclasses.replace(self.model, encoder=dataclasses.replace(encoder, num_encoder_layers=count))

    def head_settings(self) -> dict[str, Any]:
        """Return the settings under which a new run has every layer that this model has after its encoder."""
        settings: dict[str, Any] = {}
        if (embed := self.weights.get("loss.transducer.embed.weight")) is not None:
            joiner_dim = self.weights["loss.transducer.output.weight"].shape[1]
            settings |= {"loss": "transducer", "predictor_dim": embed.shape[1], "joiner_dim": joiner_dim}
        if _BIGRAM in self.weights:
            settings["learn_p"] = True
        return settings | dict(self.decoder_settings)

    def fill(self, model: nn.Module, tokens: Sequence[str]) -> None:
        """Copy the weights into a training model. In every head, a token keeps its rows if it has the same name."""
        new_weights = model.state_dict()
        old_rows = self._rows_of(tokens)
        rows = torch.tensor(list(old_rows), dtype=torch.int64)
        stored_rows = torch.tensor(list(old_rows.values()), dtype=torch.int64)
        filled = set()
        for name in new_weights.keys() & self.weights.keys():
            weight = new_weights[name]
            stored = self.weights[name].to(weight)
            by_token = name.startswith(_BY_TOKEN) and not name.startswith(_NOT_BY_TOKEN)
            by_token &= (*weight.shape[:1], *stored.shape[:1]) == (len(tokens), len(self.tokens))
            if name == _BIGRAM:
                weight[rows[:, None], rows] = stored[stored_rows[:, None], stored_rows]
            elif by_token and weight.shape[1:] == stored.shape[1:]:
                weight[rows] = stored[stored_rows]
            elif weight.shape == stored.shape:
                weight.copy_(stored)
            else:
                continue
            filled.add(name)
        for name in sorted(new_weights.keys() - filled):
            if name.startswith("acoustic.encoder."):
                raise AsrkitError(f"{self.name} has no weight {name} of that size. Start from another model.")

        new_tokens = [token for row, token in enumerate(tokens) if row not in old_rows]
        news = f"{len(new_tokens)} new tokens: {some(new_tokens)}" if new_tokens else "no new token"
        _log.info(f"starting from {self.name}, a {self.model.model_type} model, with {news}")
        lost = [
            name for name in self.weights if name not in filled and name.startswith(("loss.", "decoder."))
        ]
        if lost:
            parts = dict.fromkeys(".".join(name.split(".")[:2]) for name in lost)
            flags = [f"--{key.replace('_', '-')} {value}" for key, value in self.head_settings().items()]
            advice = (
                f"To keep them, give {' '.join(flags)}."
                if flags
                else "Give its --loss and settings to keep them."
            )
            _log.warning(f"this run does not take over {some(parts)} from {self.name}. {advice}")

    def _rows_of(self, tokens: Sequence[str]) -> dict[int, int]:
        """Return this model's row for each row of `tokens` that it has, by name or else by name in any case."""
        row_of = {token.casefold(): row for row, token in enumerate(self.tokens)}
        row_of |= {token: row for row, token in enumerate(self.tokens)}
        found = {}
        for new_row, token in enumerate(tokens):
            old_row = row_of.get(token, row_of.get(token.casefold()))
            if old_row is not None:
                found[new_row] = old_row
        return found


def _from_hugging_face(name: str, language: str | None) -> InitialModel:
    not_found = f"{name} is no checkpoint, exp/ folder or export"
    check_encoder_kind(name, not_found)
    model, extractor, tokenizer = load_pretrained(name, not_found, language, "--init-language")
    architecture = model.config.to_dict() | {"do_normalize": getattr(extractor, "do_normalize", False)}
    encoder = HuggingFaceConfig(architecture=json.dumps(architecture, sort_keys=True))
    weights = {f"acoustic.encoder.{key}": value for key, value in model.base_model.state_dict().items()}
    tokens = []
    if tokenizer is not None:
        weights |= {_OUTPUT + key: value for key, value in model.lm_head.state_dict().items()}
        separator = getattr(tokenizer, "word_delimiter_token", None)
        names = {
            row: WORD_START if token == separator else token for token, row in tokenizer.get_vocab().items()
        }
        names[model.config.pad_token_id] = BLANK
        tokens = [names.get(row, "") for row in range(model.config.vocab_size)]
    features = FeatureConfig("waveform", extractor.sampling_rate)
    return InitialModel(name, ModelConfig("huggingface", encoder), features, "char", tokens, weights)


def open_initial_model(path: Path, language: str | None = None, flag: str = "--init-from") -> InitialModel:
    """Return the model that `flag` names. Of an exp/ folder that is the best one."""
    location = locate_model(path)
    if location is None:
        raise AsrkitError(
            f"{path} is no checkpoint, no export, no exp/ folder with a best_model.pt and no Hugging Face model. "
            f"Correct {flag}."
        )
    if location.kind == "huggingface":
        return _from_hugging_face(location.name, language)
    if language:
        raise AsrkitError(f"init_language applies to a Hugging Face model, and {path} is none. Leave it out.")
    if location.kind == "run":
        file = choose_checkpoint(location.path, "best")
    elif location.kind == "export":
        file = location.path / "model.pt"
        if not file.is_file():
            raise AsrkitError(f"{file} is missing, as it is after --max-size. Give a full export as {flag}.")
    else:
        file = location.path
    checkpoint = load_checkpoint(file)
    if "tokens" not in checkpoint:
        raise AsrkitError(f"{file} holds no speech model. Correct {flag}.")
    model = TrainedModel(checkpoint, str(file), torch.device("cpu"))
    decoder = checkpoint["decoder_settings"] if model.attention else {}
    return InitialModel(
        str(file), model.config, model.features, model.token_set, model.tokens, model.weights, decoder
    )
