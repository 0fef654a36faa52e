"""Word times from a network's marks and the sound."""

import numpy as np
import pytest

from asrkit.decoding.alignment.boundaries import boundary_cues, refine_boundaries
from asrkit.decoding.timed.words import Token, Word

PHONE = 0.12
STARTS = 0.6 + 3 * PHONE * np.arange(12)
"""Of words of three phones, with silence before and after them all."""


def cues():
    phones = 10 + 3 * np.random.default_rng(0).normal(size=(3 * len(STARTS), 24))
    return boundary_cues(np.pad(phones.repeat(round(100 * PHONE), axis=0), ((60, 60), (0, 0))))


def marked(start):
    tokens = tuple(Token("A", time, time + PHONE) for time in start + PHONE * np.arange(3))
    return Word("AAA", start, tokens[-1].end, 1.0, tokens)


@pytest.mark.parametrize("lag", [0.01, 0.03, 0.05, 0.08])
def test_times_do_not_depend_on_how_late_a_model_marks_its_tokens(lag):
    words = refine_boundaries([marked(start + lag) for start in STARTS], cues(), by_pieces=False)
    assert [word.start for word in words] == pytest.approx(STARTS, abs=0.006)
    assert [word.end for word in words] == pytest.approx(STARTS + 3 * PHONE, abs=0.011)


def test_without_a_change_of_the_sound_no_lag_is_assumed():
    words = refine_boundaries(
        [marked(start) for start in STARTS], boundary_cues(np.zeros((600, 24))), by_pieces=False
    )
    assert words[1].start == pytest.approx(STARTS[1] - 0.4 * PHONE)
