"""What `Transcriber` needs of a model, wherever it comes from and whatever runs it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from asrkit.data.features import FeatureConfig, FeatureFunction
from asrkit.decoding.biasing.boosting import DEFAULT_PHRASE_SCALE
from asrkit.decoding.ctc_decoder import TokenTable
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.fsa.token_lm import TokenLm
from asrkit.inference.vad.segmenter import AudioProfile
from asrkit.lang.lexicon.speller import Speller

Network = Callable[[np.ndarray, int], NetworkOutput]
"""From samples and their rate to the output, whose columns `TokenTable.arrange` has yet to put in order."""


class ChunkNetwork(NamedTuple):
    """A streaming model that takes one chunk at a time."""

    features: FeatureConfig
    compute_features: FeatureFunction
    frames: int
    """The input frames of a chunk."""
    initial_state: Any
    run: Callable[[np.ndarray, Any], tuple[NetworkOutput, Any]]
    """From a chunk's features, [up to `frames`, size], and the state to its output and the next state."""


def padded_chunk(features: np.ndarray, frames: int) -> np.ndarray:
    """Return a batch of one, [1, frames, size]."""
    return np.pad(features, [(0, frames - len(features)), (0, 0)])[None]


class Source(NamedTuple):
    network: Network
    frame_seconds: float
    table: TokenTable
    speller: Speller
    pipeline: Callable[[], Pipeline]
    """Loads the graph, and may have to tune the scales. Alignment needs neither."""
    profile: Callable[[], AudioProfile]
    token_lm: TokenLm | None = None
    """The P that the model was trained with, if torch runs it."""
    chunks: Callable[[int], ChunkNetwork] | None = None
    """Returns the network for chunks of up to so many milliseconds."""
    phrase_scale: Callable[[], float] = lambda: DEFAULT_PHRASE_SCALE
    """Returns the bonus of a phrase's token, and may have to tune it."""
