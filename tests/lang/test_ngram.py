import itertools
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asrkit.core import AsrkitError
from asrkit.lang.lm.arpa import read_arpa, write_arpa
from asrkit.lang.lm.kneser_ney import estimate
from tests.variants import every_way_of_saving, write

WORDS = ["<UNK>", "A", "B", "É"]
texts = st.lists(st.lists(st.integers(0, 3), max_size=8), min_size=1, max_size=25)
ARPA = """\\data\\
ngram 1=5
ngram 2=2
ngram 3=2

\\1-grams:
-99 <s> -0.5
-1 </s>
-2 <unk>
-0.3 a -0.25
-0.6 é -0.125

\\2-grams:
-0.1 <s> a -0.0625
-0.2 é </s>

\\3-grams:
-0.05 <s> a é
-0.01 a é a

\\end\\
"""


def test_an_added_word_is_as_likely_as_one_that_was_seen_once_and_is_no_sentence():
    words = ["A", "ONCE", "ADDED", "UNSEEN"]
    text = [[0, 1, 0], [0, 0]]
    lm = estimate(text, words, 2, unigrams=[0, 2])
    unigram = {word: math.exp(lm.log_prob[index + 1]) for word, index in lm.ids.items()}
    assert unigram["ADDED"] == pytest.approx(unigram["ONCE"]) and unigram["ADDED"] > 1.5 * unigram["UNSEEN"]
    assert sum(unigram.values()) == pytest.approx(1)
    assert lm.count(2) == estimate(text, words, 2).count(2)


@given(texts, st.integers(1, 5), st.sampled_from([(), (0, 0, 1), (0, 1, 2)]))
def test_kenlm_gives_our_files_our_scores(tmp_path, text, order, prune):
    kenlm = pytest.importorskip("kenlm")
    lm = estimate(text, WORDS, order, prune)
    write_arpa(tmp_path / "lm.arpa", lm)
    theirs, again = kenlm.Model(str(tmp_path / "lm.arpa")), read_arpa(tmp_path / "lm.arpa")
    for sentence in [[], ["B", "NEW", "A"], *([WORDS[i] for i in line] for line in text[:5])]:
        expected = theirs.score(" ".join(sentence)) * math.log(10)
        assert (lm.score(sentence), again.score(sentence)) == pytest.approx((expected, expected), abs=1e-4)


@given(texts, st.integers(1, 4), st.sampled_from([(), (0, 1)]))
def test_every_history_has_a_distribution(text, order, prune):
    lm = estimate(text, WORDS, order, prune)
    words = np.arange(len(lm.vocabulary))
    for history in range(lm.first_node[-2]):
        log_probs, _ = lm.advance(np.full(len(words), history), words)
        assert np.exp(log_probs).sum() == pytest.approx(1)


def test_it_equals_the_textbook_formulas():
    rng = np.random.default_rng(0)
    text = [np.minimum(rng.zipf(1.3, 8), 400) - 1 for _ in range(400)]
    padded = [("<s>", *map(str, line), "</s>") for line in text]
    raw = Counter(line[i : i + n] for line in padded for n in (1, 2, 3) for i in range(len(line) - n + 1))
    preceded = Counter(gram[1:] for gram in raw)
    counts = {
        gram: raw[gram] if len(gram) == 3 or gram[0] == "<s>" else preceded[gram]
        for gram in raw
        if gram != ("<s>",)
    }

    def probability(history, word):
        lower = probability(history[1:], word) if history else 1 / 401
        n = Counter(count for gram, count in counts.items() if len(gram) == len(history) + 1)
        discount = [0, *(k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k] for k in (1, 2, 3))]
        assert min(discount[1:]) > 0
        seen = {gram[-1]: count for gram, count in counts.items() if gram[:-1] == history}
        own, spared = seen.get(word, 0), sum(discount[min(count, 3)] for count in seen.values())
        return (own - discount[min(own, 3)] + spared * lower) / sum(seen.values()) if seen else lower

    lm = estimate(text, [str(i) for i in range(400)], 3)
    for line in [padded[0], ("<s>", "0", "1", "398", "0", "</s>")]:
        expected = sum(math.log(probability(line[max(0, i - 2) : i], line[i])) for i in range(1, len(line)))
        assert lm.score(line[1:-1]) == pytest.approx(expected)


def test_pruning_drops_rare_ngrams():
    lm = estimate([[1, 2], [1, 2], [1, 3]], WORDS, 3, (0, 1))
    assert np.diff(lm.first_node).tolist() == [1, 6, 3, 2]


@every_way_of_saving
def test_an_arpa_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    lm = read_arpa(write(tmp_path / "lm.arpa", saved("A header that mentions \\data\\\n" + ARPA)), str.upper)
    # The file lists "a é a" without "a é".
    assert lm.score(["A", "É", "A"]) == pytest.approx((-0.1 - 0.05 - 0.01 - 0.25 - 1) * math.log(10))
    assert lm.score(["É", "A", "É"]) == pytest.approx(
        (-0.5 - 0.6 - 0.125 - 0.3 - 0.25 - 0.6 - 0.2) * math.log(10)
    )


def test_the_cmu_toolkits_file_is_read(unpacked):
    lm = read_arpa(unpacked("an4") / "an4" / "etc" / "an4.lm")
    assert lm.score(["A", "B"]) == pytest.approx(3 * -2.0253 * math.log(10))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ARPA[: ARPA.index("\\3-grams")], r"lm.arpa:15: the file stops before \\end"),
        (ARPA.replace("-0.2 é", "-0,2 é"), "lm.arpa:15: cannot read"),
        (ARPA.replace("-0.2 é", "0.2 é"), "lm.arpa:15: cannot read"),
        (ARPA.replace("-0.2 é", "-0.2 b"), 'lm.arpa:15: "b" is not among the 1-grams'),
        ("just some text", "not an ARPA file"),
        (b"mmap lm http\0\0", "KenLM binary"),
    ],
)
def test_a_bad_arpa_file_is_explained(tmp_path, content, message):
    with pytest.raises(AsrkitError, match=message):
        read_arpa(write(tmp_path / "lm.arpa", content))


@given(texts)
def test_a_bigram_p_has_exactly_the_models_probabilities(text):
    from asrkit.lang.graphs.building import from_ngram

    lm = estimate(text, WORDS, 2)
    bigram = from_ngram(lm, ["<blk>", *WORDS]).as_bigram()
    for string in itertools.product(range(1, 5), repeat=2):
        assert bigram[[0, *string], [*string, 0]].sum() == pytest.approx(
            lm.score([WORDS[i - 1] for i in string]), abs=1e-4
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("iARPA\n\\data\\\n", ":1: this is IRSTLM's iARPA"),
        ("\\data\\\nngram 17=1\n", ":2: the order is above 16"),
    ],
)
def test_models_that_would_be_misread_or_are_too_long_are_refused(tmp_path, text, message):
    with pytest.raises(AsrkitError, match=message):
        read_arpa(write(tmp_path / "lm", text))
