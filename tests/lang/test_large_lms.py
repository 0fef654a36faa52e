"""Merging words, working in chunks, and ARPA files with faults."""

import itertools
import math
import random
import tracemalloc

import numpy as np
import pytest

from asrkit.core import AsrkitError
from asrkit.lang import chunks
from asrkit.lang.directory import Lang
from asrkit.lang.graphs import building as graphs
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.lm import arpa, merging
from asrkit.lang.lm.arpa import is_arpa, read_arpa, read_arpa_words, write_arpa
from asrkit.lang.lm.kneser_ney import estimate
from asrkit.lang.lm.lm_files import read_normalized_arpa, word_lm
from asrkit.lang.text.normalization import Normalizer
from tests.variants import write

WRITTEN = ["<UNK>", "BOYS", "THE", "BOYS'", "RAN", "THE'", "boys", "HOME"]
MEMBERS = {
    "<s>": ["<s>"],
    "</s>": ["</s>"],
    "<UNK>": ["<unk>"],
    "BOYS": ["BOYS", "BOYS'", "boys"],
    "THE": ["THE", "THE'"],
    "RAN": ["RAN"],
    "HOME": ["HOME"],
}
ARPA = """\\data\\
ngram 1=5
ngram 2=4

\\1-grams:
-1.0 <unk>
0 <s> -0.3
-0.6 </s>
-0.5 yes -0.25
-0.5 no -0.125

\\2-grams:
-0.3 <s> yes
-0.2 yes no
-0.1 no </s>
-0.7 no no

\\end\\
"""


def random_text(seed, vocabulary_size, sentences):
    rng = np.random.default_rng(seed)
    return [np.minimum(rng.zipf(1.3, rng.integers(1, 8)), vocabulary_size) - 1 for _ in range(sentences)]


def use_tiny_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_SIZE", 5)
    monkeypatch.setattr(arpa, "_BLOCK_CHARACTERS", 50)


def listed_ngrams(lm):
    ngrams = [()]
    for history, word in zip(*lm.split_keys(slice(1, None))):
        ngrams.append((*ngrams[history], lm.vocabulary[word]))
    return ngrams


def assert_every_history_sums_to_one(lm):
    words = np.arange(len(lm.vocabulary))
    for history in range(lm.first_node[-2]):
        log_probs, _ = lm.advance(np.full(len(words), history), words)
        assert np.exp(log_probs).sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(("order", "prune"), [(1, ()), (2, ()), (3, (0, 0, 1)), (4, (0, 1))])
@pytest.mark.parametrize("tiny_chunks", [False, True])
def test_a_merged_ngram_has_the_probability_of_all_its_spellings(
    tmp_path, monkeypatch, order, prune, tiny_chunks
):
    kenlm = pytest.importorskip("kenlm")
    write_arpa(tmp_path / "lm.arpa", estimate(random_text(order, len(WRITTEN), 60), WRITTEN, order, prune))
    original = kenlm.Model(str(tmp_path / "lm.arpa"))

    def joint_probability(ngram):
        opens = ngram[:1] == ("<s>",)
        spellings = itertools.product(*(MEMBERS[word] for word in ngram[opens:]))
        return sum(10 ** original.score(" ".join(words), bos=opens, eos=False) for words in spellings)

    if tiny_chunks:
        use_tiny_chunks(monkeypatch)
    merged = read_normalized_arpa(tmp_path / "lm.arpa", Normalizer())

    name = {written.replace("unk", "UNK"): word for word, members in MEMBERS.items() for written in members}
    images = {tuple(map(name.get, ngram)) for ngram in listed_ngrams(read_arpa(tmp_path / "lm.arpa"))}
    assert sorted(listed_ngrams(merged)) == sorted(images)
    for node, ngram in enumerate(listed_ngrams(merged)):
        if ngram not in ((), ("<s>",)):
            expected = joint_probability(ngram) / joint_probability(ngram[:-1])
            assert math.exp(merged.log_prob[node]) == pytest.approx(expected, rel=1e-4)
    assert_every_history_sums_to_one(merged)
    assert merged.score(["RAN", "HOME"]) == pytest.approx(original.score("RAN HOME") * math.log(10), abs=1e-4)


