"""What a checkpoint says about its acoustic model, and running that model."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from asrkit.core.errors import AsrkitError
from asrkit.core.progress import progress
from asrkit.core.settings import flatten, restore_settings
from asrkit.data.batching import BatchConfig, Batches, plan_batches
from asrkit.data.features import FeatureConfig
from asrkit.data.loader import FeatureLoader
from asrkit.data.utterances import Utterance
from asrkit.fsa.token_lm import TokenLm
from asrkit.models.acoustic import AcousticModel, ModelConfig
from asrkit.models.attention_decoder import DecoderConfig
from asrkit.models.encoders import ENCODERS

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
    def __init__(self, checkpoint: Mapping[str, Any], name: str) -> None:
        """`name` is what messages call the checkpoint."""
        self.name = name
        self.token_set: str = checkpoint["token_set"]
        self.tokens: list[str] = checkpoint["tokens"]
        self.features = restore_settings(FeatureConfig, checkpoint["feature_settings"], name)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if (kind := checkpoint["model_settings"]["model_type"]) not in ENCODERS:
            raise AsrkitError(
                f'{name} has the encoder "{kind}", which is not built in. Give its Python file as --plugin.'
            )
        config = restore_settings(ModelConfig, checkpoint["model_settings"], name)
        self.network = AcousticModel(config, self.features.size, len(self.tokens))
        weights = checkpoint["model"]
        self.network.load_state_dict(
            {k.removeprefix("acoustic."): v for k, v in weights.items() if k.startswith("acoustic.")}
        )
        self.network.to(self.device).eval()
        self.token_lm: TokenLm | None = None
        """The P that an LF-MMI model was trained with, without which its outputs need not spell anything."""
        if "loss.p_logits" in weights:
            self.token_lm = TokenLm.from_bigram(weights["loss.p_logits"].log_softmax(1).numpy())
        elif stored := checkpoint["token_lm"]:
            self.token_lm = TokenLm(len(self.tokens), *(stored[array].numpy() for array in _LM_ARRAYS))

    def check_tokens(self, tokens: Sequence[str], owner: object) -> None:
        if list(tokens) != self.tokens:
            pairs = enumerate(zip([*self.tokens, "missing"], [*tokens, "missing"]))
            index, (ours, theirs) = next((index, pair) for index, pair in pairs if pair[0] != pair[1])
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

    @torch.inference_mode()
    def outputs(self, utterances: Sequence[Utterance], batching: BatchConfig) -> list[np.ndarray]:
        """Return each utterance's [frames, tokens] log probabilities.

        They are computed in float32, where the batch changes them by rounding only.
        """
        groups = plan_batches(np.array([utterance.frames for utterance in utterances]), batching, 1)
        outputs = {}
        for batch in progress(
            Batches(utterances, FeatureLoader(self.features), groups), "network", unit="batches"
        ):
            log_probs, lengths = self.network(batch.features.to(self.device), batch.lengths)
            for index, values, length in zip(
                batch.indices.tolist(), log_probs.cpu().numpy(), lengths.tolist()
            ):
                outputs[index] = values[:length].copy()
        return [outputs[index] for index in range(len(utterances))]
