"""The Triton kernels where they divide their work, against the CPU's float64 kernel."""

import numpy as np
import pytest
import torch

from asrkit.fsa.gpu.backend import DeviceBackend
from asrkit.fsa.path_sum import path_sum
from asrkit.fsa.terms import BigramTerm, TokenGraphTerm, TrellisTerm
from asrkit.fsa.token_graphs import TokenGraphs
from asrkit.fsa.trellis import acceptor_trellis
from asrkit.fsa.weighing import bigram_weights
from asrkit.lang.graphs.transcript_graphs import Spellings
from tests.enumeration import assert_close


@pytest.fixture
def device(request, triton):
    return "cuda" if request.config.getoption("--gpu") else "cpu"


def sum_and_gradients(make_term, x, bigram, lengths, backend=None):
    leaves = [x.clone().requires_grad_(), bigram.clone().requires_grad_()]
    value, _ = path_sum([make_term(leaves[1])], leaves[0], np.array(lengths), -np.inf, backend)
    factors = torch.arange(1, len(x) + 1).to(value)
    return value, *torch.autograd.grad(value, leaves, factors)


def assert_matches_the_cpu(make_term, x, bigram, lengths, device):
    found = sum_and_gradients(make_term, x.to(device), bigram.to(device), lengths, DeviceBackend(triton=True))
    expected = sum_and_gradients(make_term, x.double(), bigram.double(), lengths)
    assert expected[0].isfinite().any()
    for actual, wanted in zip(found, expected):
        assert_close(actual, wanted)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("wide", [False, True], ids=["narrow", "wide"])
@pytest.mark.parametrize("sharpness", [1, 80])
def test_triton_sums_a_bigram_with_holes_in_either_kernel(device, monkeypatch, wide, sharpness):
    """Sharp outputs make products underflow. No token leads to token 2."""
    monkeypatch.setattr("asrkit.fsa.gpu.triton_bigram.NARROW", 0 if wide else 128)
    bigram = noise(6, 6).masked_fill(noise(6, 6).T > 0.7, -np.inf)
    bigram[:, 2] = -np.inf
    x = sharpness * noise(4, 5, 6)
    x[1, 2] = -np.inf
    assert_matches_the_cpu(BigramTerm, x, bigram, [5, 4, 0, 3], device)


def test_triton_spreads_a_wide_bigram_over_several_groups_of_utterances(device, monkeypatch):
    monkeypatch.setattr("asrkit.fsa.gpu.triton_bigram.NARROW", 0)
    lengths = [1] * 15 + [0, 3, 2]
    assert_matches_the_cpu(BigramTerm, noise(18, 3, 5), noise(5, 5), lengths, device)


def test_triton_sums_a_trellis_with_more_nodes_than_threads(device):
    """It has over 512 emitting nodes and a level of silent ones, and state 0 has a hundred arcs in and out."""
    rng = np.random.default_rng(0)
    source, target = rng.integers(200, size=(2, 1500))
    source[:100] = 0
    target[100:200] = 0
    label = rng.integers(-1, 5, 1500)
    trellis = acceptor_trellis(200, source, target, label)
    assert len(trellis.label) > 512 and len(trellis.levels) == 3

    def term(weights):
        return TrellisTerm([trellis], trellis.arc_weights(weights))

    assert_matches_the_cpu(term, noise(2, 3, 5), noise(1500), [3, 2], device)


def numerator(graphs):
    return lambda bigram: TokenGraphTerm(graphs, bigram_weights(graphs, bigram))


def test_triton_sums_a_numerator_with_more_states_and_arcs_than_a_tile(device):
    """One word has 529 spellings, and the other six."""
    lexicon = [[[1, a, b] for a in range(1, 24) for b in range(1, 24)], [[token] for token in range(1, 7)]]
    graphs = Spellings.build(lexicon, silence=0).graphs([np.array([1, 1]), np.array([0])])
    assert np.diff(graphs.first_state).max() > 512
    assert_matches_the_cpu(numerator(graphs), noise(2, 3, 24), noise(24, 24), [3, 3], device)


@pytest.mark.parametrize("spellings", [6, 7, 13, 126, 127])
def test_triton_sums_a_numerator_that_just_fits_its_registers_or_just_does_not(device, spellings):
    """A thread keeps six arcs, and 128 threads hold 126 tokens with the start and the end."""
    lexicon = [[[token] for token in range(1, spellings + 1)], [[1, 1]]]
    transcripts = [np.array([0, 1, 0]), np.array([1])] if spellings < 100 else [np.array([0])] * 2
    graphs = Spellings.build(lexicon, silence=0).graphs(transcripts)
    classes = spellings + 1
    lengths = [7, 4] if spellings < 100 else [2, 1]
    assert_matches_the_cpu(numerator(graphs), noise(2, 7, classes), noise(classes, classes), lengths, device)


def test_triton_finds_posteriors_in_several_tiles_of_frames(device):
    graphs = TokenGraphs.linear(np.array([1, 1, 2, 3, 2]), np.array([4, 1]))
    assert_matches_the_cpu(numerator(graphs), noise(2, 19, 4), noise(4, 4), [18, 2], device)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_triton_gives_nan_for_weights_that_are_not_probabilities(device, poison):
    bigram = noise(3, 3)
    bigram[1, 2] = poison
    x = noise(1, 2, 3).to(device)
    value, grad, _ = sum_and_gradients(BigramTerm, x, bigram.to(device), [2], DeviceBackend(triton=True))
    assert value.isnan().all()
    assert not grad.any()