def test_histories_with_too_many_spellings_still_sum_to_one(monkeypatch):
    monkeypatch.setattr(merging, "_MOST_VARIANTS", 2)
    lm = estimate(random_text(0, 12, 200), [f"{'AB'[i % 2]}{i}" for i in range(12)], 4)
    assert_every_history_sums_to_one(
        merging.rename_words(lm, [word.rstrip("0123456789") for word in lm.vocabulary])
    )


def test_chunks_change_neither_the_model_nor_its_files(tmp_path, monkeypatch):
    words = [f"W{index}" for index in range(30)]
    lang = Lang.for_phones({word: [("A",)] for word in words[2:]}, True, Normalizer())

    def files():
        lm = estimate(random_text(0, len(words), 100), words, 4, (0, 0, 1))
        write_arpa(tmp_path / "lm.arpa", lm)
        graphs.build_g(lm, lang).save(tmp_path / "joined.fst")
        graphs.write_g(tmp_path / "streamed.fst", lm, lang)
        Fst.load(tmp_path / "streamed.fst").save(tmp_path / "again.fst")
        write_arpa(tmp_path / "again.arpa", read_arpa(tmp_path / "lm.arpa"))
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    whole = files()
    use_tiny_chunks(monkeypatch)
    assert files() == whole
    assert whole["joined.fst"] == whole["streamed.fst"] == whole["again.fst"]


def test_memory_is_little_more_than_the_model(tmp_path, monkeypatch):
    """At 80 bytes an n-gram, 32 million would take 2.6 GB."""
    words = [f"W{index}" for index in range(300)]
    lang = Lang.for_phones({word: [("A",)] for word in words}, True, Normalizer())
    text = np.random.default_rng(0).integers(len(words), size=(1500, 20)).tolist()
    monkeypatch.setattr(chunks, "CHUNK_SIZE", 2048)
    monkeypatch.setattr(arpa, "_BLOCK_CHARACTERS", 8192)

    tracemalloc.start()
    try:
        lm = estimate(text, words, 5)
        write_arpa(tmp_path / "lm.arpa", lm)
        del lm
        lm = read_arpa(tmp_path / "lm.arpa", lambda word: "W0" if word == "W1" else word)
        graphs.write_g(tmp_path / "G.fst", lm, lang)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 80 * len(lm.key)


