"""A network that train.py made: what its checkpoint says about it, and running it in torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.checkpoint import load_averaged, peek_checkpoint
from asrkit.core.chunk_sizes import check_chunk_frames
from asrkit.core.devices import choose_device
from asrkit.core.errors import AsrkitError
from asrkit.core.exp_folder import ExpFolder, position_in_run
from asrkit.core.machine import fast_float32_products
from asrkit.core.progress import progress
from asrkit.core.settings import flatten, restore_settings
from asrkit.core.upgrade import upgrade_speech_checkpoint
from asrkit.data.batching import BatchConfig, Batches, FeatureLoader, plan_batches
from asrkit.data.features import FRAME_SHIFT, FeatureConfig, compute_features
from asrkit.data.utterances import Utterance
from asrkit.decoding.result import NetworkOutput
from asrkit.fsa.token_lm import TokenLm
from asrkit.inference.model_parts import Network, pad_chunk
from asrkit.inference.partial_checkpoints import complete_weights, merged_name
from asrkit.models import Head
from asrkit.models.acoustic import MODEL_TYPES, AcousticModel, ModelConfig
from asrkit.models.heads.attention_decoder import AttentionDecoder, DecoderConfig

_LM_ARRAYS = [field.name for field in dataclasses.fields(TokenLm)][1:]
_TRAINING_ONLY = "loss.context."
"""The layers of `context_weight`. They only regularise, so exports, mixing and --init-from do without them."""
_EXPORTED_KEYS = (
    "model_settings",
    "decoder_settings",
    "feature_settings",
    "token_set",
    "tokens",
    "token_lm",
    "search",
    "head_settings",
)

_Module = TypeVar("_Module", bound=nn.Module)


def describe_model(
    model: ModelConfig,
    decoder: DecoderConfig,
    features: FeatureConfig,
    token_set: str,
    tokens: Sequence[str],
    head: Head,
    own_features: bool,
) -> dict[str, Any]:
    """Return the entries of a checkpoint from which `TorchNetwork` builds the model again."""
    lm = head.token_lm
    return {
        "model_settings": flatten(model),
        "decoder_settings": flatten(decoder),
        "feature_settings": flatten(features),
        "own_features": own_features,
        "token_set": token_set,
        "tokens": list(tokens),
        "token_lm": lm and {name: torch.from_numpy(getattr(lm, name)) for name in _LM_ARRAYS},
        "search": head.search,
        "default_method": head.default_method,
        "head_settings": dict(head.layer_settings),
    }


def split_outputs(log_probs: Tensor, encoded: Tensor | None, lengths: Tensor) -> list[NetworkOutput]:
    """Return each utterance of a padded batch, [batch, frames, classes] and [batch, frames, width], in numpy."""
    scores = log_probs.detach().cpu().numpy()
    states = None if encoded is None else encoded.detach().float().cpu().numpy()
    return [
        NetworkOutput(scores[row, :length].copy(), None if states is None else states[row, :length].copy())
        for row, length in enumerate(lengths.tolist())
    ]


def read_averaged(path: Path, avg: int) -> dict[str, Any]:
    """Return a checkpoint, with its weights averaged over the `avg` epochs that end there."""
    earlier = []
    if avg > 1:
        next_epoch, batches_done = position_in_run(peek_checkpoint(path))
        last = next_epoch if batches_done else next_epoch - 1
        if avg > last:
            raise AsrkitError(
                f"--avg {avg} reaches back before epoch 1. Up to epoch {last}, give at most {last}."
            )
        earlier = [ExpFolder(path.parent).trained_epoch(epoch) for epoch in range(last - avg + 1, last)]
    return load_averaged([*earlier, path])


class TorchNetwork(Network):
    """Its modules are built when they first run, so `--init-from` and validation never build them."""

    def __init__(
        self, checkpoint: Mapping[str, Any], name: str, device: torch.device | str | None = None
    ) -> None:
        super().__init__(name)
        if "tokens" not in checkpoint:
            raise AsrkitError(f"{name} holds no speech model. Give a run of a speech recipe.")
        checkpoint = upgrade_speech_checkpoint(checkpoint)
        model_type = checkpoint["model_settings"]["model_type"]
        if model_type not in MODEL_TYPES:
            raise AsrkitError(
                f'{name} has the encoder "{model_type}", which is not built in. Give its Python file as --plugin.'
            )
        self._description = {key: checkpoint[key] for key in _EXPORTED_KEYS}
        self._decoder_config = restore_settings(DecoderConfig, checkpoint["decoder_settings"], name)
        self.device = torch.device(device) if device else choose_device(strict=False)
        self.config = restore_settings(ModelConfig, checkpoint["model_settings"], name)
        self.features = restore_settings(FeatureConfig, checkpoint["feature_settings"], name)
        self.is_quickened = self.config.decodes_quickened
        """Whether `run_batch` runs a converted copy of `weights`, and not `acoustic`."""
        self.own_features: bool = checkpoint["own_features"]
        """Whether it needs other features than those in data/, so that they are computed from the audio."""
        self.trained_weights: Mapping[str, Tensor] = {
            name: weight
            for name, weight in checkpoint["model"].items()
            if not name.startswith(_TRAINING_ONLY)
        }
        """The weights as they are stored, without those that only training needs."""
        self.initial: Mapping[str, Any] | None = checkpoint.get("initial")
        """If the checkpoint holds only what was trained: `describe_initial` of the model that has the rest."""
        self._entries = {
            key: value for key, value in checkpoint.items() if key not in ("model", "initial", "sync")
        }
        self.token_set = checkpoint["token_set"]
        self.tokens = checkpoint["tokens"]
        self.head_search = checkpoint["search"]
        self.head_settings = checkpoint["head_settings"]
        if self._decoder_config.att_rate:
            self.head_settings = {**self.head_settings, **flatten(self._decoder_config)}
        self.default_method: str = checkpoint["default_method"]
        self.run_settings: Mapping[str, Any] = checkpoint.get("settings", {})
        """The settings of train.py. An export has none."""
        self.initial_checksum: str | None = checkpoint.get("identity", {}).get("init_from")
        """Of the weights that the run began with."""

        self.capabilities = frozenset({"transcription", "frame scores", "alignment", "training"})
        if self.config.streaming:
            self.capabilities |= {"streaming"}

    @classmethod
    def load(cls, path: Path, avg: int = 1, device: torch.device | str | None = None) -> TorchNetwork:
        return cls(read_averaged(path, avg), str(path), device)

    @cached_property
    def weights(self) -> Mapping[str, Tensor]:  # type: ignore[override]
        """All weights, without adapters."""
        if self.initial is None:
            return self.trained_weights
        return complete_weights(self.trained_weights, self.initial, self.name)

    @property
    def changed_weights(self) -> dict[str, Tensor]:
        """Those of `weights` that training may have changed."""
        return {name: self.weights[name] for name in map(merged_name, self.trained_weights)}

    def with_weights(self, weights: Mapping[str, Tensor]) -> TorchNetwork:
        """Return the same network with other `weights`, which must be whole."""
        return type(self)({**self._entries, "model": weights}, self.name, self.device)

    def module_weights(self, module: str) -> dict[str, Tensor]:
        """Return the `state_dict` of a module of the training model: acoustic, decoder, or loss for the head."""
        prefix = f"{module}."
        weights = self.weights if module.startswith("acoustic") else self.trained_weights
        return {name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)}

    def _restore(self, name: str, module: _Module) -> _Module:
        module.load_state_dict(self.module_weights(name))
        return module.to(self.device).eval()

    def _build_acoustic(self) -> AcousticModel:
        """Return the model on the CPU. An open encoder's shares the memory of `weights`."""
        weights = self.module_weights("acoustic")
        acoustic = AcousticModel(self.config, self.features.size, len(self.tokens))
        if not len(weights["output.bias"]):
            acoustic.remove_output_layer()
        acoustic.load_state_dict(weights, assign=acoustic.is_open)
        return acoustic.float().eval()

    @cached_property
    def acoustic(self) -> AcousticModel:
        return self._build_acoustic().to(self.device)

    @cached_property
    def _quick_acoustic(self) -> tuple[AcousticModel, torch.dtype]:
        """The model in the precision in which its family runs, and the type for autocast."""
        acoustic = self._build_acoustic()
        dtype = acoustic.encoder.quicken(self.device)
        return acoustic.to(self.device), dtype

    def _inference_model(self) -> tuple[AcousticModel, torch.dtype]:
        return self._quick_acoustic if self.is_quickened else (self.acoustic, torch.float32)

    @cached_property
    def attention_decoder(self) -> AttentionDecoder | None:
        if not self._decoder_config.att_rate:
            return None
        width = self.acoustic.encoder.output_dim
        return self._restore("decoder", AttentionDecoder(self._decoder_config, width, len(self.tokens)))

    def head_weights(self) -> dict[str, np.ndarray]:
        """Return them in float32, which the searches need, also if they are stored in half precision."""
        return {
            name: (weight.float() if weight.is_floating_point() else weight).detach().cpu().numpy()
            for name, weight in self.module_weights("loss").items()
        }

    @cached_property
    def token_lm(self) -> TokenLm | None:  # type: ignore[override]
        if self.head_settings.get("learn_p"):
            logits = self.module_weights("loss")["p_logits"].detach().cpu().float()
            return TokenLm.from_bigram(logits.log_softmax(1).numpy())
        stored = self._description["token_lm"]
        return stored and TokenLm(len(self.tokens), *(stored[name].numpy() for name in _LM_ARRAYS))

    @cached_property
    def frame_seconds(self) -> float:  # type: ignore[override]
        return FRAME_SHIFT * self._inference_model()[0].encoder.subsampling

    @property
    def chunk_multiple(self) -> int:
        """A chunk's input frames must be a multiple of this. It is 0 if the model cannot stream."""
        return self.acoustic.encoder.chunk_multiple if self.config.streaming else 0

    @property
    def loader(self) -> FeatureLoader:
        """Loads a prepared utterance's features in the form that this network takes."""
        return FeatureLoader(self.features, self.own_features)

    @contextmanager
    def on_cpu(self) -> Iterator[None]:
        """Move the acoustic model to the CPU for the block, as tracing needs."""
        self.acoustic.cpu()
        try:
            yield
        finally:
            self.acoustic.to(self.device)

    def exported_checkpoint(self, with_decoder: bool) -> dict[str, Any]:
        """Return the checkpoint without the training state, and with or without the attention decoder."""
        if with_decoder:
            return {"model": dict(self.weights), **self._description}
        weights = {name: value for name, value in self.weights.items() if not name.startswith("decoder.")}
        return {"model": weights, **self._description, "decoder_settings": {}}

    def check_tokens(self, tokens: Sequence[str], owner: object) -> None:
        pairs = zip([*self.tokens, "missing"], [*tokens, "missing"])
        for index, (ours, theirs) in enumerate(pairs):
            if ours != theirs:
                raise AsrkitError(
                    f"{self.name} and {owner} do not belong together: token {index} is {ours} in the first and "
                    f"{theirs} in the second. Use the --data-dir and the tokens that the model was trained with."
                )

    def check_features(self, features: FeatureConfig, owner: object) -> None:
        if features != self.features:
            raise AsrkitError(
                f"{self.name} was trained on features with {flatten(self.features)}, but {owner} has "
                f"{flatten(features)}. Use the --data-dir that the model was trained with."
            )

    def compute_features(self, samples: np.ndarray, rate: int, config: FeatureConfig) -> np.ndarray:
        return compute_features(samples, rate, config)

    def compute_output(self, samples: np.ndarray, rate: int) -> NetworkOutput:
        features = torch.from_numpy(compute_features(samples, rate, self.features))[None]
        return self.run_batch(features, torch.tensor([features.shape[1]]), with_encoded=True)[0]

    def chunk_frames(self, chunk_ms: int) -> int:
        return check_chunk_frames(chunk_ms, self.chunk_multiple, self.name)

    def run_chunk(self, features: np.ndarray, frames: int, state: Any) -> tuple[NetworkOutput, Any]:
        acoustic = self.acoustic
        with torch.inference_mode():
            padded = torch.from_numpy(pad_chunk(features, frames)).to(self.device)
            encoded, lengths, state = acoustic.forward_chunk(
                padded, torch.tensor([len(features)]), self._initial_state if state is None else state
            )
            return split_outputs(acoustic.classify(encoded), encoded, lengths)[0], state

    @cached_property
    def _initial_state(self) -> list[Tensor]:
        return self.acoustic.initial_state()

    def run_batch(
        self, features: Tensor, lengths: Tensor, with_encoded: bool = False, chunk_ms: int | None = None
    ) -> list[NetworkOutput]:
        """Return the output for each row of `features`, [batch, frames, bins]. With `chunk_ms`, it is a stream's.

        It is computed in float32, or Parakeet's as `models.precision` chooses. The other rows of the batch change it
        by rounding only.
        """
        acoustic, dtype = (
            self._inference_model()
        )  # built outside inference mode, so that a copy can be trained
        with torch.inference_mode(), fast_float32_products():
            features = features.to(self.device)
            if chunk_ms:
                encoded, lengths, _ = acoustic.encode_chunks(features, lengths, self.chunk_frames(chunk_ms))
            else:
                with torch.autocast(self.device.type, dtype, dtype != torch.float32):
                    encoded, lengths = acoustic.encode(features, lengths)
            return split_outputs(
                acoustic.classify(encoded.float()), encoded if with_encoded else None, lengths
            )

    def run_utterances(
        self,
        utterances: Sequence[Utterance],
        batching: BatchConfig,
        with_encoded: bool = False,
        loader: FeatureLoader | None = None,
        chunk_ms: int | None = None,
    ) -> list[NetworkOutput]:
        """Return the output for each prepared utterance. `loader` replaces the network's own."""
        groups = plan_batches(np.array([utterance.frames for utterance in utterances]), batching, 1)
        outputs: dict[int, NetworkOutput] = {}
        for batch in progress(Batches(utterances, loader or self.loader, groups), "network", unit="batches"):
            rows = self.run_batch(batch.features, batch.lengths, with_encoded, chunk_ms)
            outputs.update(zip(batch.indices.tolist(), rows))
        return [outputs[index] for index in sorted(outputs)]
