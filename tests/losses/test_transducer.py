import itertools

import numpy as np
import pytest
import torch

from asrkit.losses import transducer_loss
from asrkit.losses.pruned_transducer import Lattices, choose_windows, pruned_loss, simple_loss
from asrkit.losses.transducer import next_tokens

LENGTHS = [4, 3, 1, 2]
TARGETS = [[1, 2, 2], [3], [2, 1], []]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def enumerated(logits, target):
    """The sum over every order of the tokens and the blanks that ends with a blank."""
    log_probs = logits.log_softmax(2)
    steps = len(logits) + len(target)
    paths = []
    for token_steps in itertools.combinations(range(steps - 1), len(target)):
        t = u = score = 0
        for step in range(steps):
            emits = step in token_steps
            score = score + log_probs[t, u, target[u] if emits else 0]
            u += emits
            t += not emits
        paths.append(score)
    return -torch.stack(paths).logsumexp(0)


def enumerated_one_a_frame(scores, target, allowed=lambda t, u: True):
    paths = []
    for token_frames in itertools.combinations(range(len(scores)), len(target)):
        cells = [(t, sum(each < t for each in token_frames)) for t in range(len(scores))]
        if all(allowed(t, u) for t, u in cells):
            paths.append(sum(scores[t, u, target[u] if t in token_frames else 0] for t, u in cells))
    return -torch.stack(paths).logsumexp(0)


def lattices_of(lengths, targets, device="cpu"):
    counts = np.array([len(target) for target in targets])
    tokens = next_tokens(np.concatenate(targets).astype(int), counts, counts.max() + 1)
    return Lattices(
        tokens.to(device), torch.tensor(lengths, device=device), torch.tensor(counts, device=device)
    )


@pytest.mark.parametrize("classes", [4, 37, 150])
def test_the_loss_and_its_gradient_are_those_of_all_paths(kernels, classes):
    values = 3 * torch.randn(4, 4, 5, classes)
    weights = torch.tensor([1.0, -2.0, 0.5, 3.0])
    exact = values.double().requires_grad_()
    expected = torch.stack([enumerated(x[:n], y) for x, n, y in zip(exact, LENGTHS, TARGETS)])
    (expected * weights).sum().backward()

    for row, (length, target) in enumerate(zip(LENGTHS, TARGETS)):
        values[row, length:] = values[row, :, len(target) + 1 :] = torch.nan
    logits = kernels.tensor(values)
    losses = transducer_loss(logits, LENGTHS, TARGETS).cpu()
    (losses * weights).sum().backward()
    assert torch.allclose(losses.double(), expected, rtol=1e-6, atol=1e-5)
    assert torch.allclose(logits.grad.cpu().double(), exact.grad, atol=2e-5)


def test_float64_passes_gradcheck():
    logits = torch.randn(4, 4, 4, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: transducer_loss(x, LENGTHS, TARGETS), logits, fast_mode=True)


