"""The input and the result of decoding one utterance."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asrkit.decoding.lattices import Lattice


class NetworkOutput(NamedTuple):
    """The network's output for one utterance."""

    log_probs: np.ndarray
    """[frames, tokens], with blank first."""
    encoded: np.ndarray | None = None
    """The encoder's output, [frames, width], if the head's search or a scorer needs it."""
    ref: Sequence[str] | None = None
    """The reference's words, for the oracle."""


class Emissions(NamedTuple):
    """The tokens of a path, punctuation included and blank not. Each array is [tokens of the path]."""

    tokens: np.ndarray
    frames: np.ndarray
    durations: np.ndarray
    """In frames."""
    log_probs: np.ndarray
    """The model's own, without an LM or a bonus."""
    words: np.ndarray
    """The index of each token's word in the result's `words`."""


class DecodeResult(NamedTuple):
    """The best path of one utterance, from any search and after any scorers."""

    words: list[str]
    labels: np.ndarray
    """The path's output labels, which index the graph's words. A word spelt in pieces has several."""
    label_frames: np.ndarray
    """For each label, a frame within its word."""
    complete: bool
    """False if no path has reached a final state, and this is the best partial one."""
    lattice: Lattice | None = None
    """The lattice that holds the path, if one was made."""
    emissions: Emissions | None = None
    """Given by a search over word pieces. They give the confidences, and without a CTC layer the times too."""
