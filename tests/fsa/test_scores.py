import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from asrkit.fsa import Fsa, arc_posteriors, best_paths, label_posteriors, total_scores
from tests.enumeration import acceptor_paths, assert_close, gradients, log_sum, path_score

seeds = st.integers(0, 2**31)


def random_arcs(rng, states=3):
    """Loops, parallel arcs, dead ends and unreachable states all occur, in no order."""
    arcs = [(*rng.integers(states, size=2), rng.integers(3)) for _ in range(rng.integers(8))]
    arcs += [(rng.integers(states), states, -1) for _ in range(rng.integers(3))]
    return [arcs[i] for i in rng.permutation(len(arcs))]


def make_fsa(arcs, scores):
    return Fsa(*np.array(arcs, np.int64).reshape(-1, 3).T, scores, num_states=4)


def test_it_matches_k2s_golden_values(golden_folder, kernels):
    golden = np.load(golden_folder / "graphs.npz")
    x = kernels.tensor(golden["log_probs"])
    total = total_scores(
        [Fsa.from_str(str(text)) for text in golden["graphs"]], x, torch.tensor(golden["lengths"])
    )
    np.testing.assert_allclose(total.detach().cpu(), golden["total"], rtol=1e-4)
    np.testing.assert_allclose(torch.autograd.grad(total.sum(), x)[0].cpu(), golden["grad"], atol=1e-3)


@pytest.mark.parametrize("sharing", ["own graphs", "one learnt graph", "one fixed graph"])
@settings(max_examples=15)
@given(seed=seeds, sharpness=st.sampled_from([1, 80]))
def test_total_scores_equal_the_enumeration_of_all_paths(kernels, sharing, seed, sharpness):
    rng = np.random.default_rng(seed)
    structures = [random_arcs(rng) for _ in range(3 if sharing == "own graphs" else 1)]
    scores = [
        torch.tensor(rng.normal(size=len(arcs))).float().double().requires_grad_() for arcs in structures
    ]
    x = torch.tensor(sharpness * rng.normal(size=(3, 4, 3))).float().double().requires_grad_()
    lengths, factors, which = rng.integers(5, size=3), rng.normal(size=3), np.arange(3) % len(structures)
    expected = [
        log_sum(
            path_score(structures[i], scores[i], x[row], path)
            for path in acceptor_paths(structures[i], lengths[row])
        )
        for row, i in enumerate(which)
    ]
    leaves = [kernels.tensor(each.detach()) for each in (x, *scores)]
    graphs = [
        make_fsa(arcs, own.detach() if "fixed" in sharing else own)
        for arcs, own in zip(structures, leaves[1:])
    ]
    total = total_scores([graphs[i] for i in which], leaves[0], lengths)
    assert_close(total, torch.stack(expected))
    found = torch.autograd.grad(
        total, leaves[:1] if "fixed" in sharing else leaves, torch.tensor(factors).to(total)
    )
    for actual, wanted in zip(found, gradients(expected, [x, *scores], factors)):
        assert_close(actual, wanted)


@given(seeds)
def test_best_paths_and_posteriors_equal_the_enumeration(seed):
    rng = np.random.default_rng(seed)
    arcs, frames = random_arcs(rng), int(rng.integers(5))
    scores, x = (torch.tensor(rng.normal(size=size), requires_grad=True) for size in (len(arcs), (1, 4, 3)))
    paths = list(acceptor_paths(arcs, frames))
    values = [path_score(arcs, scores, x[0], path) for path in paths]
    arguments = ([make_fsa(arcs, scores)], x, [frames])
    (best,) = best_paths(*arguments)
    if not paths:
        assert best.score == -np.inf and not len(best.labels) and not label_posteriors(*arguments).any()
        return
    assert best.arcs.tolist() in paths and best.labels.tolist() == [arcs[arc][2] for arc in best.arcs[:-1]]
    assert_close(best.score, max(values))
    assert_close(gradients([best.score], [scores])[0], np.bincount(best.arcs, minlength=len(arcs)))
    labels, counts = np.zeros((4, 3)), np.zeros(len(arcs))
    for path, share in zip(paths, torch.stack(values).softmax(0).tolist()):
        np.add.at(counts, path, share)
        labels[range(frames), [arcs[arc][2] for arc in path[:-1]]] += share
    with torch.inference_mode():
        assert_close(label_posteriors(*arguments)[0], labels)
        assert_close(arc_posteriors(*arguments)[0], counts)


def test_a_graph_larger_than_one_gpu_tile(kernels):
    rng = np.random.default_rng(0)
    sources, destinations = np.append([0] * 300, rng.integers(200, size=1200)), rng.integers(200, size=1500)
    labels, scores = rng.integers(4, size=1500), rng.normal(size=1500)
    destinations[-40:], labels[-40:] = 200, -1
    x = torch.tensor(rng.normal(size=(1, 3, 4)), requires_grad=True)
    mass = torch.eye(201, dtype=torch.float64)[0]
    for output in [*torch.nn.functional.pad(x[0].exp(), (0, 1)), torch.tensor([0, 0, 0, 0, 1])]:
        flow = mass[sources] * torch.tensor(scores).exp() * output[labels]
        mass = torch.zeros_like(mass).index_add(0, torch.tensor(destinations), flow)
    arguments = ([Fsa(sources, destinations, labels, scores)], kernels.tensor(x.detach()), [3])
    assert_close(total_scores(*arguments)[0], mass[200].log())
    assert_close(label_posteriors(*arguments), gradients([mass[200].log()], [x])[0])


def test_nan_spoils_its_own_utterance_alone():
    graphs, x = [Fsa.from_str("0 0 0\n0 1 -1\n1")] * 2, torch.zeros(2, 3, 2)
    x[0, 1, 1] = np.nan
    for found in (total_scores(graphs, x, [3, 3]), [path.score for path in best_paths(graphs, x, [3, 3])]):
        assert found[0].isnan() and abs(found[1]) < 1e-6


def test_far_apart_state_numbers_take_no_memory():
    graph = Fsa.from_str("0 2000000000 1 -1\n2000000000 2000000001 -1\n2000000001")
    assert total_scores([graph], torch.zeros(1, 1, 2), [1]).item() == pytest.approx(-1)
    assert best_paths([graph], torch.zeros(1, 1, 2), [1])[0].labels.tolist() == [1]


@pytest.mark.parametrize("function", [total_scores, best_paths, label_posteriors, arc_posteriors])
def test_bad_arguments_are_named(function):
    graph, x = Fsa.from_str("0 0 2\n0 1 -1\n1"), torch.zeros(1, 4, 3)
    for arguments, message in [
        (([graph], x[:, :, :2], [4]), r"graphs\[0\] has label 2, but log_probs has 2 classes"),
        (([graph, graph], x, [4]), "graphs has 2 entries"),
        ((graph, x, [4]), "graphs must be a sequence"),
        ((["0 1 -1\n1"], x, [4]), r"graphs\[0\] must be an Fsa"),
        (([graph], x, [5]), r"lengths\[0\] is 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            function(*arguments)
