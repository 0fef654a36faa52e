"""--init-from: taking over a trained model's architecture and weights."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from asrkit.core.errors import AsrkitError, some
from asrkit.core.exp_folder import ExpFolder
from asrkit.core.settings import bounded, flatten, internal
from asrkit.inference.model import Model
from asrkit.inference.neural_lms import sample_checksum
from asrkit.models.acoustic import ModelConfig

_BY_TOKEN = ("acoustic.output.", "decoder.embed.", "decoder.output.", "loss.")
_NOT_BY_TOKEN = ("loss.transducer.from_", "loss.transducer.last_gain", "loss.transducer.earlier_gain")
"""Prefixes of weights that may have a row for each token, and of those among them that never do."""
_BIGRAM = "loss.p_logits"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdaptConfig:
    init_from: Path | None = None
    """Fine-tune a checkpoint, an exp/ folder's best model, an export, or a Whisper or wav2vec2 model from Hugging Face.
    The run takes that model's architecture and features, and may have other tokens."""
    init_language: str | None = None
    """For a Hugging Face model with a vocabulary for each language: the one to start from, such as spa."""
    init_overrides: tuple[str, ...] = internal(())
    """The keys of the model settings that the user gave together with --init-from."""
    freeze: tuple[str, ...] = ()
    """Parts that are not trained, such as embed,blocks.0-3. A wrong name lists the right ones."""
    output_lr_factor: float = bounded(1.0, 0, above=True)
    """The output layer gets this multiple of the learning rate, which helps new tokens. With a Hugging Face model, the
    default is 50."""


def load_initial_model(path: Path, language: str | None = None) -> Model:
    """Return a model to train from or to distil, on the CPU.

    From an exp/ folder, take the best checkpoint, or the last one if the run has not been validated yet.
    """
    epoch = "best" if ExpFolder(path).best_path.is_file() else None
    return Model.load(path, epoch=epoch, language=language, device="cpu", needs=["training"])


def weights_checksum(initial: Model) -> str:
    return sample_checksum(initial.network.weights)


def choose_architecture(initial: Model, asked: ModelConfig, overrides: Collection[str] = ()) -> ModelConfig:
    """Return the initial model's architecture, with those of the `asked` settings that its weights do not depend on.

    `overrides` are the keys that the user gave. If `asked` has another encoder, only they count. One that cannot
    apply gets a warning.
    """
    stored = initial.network.config
    own = flatten(stored)
    wanted = flatten(asked)
    free_keys = {"dropout", "mask_share"}
    if stored.model_type == "huggingface":
        free_keys.add("num_encoder_layers")
    if asked.model_type != stored.model_type:
        free_keys &= set(overrides)
    changes = {key: wanted[key] for key in free_keys if key in own and wanted.get(key) is not None}

    model = dataclasses.replace(stored, encoder=dataclasses.replace(stored.encoder, **changes))
    if asked.streaming:  # a streaming model has the same weights
        norm = model.feature_norm if model.streaming else asked.feature_norm
        model = dataclasses.replace(
            model, streaming=True, left_context_ms=asked.left_context_ms, feature_norm=norm
        )
        own = flatten(model)

    for key in overrides:
        if key not in changes and wanted.get(key) not in (None, own.get(key)):
            kept = f"its {key} is {own[key]}" if key in own else f"it has no {key}"
            _log.warning(f"{key} {wanted[key]} is not used: the model is that of {initial.name}, and {kept}")
    return model


def copy_weights(initial: Model, model: nn.Module, tokens: Sequence[str]) -> None:
    """Copy the initial weights into a training model over `tokens`. A shared token keeps its rows in every head."""
    network = initial.network
    # Another run's student layer predicts another teacher.
    new_weights = {
        name: weight for name, weight in model.state_dict().items() if not name.startswith("student.")
    }
    old_rows = _match_tokens(initial.tokens, tokens)
    rows = torch.tensor(list(old_rows), dtype=torch.int64)
    stored_rows = torch.tensor(list(old_rows.values()), dtype=torch.int64)
    filled = set()
    for name in new_weights.keys() & network.weights.keys():
        weight = new_weights[name]
        stored = network.weights[name].to(weight)
        by_token = name.startswith(_BY_TOKEN) and not name.startswith(_NOT_BY_TOKEN)
        by_token &= (*weight.shape[:1], *stored.shape[:1]) == (len(tokens), len(initial.tokens))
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
            raise AsrkitError(f"{initial.name} has no weight {name} of that size. Start from another model.")

    new_tokens = [token for row, token in enumerate(tokens) if row not in old_rows]
    news = f"{len(new_tokens)} new tokens: {some(new_tokens)}" if new_tokens else "no new token"
    _log.info(f"starting from {initial.name}, a {network.config.model_type} model, with {news}")
    lost = [name for name in network.weights if name not in filled and name.startswith(("loss.", "decoder."))]
    if lost:
        parts = dict.fromkeys(".".join(name.split(".")[:2]) for name in lost)
        flags = [f"--{key.replace('_', '-')} {value}" for key, value in network.head_settings.items()]
        advice = (
            f"To keep them, give {' '.join(flags)}."
            if flags
            else "Give its --loss and settings to keep them."
        )
        _log.warning(f"this run does not take over {some(parts)} from {initial.name}. {advice}")


def _match_tokens(old_tokens: Sequence[str], tokens: Sequence[str]) -> dict[int, int]:
    """Return the old index for each index of `tokens` whose token is in `old_tokens`, if need be in another case."""
    row_of = {token.casefold(): row for row, token in enumerate(old_tokens)}
    row_of |= {token: row for row, token in enumerate(old_tokens)}
    found = {}
    for new_row, token in enumerate(tokens):
        old_row = row_of.get(token, row_of.get(token.casefold()))
        if old_row is not None:
            found[new_row] = old_row
    return found
