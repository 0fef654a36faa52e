import pytest
import torch
from torch import nn

from asrkit.losses import tdt_loss, transducer_loss

LENGTHS = [5, 3, 1, 4]
TARGETS = [[1, 2, 2], [3], [2, 1], []]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def joiner(batch, frames, tokens, outputs, width=6, scale=2):
    encoded = (scale * torch.randn(batch, frames, width)).requires_grad_()
    predicted = (scale * torch.randn(batch, tokens + 1, width)).requires_grad_()
    return encoded, predicted, nn.Linear(width, outputs)


def whole_joint(encoded, predicted, output):
    return output((encoded[:, :, None] + predicted[:, None]).relu())


def gradients(losses, encoded, predicted, output):
    weighted = losses @ torch.linspace(-1, 2, len(losses)).to(losses)
    return torch.autograd.grad(weighted, [encoded, predicted, *output.parameters()])


def enumerated(logits, target, durations, blank, sigma):
    """The sum over every path, each written out."""
    tokens = logits[..., : -len(durations)].double().log_softmax(2) - sigma
    steps = logits[..., -len(durations) :].double().log_softmax(2)

    def paths(t, u, score):
        for index, d in enumerate(durations):
            by_blank = score + tokens[t, u, blank] + steps[t, u, index]
            if d and t + d == len(logits) and u == len(target):
                yield by_blank
            if d and t + d < len(logits):
                yield from paths(t + d, u, by_blank)
            if u < len(target) and t + d < len(logits):
                yield from paths(t + d, u + 1, score + tokens[t, u, target[u]] + steps[t, u, index])

    return -torch.stack(list(paths(0, 0, 0))).logsumexp(0)


@pytest.mark.parametrize(("durations", "blank", "sigma"), [((0, 1, 2, 3, 4), 19, 0.02), ((3, 0, 1), 7, 0.0)])
def test_the_loss_and_its_gradient_are_those_of_all_paths(kernels, durations, blank, sigma):
    inputs = encoded, predicted, output = joiner(4, 5, 3, 20 + len(durations))
    rows = zip(whole_joint(*inputs), LENGTHS, TARGETS)
    expected = torch.stack([enumerated(x[:n], y, durations, blank, sigma) for x, n, y in rows])
    expected_grads = gradients(expected, *inputs)

    encoded, predicted = encoded.detach().clone(), predicted.detach().clone()
    for row, (length, target) in enumerate(zip(LENGTHS, TARGETS)):
        encoded[row, length:] = predicted[row, len(target) + 1 :] = torch.nan
    inputs = kernels.tensor(encoded), kernels.tensor(predicted), output.to(kernels.device)
    losses = tdt_loss(*inputs, LENGTHS, TARGETS, durations=durations, blank=blank, sigma=sigma)
    assert torch.allclose(losses.cpu().double(), expected, atol=1e-5)
    for found, wanted in zip(gradients(losses, *inputs), expected_grads):
        assert torch.allclose(found.cpu(), wanted, atol=3e-5)