def test_lines_in_any_order_and_without_their_histories_give_the_listed_scores(tmp_path, monkeypatch):
    use_tiny_chunks(monkeypatch)
    write_arpa(tmp_path / "lm.arpa", estimate(random_text(1, 6, 40), list("ABCDEF"), 4))
    rng = random.Random(0)
    header, *sections, end = (tmp_path / "lm.arpa").read_text().split("\n\n")
    table = {}
    for length, section in enumerate(sections, 1):
        title, *lines = section.split("\n")
        lines = rng.sample(lines, len(lines) // 2 if length in (2, 3) else len(lines))
        sections[length - 1] = "\n".join([title, *lines])
        for log_prob, ngram, *backoff in (line.split("\t") for line in lines):
            table[tuple(ngram.split())] = (float(log_prob), float(backoff[0]) if backoff else 0)

    def log_prob(ngram):
        if ngram in table:
            return table[ngram][0]
        return table.get(ngram[:-1], (0, 0))[1] + log_prob(ngram[1:])

    lm = read_arpa(write(tmp_path / "lm.arpa", "\n\n".join([header, *sections, end])))
    for sentence in random_text(1, 6, 60):
        words = ("<s>", *("ABCDEF"[index] for index in sentence), "</s>")
        expected = sum(log_prob(words[max(0, stop - 4) : stop]) for stop in range(2, len(words) + 1))
        assert lm.score(words[1:-1]) == pytest.approx(expected * math.log(10), abs=1e-4)


@pytest.mark.parametrize(
    "number", ["-2e-1", "-2E-1", "-.2", "-0.02e+1", "-0.20000000000000000000001", "-20.e-2"]
)
def test_a_number_may_be_written_in_any_way(tmp_path, number):
    lm = read_arpa(write(tmp_path / "lm.arpa", ARPA.replace("-0.2 yes", f"{number} yes")))
    assert lm.score(["yes", "no"]) == pytest.approx(-0.6 * math.log(10))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ngram 1=5", "ngram 1=6", ":12: the header promises 6 1-grams, but there are 5"),
        ("ngram 2=4", "ngram 2=3", ":18: the header promises 3 2-grams, but there are 4"),
        ("ngram 2=4", "", "promises 0 2-grams, but there are 4"),
        ("ngram 2=4", "ngram 2=4\nngram 3=9", "promises 9 3-grams, but there are 0"),
        ("-0.7 no no", "-0,7 no no", ':16: cannot read "-0,7 no no"'),
        ("-0.7 no no", "-0.7 no", ":16: cannot read"),
        ("-0.7 no no", "-0.7 no no 0 0", ":16: cannot read"),
        ("-0.7 no no", "nan no no", ":16: cannot read"),
        ("-0.7 no no", "-0.7 no maybe", ':16: "maybe" is not among the 1-grams'),
        ("-0.7 no no", "-0.7 no caf\xe9", ":16: "),
        ("-0.7 no no", "-0.7 yes no", '1 2-gram(s) are listed again, such as "yes no"'),
        ("-1.0 <unk>", "-1.0 new york", ":6: cannot read"),
    ],
)
@pytest.mark.parametrize("tiny_chunks", [False, True])
def test_a_wrong_count_or_one_bad_line_is_named_and_the_rest_is_read(
    tmp_path, monkeypatch, messages, old, new, message, tiny_chunks
):
    if tiny_chunks:
        use_tiny_chunks(monkeypatch)
    path = write(tmp_path / "lm.arpa", ARPA.replace(old, new).encode("latin-1"))
    assert is_arpa(path)
    assert read_arpa(path).score(["yes", "no"]) == pytest.approx(-0.6 * math.log(10))
    assert len(messages) == 1 and message in messages[0]
    assert list(read_arpa_words(path))[-2:] == ["yes", "no"]


def test_a_folder_is_refused_with_the_file_to_give(tmp_path):
    write(tmp_path / "3-gram.arpa.gz", "")
    with pytest.raises(AsrkitError, match=r"is a folder. Give .*3-gram\.arpa\.gz"):
        is_arpa(tmp_path)


def test_words_that_normalising_splits_are_named(tmp_path, messages):
    read_normalized_arpa(write(tmp_path / "lm.arpa", ARPA.replace("yes", "x-ray")), Normalizer())
    assert messages == [
        f"1 of the 2 words of {tmp_path / 'lm.arpa'} are not one word once normalised, and can never be used: x-ray"
    ]


def test_fixed_discounts_are_named_only_where_they_are_used(messages):
    word_lm(["yes no", "no yes"] * 4, Normalizer(), 3)
    assert "1-grams, 2-grams, 3-grams could not be estimated" in messages[0]
    assert "0.5, 1 and 1.5" in messages.pop()
    word_lm([" ".join(map(str, line)) for line in random_text(0, 1000, 2000)], Normalizer(), 2)
    assert messages == []


def test_one_line_of_text_that_is_not_text_costs_that_line(tmp_path, messages):
    lm = word_lm(write(tmp_path / "lm.txt", "yes no\nma\0ybe\nno\n"), Normalizer(), 2)
    assert lm.vocabulary == ["<UNK>", "YES", "NO", "<s>", "</s>"]
    assert "lm.txt:2: " in messages[0]
