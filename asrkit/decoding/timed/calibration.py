"""Confidence calibration: a logistic regression from a word's features to the probability that it is right."""

from __future__ import annotations

import numpy as np

Calibration = tuple[float, ...]
"""The regression's weight for each column of `word_evidence`."""

WITH_LM: Calibration = (0.04, 0.78, -0.12, 0.07, -0.29, 0.03)
WITHOUT_LM: Calibration = (-2.4, 1.02, 0.1, 0.19, 0.1, 0.08)
"""The defaults for a model without a tuning set. WITH_LM was fitted to small.yaml on LibriSpeech's dev-clean, and
WITHOUT_LM to facebook/wav2vec2-base-960h on parts of dev-clean and of speechocean's training set."""
OF_EMISSIONS: Calibration = (-0.61, 1.33, -0.28, -0.64, 0.01, 0.14)
"""For a search that gives each token's posterior. The posterior of a word is then their product, its fit the first
token's, and its peak the lowest. Fitted to nvidia/parakeet-tdt-0.6b-v3 on the same sets as WITHOUT_LM."""

_EPSILON = 1e-3
"""Probabilities are kept this far from 0 and 1."""
_PRIOR_WEIGHT = 2.0
_FEWEST_OF_EACH = 20
"""Fitting needs this many right words and this many wrong ones."""
_NEWTON_STEPS = 100
_BINS = 10


def _logit(probabilities: np.ndarray) -> np.ndarray:
    kept = np.clip(probabilities, _EPSILON, 1 - _EPSILON)
    return np.log(kept / (1 - kept))


def _mean_of_neighbours(values: np.ndarray) -> np.ndarray:
    padded = np.pad(values, 1, "edge")
    return (padded[:-2] + padded[2:]) / 2


def word_evidence(
    posteriors: np.ndarray, fits: np.ndarray, peaks: np.ndarray, num_tokens: np.ndarray
) -> np.ndarray:
    """Return the regression's features for the words of an utterance, [words, 6]. The arguments are [words].

    Args:
        posteriors: each word's posterior in the lattice.
        fits: its probability over the greedy path's on the same frames, per token.
        peaks: the lowest, over its frames, of the best token's probability.
    """
    log_odds = _logit(posteriors)
    log_fits = np.log(np.maximum(fits, _EPSILON))
    columns = [log_odds, log_fits, _logit(peaks), np.log(num_tokens), _mean_of_neighbours(log_odds)]
    return np.column_stack([np.ones(len(fits)), *columns])


def probabilities(evidence: np.ndarray, calibration: Calibration | np.ndarray) -> np.ndarray:
    return (1 + np.tanh(evidence @ calibration / 2)) / 2


def fit_calibration(evidence: np.ndarray, is_right: np.ndarray, prior: Calibration) -> Calibration:
    """Return the weights with the highest posterior, under a Gaussian prior around `prior`."""
    if min(is_right.sum(), (~is_right).sum()) < _FEWEST_OF_EACH:
        return prior
    # Böhning's bound on the Hessian makes every step an ascent.
    curvature = evidence.T @ evidence / 4 + _PRIOR_WEIGHT * np.eye(len(prior))
    weights = np.array(prior)
    for _ in range(_NEWTON_STEPS):
        gradient = evidence.T @ (is_right - probabilities(evidence, weights)) - _PRIOR_WEIGHT * (
            weights - prior
        )
        weights += np.linalg.solve(curvature, gradient)
    return tuple(weights.round(4).tolist())


def calibration_error(confidences: np.ndarray, right: np.ndarray) -> float:
    """Return the expected calibration error: the mean gap between confidence and accuracy, in ten bins."""
    bins = np.minimum(confidences * _BINS, _BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidences - right)).sum() / len(bins))


def area_under_curve(confidences: np.ndarray, is_right: np.ndarray) -> float:
    """Return the area under the ROC curve: how often a right word has a higher confidence than a wrong one."""
    wrong = np.sort(confidences[~is_right])
    right = confidences[is_right]
    below = np.searchsorted(wrong, right, "left") + np.searchsorted(wrong, right, "right")
    return float(below.sum() / (2 * len(right) * len(wrong)))
