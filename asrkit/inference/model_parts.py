"""The two parts of a `Model`: the network that runs on audio, and the language that turns its output into words.

A new family of models is a subclass of `Network` and a call of `register_family`. Nothing here imports torch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.data.audio.levels import normalize_level
from asrkit.data.audio.stream import AudioStream
from asrkit.data.features import FeatureConfig, numpy_features
from asrkit.decoding.alignment.boundaries import boundary_cues, refine_boundaries
from asrkit.decoding.ctc_decoder import TokenTable
from asrkit.decoding.ngram_rescoring import NgramScorer
from asrkit.decoding.pipeline import Pipeline, PipelineConfig, find_search
from asrkit.decoding.result import DecodeResult, NetworkOutput
from asrkit.decoding.timed.confidences import timed_words
from asrkit.decoding.timed.words import Transcription, Word, shift_word
from asrkit.fsa.token_lm import TokenLm
from asrkit.inference.vad import AudioProfile, SpeechSegmenter
from asrkit.inference.windows import Window, WindowQueue, elapsed, recognize_by_window
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.lexicon.tokenizer import Tokenizer

if TYPE_CHECKING:
    from asrkit.models.acoustic import ModelConfig
    from asrkit.models.language.causal_lm import CausalLm

Capability = Literal["transcription", "frame scores", "alignment", "streaming", "training"]
_CUE_FEATURES = FeatureConfig(num_mel_bins=24)


def audio_cues(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return the `boundary_cues` of mono audio."""
    return boundary_cues(numpy_features(normalize_level(samples, rate), rate, _CUE_FEATURES))


class Network:
    """The part of a model that runs on audio. A subclass lists its `capabilities`, and fills in each one's section."""

    capabilities: frozenset[Capability] = frozenset({"transcription"})
    reasons: Mapping[Capability, str] = {}
    """For a capability that it lacks, an error message that says more than the general one."""

    def __init__(self, name: str) -> None:
        self.name = name
        """What messages call the model."""

    def prepare_inference(self) -> None:
        """Convert the loaded weights for inference. It is not called for a model that is loaded to be trained."""

    def load_weights(self) -> None:
        """Do the slow part of loading. It is skipped if `capabilities` already show that a command must refuse."""

    # Transcription. A network with frame scores needs no more for it.

    def transcribe(self, samples: np.ndarray, rate: int) -> list[Word]:
        """Return the words in up to 36 s of mono audio, timed from the first sample."""
        raise NotImplementedError

    def transcribe_recording(
        self,
        stream: AudioStream,
        segmenter: SpeechSegmenter | None,
        condition: Callable[[np.ndarray, int], np.ndarray],
    ) -> Transcription:
        """Return the words of one channel of any length. By default `transcribe` gets each conditioned window."""

        def recognize(windows: Sequence[Window]) -> list[list[Word]]:
            return [self.transcribe(condition(each.samples, each.rate), each.rate) for each in windows]

        words, skipped = recognize_by_window(stream, WindowQueue(recognize), shift_word, segmenter)
        return Transcription(words(), elapsed(stream), skipped)

    # Frame scores, which asrkit's searches decode with graphs, LMs, phrases and grammars.
    # A network without a CTC layer leaves `log_probs` empty, and overrides `time_words`.

    tokens: Sequence[str]
    """The name of each output class."""
    frame_seconds: float
    head_search = "ctc"
    """The name of the registered search that decodes it."""
    token_lm: TokenLm | None = None
    """The token LM P of a model trained with LF-MMI, whose outputs are meaningless without it."""
    batch_seconds = 0.0
    """How much audio `compute_outputs` should get at once."""
    aligns_by_letters = False
    """Whether a text is aligned to the letters of the network's own words, and not by a CTC layer."""
    language: str | None = None
    """The code of the language that it is held to."""

    @cached_property
    def table(self) -> TokenTable:
        """Says which class is blank and which separates words. By default blank is first, and ▁ begins a word."""
        return TokenTable(self.tokens)

    def compute_output(self, samples: np.ndarray, rate: int) -> NetworkOutput:
        """Return the output for mono audio. The columns of `log_probs` are in the order of `tokens`."""
        raise NotImplementedError

    def compute_outputs(self, audio: Sequence[tuple[np.ndarray, int]]) -> list[NetworkOutput]:
        """Return `compute_output` of each (samples, rate). A network that gains from batches overrides it."""
        return [self.compute_output(samples, rate) for samples, rate in audio]

    def head_weights(self) -> Mapping[str, np.ndarray]:
        """Return the weights from which the search is built."""
        return {}

    def time_words(
        self, result: DecodeResult, output: NetworkOutput, pipeline: Pipeline, tokenizer: Tokenizer
    ) -> list[Word]:
        """Return the result's words with times and confidences, by default from a forced CTC alignment."""
        return timed_words(result, output.log_probs, pipeline, tokenizer, self.frame_seconds)

    def refine_times(self, words: list[Word], cues: np.ndarray, tokenizer: Tokenizer) -> list[Word]:
        """Move the words' boundaries to the edges of their sounds. `cues` are the `audio_cues` of their audio."""
        return (
            refine_boundaries(words, cues, tokenizer.by_pieces) if "alignment" in self.capabilities else words
        )

    # Streaming.

    features: FeatureConfig

    def compute_features(self, samples: np.ndarray, rate: int, config: FeatureConfig) -> np.ndarray:
        """Return [frames, size]."""
        raise NotImplementedError

    def chunk_frames(self, chunk_ms: int) -> int:
        """Return the number of input frames in the longest chunk of at most `chunk_ms` that the network takes."""
        raise NotImplementedError

    def run_chunk(self, features: np.ndarray, frames: int, state: Any) -> tuple[NetworkOutput, Any]:
        """Return the output for one chunk's features, [up to `frames`, size], and the next state. The first is None."""
        raise NotImplementedError

    # Training: what --init-from reads, with `features` and `tokens`.

    config: ModelConfig
    weights: Mapping[str, Any]
    """Tensors, under the names that they have in a checkpoint."""
    token_set: str
    """phone, char, bpe_N, or pretrained for a model that can be trained under its own head."""
    folder: Path
    """For the token set pretrained: where the model's config.json and tokenizer.json are."""
    head_settings: Mapping[str, Any] = {}
    """The settings of train.py that give a new run the same layers after the encoder."""


