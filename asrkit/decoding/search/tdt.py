"""The predictor and the joint network of a token-and-duration transducer (TDT; Xu et al. 2023), and its greedy search.

The joint network reads one frame and the LSTM predictor's output. It gives a distribution over tokens, blank first,
and an independent one over durations: the number of frames by which to move on. A token advances the predictor, and
blank does not. Blank moves on by at least one frame, and so does the last token that a frame may emit.

A step multiplies a few rows by large matrices, so its time goes into reading the weights. They are stored in 16 bits,
and the rows that the joint network's ReLU multiplies by zero are not read.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from asrkit.core.kernels import kernel

_TILE = 256
"""The outputs that are computed together. Their weights stay in the L2 cache from one row of a batch to the next."""


@kernel
def _multiply(x: np.ndarray, tiles: np.ndarray) -> np.ndarray:
    """Return `x`, [rows, inputs], times the matrix in `tiles`, [tiles, inputs, _TILE]. Zeros in `x` are skipped."""
    used = np.zeros((len(x), x.shape[1] + 4), np.uint32)
    values = np.zeros(used.shape, np.float32)
    counts = np.zeros(len(x), np.int64)
    for row in range(len(x)):
        for column in range(x.shape[1]):
            used[row, counts[row]] = column
            values[row, counts[row]] = x[row, column]
            counts[row] += x[row, column] != 0
    product = np.zeros((len(x), len(tiles), _TILE), np.float32)
    for tile in range(len(tiles)):
        for row in range(len(x)):
            for at in range(0, counts[row], 4):
                a, b, c, d = values[row, at], values[row, at + 1], values[row, at + 2], values[row, at + 3]
                i, j, k, m = used[row, at], used[row, at + 1], used[row, at + 2], used[row, at + 3]
                for n in range(_TILE):
                    first = a * np.float32(tiles[tile, i, n]) + b * np.float32(tiles[tile, j, n])
                    second = c * np.float32(tiles[tile, k, n]) + d * np.float32(tiles[tile, m, n])
                    product[row, tile, n] += first + second
    return product.reshape(len(x), -1)


class _Linear:
    """A linear layer whose weights are 16-bit integers, with a scale for each output."""

    def __init__(self, weight: np.ndarray, bias: np.ndarray) -> None:
        self._bias = bias
        self._scale = np.maximum(np.abs(weight).max(1), np.float32(1e-30)) / np.float32(32767)
        rounded = np.rint(weight / self._scale[:, None]).astype(np.int16)
        padded = np.pad(rounded, [(0, -len(weight) % _TILE), (0, 0)])
        self._tiles = np.ascontiguousarray(padded.reshape(-1, _TILE, weight.shape[1]).transpose(0, 2, 1))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return _multiply(x, self._tiles)[:, : len(self._bias)] * self._scale + self._bias


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(1, keepdims=True)
    # The floor avoids denormal numbers, which are slow.
    return shifted - np.log(np.exp(np.maximum(shifted, -60)).sum(1, keepdims=True))


class Emission(NamedTuple):
    """A token other than blank, as a search emits it."""

    token: int
    frame: int
    duration: int
    """In frames."""
    log_prob: float
    """The model's own, without the duration's, an LM or a bonus."""


class TdtHead:
    """The head's layers, from weights under transformers' names, but with blank as token 0. It keeps no state.

    The predictor's state is [1 + 2 · layers, width]: its projected output, and each layer's hidden state and cell.
    """

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self.durations = np.asarray(weights["durations"], np.int64)
        self.max_symbols = int(weights["max_symbols_per_step"])
        self._embedding = weights["decoder.embedding.weight"]
        self._layers = []
        for layer in range(sum(name.startswith("decoder.lstm.weight_ih") for name in weights)):
            names = (
                f"decoder.lstm.{kind}_l{layer}" for kind in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            )
            of_input, of_hidden, input_bias, hidden_bias = (weights[name] for name in names)
            self._layers.append(_Linear(np.hstack([of_input, of_hidden]), input_bias + hidden_bias))
        self._projector, self._output = (
            _Linear(weights[f"{name}.weight"], weights[f"{name}.bias"])
            for name in ("decoder.decoder_projector", "joint.head")
        )
        zeros = np.zeros((1, 1 + 2 * len(self._layers), self._embedding.shape[1]), np.float32)
        self.start = self.predict(zeros, [0])[0]
        """The predictor's state before the first token."""

    def predict(self, states: np.ndarray, tokens: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the predictor's states after one more token each."""
        after = np.empty_like(states)
        x = self._embedding[tokens]
        for index, layer in enumerate(self._layers):
            hidden, cell = 1 + 2 * index, 2 + 2 * index
            gates = layer(np.hstack([x, states[:, hidden]])).reshape(len(x), 4, x.shape[1])
            admit, keep, _, show = (0.5 + 0.5 * np.tanh(0.5 * gates)).transpose(1, 0, 2)  # the sigmoid
            after[:, cell] = keep * states[:, cell] + admit * np.tanh(gates[:, 2])
            after[:, hidden] = x = show * np.tanh(after[:, cell])
        after[:, 0] = self._projector(x)
        return after

    def join(self, frames: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log probabilities of tokens and of durations, with a row for each of the predictor's states.

        `frames` is one frame of the encoder's projected output, or one for each state.
        """
        logits = self._output(np.maximum(frames + states[:, 0], 0, dtype=np.float32))
        return _log_softmax(logits[:, : -len(self.durations)]), _log_softmax(
            logits[:, -len(self.durations) :]
        )

    def search_greedily(
        self, every_encoded: Sequence[np.ndarray], penalties: np.ndarray
    ) -> list[list[Emission]]:
        """Return the tokens of a batch of utterances, taking the likeliest token and duration at each step.

        `penalties`, [tokens], are subtracted from the log probabilities before the choice.
        """
        emitted: list[list[Emission]] = [[] for _ in every_encoded]
        lengths = np.array([len(encoded) for encoded in every_encoded])
        frames = np.zeros_like(lengths)
        symbols = np.zeros_like(lengths)
        states = np.stack([self.start] * len(lengths))
        while len(rows := np.flatnonzero(frames < lengths)):
            encoded = np.stack([every_encoded[row][frames[row]] for row in rows.tolist()])
            log_probs, of_durations = self.join(encoded, states[rows])
            tokens = (log_probs - penalties).argmax(1)
            must_move = (tokens == 0) | (symbols[rows] + 1 >= self.max_symbols)
            durations = np.maximum(self.durations[of_durations.argmax(1)], must_move)
            (emitting,) = tokens.nonzero()
            for at in emitting:
                token, row = int(tokens[at]), rows[at]
                emitted[row].append(
                    Emission(token, int(frames[row]), int(durations[at]), float(log_probs[at, token]))
                )
            if len(emitting):
                states[rows[emitting]] = self.predict(states[rows[emitting]], tokens[emitting])
            symbols[rows] = np.where(durations, 0, symbols[rows] + 1)
            frames[rows] += durations
        return emitted
