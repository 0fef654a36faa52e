import itertools
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asrkit.core import AsrkitError
from asrkit.decoding.search.graph_search import Scales, SearchConfig, best_path
from asrkit.lang.directory import Lang
from asrkit.lang.graphs import building as graphs
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.graphs.prefix_trees import compile_lg
from asrkit.lang.lm.kneser_ney import estimate
from asrkit.lang.text.normalization import Normalizer

# Homophones, a prefix, a repeated phone, two pronunciations, and a word that begins like silence.
LEXICON = {"A": [("a",)], "EH": [("a",)], "AB": [("a", "b"), ("b", "b")], "HUSH": [("SIL", "a")]}
LANG = Lang.for_phones(LEXICON, True, Normalizer())
WIDE = SearchConfig(1000, 10**6)


def decoding_graph(grammar):
    return DecodingGraph(compile_lg(LANG.spellings, grammar), LANG.tokens, LANG.words)


def search(graph, every_output, config, scales):
    return [best_path(graph, x, config, scales) for x in every_output]


def outputs(tokens, lang=LANG):
    return (
        torch.eye(len(lang.tokens))[[lang.tokens.index(token) for token in tokens.split()]]
        .mul(30)
        .log_softmax(1)
        .numpy()
    )


@given(
    st.integers(0, 2**31),
    st.integers(0, 4),
    st.builds(Scales, st.floats(0.3, 2), st.floats(-1, 1), st.floats(-1, 1)),
)
def test_a_wide_beam_finds_the_best_of_all_sentences(seed, frames, scales):
    rng = np.random.default_rng(seed)
    lm = estimate([rng.integers(1, 5, rng.integers(4)) for _ in range(6)], LANG.words[1:], 2)
    x = 3 * rng.normal(size=(frames, len(LANG.tokens))).astype(np.float32)
    acoustic = {}
    for path in itertools.product(range(len(LANG.tokens)), repeat=frames):
        string = tuple(LANG.tokens[c] for c, _ in itertools.groupby(path) if c)
        score = x[range(frames), path].sum() - scales.blank_penalty * path.count(0)
        acoustic[string] = max(score, acoustic.get(string, -np.inf))

    def score_of(words):
        spelt = re.compile(
            "(SIL )*".join(["", *(f"({'|'.join(' '.join(s) for s in LEXICON[w])}) " for w in words), ""])
        )
        best = max(
            (v for string, v in acoustic.items() if spelt.fullmatch(" ".join([*string, ""]))), default=-np.inf
        )
        return best + scales.lm_scale * lm.score(words) - scales.word_penalty * len(words)

    best = max(score_of(words) for n in range(frames + 1) for words in itertools.product(LEXICON, repeat=n))
    (found,) = search(decoding_graph(graphs.build_g(lm, LANG)), [x], WIDE, scales)
    assert found.complete and score_of(found.words) == pytest.approx(best, abs=0.02)
    assert found.lm_score == pytest.approx(lm.score(found.words), abs=0.01)
    assert found.acoustic_score == pytest.approx(
        acoustic[tuple(LANG.tokens[c] for c in found.tokens)], abs=1e-3
    )


def test_tokens_have_their_first_and_last_frames():
    (found,) = search(
        decoding_graph(graphs.build_word_loop(LANG)), [outputs("<blk> b b <blk> b SIL SIL")], WIDE, Scales()
    )
    assert (found.words, found.tokens) == (["AB"], [4, 4, 1])
    assert (found.token_frames, found.token_ends) == ([1, 4, 5], [3, 5, 7])


def test_without_a_final_state_the_best_partial_path_comes_back():
    graph = decoding_graph(graphs.build_word_loop(LANG))
    partial, spoilt = search(graph, [outputs("b"), np.full((3, 5), np.nan)], SearchConfig(beam=5), Scales())
    assert (partial.tokens, partial.complete, spoilt.words, spoilt.complete) == ([4], False, [], False)


def test_a_search_with_many_thousands_of_paths_is_still_right():
    names = [f"p{i}" for i in range(12)]
    lang = Lang.for_phones(
        {"-".join(s): [s] for s in itertools.product(names, repeat=4)}, False, Normalizer()
    )
    rng = np.random.default_rng(0)
    lm = estimate([rng.integers(len(lang.words) - 1, size=50) for _ in range(200)], lang.words[1:], 2)
    graph = DecodingGraph(compile_lg(lang.spellings, graphs.build_g(lm, lang)), lang.tokens, lang.words)
    for config in (WIDE, SearchConfig(1000, 50)):
        assert search(graph, [outputs("p1 p2 p3 p4 p9 p8 p7 p6", lang)], config, Scales())[0].words == [
            "p1-p2-p3-p4",
            "p9-p8-p7-p6",
        ]


def test_an_empty_graph_is_an_error():
    with pytest.raises(AsrkitError, match="the decoding graph is empty"):
        decoding_graph(graphs.build_g(estimate([[0]], ["BONJOUR"], 2), LANG))


def test_graph_files_come_back_whole_or_are_refused(tmp_path):
    graph = decoding_graph(graphs.build_word_loop(LANG))
    graph.save(tmp_path / "LG.npz")
    graph.arcs.save(tmp_path / "G.fst")
    again = DecodingGraph.load(tmp_path / "LG.npz")
    assert again.words == LANG.words and all(map(np.array_equal, again.arcs, graph.arcs))
    for name, load in (("LG.npz", DecodingGraph.load), ("G.fst", Fst.load)):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-40])
        with pytest.raises(AsrkitError, match=f"{name}: the graph is damaged"):
            load(tmp_path / name)
