"""Lattices, n-best lists, rescoring and prefix search, against enumeration of all paths."""

import itertools
import math
from collections import defaultdict

import kaldifst
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asrkit.core import AsrkitError
from asrkit.decoding.lattices import LatticeScales, nbest
from asrkit.decoding.ngram_rescoring import NgramScorer, store_lm
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.rescoring import summed_scores
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.search.graph_search import Scales, SearchConfig, best_path, for_each_output
from asrkit.fsa.token_lm import TokenLm
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.graphs.lm_graphs import build_token_loop
from asrkit.lang.graphs.transcript_graphs import Spellings
from asrkit.lang.lm.arpa import write_arpa
from asrkit.lang.lm.kneser_ney import estimate

TOKENS, WORDS = ["<blk>", "a", "b"], ["<eps>", "X", "Y", "Z"]
WIDE = SearchConfig(1000, 10**6, 1000)
seeds, some_scales = (
    st.integers(0, 2**31),
    st.builds(Scales, st.floats(0.3, 2), st.floats(-1, 1), st.floats(-1, 1)),
)


def search_lattice(graph, x, config, scales):
    return Pipeline(graph, config, scales._asdict()).decode(NetworkOutput(x), with_lattice=True).lattice


def random_case(seed, frames):
    """Epsilon arcs may carry words, and lead to earlier states so that they have no cycle."""
    rng = np.random.default_rng(seed)
    source, target, output = rng.integers(4, size=(3, 12))
    input = np.where(target < source, rng.integers(3, size=12), rng.integers(1, 3, size=12))
    final = np.where(rng.random(4) < 0.5, rng.random(4), np.inf)
    final[3] = 1
    arcs = Fst.build(source, target, input, output, 2 * rng.random(12), final, start=3)
    return DecodingGraph(arcs, TOKENS, WORDS), 2 * rng.normal(size=(frames, 3)).astype(np.float32)


def alignments(x):
    for path in itertools.product(range(x.shape[1]), repeat=len(x)):
        yield (
            tuple(c for c, _ in itertools.groupby(path) if c),
            x[range(len(x)), path].sum(dtype=float),
            path.count(0),
        )


def every_sentence(graph, x, scales):
    """Return each word sequence's best total, with that path's acoustic and LM scores."""
    arcs, acoustic, best = graph.arcs, defaultdict(lambda: -np.inf), {}
    for string, score, blanks in alignments(x):
        acoustic[string] = max(acoustic[string], score - scales.blank_penalty * blanks)

    def walk(state, string, words, lm):
        if arcs.final_cost[state] < np.inf:
            whole = lm - float(arcs.final_cost[state])
            total = acoustic[string] + scales.lm_scale * whole - scales.word_penalty * len(words)
            best[words] = max(best.get(words, (-np.inf,)), (total, acoustic[string], whole))
        for arc in range(arcs.first_arc[state], arcs.first_arc[state + 1]):
            if (longer := string + ((arcs.input[arc],) if arcs.input[arc] else ())) in acoustic:
                walk(
                    arcs.target[arc],
                    longer,
                    words + ((arcs.output[arc],) if arcs.output[arc] else ()),
                    lm - float(arcs.cost[arc]),
                )

    walk(arcs.start, (), (), 0.0)
    return best


def listed(lattice, weights):
    found = nbest(lattice, weights, 10**5)
    totals = found.acoustic + weights.rescoring_scale * found.lm - weights.rescoring_penalty * found.num_words
    assert len({tuple(each) for each in found.labels}) == len(totals) and (np.diff(totals) < 1e-5).all()
    return {tuple(labels): scores for labels, *scores in zip(found.labels, totals, found.acoustic, found.lm)}


@given(seeds, st.integers(0, 4), some_scales)
def test_a_wide_beam_gives_every_sentence_with_its_exact_scores(seed, frames, scales):
    graph, x = random_case(seed, frames)
    expected, weights = every_sentence(graph, x, scales), LatticeScales(scales.lm_scale, scales.word_penalty)
    lattice, one = search_lattice(graph, x, WIDE, scales), best_path(graph, x, WIDE, scales)
    found = listed(lattice, weights)
    assert found.keys() == expected.keys()
    for words, scores in expected.items():
        assert found[words] == pytest.approx(scores, abs=1e-4)
    for words in (tuple(lattice.label[lattice.best_arcs(weights)]), tuple(map(WORDS.index, one.words))):
        assert expected[words] == pytest.approx(max(expected.values()), abs=1e-4)
    assert (one.acoustic_score, one.lm_score) == pytest.approx(max(expected.values())[1:], abs=1e-4)


@given(seeds, st.floats(0.1, 4))
def test_a_lattice_keeps_all_within_its_beam_and_no_arc_beyond(seed, beam):
    graph, x = random_case(seed, 4)
    expected, lattice = (
        every_sentence(graph, x, Scales()),
        search_lattice(graph, x, SearchConfig(1000, 10**6, beam), Scales()),
    )
    found, floor, scores = (
        listed(lattice, LatticeScales()),
        max(expected.values())[0] - beam,
        lattice.scores(LatticeScales()),
    )
    for words, (total, *_) in expected.items():
        assert total < floor + 1e-4 or found[words][0] == pytest.approx(total, abs=1e-4)
    through = (
        lattice.forward(scores, False)[lattice.source]
        + scores
        + lattice.backward(scores, False)[lattice.target]
    )
    assert (through > floor - 1e-4).all() and (lattice.source < lattice.target).all()
    assert lattice.posteriors(scores)[lattice.label == 0].sum() == pytest.approx(1)


