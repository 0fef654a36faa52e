import numpy as np
import pytest

from asrkit.core import AsrkitError
from asrkit.recipe.train.mixing import Mix, MixConfig

SETS = np.repeat([0, 1], [90, 10])
FRAMES = np.full(100, 500)


@pytest.mark.parametrize("weights", [["other=1"], ["a=-1"], ["a"], ["a=0"], ["a=nan"], ["a=inf"]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(AsrkitError, match="--set-weights"):
        MixConfig(weights).given_weights(["a"])


def test_an_endless_epoch_is_refused():
    with pytest.raises(AsrkitError, match="Lower the weights"):
        Mix([1e9, 1], 1, SETS, FRAMES)


def test_fractions_take_turns_through_their_set():
    mix = Mix([0.2, 2.5], 1, SETS, FRAMES)
    epochs = [mix.draw(0, epoch) for epoch in range(1, 11)]
    assert np.bincount(SETS[epochs[0]]).tolist() == [18, 25]
    assert np.bincount(np.concatenate(epochs)).tolist() == [2] * 90 + [25] * 10


@pytest.mark.parametrize(("temperature", "counts"), [(1, [90, 10]), (2, [75, 25]), (1000, [50, 50])])
def test_a_temperature_evens_out_the_shares_of_an_epoch_of_the_same_length(temperature, counts):
    drawn = Mix([1, 1], temperature, SETS, FRAMES).draw(0, 1)
    assert np.bincount(SETS[drawn]) == pytest.approx(counts, abs=1)
