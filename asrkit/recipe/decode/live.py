"""decode.py --chunk-ms: utterances go through the model and the search a chunk at a time, as they would live."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from rapidfuzz.distance import Prefix

from asrkit.core.progress import progress
from asrkit.data.features import FRAME_SHIFT
from asrkit.data.utterances import Utterance
from asrkit.decoding.alignment.forced import TokenizedWord, align_words
from asrkit.decoding.live import LiveDecoder
from asrkit.decoding.pipeline import Pipeline
from asrkit.inference.model_parts import Network
from asrkit.inference.prepared_sets import PreparedSets


def _stream(
    features: np.ndarray, network: Network, frames: int, decoder: LiveDecoder
) -> tuple[list[str], list[float]]:
    """Return the words, and for each the time from which the partial results kept it and all words before it."""
    state = None
    settled: list[str] = []
    shown: list[str] = []
    times: list[float] = []
    for start in range(0, len(features), frames):
        end = min(start + frames, len(features))
        output, state = network.run_chunk(features[start:end], frames, state)
        settled += [word.text for word in decoder.advance(output).words]
        if end == len(features):
            settled += [word.text for word in decoder.end_utterance().words]
        now = settled + [word.text for word in decoder.unsettled]
        kept = Prefix.similarity(shown, now)
        times[kept:] = [end * FRAME_SHIFT] * (len(now) - kept)
        shown = now
    return shown, times


def decode_live(
    data: PreparedSets, pipeline: Pipeline, utterances: Sequence[Utterance], chunk_ms: int
) -> tuple[dict[str, list[str]], str]:
    """Return each utterance's words by its id, and a line about their latency.

    A word's latency is the audio that passes from its end until it is final in the partial results. Its end comes
    from aligning the whole utterance with the same model. Computing time is not counted.
    """
    network = data.network
    frames = network.chunk_frames(chunk_ms)
    tokenizer = data.language.tokenizer
    loader = network.loader
    phrases = pipeline.graph.context_graph
    listed = dict(zip(phrases.words, phrases.spellings)) if phrases else {}
    hyps = {}
    delays: list[float] = []
    for utterance in progress(utterances, "streaming", unit="utterances"):
        features = loader(utterance)
        words, times = _stream(
            features, network, frames, LiveDecoder(pipeline, tokenizer, network.frame_seconds)
        )
        hyps[utterance.id] = words

        (whole,) = network.run_batch(torch.tensor(features)[None], torch.tensor([len(features)]))
        spelt = [TokenizedWord(word, listed.get(word) or tokenizer(word)) for word in words]
        aligned = align_words(whole.log_probs, spelt, tokenizer, network.frame_seconds) or []
        delays.extend(time - word.end for time, word in zip(times, aligned))
    if not delays:
        return hyps, "word delay: no words"
    median, late = 1000 * np.percentile(delays, [50, 90])
    return hyps, f"word delay: median {median:.0f} ms, 90th percentile {late:.0f} ms"
