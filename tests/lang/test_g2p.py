import itertools
import random

import numpy as np
import pytest

from asrkit.core import AsrkitError
from asrkit.lang.lexicon.g2p import MOST_LETTERS, G2p, Graphone, align_graphones
from asrkit.lang.lm.kneser_ney import estimate


def by_rule(word):
    """A made-up language: C is soft before E and I, SH is one phone, X is two, and a final E is silent."""
    phones = []
    for before, letter, after in zip(f" {word}", word, f"{word[1:]} "):
        if letter == "C":
            phones.append("s" if after in "EI" else "k")
        elif letter == "S" and after == "H":
            phones.append("sh")
        elif letter == "X":
            phones += ["k", "s"]
        elif not (letter == "H" and before == "S") and not (letter == "E" and after == " "):
            phones.append(letter.lower())
    return tuple(phones)


@pytest.fixture(scope="module")
def words():
    draw = random.Random(0)
    syllables = ["".join(pair) for pair in itertools.product(["C", "S", "SH", "X", "T", "M"], "AEIO")]
    return list(dict.fromkeys("".join(draw.choices(syllables, k=draw.randint(2, 4))) for _ in range(1500)))


@pytest.fixture(scope="module")
def g2p(words):
    lexicon = {word: [by_rule(word)] for word in words[200:]}
    return G2p.train(lexicon | {"<UNK>": [("SPN",)], "[NOISE]": [("NSN",)]})


def test_it_learns_rules_that_depend_on_either_neighbour(g2p, words):
    assert [g2p(word) for word in words[:200]] == [by_rule(word) for word in words[:200]]


def test_the_search_finds_the_best_of_all_graphone_strings():
    graphones = [
        Graphone(letter, phones) for letter in "ABC" for phones in [(), (letter.lower(),), ("x", "y")]
    ]
    names = [str(index) for index in range(len(graphones))]
    text = np.random.default_rng(0).integers(len(graphones), size=(300, 5))
    lm = estimate(text.tolist(), names, 3)
    g2p = G2p(graphones, lm)
    for word in ("A", "CB", "BAAC", "CABBA"):
        choices = [
            [i for i, each in enumerate(graphones) if each.letter == letter] for letter in reversed(word)
        ]
        audible = [ids for ids in itertools.product(*choices) if any(graphones[i].phones for i in ids)]
        best = max(audible, key=lambda ids: lm.score([names[i] for i in ids]))
        assert g2p(word)[::-1] == tuple(phone for i in best for phone in graphones[i].phones)


def test_a_word_is_never_all_silent(g2p):
    assert g2p("E") == ("e",)


@pytest.mark.parametrize("word", ["", "MA4", "<UNK>", "[TA]", "ЩА", "MA" * MOST_LETTERS, "\u0301"])
def test_what_has_no_known_letters_gets_no_phones(g2p, word):
    assert g2p(word) == ()


def test_syllables_of_hangul_are_read_by_their_parts():
    lexicon = {"가": "ka", "나": "na", "고": "ko", "간": "kan", "나가": "naka", "고나": "kona"}
    g2p = G2p.train({word: [tuple(phones)] for word, phones in lexicon.items()})
    assert g2p("논") == ("n", "o", "n")


def test_a_letter_may_stand_for_many_phones_where_most_do():
    g2p = G2p.train({"中": [tuple("zong")], "文": [tuple("wen")], "中文": [tuple("zongwen")]})
    assert g2p("文中") == tuple("wenzong")


def test_an_abbreviation_is_not_divided(words):
    entries = [("T", tuple("tesla")), *((word, by_rule(word)) for word in words)]
    divided = align_graphones(entries)
    assert divided[0] == []
    for (word, phones), graphones in zip(entries[1:], divided[1:]):
        assert "".join(each.letter for each in graphones) == word
        assert sum((each.phones for each in graphones), ()) == phones


def test_a_stored_model_gives_the_same_phones(g2p, words, tmp_path):
    g2p.save(tmp_path / "g2p.npz")
    odd = [word[::-1] for word in words[:100]]
    assert list(map(G2p.load(tmp_path / "g2p.npz"), odd)) == list(map(g2p, odd))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("key_steps", lambda steps: steps * 3),
        ("key_steps", lambda steps: -steps),
        ("first_node", lambda first: first[:2]),
        ("first_node", lambda first: first[:0]),
        ("letters", lambda letters: letters[::-1]),
        ("phones", lambda phones: phones[1:]),
        ("log_prob", lambda values: values * np.nan),
        ("backoff", lambda values: values[1:]),
    ],
)
def test_a_damaged_model_is_refused(g2p, tmp_path, name, change):
    path = tmp_path / "g2p.npz"
    g2p.save(path)
    arrays = dict(np.load(path))
    np.savez(path, **arrays | {name: change(arrays[name])})
    with pytest.raises(AsrkitError, match=r"g2p\.npz is damaged"):
        G2p.load(path)
