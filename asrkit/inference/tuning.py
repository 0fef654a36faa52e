"""Choosing a pipeline's scales and phrase bonus, and judging its confidences, on outputs with references."""

from __future__ import annotations

import dataclasses
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from asrkit.core.progress import progress
from asrkit.decoding.biasing.phrases import DEFAULT_PHRASE_SCALE, with_phrases
from asrkit.decoding.lattices import LatticeScales
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import DecodeResult, NetworkOutput
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.decoding.timed.calibration import Calibration, area_under_curve, calibration_error, probabilities
from asrkit.decoding.timed.confidences import words_with_evidence
from asrkit.lang.grammars.grammar import GrammarWord
from asrkit.lang.grammars.phrase_lists import Phrase, phrase_grammar
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.scoring.error_rates import GAP, count_pairs, pair_words

_MOST_STEPS = 12
_HOLD = 0.1
_FIRM_HOLD = 0.5
"""For a second pass that only exchanges the n-gram, and so starts from scales that were tuned on the same words."""
_LOWEST_LM_SCALE = 0.001
_FEWEST_RARE_WORDS = 30
_MOST_RARE_WORDS = 150
_NUM_DISTRACTORS = 850
"""Listed words that are never spoken, as most of a user's list is not in any one recording."""


def narrow_search(config: SearchConfig) -> SearchConfig:
    """Return a search that is several times as quick, and still wide enough to rank scales."""
    return dataclasses.replace(config, beam=0.75 * config.beam, max_active=math.ceil(config.max_active / 4))


def _first_step(name: str) -> float:
    """Return the first step to try: downwards for a scale, and upwards for a penalty."""
    return -0.2 if name.endswith("_scale") else 1.0


def _lowest(name: str) -> float:
    if name == "lm_scale":
        return _LOWEST_LM_SCALE
    return 0.0 if name.endswith("_scale") else -math.inf


def tune_scales(
    errors_with: Callable[[Mapping[str, float]], int],
    start: Mapping[str, float],
    free: Sequence[str],
    hold: float = _HOLD,
) -> tuple[dict[str, float], int]:
    """Return the best values found for the `free` scales, and the errors with them.

    Coordinate descent, in whole steps and then in half steps, on

        errors + hold · √errors · Σ (steps from `start`)²

    A gain grows as the errors and its noise as their root, so a small tuning set leaves the scales near `start`.

    >>> tune_scales(lambda s: int(10 * abs(s["blank_penalty"] - 2.5)), {"blank_penalty": 0}, ["blank_penalty"])
    ({'blank_penalty': 2.5}, 0)
    """
    counted: dict[tuple[float, ...], int] = {}

    def errors(scales: Mapping[str, float]) -> int:
        key = tuple(scales.values())
        if key not in counted:
            counted[key] = errors_with(scales)
        return counted[key]

    def cost(scales: Mapping[str, float]) -> float:
        distance = sum(((scales[name] - start[name]) / _first_step(name)) ** 2 for name in free)
        return errors(scales) + hold * math.sqrt(errors(scales)) * distance

    def descend(scales: dict[str, float], name: str, step: float) -> dict[str, float]:
        for _ in range(_MOST_STEPS):
            moved = scales | {name: round(scales[name] + step, 3)}
            if moved[name] < _lowest(name) or cost(moved) >= cost(scales):
                break
            scales = moved
        return scales

    best = {name: start[name] for name in free}
    for size in (1.0, 0.5):
        for name in free:
            step = size * _first_step(name)
            moved = descend(best, name, step)
            best = moved if moved != best else descend(best, name, -step)
    return best, errors(best)


def tune_pipeline(pipeline: Pipeline, outputs: Sequence[NetworkOutput], quick: bool) -> dict[str, float]:
    """Return every scale, and under "errors" and "words" the counts that they give.

    The first pass is tuned without the scorers, and with a narrower beam if `quick`. Then the second pass is tuned on
    its lattices. Scales that the pipeline was given are not changed.
    """
    refs = [output.ref or [] for output in outputs]

    def tune(
        start: Pipeline,
        names: Sequence[str],
        decode: Callable[[Pipeline], Sequence[DecodeResult]],
        usual: Mapping[str, float],
        hold: float,
    ) -> tuple[dict[str, float], int]:
        with progress(None, "tuning", unit="searches") as bar:

            def errors_with(scales: Mapping[str, float]) -> int:
                results = decode(start.with_scales(scales))
                bar.update()
                return count_pairs(refs, [result.words for result in results]).errors

            free = [name for name in names if name not in start.given_scales]
            return tune_scales(errors_with, start.scales | dict(usual), free, hold)

    config = narrow_search(pipeline.config) if quick else pipeline.config
    first_pass = dataclasses.replace(pipeline, config=config, scorers=())
    usual = pipeline.search.tuning_start if pipeline.has_lm else {}
    scales, errors = tune(
        first_pass, pipeline.search_scale_names, lambda each: each.decode_all(outputs), usual, _HOLD
    )
    pipeline = pipeline.with_scales(scales)
    if pipeline.scorers:
        candidates = pipeline.candidates(outputs)
        names = pipeline.scorer_scale_names
        hold = _FIRM_HOLD if names == list(LatticeScales._fields) else _HOLD
        scales, errors = tune(pipeline, names, lambda each: list(map(each.choose, candidates)), {}, hold)
        pipeline = pipeline.with_scales(scales)
    return pipeline.scales | {"errors": errors, "words": sum(map(len, refs))}


