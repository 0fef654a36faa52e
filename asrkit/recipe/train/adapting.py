"""--init-from: taking over a trained model's architecture and weights."""

from __future__ import annotations

import dataclasses
import logging
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError, some
from asrkit.core.exp_folder import ExpFolder
from asrkit.core.settings import bounded, flag_name, flatten, format_value, internal
from asrkit.inference.model import Model
from asrkit.lang.lexicon.pretrained import PRETRAINED
from asrkit.models.acoustic import ModelConfig

_BY_TOKEN = ("acoustic.output.", "decoder.embed.", "decoder.output.", "loss.")
_NOT_BY_TOKEN = ("loss.transducer.from_", "loss.transducer.last_gain", "loss.transducer.earlier_gain")
"""Prefixes of weights that may have a row for each token, and of those among them that never do."""
_BIGRAM = "loss.p_logits"
ENCODER = "acoustic.encoder."
UPSAMPLER = ENCODER + "upsampler."
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdaptConfig:
    init_from: Path | None = None
    """Fine-tune a checkpoint, an exp/ folder's best model, an export, or a Parakeet, Whisper or wav2vec2 model from
    Hugging Face. The run takes that model's architecture and features, and may have other tokens."""
    init_language: str | None = None
    """For a Hugging Face model with a vocabulary for each language: the one to start from, such as spa."""
    init_overrides: tuple[str, ...] = internal(())
    """The keys of the model settings that the user gave together with --init-from."""
    freeze: tuple[str, ...] = ()
    """Parts that are not trained, such as embed,blocks.0-3. A wrong name lists the right ones."""
    frozen_layers: int | None = bounded(None, 0)
    """For Parakeet, Whisper and wav2vec2: do not train the front end and this many of the first layers. If unset,
    a CPU trains only the top 110 M weights of an encoder that has over 400 M."""
    lora_rank: int = bounded(0, 0, 512)
    """Train low-rank adapters of this rank on the other layers, and none of the encoder's own weights."""
    kept_copies: int | None = bounded(None, 0, 100)
    """Run the frozen layers once, and keep so many copies of their output in the data's cache: a clean one, and
    augmented ones. With 0 they run in every step. If unset, it is 1 on a CPU and 0 on a GPU."""
    freeze_on_gpu: bool = False
    """Apply frozen_layers and lora_rank on a GPU too, which otherwise trains everything. Their flags turn it on."""
    output_lr_factor: float = bounded(1.0, 0, above=True)
    """The output layer and an upsampler get this multiple of the learning rate, which helps new tokens. With a
    Hugging Face model under new tokens, the default is 50."""
    encoder_lr_factor: float = bounded(1.0, 0, above=True)
    """The initial encoder's own weights, but not its adapters, get this multiple of the learning rate. Unless it is 1,
    Muon leaves them to AdamW."""
    head_lr_factor: float = bounded(1.0, 0)
    """The layers of the loss's own, such as a transducer's, get this multiple of the learning rate. 0 freezes them."""


def load_initial_model(path: Path, language: str | None = None) -> Model:
    """Return a model to train from, on the CPU.

    From an exp/ folder, take the best checkpoint, or the last one if the run has not been validated yet.
    """
    epoch = "best" if ExpFolder(path).best_path.is_file() else None
    return Model.load(path, epoch=epoch, language=language, device="cpu", needs=["training"])


def choose_architecture(initial: Model, asked: ModelConfig, overrides: Collection[str] = ()) -> ModelConfig:
    """Return the initial model's architecture, with those of the `asked` settings that its weights do not depend on.

    `overrides` are the keys that the user gave. If `asked` has another encoder, only they count. One that cannot
    apply gets a warning.
    """
    stored = initial.network.config
    own = flatten(stored)
    wanted = flatten(asked)
    free_keys = {"dropout", "mask_share"}
    if stored.is_open:
        free_keys |= {"num_encoder_layers", "upsampling"}
        if (stored.encoder.upsampling or 1) == 1:
            free_keys |= {"upsampler_layers", "upsampler_width"}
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


