"""A transducer's predictor and joiner, for the searches.

The predictor sees the last two tokens. They make one number, a context: the earlier · classes + the last.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np

_KEPT_CONTEXTS = 8192


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


class Joiner:
    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        """`weights` are those of `models.heads.transducer.Transducer`."""
        self.weights = weights
        self.num_classes = len(weights["output.bias"])
        self._predicted = functools.lru_cache(_KEPT_CONTEXTS)(self._predict)

    @classmethod
    def of(cls, weights: Mapping[str, np.ndarray]) -> Joiner | None:
        return cls(weights) if weights else None

    def _linear(self, name: str, x: np.ndarray) -> np.ndarray:
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def _predict(self, context: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictor's part of the joiner's input, and the internal LM's log probabilities.

        Those are the joiner's over the tokens when it hears nothing (Variani et al. 2020), and 0 for blank.
        """
        weights = self.weights
        earlier, last = weights["embed.weight"][list(divmod(context, self.num_classes))]
        state = np.maximum(last * weights["last_gain"] + earlier * weights["earlier_gain"], 0)
        predicted = self._linear("from_predictor", state)
        internal_lm = self._linear("output", np.tanh(predicted + weights["from_encoder.bias"]))
        internal_lm[1:] = _log_softmax(internal_lm[1:])
        internal_lm[0] = 0
        return predicted, internal_lm

    def project(self, encoded: np.ndarray) -> np.ndarray:
        """Return the encoder's part of the joiner's input, [frames, joiner_dim]."""
        return self._linear("from_encoder", encoded)

    def scores(self, projected: np.ndarray, contexts: np.ndarray, internal_lm_scale: float) -> np.ndarray:
        """Return log probabilities less that much of the internal LM's, [contexts, classes].

        `projected` is one frame, or one for each context.
        """
        predicted, internal_lm = zip(*map(self._predicted, contexts.tolist()))
        log_probs = _log_softmax(self._linear("output", np.tanh(np.array(predicted) + projected)))
        return log_probs - internal_lm_scale * np.array(internal_lm) if internal_lm_scale else log_probs
