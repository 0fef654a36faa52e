"""decode.py --chunk-ms: utterances go through the model and the search a chunk at a time, as they would live."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from rapidfuzz.distance import Prefix

from asrkit.core.progress import progress
from asrkit.data.features import FRAME_SHIFT
from asrkit.data.utterances import Utterance
from asrkit.decoding.alignment.forced import SpeltWord, align_words
from asrkit.decoding.live import LiveDecoder
from asrkit.decoding.pipeline import Pipeline
from asrkit.inference.loading.source import ChunkNetwork
from asrkit.inference.loading.torch_sources import torch_chunks
from asrkit.inference.prepared.evaluation import System


class LiveResults(NamedTuple):
    hyps: list[list[str]]
    delays: list[float]
    """For each word, the seconds of audio from its end until it was shown for good. Computing is not counted."""

    def delay_line(self) -> str:
        if not self.delays:
            return "word delay: no words"
        median, late = 1000 * np.percentile(self.delays, [50, 90])
        return f"word delay: median {median:.0f} ms, 90th percentile {late:.0f} ms"


def _shown_at(
    features: np.ndarray, network: ChunkNetwork, decoder: LiveDecoder
) -> tuple[list[str], list[float]]:
    """Return the words, and the time from which each stood in the results, with all before it as they stayed."""
    state = network.initial_state
    settled: list[str] = []
    shown: list[str] = []
    times: list[float] = []
    for start in range(0, len(features), network.frames):
        end = min(start + network.frames, len(features))
        output, state = network.run(features[start:end], state)
        settled += [word.text for word in decoder.advance(output).words]
        if end == len(features):
            settled += [word.text for word in decoder.end_utterance().words]
        now = settled + [word.text for word in decoder.unsettled]
        kept = Prefix.similarity(shown, now)
        times[kept:] = [end * FRAME_SHIFT] * (len(now) - kept)
        shown = now
    return shown, times


def decode_live(
    system: System, pipeline: Pipeline, utterances: Sequence[Utterance], chunk_ms: int
) -> LiveResults:
    """A word's true end is taken from the model's alignment when it hears the whole utterance."""
    model = system.model
    network = torch_chunks(model, chunk_ms)
    speller = system.speller
    frame_seconds = system.frame_seconds
    loader = model.loader
    detour = pipeline.graph.detour
    listed = dict(zip(detour.words, detour.spellings)) if detour else {}
    results = LiveResults([], [])
    for utterance in progress(utterances, "streaming", unit="utterances"):
        features = loader(utterance)
        words, times = _shown_at(features, network, LiveDecoder(pipeline, speller, frame_seconds))
        results.hyps.append(words)

        (whole,) = model.forward(torch.tensor(features)[None], torch.tensor([len(features)]))
        spelt = [SpeltWord(word, listed.get(word) or speller(word)) for word in words]
        aligned = align_words(whole.log_probs, spelt, speller, frame_seconds) or []
        results.delays.extend(time - word.end for time, word in zip(times, aligned))
    return results
