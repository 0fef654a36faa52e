"""What a checkpoint says about its acoustic model, and running that model."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.chunk_sizes import check_chunk_frames
from asrkit.core.compute.devices import choose_device
from asrkit.core.errors import AsrkitError
from asrkit.core.progress import progress
from asrkit.core.settings import flatten, restore_settings
from asrkit.data.batches.batching import BatchConfig, Batches, plan_batches
from asrkit.data.batches.loader import FeatureLoader
from asrkit.data.features import FeatureConfig
from asrkit.data.utterances import Utterance
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.search.joiner import Joiner
from asrkit.fsa.token_lm import TokenLm
from asrkit.models.acoustic import MODEL_TYPES, AcousticModel, ModelConfig
from asrkit.models.heads.attention_decoder import AttentionDecoder, DecoderConfig
from asrkit.models.heads.transducer import transducer_weights

_LM_ARRAYS = [field.name for field in dataclasses.fields(TokenLm)][1:]


def describe_model(
    model: ModelConfig,
    decoder: DecoderConfig,
    features: FeatureConfig,
    token_set: str,
    tokens: Sequence[str],
    lm: TokenLm | None,
) -> dict[str, Any]:
    """Return the entries that let `TrainedModel` do without the training command."""
    return {
        "model_settings": flatten(model),
        "decoder_settings": flatten(decoder),
        "feature_settings": flatten(features),
        "token_set": token_set,
        "tokens": list(tokens),
        "token_lm": lm and {name: torch.from_numpy(getattr(lm, name)) for name in _LM_ARRAYS},
    }


class TrainedModel:
    def __init__(self, checkpoint: Mapping[str, Any], name: str, device: torch.device | None = None) -> None:
        """`name` is what messages call the checkpoint."""
        self.name = name
        self.device = device or choose_device(strict=False)
        self.weights: Mapping[str, Tensor] = checkpoint["model"]
        self.token_set: str = checkpoint["token_set"]
        self.tokens: list[str] = checkpoint["tokens"]
        self.features = restore_settings(FeatureConfig, checkpoint["feature_settings"], name)
        self.own_features: bool = checkpoint.get("own_features", False)
        """They came with the model that this one started from, and are computed from the audio."""
        self.default_method: str = checkpoint.get("default_method", "1best")
        self.run_settings: Mapping[str, Any] = checkpoint.get("settings", {})
        """Those of train.py. An export has none."""
        described = (
            "model_settings",
            "decoder_settings",
            "feature_settings",
            "token_set",
            "tokens",
            "token_lm",
        )
        self._description = {key: checkpoint[key] for key in described}

        model_type = checkpoint["model_settings"]["model_type"]
        if model_type not in MODEL_TYPES:
            raise AsrkitError(
                f'{name} has the encoder "{model_type}", which is not built in. Give its Python file as --plugin.'
            )
        self.config = restore_settings(ModelConfig, checkpoint["model_settings"], name)
        self.network = AcousticModel(self.config, self.features.size, len(self.tokens))
        self._fill(self.network, "acoustic.")

        self.attention: AttentionDecoder | None = None
        decoder = restore_settings(DecoderConfig, checkpoint["decoder_settings"], name)
        if decoder.att_rate:
            self.attention = AttentionDecoder(decoder, self.network.encoder.output_dim, len(self.tokens))
            self._fill(self.attention, "decoder.")
        self.token_lm = self._read_token_lm(checkpoint["token_lm"])
        """The P that an LF-MMI model was trained with, without which its outputs need not spell anything."""
        self.joiner = Joiner.of(transducer_weights(self.weights))

    def _fill(self, module: nn.Module, prefix: str) -> None:
        own = {
            key.removeprefix(prefix): value for key, value in self.weights.items() if key.startswith(prefix)
        }
        module.load_state_dict(own)
        module.to(self.device).eval()

    def _read_token_lm(self, stored: Mapping[str, Tensor] | None) -> TokenLm | None:
        if "loss.p_logits" in self.weights:
            return TokenLm.from_bigram(self.weights["loss.p_logits"].log_softmax(1).numpy())
        if stored:
            return TokenLm(len(self.tokens), *(stored[name].numpy() for name in _LM_ARRAYS))
        return None

    @contextmanager
    def on_cpu(self) -> Iterator[None]:
        """Keep the acoustic network on the CPU for a while, as tracing it needs."""
        device = self.device
        self.device = torch.device("cpu")
        self.network.to(self.device)
        try:
            yield
        finally:
            self.device = device
            self.network.to(device)

    def exported_checkpoint(self, with_decoder: bool) -> dict[str, Any]:
        """Return the checkpoint without what only training needs, and if so asked without the attention decoder."""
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
                    f"{theirs} in the second. Use the --data-dir and the tokens that it was trained with."
                )

    def check_features(self, features: FeatureConfig, owner: object) -> None:
        if features != self.features:
            raise AsrkitError(
                f"{self.name} was trained on features with {flatten(self.features)}, but {owner} has "
                f"{flatten(features)}. Use the --data-dir that it was trained with."
            )

    @property
    def loader(self) -> FeatureLoader:
        """It gives a prepared utterance's features as this model takes them."""
        return FeatureLoader(self.features, self.own_features)

    def chunk_frames(self, chunk_ms: int) -> int:
        """Return the input frames of the longest chunk that the model can take within `chunk_ms`."""
        return check_chunk_frames(chunk_ms, self.chunk_multiple, self.name)

    @property
    def chunk_multiple(self) -> int:
        """The input frames of which a chunk holds a multiple; 0 if the model cannot stream."""
        return self.network.encoder.chunk_multiple if self.config.streaming else 0

    @torch.inference_mode()
    def forward(
        self, features: Tensor, lengths: Tensor, with_encoded: bool = False, chunk_ms: int | None = None
    ) -> list[NetworkOutput]:
        """Return the output for each row of `features`, [batch, frames, bins].

        It is computed in float32, where the batch changes it by rounding only. With `chunk_ms` it is what a
        stream would give.
        """
        features = features.to(self.device)
        if chunk_ms:
            encoded, frames, _ = self.network.encode_chunks(features, lengths, self.chunk_frames(chunk_ms))
        else:
            encoded, frames = self.network.encode(features, lengths)
        log_probs = self.network.classify(encoded).cpu()
        outputs = []
        for row, length in enumerate(frames.tolist()):
            own_encoded = encoded[row, :length].cpu().numpy().copy() if with_encoded else None
            outputs.append(NetworkOutput(log_probs[row, :length].numpy().copy(), own_encoded))
        return outputs

    def run(
        self,
        utterances: Sequence[Utterance],
        batching: BatchConfig,
        with_encoded: bool = False,
        loader: FeatureLoader | None = None,
        chunk_ms: int | None = None,
    ) -> list[NetworkOutput]:
        """Return the output for each utterance. `loader` gives other features than its own."""
        groups = plan_batches(np.array([utterance.frames for utterance in utterances]), batching, 1)
        batches = Batches(utterances, loader or self.loader, groups)
        outputs: dict[int, NetworkOutput] = {}
        for batch in progress(batches, "network", unit="batches"):
            outputs.update(
                zip(
                    batch.indices.tolist(),
                    self.forward(batch.features, batch.lengths, with_encoded, chunk_ms),
                )
            )
        return [outputs[index] for index in sorted(outputs)]
