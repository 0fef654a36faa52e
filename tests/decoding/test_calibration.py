import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from asrkit.decoding.timed.calibration import (
    area_under_curve,
    calibration_error,
    fit_calibration,
    probabilities,
)

RNG = np.random.default_rng(0)
EVIDENCE = np.column_stack([np.ones(3000), RNG.normal(0, [3, 1], (3000, 2))])
IS_RIGHT = RNG.random(3000) < 1 / (1 + np.exp(-EVIDENCE @ [1.0, 0.5, -1.0]))


def test_the_fit_and_the_area_are_scikit_learns():
    factors = fit_calibration(EVIDENCE, IS_RIGHT, (0.0, 0.0, 0.0))
    theirs = LogisticRegression(C=0.5, fit_intercept=False, tol=1e-8).fit(EVIDENCE, IS_RIGHT)
    assert factors == pytest.approx(theirs.coef_[0], abs=1e-3)
    with_ties = probabilities(EVIDENCE, factors).round(1)
    assert area_under_curve(with_ties, IS_RIGHT) == pytest.approx(roc_auc_score(IS_RIGHT, with_ties))


def test_too_few_errors_leave_the_default():
    assert fit_calibration(EVIDENCE, np.arange(3000) > 5, (0.0, 1.0, 2.0)) == (0.0, 1.0, 2.0)


def test_errors_of_two_bins_do_not_cancel():
    confidences = np.array([1.0, 1.0, 0.25, 0.25])
    assert calibration_error(confidences, np.array([1, 0, 1, 0])) == pytest.approx((0.5 + 0.25) / 2)
