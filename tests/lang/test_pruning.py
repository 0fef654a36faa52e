import random

import numpy as np
import pytest

from asrkit.lang.lm.kneser_ney import estimate
from asrkit.lang.lm.pruning import measure_importance, prune_lm

WORDS = list("ABCDEFGHIJKL")


def sentences(seed, count):
    draw = random.Random(seed)
    made = []
    for _ in range(count):
        made.append([draw.randrange(3)])
        while draw.random() < 0.85:
            made[-1].append((2 * made[-1][-1] + int(draw.expovariate(0.7))) % len(WORDS))
    return made


LM = estimate(sentences(0, 400), WORDS, 3)
LONGER = len(LM.key) - LM.first_node[2]


def entropy(lm):
    return -np.mean([lm.score([WORDS[word] for word in sentence]) for sentence in sentences(1, 100)])


@pytest.mark.parametrize("count", [0, 10, 150, LONGER])
def test_every_history_of_a_pruned_model_sums_to_one(count):
    lm = prune_lm(LM, measure_importance(LM), count)
    assert len(lm.key) - lm.first_node[2] == count
    words = np.array([lm.ids[word] for word in [*WORDS, "</s>", "<UNK>"] if word in lm.ids])
    for history in range(lm.first_node[lm.order]):
        log_probs, _ = lm.advance(np.full(len(words), history), words)
        assert np.exp(log_probs).sum() == pytest.approx(1, abs=1e-4)


def test_the_worthiest_ngrams_keep_most_of_the_model():
    worth = measure_importance(LM)
    whole, none = entropy(LM), entropy(prune_lm(LM, worth, 0))
    assert entropy(prune_lm(LM, worth, LONGER)) == pytest.approx(whole, abs=1e-3)
    first_in_the_file = -np.arange(len(worth))
    assert entropy(prune_lm(LM, worth, 50)) < min(
        entropy(prune_lm(LM, first_in_the_file, 50)), (whole + none) / 2
    )
