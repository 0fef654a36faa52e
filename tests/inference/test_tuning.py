import numpy as np

from asrkit.inference.tuning import tune_scales


def tuned_penalty(words, best, seed):
    """Tune on a set whose error rate is a bowl around `best`, with the noise of so many words."""
    rng = np.random.default_rng(seed)

    def errors_with(scales):
        expected = words * (0.14 + 0.005 * (scales["word_penalty"] - best) ** 2)
        return round(expected + rng.normal(0, 0.3 * expected**0.5))

    return tune_scales(errors_with, {"word_penalty": 0.0}, ["word_penalty"])[0]["word_penalty"]


def test_a_large_tuning_set_moves_a_scale_to_its_best_value():
    assert {tuned_penalty(100_000, 3.0, seed) for seed in range(20)} == {3.0}


def test_a_small_tuning_set_does_not_follow_one_word():
    errors = {0.0: 30, 1.0: 29, 2.0: 28, 3.0: 27}

    def errors_with(scales):
        return errors.get(scales["word_penalty"], 31)

    assert tune_scales(errors_with, {"word_penalty": 0.0}, ["word_penalty"], hold=0)[0] == {
        "word_penalty": 3.0
    }
    assert tune_scales(errors_with, {"word_penalty": 0.0}, ["word_penalty"])[0] == {"word_penalty": 1.0}
