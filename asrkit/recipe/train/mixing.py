"""How much of each training set an epoch holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded

_MOST_UTTERANCES = 10**8
"""The limit for one epoch. Planning an epoch takes about 50 bytes for each utterance."""


@dataclass(frozen=True)
class MixConfig:
    set_weights: tuple[str, ...] = ()
    """How often an epoch goes through each training set, such as train=3,labelled=0.5. The default is once."""
    set_temperature: float = bounded(1.0, 0.1, 1000)
    """Sample each training set in proportion to hours^(1 / temperature): 1 keeps the natural shares, and 5 makes
    them nearly equal. The epoch keeps its length. set_weights multiply the result."""

    def given_weights(self, names: Sequence[str]) -> dict[str, float]:
        """Return the weight of each of these sets, leaving out those with weight 0.

        >>> MixConfig(("a=2.5", "c=0")).given_weights(["a", "b", "c"])
        {'a': 2.5, 'b': 1.0}
        """
        weights = dict.fromkeys(names, 1.0)
        for entry in self.set_weights:
            name, _, number = entry.rpartition("=")
            try:
                weight = float(number)
            except ValueError:
                weight = math.nan
            if name not in weights or not 0 <= weight < math.inf:
                raise AsrkitError(
                    f'--set-weights: "{entry}" must be a training set ({", ".join(names)}), = and a number '
                    "from 0 up, such as 0.5."
                )
            weights[name] = weight
        if not any(weights.values()):
            raise AsrkitError("--set-weights leaves nothing to train on. Give one set a weight above 0.")
        return {name: weight for name, weight in weights.items() if weight}


class Mix:
    def __init__(
        self, given: Sequence[float], temperature: float, set_numbers: np.ndarray, frames: np.ndarray
    ) -> None:
        """`given` has each set's weight. `set_numbers` and `frames` have each utterance's set and length."""
        self._members = [np.flatnonzero(set_numbers == number) for number in range(len(given))]
        set_frames = np.bincount(set_numbers, frames, len(given))
        tempered = set_frames.clip(min=1) ** (1 / temperature - 1)
        self.weights = np.array(given) * tempered * (set_frames.sum() / (set_frames @ tempered))
        """[sets]: how often an epoch goes through each set."""
        self._counts = [math.ceil(round(w * len(each), 6)) for w, each in zip(self.weights, self._members)]
        if sum(self._counts) > _MOST_UTTERANCES:
            raise AsrkitError(
                f"an epoch would have over {_MOST_UTTERANCES:,} utterances. Lower the weights, and raise --num-epochs."
            )

    def draw(self, seed: int, epoch: int) -> np.ndarray:
        """Return the indices of one epoch's utterances. A weight above 1 repeats some.

        For the fractional part of a weight, each epoch takes the next utterances from one fixed random order. So
        the use counts of a set's utterances never differ by more than one.
        """
        parts = []
        for number, (members, count) in enumerate(zip(self._members, self._counts)):
            whole, rest = divmod(count, max(1, len(members)))
            parts.append(np.tile(members, whole))
            if rest:
                order = np.random.default_rng([seed, 0, 4, number]).permutation(members)
                parts.append(order.take(np.arange((epoch - 1) * rest, epoch * rest), mode="wrap"))
        return np.concatenate(parts)
