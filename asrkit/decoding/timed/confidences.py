"""From a decoding result to words with times and confidences."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from asrkit.decoding.alignment.forced import align_decoded
from asrkit.decoding.lattices import Lattice, LatticeScales
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import DecodeResult, Emissions
from asrkit.decoding.timed.calibration import OF_EMISSIONS, probabilities, word_evidence
from asrkit.decoding.timed.words import Token, Word
from asrkit.lang.lexicon.tokenizer import Tokenizer


def _label_posteriors(
    lattice: Lattice, weights: LatticeScales, labels: np.ndarray, frames: np.ndarray
) -> np.ndarray:
    """Return the lattice posterior of each label of a path, [labels].

    It sums the arcs that have the same label and lie between the frames of the previous and the next label. Two equal
    labels in a row divide the frames between them in the middle.
    """
    arc_posteriors = lattice.posteriors(lattice.scores(weights))
    arc_frames = lattice.frame[lattice.target]
    middles = np.where(labels[1:] == labels[:-1], (frames[1:] + frames[:-1]) / 2, np.nan)
    earliest = np.append(-1, np.fmax(frames[:-1], middles))
    latest = np.append(np.fmin(frames[1:], middles + 0.25), np.inf)
    posteriors = []
    for label, after, before in zip(labels, earliest, latest):
        is_same = (lattice.label == label) & (arc_frames > after) & (arc_frames < before)
        posteriors.append(min(1.0, arc_posteriors[is_same].sum()))
    return np.array(posteriors)


def _align_result(
    result: DecodeResult,
    log_probs: np.ndarray,
    pipeline: Pipeline,
    tokenizer: Tokenizer,
    frame_seconds: float,
) -> list[Word]:
    groups = pipeline.graph.group(result.labels)
    return align_decoded(log_probs, groups, tokenizer, frame_seconds, pipeline.scales["blank_penalty"])


def _emitted_words(
    texts: Sequence[str], emissions: Emissions, tokens: Sequence[str], frame_seconds: float
) -> tuple[list[Word], np.ndarray]:
    """Return words timed by the frames at which their tokens were emitted, and their `word_evidence`.

    Punctuation and a lone ▁ are not spoken, so they count towards neither.
    """
    names = [tokens[token] for token in emissions.tokens]
    is_spoken = np.array([any(map(str.isalnum, name)) for name in names], bool)
    starts = (emissions.frames * frame_seconds).tolist()
    ends = ((emissions.frames + np.maximum(emissions.durations, 1)) * frame_seconds).tolist()
    words = []
    measures = []
    for index, text in enumerate(texts):
        is_own = emissions.words == index
        own = np.flatnonzero(is_own & is_spoken if is_spoken[is_own].any() else is_own)
        spoken = tuple(Token(names[i], starts[i], ends[i]) for i in own)
        each = np.exp(emissions.log_probs[own])
        words.append(Word(text, spoken[0].start, spoken[-1].end, float(each.prod()), spoken))
        measures.append((each.prod(), each[0], each.min(), len(own)))
    return words, word_evidence(*np.array(measures).T) if words else np.zeros((0, len(OF_EMISSIONS)))


def words_with_evidence(
    result: DecodeResult,
    log_probs: np.ndarray,
    pipeline: Pipeline,
    tokenizer: Tokenizer,
    frame_seconds: float,
) -> tuple[list[Word], np.ndarray]:
    """Return the timed words of a result that has a lattice or emissions, and their `word_evidence`."""
    if result.emissions is not None:
        words, evidence = _emitted_words(result.words, result.emissions, pipeline.graph.tokens, frame_seconds)
        if (
            not pipeline.search.needs_encoder
        ):  # a CTC token may last several frames, and its emission is the first
            words = _align_result(result, log_probs, pipeline, tokenizer, frame_seconds)
        return words, evidence[: len(words)]
    assert result.lattice is not None
    words = _align_result(result, log_probs, pipeline, tokenizer, frame_seconds)
    if not words:
        return [], np.zeros((0, len(pipeline.calibration)))
    of_labels = _label_posteriors(
        result.lattice, pipeline.lattice_weights, result.labels, result.label_frames
    )
    posteriors = [
        of_labels[group.labels].min() for group in pipeline.graph.group(result.labels)[: len(words)]
    ]
    best = np.exp(log_probs.max(1))
    peaks = [
        best[round(word.start / frame_seconds) : round(word.end / frame_seconds)].min() for word in words
    ]
    fits = [word.confidence for word in words]
    num_tokens = [len(word.tokens) for word in words]
    return words, word_evidence(*map(np.array, (posteriors, fits, peaks, num_tokens)))


def timed_words(
    result: DecodeResult,
    log_probs: np.ndarray,
    pipeline: Pipeline,
    tokenizer: Tokenizer,
    frame_seconds: float,
) -> list[Word]:
    """Return the words that `pipeline` found in `log_probs`, [frames, tokens], with times and confidences.

    Without a lattice or emissions, a word's confidence is its acoustic fit alone.
    """
    if result.lattice is None and result.emissions is None:
        return _align_result(result, log_probs, pipeline, tokenizer, frame_seconds)
    words, evidence = words_with_evidence(result, log_probs, pipeline, tokenizer, frame_seconds)
    calibration = (
        pipeline.calibration if result.emissions is None else pipeline.fitted_calibration or OF_EMISSIONS
    )
    confidences = probabilities(evidence, calibration).tolist()
    return [dataclasses.replace(word, confidence=each) for word, each in zip(words, confidences)]
