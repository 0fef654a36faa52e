import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from asrkit.fsa.token_lm import TokenLm
from asrkit.lang.graphs.token_lm_files import from_ngram
from asrkit.lang.graphs.transcript_graphs import Spellings
from asrkit.lang.lm import kneser_ney
from asrkit.losses.head import ModelOutput
from asrkit.losses.sequence import CtcConfig, CtcHead, MmiConfig, MmiHead
from tests.enumeration import assert_close, backoff_score, bigram_score, gradients, mmi, spellings_of

# "0 1" can be spelt 1 2 1 in two ways, and word 2 sounds like the optional silence.
LEXICON = [[[1], [1, 2]], [[2, 1], [1]], [[3]], [[2, 2]]]
SILENCE, CLASSES = 3, 4


def token_lm(order, classes=CLASSES, seed=0, sentences=12):
    rng = np.random.default_rng(seed)
    text = [rng.zipf(1.5, rng.integers(0, 9)) % (classes - 1) for _ in range(sentences)]
    names = [str(token) for token in range(classes)]
    return from_ngram(kneser_ney.estimate(text, names[1:], order, (0, 0, 1)), names)


def make_loss(lm=None, ctc_weight=0, **settings):
    """Return LF-MMI alone, unless `ctc_weight` says otherwise."""
    return MmiHead(MmiConfig(ctc_weight=ctc_weight, **settings), lm.num_classes if lm else CLASSES, lm)


def graphs_of(words, classes=CLASSES):
    """With other classes than the lexicon's, word w is token w + 1."""
    spellings = Spellings.build(LEXICON, SILENCE)
    if classes != CLASSES:
        spellings = Spellings.build([[[token]] for token in range(1, classes)], 0)
    return spellings.graphs([np.array(each, np.int64) for each in words])


def run(loss, x, lengths, words, step=None):
    x = x.detach().requires_grad_()
    targets = loss.numerators(graphs_of(words, x.shape[2]), x.device)
    total, _ = loss.losses(ModelOutput(None, x, torch.tensor(lengths)), targets, step)
    return total, torch.autograd.grad(total.sum(), x)[0]


@pytest.mark.parametrize("order", [0, 2, 3, 4], ids=["ctc", "bigram", "trigram", "4-gram"])
@settings(max_examples=5)
@given(seed=st.integers(0, 2**31), sharpness=st.sampled_from([1, 50]))
def test_it_equals_the_enumeration_of_all_spellings_and_routes(kernels, order, seed, sharpness):
    rng = np.random.default_rng(seed)
    lm = token_lm(order, seed=seed) if order else None
    x = (
        torch.tensor(sharpness * rng.normal(size=(3, 4, CLASSES)))
        .float()
        .log_softmax(2)
        .double()
        .requires_grad_()
    )
    lengths, words = (
        [4, int(rng.integers(5)), 4],
        [[0, 1], *(rng.integers(4, size=rng.integers(3)) for _ in range(2))],
    )
    expected = [
        mmi(
            x[row, :length],
            spellings_of(transcript, LEXICON, SILENCE),
            lambda s: backoff_score(lm, s) if lm else 0,
            bool(lm),
        )
        for row, (length, transcript) in enumerate(zip(lengths, words))
    ]
    loss = (make_loss(lm) if lm else CtcHead(CtcConfig())).to(kernels.device)
    total, grad = run(loss, kernels.tensor(x.detach()), lengths, words)
    assert_close(total, torch.stack(expected))
    assert_close(grad, gradients(expected, [x])[0])
    assert (total > -1e-4).all()


def test_order_2_takes_the_matrix_path_and_higher_orders_keep_back_off_as_a_factor():
    assert make_loss(token_lm(2)).denominator is None
    lm = token_lm(3, classes=200, sentences=300)
    (trellis,) = make_loss(lm).denominator.graphs
    assert len(trellis.source) < lm.num_states * 200 / 5


@pytest.mark.parametrize("sharpness", [1, 80])
def test_a_large_trigram_agrees_with_float64_in_every_lane(sharpness):
    loss = make_loss(token_lm(3, classes=30, sentences=400))
    x = (sharpness * torch.randn(11, 40, 30, generator=torch.Generator().manual_seed(0))).log_softmax(2)
    lengths, words = [40, 0, 7, 33, 40, 1, 21, 39, 12, 40, 5], [[row] for row in range(11)]
    for actual, expected in zip(run(loss, x, lengths, words), run(loss, x.double(), lengths, words)):
        assert_close(actual, expected)


