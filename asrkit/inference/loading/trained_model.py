"""What a checkpoint says about its acoustic model, and running that model."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from asrkit.core.checkpoint import load_averaged, load_checkpoint
from asrkit.core.errors import AsrkitError
from asrkit.core.exp_folder import ExpFolder
from asrkit.core.progress import progress
from asrkit.core.settings import flatten, restore_settings
from asrkit.data.batches.batching import BatchConfig, Batches, plan_batches
from asrkit.data.batches.loader import FeatureLoader
from asrkit.data.data_dir import DataDir
from asrkit.data.features import FeatureConfig
from asrkit.data.utterances import Utterance
from asrkit.fsa.token_lm import TokenLm
from asrkit.models.acoustic import MODEL_TYPES, AcousticModel, ModelConfig
from asrkit.models.heads.attention_decoder import AttentionDecoder, DecoderConfig

_LM_ARRAYS = [field.name for field in dataclasses.fields(TokenLm)][1:]
_SCORED_AT_ONCE = 50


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
        self.own_features: bool = checkpoint.get("own_features", False)
        """They came with the model that this one started from, and are computed from the audio."""
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if (kind := checkpoint["model_settings"]["model_type"]) not in MODEL_TYPES:
            raise AsrkitError(
                f'{name} has the encoder "{kind}", which is not built in. Give its Python file as --plugin.'
            )
        self.config = restore_settings(ModelConfig, checkpoint["model_settings"], name)
        self.network = AcousticModel(self.config, self.features.size, len(self.tokens))
        self._checkpoint, weights = checkpoint, checkpoint["model"]
        self.weights: Mapping[str, torch.Tensor] = weights
        self._fill(self.network, "acoustic.")
        self.attention: AttentionDecoder | None = None
        if (decoder := restore_settings(DecoderConfig, checkpoint["decoder_settings"], name)).att_rate:
            self.attention = AttentionDecoder(decoder, self.network.encoder.output_dim, len(self.tokens))
            self._fill(self.attention, "decoder.")
        self.token_lm: TokenLm | None = None
        """The P that an LF-MMI model was trained with, without which its outputs need not spell anything."""
        if "loss.p_logits" in weights:
            self.token_lm = TokenLm.from_bigram(weights["loss.p_logits"].log_softmax(1).numpy())
        elif stored := checkpoint["token_lm"]:
            self.token_lm = TokenLm(len(self.tokens), *(stored[array].numpy() for array in _LM_ARRAYS))

    def _fill(self, module: nn.Module, prefix: str) -> None:
        module.load_state_dict(
            {k.removeprefix(prefix): v for k, v in self.weights.items() if k.startswith(prefix)}
        )
        module.to(self.device).eval()

    def acoustic_checkpoint(self) -> dict[str, Any]:
        """Return the checkpoint without the attention decoder, and without what only training needs."""
        kept = ("model_settings", "feature_settings", "token_set", "tokens", "token_lm")
        weights = {name: value for name, value in self.weights.items() if not name.startswith("decoder.")}
        return {"model": weights, "decoder_settings": {}, **{key: self._checkpoint[key] for key in kept}}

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
    def run(
        self, utterances: Sequence[Utterance], batching: BatchConfig, with_encodings: bool = False
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return each utterance's [frames, tokens] log probabilities, and if asked its encoder's output.

        They are computed in float32, where the batch changes them by rounding only.
        """
        groups = plan_batches(np.array([utterance.frames for utterance in utterances]), batching, 1)
        outputs, encodings = {}, {}
        for batch in progress(
            Batches(utterances, FeatureLoader(self.features, self.own_features), groups),
            "network",
            unit="batches",
        ):
            encoded, lengths = self.network.encode(batch.features.to(self.device), batch.lengths)
            log_probs = self.network.classify(encoded).cpu()
            for row, (index, length) in enumerate(zip(batch.indices.tolist(), lengths.tolist())):
                outputs[index] = log_probs[row, :length].numpy().copy()
                if with_encodings:
                    encodings[index] = encoded[row, :length].cpu().numpy().copy()
        return [outputs[i] for i in sorted(outputs)], [encodings[i] for i in sorted(encodings)]

    @torch.inference_mode()
    def attention_scores(self, encoding: np.ndarray, targets: Sequence[np.ndarray]) -> np.ndarray:
        """Return the attention decoder's log probability of each token string, for one utterance."""
        assert self.attention is not None
        encoded, length = torch.from_numpy(encoding)[None].to(self.device), torch.tensor([len(encoding)])
        chunks = (
            targets[first : first + _SCORED_AT_ONCE] for first in range(0, len(targets), _SCORED_AT_ONCE)
        )
        return (
            -torch.cat([self.attention.loss(encoded, length, each, smoothed=False) for each in chunks])
            .cpu()
            .numpy()
        )


def load_trained(exp_dir: Path, epoch: str, avg: int) -> tuple[TrainedModel, str]:
    """Return the mean of the `avg` epochs that end with `epoch`, and a name for it."""
    experiment, wanted = ExpFolder(exp_dir), epoch.lower()
    if wanted.isdecimal():
        last = experiment.trained_epoch(int(wanted))
    elif wanted == "best":
        last = _best(experiment)
    elif wanted == "last":
        last = experiment.newest() or _best(experiment)
    else:
        raise AsrkitError(f'--epoch must be a number, best or last, not "{epoch}".')
    paths = [last]
    if avg > 1:
        stands = load_checkpoint(last)["progress"]
        number = stands["epoch"] - (stands["position"] == 0)
        if avg > number:
            raise AsrkitError(
                f"--avg {avg} reaches back before epoch 1. Ending at epoch {number}, it can be at most that."
            )
        paths[:0] = map(experiment.trained_epoch, range(number - avg + 1, number))
    return TrainedModel(load_averaged(paths), str(last)), last.stem + f"-avg-{avg}" * (avg > 1)


def _best(experiment: ExpFolder) -> Path:
    return experiment.best_path if experiment.best_path.is_file() else experiment.trained_epoch(0)


def data_dir_of(exp_dir: Path) -> Path:
    """Return the data that a run was trained on: where it was, or as it lay beside the run if both have moved."""
    experiment = ExpFolder(exp_dir)
    settings = load_checkpoint(experiment.newest() or _best(experiment))["settings"]
    stored = Path(settings["data_dir"])
    beside = Path(os.path.normpath(exp_dir.resolve() / os.path.relpath(stored, settings["exp_dir"])))
    for folder in (beside, stored):
        if DataDir(folder).sets_path.is_file():
            return folder
    raise AsrkitError(f"{exp_dir} was trained on {stored}, which is no longer there. Give --data-dir.")
