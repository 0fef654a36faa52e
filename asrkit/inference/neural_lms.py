"""Loading a neural LM for rescoring: a run of egs/lm/train.py, or a causal LM from Hugging Face."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asrkit.core.checkpoint import load_checkpoint, sample_checksum, save_checkpoint
from asrkit.core.devices import choose_device
from asrkit.core.errors import AsrkitError, machine_failure
from asrkit.core.settings import flatten, restore_settings
from asrkit.inference.locating import choose_checkpoint, locate_model
from asrkit.models.encoders.huggingface import import_transformers
from asrkit.models.language.causal_lm import CausalLm, PrefixTree, Tokens
from asrkit.models.language.pieces import BOUNDARY, Pieces
from asrkit.models.language.transformer_lm import TransformerLm, TransformerLmConfig

_OWN_FILE = "neural_lm.pt"
_HUB_FOLDER = "neural_lm"
_CONTEXT = 512
"""In tokens: longer than any sentence, and shorter than the window of models with sliding attention."""
_PROBE = [["one", "two", "three", "four"], ["one", "two", "five", "four"], ["one", "six"]]
_log = logging.getLogger(__name__)


def describe_lm(config: TransformerLmConfig, pieces: Pieces) -> dict[str, Any]:
    """Return the entries of a checkpoint from which `OwnLm` builds the model again."""
    return {
        "lm_settings": flatten(config),
        "lm_pieces": torch.from_numpy(np.frombuffer(pieces.model, np.uint8).copy()),
    }


class OwnLm(CausalLm):
    context = _CONTEXT

    def __init__(self, path: Path, device: torch.device) -> None:
        checkpoint = load_checkpoint(path)
        if "lm_settings" not in checkpoint:
            raise AsrkitError(
                f"{path} holds no language model. Give a run of egs/lm/train.py as --neural-lm."
            )
        self._config = restore_settings(TransformerLmConfig, checkpoint["lm_settings"], str(path))
        self._pieces = Pieces(checkpoint["lm_pieces"].numpy().tobytes())
        self._network = TransformerLm(self._config, len(self._pieces))
        self._network.load_state_dict(checkpoint["model"])
        self._network.to(device).eval()
        self._device = device
        self.version = sample_checksum(checkpoint["model"])

    def encode(self, words: Sequence[str]) -> Tokens:
        pieces = [piece for spelling in self._pieces.spell(words) for piece in spelling]
        return (BOUNDARY, *pieces, BOUNDARY)

    def logits(self, tree: PrefixTree) -> Tensor:
        depths, visible = tree.layout()
        pieces = torch.tensor([tree.token], device=self._device)
        return self._network(pieces, depths.to(self._device), visible.to(self._device))[0]

    def save(self, export: Path) -> None:
        description = describe_lm(self._config, self._pieces)
        save_checkpoint(export / _OWN_FILE, {"model": self._network.state_dict(), **description})


def as_prose(words: Sequence[str]) -> str:
    """Return a sentence with the capitals and the full stop that an LM of written text expects.

    >>> as_prose(["WELL", "I'M", "HERE"]), as_prose(["in", "Paris"])
    ("Well I'm here.", 'In Paris.')
    """
    text = " ".join(words)
    if text.isupper() or text.islower():
        lower = text.lower().split()
        text = " ".join(word.capitalize() if word.split("'")[0] == "i" else word for word in lower)
    return f"{text[:1].upper()}{text[1:]}."


class HubLm(CausalLm):
    def __init__(self, name: str, device: torch.device) -> None:
        hf = import_transformers(f"{name} is no run of egs/lm/train.py. If it names a Hugging Face model")
        try:
            model = hf.AutoModelForCausalLM.from_pretrained(name, weights_only=True, trust_remote_code=False)
            self._tokenizer = hf.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError, TypeError) as error:
            if machine_failure(error):
                raise
            cause = str(error).strip().splitlines()[0]
            raise AsrkitError(
                f"{name} is no causal LM that Hugging Face's library can load: {cause}"
            ) from None
        self._model = (model.float() if device.type == "cpu" else model).to(device).eval()
        self.version = sample_checksum(model.state_dict())
        self.context = min(_CONTEXT, getattr(model.config, "max_position_embeddings", None) or _CONTEXT)

        starts = [self._tokenizer.bos_token_id, self._tokenizer.eos_token_id]
        self._start: int = next((start for start in starts if start is not None), -1)
        if self._start < 0 or not self._is_causal():
            raise AsrkitError(f"{name} does not predict text from left to right. Give a model such as GPT-2.")
        self._try_trees()
        if not self.takes_trees:
            _log.info(
                f"{name} cannot share work between similar sentences, and will be several times as slow"
            )

    @torch.inference_mode()
    def _is_causal(self) -> bool:
        """The library also loads models such as BERT as causal LMs, but those still attend to later tokens."""
        tokens = torch.tensor([self.encode(_PROBE[0])], device=self._model.device)
        whole = self._model(input_ids=tokens).logits[0, :2].float().softmax(1)
        start = self._model(input_ids=tokens[:, :2]).logits[0].float().softmax(1)
        return bool((whole - start).abs().sum(1).max() < self._tolerance)

    @property
    def _tolerance(self) -> float:
        return 1e-3 if self._model.dtype == torch.float32 else 0.2

    def _try_trees(self) -> None:
        """Find out whether a prefix tree can be scored in one pass. Recurrent models, for one, ignore our mask."""
        self.takes_trees = False
        expected = self.log_probs(_PROBE)
        self.takes_trees = True
        try:
            self.takes_trees = np.allclose(self.log_probs(_PROBE), expected, rtol=0, atol=self._tolerance)
        except (RuntimeError, TypeError, ValueError, IndexError):
            self.takes_trees = False

    def encode(self, words: Sequence[str]) -> Tokens:
        return (self._start, *self._tokenizer.encode(as_prose(words), add_special_tokens=False))

    def logits(self, tree: PrefixTree) -> Tensor:
        model = self._model
        inputs = {"input_ids": torch.tensor([tree.token])}
        if self.takes_trees:
            depths, visible = tree.layout()
            mask = torch.zeros(visible.shape, dtype=model.dtype).masked_fill(
                ~visible, torch.finfo(model.dtype).min
            )
            inputs |= {"position_ids": depths[None], "attention_mask": mask[None, None]}
        on_device = {name: values.to(model.device) for name, values in inputs.items()}
        return model(**on_device, use_cache=False).logits[0]

    def save(self, export: Path) -> None:
        self._model.save_pretrained(export / _HUB_FOLDER)
        self._tokenizer.save_pretrained(export / _HUB_FOLDER)


def load_neural_lm(path: Path, device: torch.device | None = None) -> CausalLm:
    """Return the LM of a run (its best checkpoint), a checkpoint, an export or a Hugging Face model."""
    device = device or choose_device(strict=False)
    location = locate_model(path)
    if location is None:
        raise AsrkitError(
            f"{path} is no run of egs/lm/train.py, no checkpoint and no Hugging Face model. Correct --neural-lm."
        )
    path = location.path
    if location.kind == "huggingface":
        return HubLm(location.name, device)
    if location.kind != "export":
        return OwnLm(choose_checkpoint(path, "best") if location.kind == "run" else path, device)
    if (path / _OWN_FILE).is_file():
        return OwnLm(path / _OWN_FILE, device)
    if (path / _HUB_FOLDER).is_dir():
        return HubLm(str(path / _HUB_FOLDER), device)
    raise AsrkitError(f"{path} lacks its neural LM, {_OWN_FILE} or {_HUB_FOLDER}/. Copy the whole export.")