def initial_values(initial: Model, weights: Mapping[str, Tensor], tokens: Sequence[str]) -> dict[str, Tensor]:
    """Return the initial model's value for each of `weights`, a model's over `tokens`, that it has one for.

    A shared token keeps its rows in every head. The rows of a new token are those in `weights`. Among an open model's
    own pieces they are the mean of similar letters, since any other could outscore the trained ones.
    """
    stored_weights = initial.network.weights
    old_rows = _match_tokens(initial.tokens, tokens)
    rows = torch.tensor(list(old_rows), dtype=torch.int64)
    stored_rows = torch.tensor(list(old_rows.values()), dtype=torch.int64)
    values = {}
    for name in weights.keys() & stored_weights.keys():
        weight = weights[name].detach()
        stored = stored_weights[name].to(weight)
        if name == _BIGRAM:
            values[name] = weight.index_put((rows[:, None], rows), stored[stored_rows[:, None], stored_rows])
        elif _is_by_token(name, weight, stored, tokens, initial):
            values[name] = weight.index_copy(0, rows, stored[stored_rows])
            if initial.network.token_set == PRETRAINED:
                for row in set(range(len(tokens))) - old_rows.keys():
                    values[name][row] = stored[_similar_letters(initial.tokens, tokens[row])].mean(0)
        elif weight.shape == stored.shape:
            values[name] = stored
    return values


def _is_by_token(name: str, weight: Tensor, stored: Tensor, tokens: Sequence[str], initial: Model) -> bool:
    return (
        name.startswith(_BY_TOKEN)
        and not name.startswith(_NOT_BY_TOKEN)
        and (*weight.shape[:1], *stored.shape[:1]) == (len(tokens), len(initial.tokens))
        and weight.shape[1:] == stored.shape[1:]
    )


def copy_weights(initial: Model, model: nn.Module, tokens: Sequence[str], token_set: str) -> None:
    """Copy the initial weights into a training model over `tokens`. A frozen weight shares the initial one's memory.

    An open model's own pieces, the token set "pretrained", pass their head only to a run over the same pieces.
    """
    network = initial.network
    gets_new_head = network.token_set == PRETRAINED and token_set != PRETRAINED
    new_weights = model.state_dict(keep_vars=True)
    if gets_new_head:
        new_weights = {name: weight for name, weight in new_weights.items() if name.startswith(ENCODER)}
    filled = initial_values(initial, new_weights, tokens)
    for name in sorted(new_weights.keys() - filled.keys()):
        if name.startswith(ENCODER) and not name.startswith(UPSAMPLER):
            raise AsrkitError(f"{initial.name} has no weight {name} of that size. Start from another model.")
    for name, value in filled.items():
        weight = new_weights[name]
        if isinstance(weight, nn.Parameter) and not weight.requires_grad:
            weight.data = value
        else:
            weight.data.copy_(value)
    if gets_new_head:
        _log.info(f"starting from the encoder of {initial.name}, under a new head")
        return

    old_rows = _match_tokens(initial.tokens, tokens)
    new_tokens = [token for row, token in enumerate(tokens) if row not in old_rows]
    news = f"{len(new_tokens)} new tokens: {some(new_tokens)}" if new_tokens else "no new token"
    _log.info(f"starting from {initial.name}, a {network.config.model_type} model, with {news}")
    lost = [name for name in network.weights if name not in filled and name.startswith(("loss.", "decoder."))]
    if lost:
        heads = dict.fromkeys(".".join(name.split(".")[:2]) for name in lost)
        flags = [f"{flag_name(key)} {format_value(value)}" for key, value in network.head_settings.items()]
        advice = f"To keep them, give {' '.join(flags) or 'its --loss and settings'}."
        _log.warning(f"this run does not take over {some(heads)} from {initial.name}. {advice}")


def _similar_letters(old_tokens: Sequence[str], letter: str) -> list[int]:
    """Return the index of a new letter without its accents, or failing that those of all small letters.

    >>> _similar_letters(["▁e", "e", "n"], "ë"), _similar_letters(["▁e", "e", "n"], "ŋ")
    ([1], [1, 2])
    """
    plain = unicodedata.normalize("NFD", letter)[0]
    letters = [row for row, token in enumerate(old_tokens) if len(token) == 1 and token.islower()]
    return [old_tokens.index(plain)] if plain in old_tokens else letters or list(range(len(old_tokens)))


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