def tune_phrase_scale(
    pipeline: Pipeline, outputs: Sequence[NetworkOutput], tokenizer: Tokenizer, training_words: Iterable[str]
) -> float:
    """Return the bonus per token that gives the fewest errors with a made-up list of phrases.

    The list has words of the references that training lacks, and as distractors, words that training has once.
    """
    refs = [output.ref or [] for output in outputs]
    counts = Counter(training_words)
    spoken = {word for ref in refs for word in ref}
    rare = sorted(word for word in spoken if word not in counts and tokenizer.tokenize_leniently(word))
    if len(rare) < _FEWEST_RARE_WORDS:
        return DEFAULT_PHRASE_SCALE
    distractors = sorted(word for word, count in counts.items() if count == 1 and word not in spoken)
    generator = random.Random(0)
    listed = generator.sample(rare, min(len(rare), _MOST_RARE_WORDS))
    listed += generator.sample(distractors, min(len(distractors), _NUM_DISTRACTORS))
    words = [GrammarWord(word, tuple(tokenizer.tokenize_leniently(word)), word) for word in listed]
    grammar = phrase_grammar([Phrase([word], 1.0) for word in words if word.spellings])
    config = pipeline.config if pipeline.is_greedy else narrow_search(pipeline.config)
    first_pass = dataclasses.replace(pipeline, config=config, scorers=())

    def errors_with(scales: Mapping[str, float]) -> int:
        results = with_phrases(first_pass.with_scales(scales), grammar, tokenizer).decode_all(outputs)
        return count_pairs(refs, [result.words for result in results]).errors

    best, _ = tune_scales(errors_with, {"phrase_scale": DEFAULT_PHRASE_SCALE}, ["phrase_scale"])
    return best["phrase_scale"]


class CalibrationWords(NamedTuple):
    """The recognised words of some utterances: the features of their confidences, and whether each is right."""

    evidence: np.ndarray
    is_right: np.ndarray
    utterance: np.ndarray
    """The index of each word's utterance."""

    @classmethod
    def of(
        cls,
        results: Sequence[DecodeResult],
        outputs: Sequence[NetworkOutput],
        pipeline: Pipeline,
        tokenizer: Tokenizer,
        frame_seconds: float,
    ) -> CalibrationWords:
        """The `results` must have lattices."""
        parts = []
        is_right = []
        utterance = []
        for index, (result, output) in enumerate(zip(results, outputs)):
            words, evidence = words_with_evidence(
                result, output.log_probs, pipeline, tokenizer, frame_seconds
            )
            pairs = pair_words(output.ref or [], [word.text for word in words])
            parts.append(evidence)
            is_right += [ref == hyp for ref, hyp in pairs if hyp != GAP]
            utterance += [index] * len(words)
        return cls(np.concatenate(parts), np.array(is_right, bool), np.array(utterance, int))

    def _means(self, values: np.ndarray) -> np.ndarray:
        counts = np.bincount(self.utterance)
        return np.bincount(self.utterance, values)[counts > 0] / counts[counts > 0]

    def utterance_confidences(self, calibration: Calibration) -> dict[int, float]:
        means = self._means(probabilities(self.evidence, calibration))
        return dict(zip(np.unique(self.utterance).tolist(), means.tolist()))

    def describe(self, calibration: Calibration) -> str:
        if self.is_right.all() or not self.is_right.any():
            return "confidences: they cannot be judged without both right words and wrong ones"
        confidences = probabilities(self.evidence, calibration)
        of_utterances = calibration_error(self._means(confidences), self._means(self.is_right))
        return (
            f"confidences: calibration error {calibration_error(confidences, self.is_right):.3f} for words and "
            f"{of_utterances:.3f} for utterances; area under the ROC curve "
            f"{area_under_curve(confidences, self.is_right):.3f}"
        )
