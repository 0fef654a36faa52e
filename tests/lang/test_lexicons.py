from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asrkit.core import AsrkitError
from asrkit.lang.directory import Lang
from asrkit.lang.graphs.transcript_graphs import Spellings, fewest_frames
from asrkit.lang.lexicon import subwords
from asrkit.lang.lexicon.entries import read_lexicon
from asrkit.lang.text.normalization import RULES, Normalizer
from tests.enumeration import spellings_of
from tests.variants import every_way_of_saving, write

LEXICON = """;;; a comment
café K AH0 F EY1 # French
in IH0 N
in(2) IH1 N
in. IH1 N CH
mr. M IH1 S T ER0
read R EH1 D
READ(2) R IY1 D
x-ray EH1 K S R EY2
"""
COUNTS = Counter({"STRASSE": 5, "ŁÓDŹ": 2, "IT'S": 9, "STRESS": 3, "<UNK>": 4})


@every_way_of_saving
def test_a_lexicon_reads_the_same_however_it_was_saved(tmp_path, saved):
    lexicon = read_lexicon(write(tmp_path / "lexicon.txt", saved(LEXICON)), Normalizer(), keep_stress=False)
    assert {word: [" ".join(each) for each in spellings] for word, spellings in lexicon.items()} == {
        "CAFÉ": ["K AH F EY"],
        "IN": ["IH N"],
        "MR": ["M IH S T ER"],
        "READ": ["R EH D", "R IY D"],
    }


def test_probabilities_are_not_phones_and_tones_are_not_stress(tmp_path):
    path = write(tmp_path / "lexicon.txt", "A 1 AH0\nA 0.25 EY1\nMA 1.0 m a1\n")
    assert read_lexicon(path, Normalizer(), keep_stress=False) == {
        "A": [("AH",), ("EY",)],
        "MA": [("m", "a1")],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A AH\nREAD\n", 'lexicon.txt:2: "READ" has no phones'),
        ("A AH #1\n", 'lexicon.txt:1: "A" uses the reserved symbol #1'),
        ("A AH\nB XX\n", 'lexicon.txt:2: "B" is spelt with the unknown token "XX"'),
        ("\n", "has no words"),
    ],
)
def test_a_bad_lexicon_is_explained(tmp_path, text, message):
    with pytest.raises(AsrkitError, match=message):
        read_lexicon(write(tmp_path / "lexicon.txt", text), Normalizer(), inventory={"AH"})


def test_the_folder_comes_back_whole_and_names_a_word_with_an_unknown_token(tmp_path):
    lang = Lang.for_phones(
        read_lexicon(write(tmp_path / "in.txt", LEXICON), Normalizer()), True, Normalizer()
    )
    lang.save(tmp_path)
    Normalizer().save(tmp_path / RULES)
    again = Lang.load(tmp_path)
    assert (again.tokens, again.words, again.lexicon, again.silence) == (
        lang.tokens,
        lang.words,
        lang.lexicon,
        "SIL",
    )
    assert [again.words[i] for i in again.encode("Read, in Paris!")] == ["READ", "IN", "<UNK>"]
    with (tmp_path / "lexicon.txt").open("a") as stream:
        stream.write("IN IH0 QQ\n")
    with pytest.raises(AsrkitError, match=r'lexicon\.txt:8: "IN" is spelt with the unknown token "QQ"'):
        Lang.load(tmp_path)


@given(st.text())
def test_normalising_twice_changes_nothing(text):
    words = Normalizer()(text)
    assert Normalizer()(" ".join(words)) == words


@pytest.mark.parametrize(
    "build", [subwords.character_lexicon, lambda *words: subwords.bpe_lexicon(*words, 20)]
)
def test_subwords_spell_every_word_that_the_alphabet_allows(build):
    tokens, lexicon, *_ = build(COUNTS, ["TASTE", "QUIZ"])
    assert set(lexicon) == {*COUNTS, "TASTE"}
    pieces = [piece for (spelling,) in lexicon.values() for piece in spelling]
    assert set(pieces) <= set(tokens) and subwords.join_pieces(pieces) == list(lexicon)


@pytest.mark.parametrize("size", [5, 500])
def test_a_bpe_size_out_of_reach_is_refused_with_a_range_that_works(size):
    with pytest.raises(AsrkitError, match=r"Choose from bpe_\d+ to bpe_\d+") as refusal:
        subwords.bpe_lexicon(COUNTS, [], size)
    for word in str(refusal.value).rstrip(".").split()[-3::2]:
        assert len(subwords.bpe_lexicon(COUNTS, [], int(word[4:]))[0]) + 1 == int(word[4:])


spellings = st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=3), min_size=1, max_size=3)


@settings(max_examples=200)
@given(
    st.lists(spellings, min_size=3, max_size=3),
    st.lists(st.integers(0, 2), max_size=4),
    st.sampled_from([0, 3, 4]),
)
def test_a_transcripts_graph_holds_every_spelling_exactly_once(lexicon, words, silence):
    graphs = Spellings.build(lexicon, silence).graphs([np.array([1]), np.array(words)])
    arcs, label = graphs.arcs_of(1), graphs.label[graphs.first_state[1] :]

    def strings(state):
        for target in graphs.target[arcs][graphs.source[arcs] == state]:
            assert target == -1 or target > state
            yield from [()] if target < 0 else ((label[target], *rest) for rest in strings(target))

    expected = spellings_of(words, lexicon, silence)
    assert sorted(strings(0)) == sorted(expected)
    assert fewest_frames(graphs)[1] == min(len(s) + sum(a == b for a, b in zip(s, s[1:])) for s in expected)