def pad_chunk(features: np.ndarray, frames: int) -> np.ndarray:
    """Return a batch of one chunk, [1, frames, size]."""
    return np.pad(features, [(0, frames - len(features)), (0, 0)])[None]


class Language:
    """A model's lexicon, decoding graph and LMs, with the settings for decoding through them.

    This base class serves a model that brings only its tokens, and decodes it greedily. An export and a run of
    train.py each have a subclass.
    """

    folder = Path()
    """The lang_*/ folder or the export."""
    is_tunable = False
    """Whether there is a tuning set on which to choose the scales."""

    def __init__(self, network: Network) -> None:
        self.network = network

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.network.table.tokenizer()

    @cached_property
    def decoding(self) -> PipelineConfig:
        name = self.network.head_search
        return PipelineConfig("ctc-decoding", name, find_search(name).default_config)

    @cached_property
    def graph(self) -> DecodingGraph:
        return self.network.table.greedy_graph()

    @property
    def pieces_folder(self) -> Path:
        """For the token set pretrained: where config.json and tokenizer.json are."""
        return self.network.folder

    def make_pipeline(self, **fields: Any) -> Pipeline:
        return Pipeline(**fields)

    def load_larger_lm(self) -> NgramScorer:
        """Return the n-gram LM of the second pass."""
        raise NotImplementedError

    def load_neural_lm(self) -> CausalLm:
        raise NotImplementedError

    def audio_profile(self) -> AudioProfile:
        """Return what the model's training audio was like, for the voice activity detector."""
        return AudioProfile()


Family = Callable[[str, Mapping[str, Any], str | None], Network]
FAMILIES: dict[str, Family] = {}


def register_family(model_type: str, family: Family) -> None:
    """Load with `family` every Hugging Face model, or folder like one, whose config.json has this `model_type`.

    `family` is usually a subclass of `Network`. It is called with the model's name or folder, the contents of
    config.json, and the `--language` or None.
    """
    if FAMILIES.setdefault(model_type, family) is not family:
        raise AsrkitError(f'there is already a family for the model type "{model_type}". Leave one out.')