@given(seeds, st.integers(1, 4))
def test_rescoring_gives_kenlms_scores(tmp_path_factory, seed, order):
    kenlm = pytest.importorskip("kenlm")
    folder, rng = tmp_path_factory.mktemp("lm"), np.random.default_rng(seed)
    lm = estimate(
        [rng.integers(3, size=rng.integers(6)) for _ in range(12)], ["<UNK>", "X", "Y"], order, (0, 0, 1)
    )
    store_lm(folder / "lm", lm)
    write_arpa(folder / "lm.arpa", lm)
    reference, rescorer = kenlm.Model(str(folder / "lm.arpa")), NgramScorer(folder / "lm", WORDS)
    lattice = search_lattice(*random_case(seed, 3), WIDE, Scales())
    found = listed(rescorer.rescore(lattice, LatticeScales(), most=1000), LatticeScales())
    assert found.keys() == listed(lattice, LatticeScales()).keys()
    for words, (_, _, score) in found.items():
        expected = reference.score(" ".join(WORDS[word] for word in words)) * math.log(10)
        assert (score, rescorer.log_prob(np.array(words, int))) == pytest.approx(
            (expected, expected), abs=1e-3
        )
    assert len(rescorer.rescore(lattice, LatticeScales(), most=2).frame) <= 2 * len(lattice.frame)


def test_a_damaged_rescoring_lm_is_refused(tmp_path):
    store_lm(tmp_path / "lm", estimate([[0, 1, 1]], ["X", "Y"], 3))
    np.save(tmp_path / "lm" / "suffix.npy", np.arange(len(np.load(tmp_path / "lm" / "suffix.npy"))))
    with pytest.raises(AsrkitError, match="the LM is damaged"):
        NgramScorer(tmp_path / "lm", WORDS)


@given(seeds)
def test_openfst_reads_the_text_and_finds_the_same_best_path(seed):
    lattice = search_lattice(*random_case(seed, 4), WIDE, Scales())
    fst = kaldifst.compile("\n".join(lattice.text_lines(LatticeScales())) + "\n")
    _, _, labels, cost = kaldifst.get_linear_symbol_sequence(kaldifst.shortest_path(fst))
    assert labels == lattice.label[lattice.best_arcs(LatticeScales())].tolist()
    assert -cost.value == pytest.approx(max(listed(lattice, LatticeScales()).values())[0], abs=1e-4)


def test_flat_outputs_leave_a_lattice_and_its_list_small():
    tokens = ["<blk>", *(f"▁{i}" for i in range(60))]
    x = np.random.default_rng(0).normal(0, 0.1, (200, 61))
    lattice = search_lattice(build_token_loop(tokens), x, SearchConfig(), Scales())
    assert len(lattice.label) < 500 * 2 * len(x) and len(nbest(lattice, LatticeScales(), 20).labels) == 20


def test_summed_scores_equal_torchs_ctc():
    x = torch.randn(9, 4, generator=torch.Generator().manual_seed(0)).log_softmax(1)
    spellings, words = Spellings.build([[[1, 2]], [[2], [3]]], 0), [np.array([0, 1]), np.array([0])]

    def ctc(*target):
        return -torch.nn.functional.ctc_loss(x, torch.tensor(target), [9], [len(target)], reduction="sum")

    expected = [np.logaddexp(ctc(1, 2, 2), ctc(1, 2, 3)), ctc(1, 2)]
    np.testing.assert_allclose(summed_scores(x.numpy(), words, spellings), expected, atol=1e-4)


@given(seeds, st.integers(0, 5), some_scales, st.booleans())
def test_a_wide_prefix_search_finds_the_likeliest_string(seed, frames, scales, with_p):
    rng = np.random.default_rng(seed)
    x, bigram, totals = (
        rng.normal(size=(frames, 3)),
        rng.normal(size=(3, 3)) * with_p,
        defaultdict(lambda: -np.inf),
    )
    for string, score, blanks in alignments(x):
        prior = scales.lm_scale * bigram[
            [0, *string], [*string, 0]
        ].sum() - scales.word_penalty * string.count(1)
        totals[string] = np.logaddexp(totals[string], score - scales.blank_penalty * blanks + prior)
    lm = TokenLm.from_bigram(bigram) if with_p else None
    tokens = ["<blk>", "▁", "b"]
    graph = build_token_loop(tokens)
    found = Pipeline(graph, WIDE, scales._asdict(), prefix_beam=100, token_lm=lm).decode(NetworkOutput(x))
    string = tuple(tokens.index(graph.words[label]) for label in found.labels)
    assert totals[string] == pytest.approx(max(totals.values()), abs=1e-4)


@given(seeds, st.lists(st.integers(0, 12), max_size=5), st.sampled_from([0, 3]))
def test_a_search_gives_the_same_however_its_frames_are_cut(seed, cuts, prefix_beam):
    graph, x = random_case(seed, 12)
    if prefix_beam:
        graph = build_token_loop(["<blk>", "▁", "b"])
    pipeline = Pipeline(graph, SearchConfig(beam=5), prefix_beam=prefix_beam)
    search = pipeline.new_search()
    for chunk in np.split(x, sorted(cuts)):
        search.advance(chunk)
        search.partial()
    whole, in_chunks = pipeline.decode(NetworkOutput(x)), search.finish()
    assert in_chunks.labels.tolist() == whole.labels.tolist()
    assert in_chunks.label_frames.tolist() == whole.label_frames.tolist()
    assert in_chunks.complete == whole.complete


def test_an_interruption_stops_the_queue_of_searches():
    begun = []

    def job(x):
        begun.append(x)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        for_each_output(job, [np.zeros(3)] * 200)
    assert len(begun) <= torch.get_num_threads()
