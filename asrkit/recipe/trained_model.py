"""What a checkpoint says about its acoustic model, and running that model."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from asrkit.core.progress import progress
from asrkit.core.settings import flatten, restore_settings
from asrkit.data.batching import BatchConfig, Batches, plan_batches
from asrkit.data.features import FeatureConfig
from asrkit.data.utterances import Utterance
from asrkit.fsa.token_lm import TokenLm
from asrkit.models.acoustic import AcousticModel, ModelConfig

_LM_ARRAYS = [field.name for field in dataclasses.fields(TokenLm)][1:]


def describe_model(
    model: ModelConfig, features: FeatureConfig, token_set: str, tokens: Sequence[str], lm: TokenLm | None
) -> dict[str, Any]:
    """Return the entries that let `TrainedModel` do without the training command."""
    return {
        "model_settings": flatten(model),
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
        config = restore_settings(ModelConfig, checkpoint["model_settings"], name)
        self.network = AcousticModel(config, self.features.num_mel_bins, len(self.tokens))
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

    @torch.inference_mode()
    def outputs(self, utterances: Sequence[Utterance], batching: BatchConfig) -> list[np.ndarray]:
        """Return each utterance's [frames, tokens] log probabilities.

        They are computed in float32, where the batch changes them by rounding only.
        """
        groups = plan_batches(np.array([utterance.frames for utterance in utterances]), batching, 1)
        outputs = {}
        for batch in progress(Batches(utterances, groups), "network", unit="batches"):
            log_probs, lengths = self.network(batch.features.to(self.device), batch.lengths)
            for index, values, length in zip(
                batch.indices.tolist(), log_probs.cpu().numpy(), lengths.tolist()
            ):
                outputs[index] = values[:length].copy()
        return [outputs[index] for index in range(len(utterances))]
