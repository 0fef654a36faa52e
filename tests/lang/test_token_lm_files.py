import math

import numpy as np
import pytest

from asrkit.core import AsrkitError
from asrkit.lang.graphs.token_lm_files import from_ngram, read_token_lm, write_token_lm
from asrkit.lang.lm.arpa import write_arpa
from asrkit.lang.lm.kneser_ney import estimate
from tests.enumeration import backoff_score
from tests.variants import every_way_of_saving, write

TOKENS = ["<blk>", "a", "b"]
SNOWFALL = "3 1 1 1 0.5\n3 0 3 0 1.0\n1 0 3 0 0.25\n1 2.0\n0 1 1 1 1.5\n0 0 2 2 0.75\n0 3.0\n"
"""State 3 is the start, 0 the unigram state, and label 3 is #0."""
SCORE_OF_A = math.log((math.exp(-0.5) + math.exp(-2.5)) * (math.exp(-2) + math.exp(-3.25)))


@pytest.mark.parametrize("order", [2, 3, 4])
def test_p_is_a_distribution_and_the_same_from_either_file(tmp_path, order):
    rng = np.random.default_rng(order)
    ngram = estimate([rng.integers(2, size=rng.integers(7)) for _ in range(30)], TOKENS[1:], order, (0, 0, 1))
    lm = from_ngram(ngram, TOKENS)
    leaving = np.bincount(lm.source, np.exp(lm.weight), lm.num_states) + np.exp(lm.backoff_weight) * (
        lm.backoff >= 0
    )
    np.testing.assert_allclose(leaving, 1)
    write_arpa(tmp_path / "P.arpa", ngram)
    write_token_lm(tmp_path / "P.fst.txt", lm)
    for name in ("P.arpa", "P.fst.txt"):
        again = read_token_lm(tmp_path / name, TOKENS)
        assert (again.as_bigram() is not None) == (order == 2)
        for string in ([], [1], [2, 2, 1, 2]):
            assert backoff_score(again, string) == pytest.approx(backoff_score(lm, string), abs=1e-4)


@every_way_of_saving
def test_snowfalls_file_sums_both_routes(tmp_path, saved):
    lm = read_token_lm(write(tmp_path / "P.fst.txt", saved(SNOWFALL)), TOKENS)
    assert lm.as_bigram()[[0, 1], [1, 0]].sum() == pytest.approx(SCORE_OF_A)


def test_labels_may_be_names_and_the_graph_an_acceptor(tmp_path):
    text = "3 1 a 0.5\n3 0 #0 1.0\n1 0 #0 0.25\n1 2.0\n0 1 a 1.5\n0 0 b 0.75\n0 3.0\n"
    assert backoff_score(read_token_lm(write(tmp_path / "P", text), TOKENS), [1]) == pytest.approx(SCORE_OF_A)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SNOWFALL + "0 1 9 9 1.0", 'P:8: "9" is neither a token nor #0'),
        (SNOWFALL + "0 x 1 1 1.0", "P:8: cannot read"),
        (SNOWFALL + "1 3 3 0 1.0", "P:8: state 1 has a second back-off arc"),
        (SNOWFALL + "0 1 3 0 1.0", "P:2: back-off from here does not end"),
        ("0 0 1 1 0.5", "P is empty"),
        ("", "P is empty"),
        ("\\data\\\nngram 1=1\n\\1-grams:\n-1 HELLO\n\\end\\", "HELLO: not in tokens.txt"),
    ],
)
def test_a_bad_p_is_explained(tmp_path, text, message):
    with pytest.raises(AsrkitError, match=message):
        read_token_lm(write(tmp_path / "P", text), TOKENS)
