import numpy as np
import pytest

from asrkit.lang.lm.kneser_ney import estimate
from asrkit.lang.lm.ngram import load_lm, save_lm
from asrkit.lang.lm.pruning import best_weight, interpolate
from tests.lang.test_pruning import LM, WORDS, sentences

OTHER_WORDS = [*WORDS[:2:-1], "X", "Y", "Z"]
OTHER = estimate(sentences(2, 100), OTHER_WORDS, 2)


def probability(lm, history, word):
    node = np.zeros(1, np.int64)
    for each in [*history, word]:
        log_prob, node = lm.advance(node, np.array([lm.ids[each]]))
    return float(np.exp(log_prob[0]))


def test_seen_ngrams_get_the_mean_and_every_history_sums_to_one():
    lm = interpolate(LM, OTHER, 0.3)
    assert probability(lm, [], "X") == pytest.approx(0.3 * probability(OTHER, [], "X"), rel=1e-4)
    mean = 0.7 * probability(LM, ["D", "G"], "A") + 0.3 * 0
    assert probability(lm, ["D", "G"], "A") == pytest.approx(mean, rel=1e-4)
    mean = 0.7 * probability(LM, ["D"], "G") + 0.3 * probability(OTHER, ["D"], "G")
    assert probability(lm, ["D"], "G") == pytest.approx(mean, rel=1e-4)
    words = np.array([index for word, index in lm.ids.items() if word != "<s>"])
    for history in range(lm.first_node[lm.order]):
        assert np.exp(lm.advance(np.full(len(words), history), words)[0]).sum() == pytest.approx(1, abs=1e-4)


def test_the_weight_is_the_share_of_each_kind_of_text():
    held_out = [[WORDS[word] for word in each] for each in sentences(3, 300)]
    held_out += [[OTHER_WORDS[word] for word in each] for each in sentences(4, 100)]
    assert best_weight(LM, OTHER, held_out)[0] == pytest.approx(0.25, abs=0.06)


def test_a_stored_model_scores_as_before(tmp_path):
    save_lm(tmp_path / "lm.npz", LM)
    assert load_lm(tmp_path / "lm.npz").score(list("ABDL")) == pytest.approx(LM.score(list("ABDL")), abs=1e-4)