@pytest.mark.parametrize("backend", ["asrkit", pytest.param("k2", marks=pytest.mark.k2)])
def test_pruning_loses_mass_and_a_wide_beam_loses_none(backend):
    lm = token_lm(4, classes=30, sentences=400)
    x = (3 * torch.randn(3, 30, 30, generator=torch.Generator().manual_seed(0))).log_softmax(2)
    arguments = (x, [30, 12, 25], [[1, 2], [], [4]])
    exact = run(make_loss(lm, fsa_backend=backend), *arguments)
    narrow, wide = (
        run(make_loss(lm, fsa_backend=backend, use_pruned_intersect=True, den_beam=b), *arguments)
        for b in (3, 40)
    )
    assert (narrow[0] < exact[0] - 0.01).all()
    assert_close(narrow[1].sum(2), torch.zeros(3, 30))  # both sums are still distributions on every frame
    for actual, expected, ours in zip(wide, exact, run(make_loss(lm), *arguments)):
        assert_close(actual, expected)
        assert_close(actual, ours)


def test_an_utterance_that_pruning_leaves_no_path_is_summed_exactly():
    lm = TokenLm.build(
        3, [0, 0, 1, 2, 3], [1, 2, 3, 2, -1], [1, 2, 2, 2, 0], np.zeros(5), [-1] * 4, np.zeros(4)
    )
    x = torch.tensor([[[-30.0, -30, 0], [-30, -30, 0]]])
    total, _ = run(make_loss(lm, use_pruned_intersect=True, den_beam=5), x, [2], [[0, 1]])
    assert_close(total, [0.0])


def test_a_learnt_p_starts_flat_and_learns_from_the_numerator_alone(kernels):
    loss = make_loss(learn_p=True).to(kernels.device)
    x = torch.randn(1, 4, CLASSES, generator=torch.Generator().manual_seed(0))
    loss(kernels.tensor(x), torch.tensor([4]), graphs_of([[0, 1]])).sum().backward()
    logits = torch.zeros(CLASSES, CLASSES, dtype=torch.float64, requires_grad=True)
    numerator = mmi(
        x[0].double(),
        spellings_of([0, 1], LEXICON, SILENCE),
        lambda s: bigram_score(logits.log_softmax(1), s),
        0,
    )
    assert_close(loss.p_logits.grad, gradients([numerator], [logits])[0])
    assert list(loss.state_dict()) == ["p_logits"]


def test_ctc_comes_first_and_then_stands_beside_mmi():
    lm, x = token_lm(2), torch.randn(2, 9, CLASSES, generator=torch.Generator().manual_seed(0)).log_softmax(2)
    arguments = (x, [9, 7], [[0, 1], [3]])
    both = make_loss(lm, ctc_weight=0.25, ctc_warmup_steps=5, den_scale=0.5)
    ctc, plain = run(CtcHead(CtcConfig()), *arguments), run(make_loss(lm, den_scale=0.5), *arguments)
    for part in (0, 1):
        assert_close(run(both, *arguments, step=4)[part], ctc[part])
        assert_close(run(both, *arguments, step=5)[part], plain[part] + 0.25 * ctc[part])
        assert_close(run(both, *arguments, step=None)[part], plain[part] + 0.25 * ctc[part])


def test_asking_for_k2_without_it_says_so():
    from asrkit.core import AsrkitError

    with pytest.raises(AsrkitError, match=r"k2 cannot be imported.*--fsa-backend asrkit"):
        make_loss(token_lm(2), fsa_backend="k2")


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("order", [2, 3])
def test_a_chosen_backend_takes_numerators_that_were_made_ahead(request, monkeypatch, backend, order):
    if backend == "triton":
        request.getfixturevalue("triton")
    device = torch.device("cuda" if request.config.getoption("--gpu") else "cpu")
    x = torch.randn(2, 5, CLASSES, generator=torch.Generator().manual_seed(0)).log_softmax(2)
    words = [np.array([0, 1]), np.array([3])]
    expected = run(make_loss(token_lm(order), ctc_weight=0.5), x, [5, 4], words)

    loss = make_loss(token_lm(order), ctc_weight=0.5, fsa_backend=backend).to(device)
    numerators = pickle.loads(pickle.dumps(loss.numerators(graphs_of(words), device)))
    monkeypatch.setattr("asrkit.fsa.path_sum.backend_for", None)
    if backend == "triton":
        monkeypatch.setattr("asrkit.fsa.gpu.triton_numerator.pack_graphs", None)
    x = x.to(device).requires_grad_()
    total = loss(x, torch.tensor([5, 4]), numerators)
    assert_close(total, expected[0])
    assert_close(torch.autograd.grad(total.sum(), x)[0], expected[1])


@pytest.mark.parametrize("loss", [CtcHead(CtcConfig()), make_loss(token_lm(2))], ids=["ctc", "mmi"])
def test_a_token_outside_the_classes_is_refused_before_any_kernel_runs(loss):
    with pytest.raises(ValueError, match="4 classes, and no token 7"):
        loss(torch.zeros(1, 5, CLASSES), torch.tensor([5]), graphs_of([[6]], classes=9))
