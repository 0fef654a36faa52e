"""Starting from a trained model: its architecture, its features and its weights."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from asrkit.core.checkpoint import load_checkpoint
from asrkit.core.errors import AsrkitError, some
from asrkit.core.fingerprint import fingerprint
from asrkit.core.settings import bounded
from asrkit.data.features import FeatureConfig
from asrkit.inference.loading.pretrained import is_hub_name, load_pretrained
from asrkit.inference.loading.trained_model import TrainedModel
from asrkit.lang.symbols import BLANK, WORD_START
from asrkit.models.acoustic import ModelConfig
from asrkit.models.encoders.huggingface import HuggingFaceConfig
from asrkit.training.experiment import Experiment

_OUTPUT = "acoustic.output."
_BY_TOKEN = (_OUTPUT, "decoder.embed.", "decoder.output.", "loss.")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdaptConfig:
    init_from: Path | None = None
    """Start from a checkpoint, an exp/ folder, an export or a Hugging Face wav2vec2-family model. The
    architecture and the features are that model's; the tokens may be new."""
    freeze: tuple[str, ...] = ()
    """Parts that are not trained, such as embed,blocks.0-3. A wrong name lists the right ones."""
    output_lr_factor: float = bounded(1.0, 0, above=True)
    """The output layer learns this many times as fast as the rest, which suits new tokens."""


class Origin(NamedTuple):
    """A model to start from."""

    name: str
    model: ModelConfig
    features: FeatureConfig
    token_set: str
    tokens: Sequence[str]
    weights: Mapping[str, Tensor]

    def version(self) -> str:
        return fingerprint(*(weight.reshape(-1)[:1000].float().numpy() for weight in self.weights.values()))

    def model_with(self, asked: ModelConfig) -> ModelConfig:
        """Return this architecture, with those of the `asked` settings that leave the weights' meaning alone."""
        if asked.model_type != self.model.model_type:
            return self.model
        names = ("dropout", "mask_share", *["num_encoder_layers"] * (asked.model_type == "huggingface"))
        free = {name: value for name in names if (value := getattr(asked.encoder, name, None)) is not None}
        return ModelConfig(asked.model_type, dataclasses.replace(self.model.encoder, **free))

    def fill(self, model: nn.Module, tokens: Sequence[str]) -> None:
        """Copy the weights into a training model. A token keeps its output row if it has the same name."""
        own, same = model.state_dict(), list(tokens) == list(self.tokens)
        for name, weight in own.items():
            theirs = self.weights.get(name)
            if name.startswith("acoustic.encoder.") and (theirs is None or theirs.shape != weight.shape):
                raise AsrkitError(f"{self.name} has no weight {name} of that size. Start from another model.")
            if (
                theirs is not None
                and theirs.shape == weight.shape
                and (same or not name.startswith(_BY_TOKEN))
            ):
                weight.copy_(theirs)
        rows = {token.casefold(): row for row, token in enumerate(self.tokens)}
        rows |= {token: row for row, token in enumerate(self.tokens)}
        found = {
            i: row for i, t in enumerate(tokens) if (row := rows.get(t, rows.get(t.casefold()))) is not None
        }
        for name in (f"{_OUTPUT}weight", f"{_OUTPUT}bias") if found else ():
            own[name][list(found)] = self.weights[name][list(found.values())].to(own[name])
        new = [token for index, token in enumerate(tokens) if index not in found]
        _log.info(
            f"starting from {self.name}, a {self.model.model_type} model, with "
            + (f"{len(new)} new tokens: {some(new)}" if new else "no new token")
        )


def _from_hugging_face(name: str) -> Origin:
    model, extractor, tokenizer = load_pretrained(name, f"{name} is no checkpoint, exp/ folder or export")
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
    return Origin(name, ModelConfig("huggingface", encoder), features, "char", tokens, weights)


def open_origin(path: Path) -> Origin:
    """A flag makes every path absolute, so a hub's OWNER/NAME is known by there being no folder OWNER."""
    if (path / "config.json").is_file():
        return _from_hugging_face(str(path))
    if path.parent.parent.is_dir() and is_hub_name(name := "/".join(path.parts[-2:]), path):
        return _from_hugging_face(name)
    if (
        file := next(filter(Path.is_file, (path, path / "model.pt", Experiment(path).best_path)), None)
    ) is None:
        raise AsrkitError(
            f"{path} is no checkpoint, no export, no exp/ folder with a best_model.pt and no Hugging Face model. "
            "Correct --init-from."
        )
    checkpoint = load_checkpoint(file)
    if "tokens" not in checkpoint:
        raise AsrkitError(f"{file} holds no speech model. Correct --init-from.")
    model = TrainedModel(checkpoint, str(file))
    return Origin(str(file), model.config, model.features, model.token_set, model.tokens, model.weights)
