"""Fitting and measuring confidences, on outputs with references."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import DecodeResult, NetworkOutput
from asrkit.decoding.timed.calibration import Calibration, area_under_curve, calibration_error, probabilities
from asrkit.decoding.timed.confidences import words_with_evidence
from asrkit.lang.lexicon.speller import Speller
from asrkit.scoring.error_rates import GAP, align_words


class JudgedWords(NamedTuple):
    """The recognised words of some utterances."""

    evidence: np.ndarray
    is_right: np.ndarray
    utterance: np.ndarray
    """Each word's, by its index."""

    @classmethod
    def of(
        cls,
        results: Sequence[DecodeResult],
        outputs: Sequence[NetworkOutput],
        pipeline: Pipeline,
        speller: Speller,
        frame_seconds: float,
    ) -> JudgedWords:
        """The `results` must have lattices."""
        parts = []
        is_right = []
        utterance = []
        for index, (result, output) in enumerate(zip(results, outputs)):
            words, evidence = words_with_evidence(result, output.log_probs, pipeline, speller, frame_seconds)
            pairs = align_words(output.ref or [], [word.text for word in words])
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

    def line(self, calibration: Calibration) -> str:
        if self.is_right.all() or not self.is_right.any():
            return "confidences: they cannot be judged without both right words and wrong ones"
        confidences = probabilities(self.evidence, calibration)
        of_utterances = calibration_error(self._means(confidences), self._means(self.is_right))
        return (
            f"confidences: calibration error {calibration_error(confidences, self.is_right):.3f} for words and "
            f"{of_utterances:.3f} for utterances; area under the ROC curve "
            f"{area_under_curve(confidences, self.is_right):.3f}"
        )