@pytest.mark.parametrize("scale", [1, 12])
def test_it_equals_transformers_on_long_utterances_whose_cells_it_mostly_skips(scale):
    """At the larger scale the model is sure, and mostly of tokens that are not in the transcript."""
    peer = pytest.importorskip("transformers.loss.loss_tdt").tdt_loss
    inputs = joiner(2, 70, 20, 300 + 5, width=16, scale=scale)
    tokens = torch.randint(299, (2, 20))
    lengths, counts = torch.tensor([70, 41]), torch.tensor([17, 20])
    logits = whole_joint(*inputs).split([300, 5], 3)
    expected = peer(*logits, tokens, lengths, counts, 299, [0, 1, 2, 3, 4], 0.02, "none")
    found = tdt_loss(*inputs, lengths, [row[:count] for row, count in zip(tokens, counts)], sigma=0.02)
    assert torch.allclose(found, expected, rtol=1e-5)
    for actual, wanted in zip(gradients(found, *inputs), gradients(expected, *inputs)):
        assert (actual - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.parametrize("omega", [0.1, 1.0])
def test_omega_mixes_in_the_plain_transducer_loss(omega):
    inputs = joiner(4, 5, 3, 9 + 5)
    plain = transducer_loss(whole_joint(*inputs)[..., :9], LENGTHS, TARGETS)
    expected = (1 - omega) * tdt_loss(*inputs, LENGTHS, TARGETS, blank=0, sigma=0.5) + omega * plain
    found = tdt_loss(*inputs, LENGTHS, TARGETS, blank=0, sigma=0.5, omega=omega)
    assert torch.allclose(found, expected)
    for actual, wanted in zip(gradients(found, *inputs), gradients(expected, *inputs)):
        assert torch.allclose(actual, wanted, atol=2e-5)


def test_float64_passes_gradcheck_with_a_frozen_output_layer():
    encoded, predicted, _ = joiner(4, 5, 3, 10, width=2)
    output = nn.Linear(2, 10, bias=False).double().requires_grad_(False)

    def loss(*both):
        return tdt_loss(*both, output, LENGTHS, TARGETS, activation=torch.tanh, omega=0.3)

    assert torch.autograd.gradcheck(loss, (encoded.double(), predicted.double()), fast_mode=True)


def test_autocast_changes_the_loss_and_its_gradient_by_no_more_than_its_rounding():
    inputs = joiner(2, 40, 12, 200 + 5, width=32)
    arguments = [40, 25], torch.randint(199, (2, 12))
    expected = tdt_loss(*inputs, *arguments)
    with torch.autocast("cpu", torch.bfloat16):
        found = tdt_loss(*inputs, *arguments)
        with torch.inference_mode():
            assert tdt_loss(*inputs, *arguments).equal(found)
    assert found.dtype == torch.float32 and not found.equal(expected)
    assert torch.allclose(found, expected, rtol=2e-3)
    for actual, wanted in zip(gradients(found, *inputs), gradients(expected, *inputs)):
        assert (actual - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("mode", ["interpreted", "missing"])
def test_a_gpu_gives_the_cpus_loss_with_triton_and_without_on_the_pretend_gpu(triton, mode):
    inputs = encoded, predicted, output = joiner(2, 3, 1, 4 + 2)

    def both_passes(*inputs):
        losses = tdt_loss(*inputs, [3, 2], [[1], []], durations=(0, 1), omega=0.1)
        return [each.cpu() for each in (losses, *gradients(losses, *inputs))]

    expected = both_passes(*inputs)
    from tests.pretend_gpu import pretend_gpu  # k2's torch is too old to import it

    with pretend_gpu(triton=mode):
        found = both_passes(encoded.to("cuda"), predicted.to("cuda"), output.to("cuda"))
    assert all(torch.allclose(*pair, atol=1e-5) for pair in zip(found, expected))


def test_no_tensor_is_near_the_size_of_the_joint():
    inputs = joiner(1, 100, 40, 8000 + 5)
    with torch.profiler.profile(profile_memory=True) as profile:
        tdt_loss(*inputs, [100], torch.randint(7999, (1, 40))).backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 100 * 41 * 8000 * 4 / 6


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_spoilt_or_impossible_utterance_has_no_gradient_and_harms_no_other(kernels):
    encoded, predicted, output = joiner(4, 3, 3, 6 + 2)
    expected = enumerated(whole_joint(encoded, predicted, output)[3], [1], (1, 2), 5, 0)
    wanted = torch.autograd.grad(expected, output.weight)[0]
    encoded.data[0, 1, 0] = torch.nan
    encoded, predicted = kernels.tensor(encoded.detach()), kernels.tensor(predicted.detach())
    targets = [[1], [1, 2, 3], [], [1]]
    losses = tdt_loss(encoded, predicted, output.to(kernels.device), [3, 3, 0, 3], targets, durations=(1, 2))
    losses.sum().backward()
    assert losses[0].isnan() and losses[1:3].tolist() == [torch.inf] * 2
    assert losses[3].item() == pytest.approx(expected.item(), rel=1e-5)
    assert not encoded.grad[:3].any() and not predicted.grad[:3].any()
    assert torch.allclose(output.weight.grad.cpu(), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"encoded": torch.zeros(1, 2, 4)}, r"encoded must have shape \[1, frames, 3\]"),
        ({"predicted": torch.zeros(2, 2, 3)}, r"predicted must have shape \[1, tokens \+ 1, 3\]"),
        ({"lengths": [3]}, r"lengths\[0\] is 3, but encoded has 2 frames"),
        ({"targets": [[3]]}, r"targets\[0\] holds blank \(3\), but tokens run from 0 to 2"),
        ({"targets": [[0, 1]]}, r"targets\[0\] has 2 tokens, but predicted has room for 1"),
        ({"durations": [0]}, "durations must be distinct"),
        ({"blank": 4}, "blank is 4, but output has 4 classes"),
        ({"omega": 1.5}, "omega must be between 0 and 1"),
    ],
)
def test_bad_arguments_are_named(change, message):
    x = torch.zeros(1, 2, 3)
    arguments = {"encoded": x, "predicted": x, "output": nn.Linear(3, 9), "lengths": [2], "targets": [[0]]}
    with pytest.raises(ValueError, match=message):
        tdt_loss(**arguments | change)
