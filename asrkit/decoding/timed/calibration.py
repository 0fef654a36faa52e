"""Turning what speaks for a word into the probability that it is right, by logistic regression."""

from __future__ import annotations

import numpy as np

Calibration = tuple[float, ...]
"""A factor for each column of `word_evidence`."""

WITH_LM: Calibration = (0.04, 0.78, -0.12, 0.07, -0.29, 0.03)
WITHOUT_LM: Calibration = (-2.4, 1.02, 0.1, 0.19, 0.1, 0.08)
"""For models without a tuning set. The first was fitted to small.yaml on LibriSpeech's dev-clean, and the second to
facebook/wav2vec2-base-960h on parts of dev-clean and of speechocean's training set."""

_SURE = 1e-3
"""Probabilities are kept this far from 0 and 1."""
_PRIOR_WEIGHT = 2.0
_FEWEST_OF_EACH = 20
"""With fewer right words or wrong ones, nothing is fitted."""
_NEWTON_STEPS = 100
_BINS = 10


def _logit(probabilities: np.ndarray) -> np.ndarray:
    kept = np.clip(probabilities, _SURE, 1 - _SURE)
    return np.log(kept / (1 - kept))


def _of_neighbours(values: np.ndarray) -> np.ndarray:
    padded = np.pad(values, 1, "edge")
    return (padded[:-2] + padded[2:]) / 2


def word_evidence(
    posteriors: np.ndarray, fits: np.ndarray, sureness: np.ndarray, num_tokens: np.ndarray
) -> np.ndarray:
    """Return [words, 6], from these of an utterance's words.

    Args:
        posteriors: the share of the lattice's paths that have the word.
        fits: how much of the best free reading's probability it keeps, per token.
        sureness: the probability of the best token, on the word's least sure frame.
    """
    log_odds = _logit(posteriors)
    log_fits = np.log(np.maximum(fits, _SURE))
    columns = [log_odds, log_fits, _logit(sureness), np.log(num_tokens), _of_neighbours(log_odds)]
    return np.column_stack([np.ones(len(fits)), *columns])


def probabilities(evidence: np.ndarray, calibration: Calibration | np.ndarray) -> np.ndarray:
    return (1 + np.tanh(evidence @ calibration / 2)) / 2


def fit_calibration(evidence: np.ndarray, is_right: np.ndarray, prior: Calibration) -> Calibration:
    """Return the likeliest factors, drawn a little towards `prior`."""
    if min(is_right.sum(), (~is_right).sum()) < _FEWEST_OF_EACH:
        return prior
    # Böhning's bound on the Hessian makes every step an ascent.
    curvature = evidence.T @ evidence / 4 + _PRIOR_WEIGHT * np.eye(len(prior))
    factors = np.array(prior)
    for _ in range(_NEWTON_STEPS):
        gradient = evidence.T @ (is_right - probabilities(evidence, factors)) - _PRIOR_WEIGHT * (
            factors - prior
        )
        factors += np.linalg.solve(curvature, gradient)
    return tuple(factors.round(4).tolist())


def calibration_error(confidences: np.ndarray, right: np.ndarray) -> float:
    """Return the mean distance between confidence and accuracy, in ten bins of confidence."""
    bins = np.minimum(confidences * _BINS, _BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidences - right)).sum() / len(bins))


def area_under_curve(confidences: np.ndarray, is_right: np.ndarray) -> float:
    """Return how often a right word has more confidence than a wrong one. Ties count half."""
    wrong = np.sort(confidences[~is_right])
    right = confidences[is_right]
    below = np.searchsorted(wrong, right, "left") + np.searchsorted(wrong, right, "right")
    return float(below.sum() / (2 * len(right) * len(wrong)))