def test_it_equals_torchaudios_on_long_utterances():
    rnnt_loss = pytest.importorskip("torchaudio.functional").rnnt_loss
    logits = torch.randn(3, 120, 31, 50, requires_grad=True)
    tokens = torch.randint(1, 50, (3, 30), dtype=torch.int32)
    lengths = torch.tensor([120, 77, 9], dtype=torch.int32)
    counts = torch.tensor([21, 1, 30], dtype=torch.int32)
    expected = rnnt_loss(logits, tokens, lengths, counts, blank=0, reduction="none")
    found = transducer_loss(logits, lengths, [row[:count] for row, count in zip(tokens, counts)])
    assert torch.allclose(found, expected, rtol=1e-5)
    (expected_grad,) = torch.autograd.grad(expected.sum(), logits)
    assert torch.allclose(torch.autograd.grad(found.sum(), logits)[0], expected_grad, atol=5e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("column", [3, 18])
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_spoilt_or_impossible_utterance_has_no_gradient_and_harms_no_other(kernels, fault, column):
    values = torch.randn(4, 3, 2, 19)
    values[0, 1, 1, column] = fault
    values[1, :, :, 1] = -torch.inf
    values[3, :, :, 5] = -torch.inf
    logits = kernels.tensor(values)
    losses = transducer_loss(logits, [3, 3, 0, 3], [[1]] * 4)
    losses.sum().backward()
    assert losses[0].isnan() and losses[1:3].tolist() == [torch.inf] * 2
    assert losses[3].item() == pytest.approx(enumerated(values[3], [1]).item(), rel=1e-5)
    assert not logits.grad[:3].any() and logits.grad[3].any() and logits.grad.isfinite().all()


@pytest.mark.parametrize(
    ("shape", "lengths", "targets", "message"),
    [
        ((1, 2, 3), [2], [[1]], r"logits must have shape \[batch, frames, tokens \+ 1, classes\]"),
        ((1, 2, 2, 3), [3], [[1]], r"lengths\[0\] is 3, but logits has 2 frames"),
        ((1, 2, 2, 3), [2, 2], [[1]], "lengths has 2 entries, but logits has a batch of 1"),
        ((2, 2, 2, 3), [2, 2], [[], [0]], r"targets\[1\] holds blank"),
        ((1, 2, 2, 3), [2], [[3]], "tokens run from 1 to 2"),
        ((1, 2, 2, 3), [2], [[1, 1]], r"targets\[0\] has 2 tokens, but logits has room for 1"),
    ],
)
def test_bad_arguments_are_named(shape, lengths, targets, message):
    with pytest.raises(ValueError, match=message):
        transducer_loss(torch.zeros(shape), lengths, targets)


def test_an_empty_batch_has_no_losses():
    assert transducer_loss(torch.zeros(0, 2, 2, 3), [], []).shape == (0,)


def test_the_simple_and_the_pruned_loss_are_the_sums_over_their_paths(kernels):
    lengths = [8, 6, 3]
    targets = [[1, 2, 2, 3, 1], [3], [2, 1, 3]]
    acoustic = kernels.tensor(torch.randn(3, 8, 4))
    linguistic = kernels.tensor(torch.randn(3, 6, 4))
    lattices = lattices_of(lengths, targets, kernels.device)
    simple, posteriors = simple_loss(acoustic, linguistic, lattices, 0.25)
    first = choose_windows(posteriors, lattices, 2)
    pruned = pruned_loss(torch.sin, acoustic, linguistic, lattices, first, 2)

    expected_simple = []
    expected_pruned = []
    for row, (length, target) in enumerate(zip(lengths, targets)):
        sums = acoustic[row, :length, None] + linguistic[row]
        smoothed = 0.75 * sums.log_softmax(2) + 0.25 * linguistic[row].log_softmax(1)
        expected_simple.append(enumerated_one_a_frame(smoothed, target))

        def allowed(t, u, row=row):
            return 0 <= u - first[row, t] < 2

        expected_pruned.append(enumerated_one_a_frame(sums.sin().log_softmax(2), target, allowed))
    for found, expected in ((simple, torch.stack(expected_simple)), (pruned, torch.stack(expected_pruned))):
        assert torch.allclose(found, expected, atol=1e-4)
        grads = [torch.autograd.grad(each.sum(), [acoustic, linguistic]) for each in (found, expected)]
        assert all(torch.allclose(*pair, atol=1e-4) for pair in zip(*grads))


@pytest.mark.parametrize("window", [2, 5])
def test_the_windows_leave_a_path_whatever_the_posteriors(window):
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 30, 200)
    targets = [[1] * rng.integers(length + 1) for length in lengths]
    lattices = lattices_of(lengths, targets)
    width = lattices.next_tokens.shape[1]
    first = choose_windows(torch.rand(200, 30, width, 2) ** 20, lattices, window)
    losses = pruned_loss(
        torch.sin, torch.zeros(200, 30, 2), torch.zeros(200, width, 2), lattices, first, window
    )
    assert losses.isfinite().all()


def test_the_windows_follow_a_sure_alignment():
    token_frames = torch.tensor([3, 4, 5, 6, 7, 8, 30, 31, 32, 33])
    target = [1, 2] * 5
    acoustic = torch.zeros(1, 40, 3)
    acoustic[0, :, 0] = 10
    acoustic[0, token_frames, target] = 20
    lattices = lattices_of([40], [target])
    simple, posteriors = simple_loss(acoustic, torch.zeros(1, 11, 3), lattices, 0)
    first = choose_windows(posteriors, lattices, 3)
    pruned = pruned_loss(lambda x: x, acoustic, torch.zeros(1, 11, 3), lattices, first, 3)
    assert simple < 0.01 and pruned < 0.01


@pytest.mark.k2
def test_all_three_losses_equal_k2s():
    import k2

    lengths = [60, 41]
    tokens = torch.randint(1, 30, (2, 20))
    targets = [tokens[0].tolist(), tokens[1, :12].tolist()]
    boundary = torch.tensor([[0, 0, 20, 60], [0, 0, 12, 41]])
    acoustic = torch.randn(2, 60, 30, requires_grad=True)
    linguistic = torch.randn(2, 21, 30, requires_grad=True)
    lattices = lattices_of(lengths, targets)
    common = {"symbols": tokens, "termination_symbol": 0, "boundary": boundary, "reduction": "none"}

    def logits():
        return (acoustic[:, :, None] + linguistic[:, None]).sin()

    simple, posteriors = simple_loss(acoustic, linguistic, lattices, 0.25)
    first = choose_windows(posteriors, lattices, 5)
    ranges = first[:, :, None] + torch.arange(5)
    pruned_logits = sum(k2.do_rnnt_pruning(acoustic, linguistic, ranges)).sin()
    pairs = [
        (transducer_loss(logits(), lengths, targets), k2.rnnt_loss(logits(), **common)),
        (
            simple,
            k2.rnnt_loss_smoothed(
                linguistic, acoustic, lm_only_scale=0.25, am_only_scale=0, rnnt_type="modified", **common
            ),
        ),
        (
            pruned_loss(torch.sin, acoustic, linguistic, lattices, first, 5),
            k2.rnnt_loss_pruned(pruned_logits, ranges=ranges, rnnt_type="modified", **common),
        ),
    ]
    for found, expected in pairs:
        assert torch.allclose(found, expected, rtol=1e-5)
        grads = [torch.autograd.grad(each.sum(), [acoustic, linguistic]) for each in (found, expected)]
        assert all(torch.allclose(*pair, atol=1e-3) for pair in zip(*grads))
