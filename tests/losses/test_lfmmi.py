import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from asrkit.losses import lfmmi_loss
from tests.enumeration import assert_close, bigram_score, gradients, mmi


def random_batch(batch=3, frames=12, classes=5, tokens=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(batch, frames, classes, generator=generator).log_softmax(2)
    bigram = torch.randn(classes, classes, generator=generator).log_softmax(1)
    return x, torch.randint(1, classes, (batch, tokens), generator=generator).tolist(), bigram


def loss_and_gradients(x, lengths, targets, bigram, den_scale=1.0):
    x, bigram = x.detach().requires_grad_(), bigram.detach().requires_grad_()
    loss = lfmmi_loss(x, lengths, targets, bigram, den_scale)
    return loss, *torch.autograd.grad(loss.sum(), [x, bigram])


@pytest.mark.parametrize("name", ["tiny", "edges", "phones", "sharp_sparse"])
def test_it_matches_k2s_golden_values(golden_folder, kernels, name):
    golden = np.load(golden_folder / f"mmi_{name}.npz")
    targets = np.split(golden["targets"], np.cumsum(golden["target_lengths"])[:-1])
    x, bigram = kernels.tensor(golden["log_probs"]), kernels.tensor(golden["bigram"])
    loss, grad, bigram_grad = loss_and_gradients(
        x, golden["lengths"], targets, bigram, float(golden["den_scale"])
    )
    np.testing.assert_allclose(loss.detach().cpu(), golden["loss"], rtol=1e-4)
    np.testing.assert_allclose(grad.cpu(), golden["grad"], atol=1e-3)
    np.testing.assert_allclose(bigram_grad.cpu(), golden["bigram_grad"], atol=1e-3)


@settings(max_examples=25)
@given(
    st.integers(0, 2**31),
    st.integers(2, 4),
    st.sampled_from([1, 60]),
    st.booleans(),
    st.sampled_from([1, 0.4]),
)
def test_it_equals_the_enumeration_of_all_paths(kernels, seed, classes, sharpness, holes, den_scale):
    """Covers empty and repeated targets, zero frames and one, unsorted lengths, -inf, and NaN as padding."""
    rng = np.random.default_rng(seed)
    values, matrix = sharpness * rng.normal(size=(3, 4, classes)), rng.normal(size=(classes, classes))
    if holes:
        values[rng.random(values.shape) < 0.15] = matrix[rng.random(matrix.shape) < 0.25] = -np.inf
    lengths, factors = rng.integers(0, 5, 3), rng.normal(size=3)
    targets = [rng.integers(1, classes, rng.integers(0, 4)).tolist() for _ in lengths]
    x, bigram = (torch.tensor(array).float().double().requires_grad_() for array in (values, matrix))
    expected = [
        mmi(x[row, :length], {tuple(target)}, lambda string: bigram_score(bigram, string), den_scale)
        for row, (length, target) in enumerate(zip(lengths, targets))
    ]
    values[np.arange(4) >= lengths[:, None]] = np.nan
    leaves = [kernels.tensor(values), kernels.tensor(matrix)]
    loss = lfmmi_loss(leaves[0], lengths, targets, leaves[1], den_scale)
    assert_close(loss, torch.stack(expected))
    found = torch.autograd.grad(loss, leaves, torch.tensor(factors).to(loss))
    for actual, wanted in zip(found, gradients(expected, [x, bigram], factors)):
        assert_close(actual, wanted)


@given(st.integers(0, 2**31), st.sampled_from([2, 15, 16, 17, 40, 210]), st.integers(1, 9))
def test_with_a_flat_p_it_is_ctc(seed, classes, batch):
    x, targets, _ = random_batch(batch, 50, classes, 20, seed)
    lengths = torch.randint(40, 51, (batch,), generator=torch.Generator().manual_seed(seed))
    logits = x.requires_grad_()
    ours = lfmmi_loss(logits.log_softmax(2), lengths, targets, torch.zeros(classes, classes))
    theirs = F.ctc_loss(
        logits.log_softmax(2).transpose(0, 1),
        torch.tensor(targets),
        lengths,
        torch.full((batch,), 20),
        reduction="none",
    )
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(loss.sum(), logits)[0] for loss in (ours, theirs)))


@pytest.mark.parametrize(("frames", "tokens", "sharpness"), [(3000, 100, 1), (3000, 1000, 1), (300, 100, 40)])
def test_long_and_sharp_input_agrees_with_float64(frames, tokens, sharpness):
    x, targets, bigram = random_batch(2, frames, 30, tokens)
    x = (sharpness * x).log_softmax(2)
    single = loss_and_gradients(x, [frames, frames - 7], targets, bigram)
    double = loss_and_gradients(x.double(), [frames, frames - 7], targets, bigram.double())
    for actual, expected in zip(single, double):
        assert_close(actual, expected)


def test_more_classes_than_one_gpu_tile(kernels):
    x, targets, bigram = random_batch(2, 4, 150, 2)
    found = loss_and_gradients(kernels.tensor(x), [4, 3], targets, kernels.tensor(bigram))
    for actual, expected in zip(found, loss_and_gradients(x.double(), [4, 3], targets, bigram.double())):
        assert_close(actual, expected)


def test_a_path_that_underflows_both_early_and_late_is_not_lost(kernels):
    """Token 2 all along is the best path by far, but the worst of each end. Σαβ is the same on every frame."""
    x = torch.full((1, 5, 3), -np.inf)
    x[0, :, 1], x[0, :, 2] = torch.tensor([0.0, -200, -200, -200, 0]), torch.tensor([-150.0, 0, 0, 0, -150])
    bigram = torch.tensor([[0, 1, 1], [1, 0, 0], [1, 0, 0.0]]).log()
    loss, grad, _ = loss_and_gradients(kernels.tensor(x), [5], [[1]], kernels.tensor(bigram))
    assert_close(loss, [300.0])
    assert_close(grad[0], [[0, -1, 1]] * 5)


def test_float64_passes_gradcheck():
    x, targets, bigram = random_batch(2, 5, 3, 2)
    inputs = (x.double().requires_grad_(), bigram.double().requires_grad_())
    assert torch.autograd.gradcheck(lambda x, bigram: lfmmi_loss(x, [5, 4], targets, bigram, 0.7), inputs)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nan_spoils_its_own_utterance_alone(kernels, poison):
    x, targets, bigram = random_batch(frames=6)
    x, bigram = kernels.tensor(x).detach(), kernels.tensor(bigram)
    clean = loss_and_gradients(x[::2], [6, 5], targets[::2], bigram)
    x[1, 3, 2] = poison
    loss, grad, bigram_grad = loss_and_gradients(x, [6, 6, 5], targets, bigram)
    assert loss[1].isnan() and not grad[1].any()
    for actual, expected in zip((loss[::2], grad[::2], bigram_grad), clean):
        assert_close(actual, expected)


def test_strides_do_not_matter(kernels):
    x, targets, bigram = random_batch(frames=6)
    x, bigram = kernels.tensor(x), kernels.tensor(bigram)
    strided = x.permute(2, 1, 0).contiguous().permute(2, 1, 0), bigram.T.contiguous().T
    found = loss_and_gradients(
        strided[0], torch.tensor([6, 0, 5, 0, 4], dtype=torch.int32)[::2], targets, strided[1]
    )
    for actual, expected in zip(found, loss_and_gradients(x, [6, 5, 4], targets, bigram)):
        assert_close(actual, expected, 1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_under_autocast_is_summed_in_float32(kernels, dtype):
    x, targets, bigram = random_batch(frames=6)
    half, bigram = kernels.tensor(x, dtype), kernels.tensor(bigram)
    with torch.autocast(kernels.device, torch.bfloat16):
        loss, grad, bigram_grad = loss_and_gradients(half, [6] * 3, targets, bigram)
    expected = loss_and_gradients(half.float(), [6] * 3, targets, bigram)
    assert (loss.dtype, grad.dtype) == (torch.float32, dtype)
    assert_close(loss, expected[0], 1e-6)
    assert_close(grad, expected[1], 1e-2)
    assert_close(bigram_grad, expected[2], 1e-6)


def test_the_lowest_float_masks_like_minus_infinity(kernels):
    x, _, bigram = random_batch(1, 6)
    lowest, impossible = (x.index_fill(2, torch.tensor([2]), fill) for fill in (torch.finfo().min, -np.inf))
    results = [
        loss_and_gradients(kernels.tensor(each), [6], [[1, 3]], kernels.tensor(bigram))
        for each in (lowest, impossible)
    ]
    for actual, expected in zip(*results):
        assert_close(actual, expected)


def test_huge_weights_and_unnormalised_outputs_stay_exact(kernels):
    x, targets, bigram = random_batch(1, 4, 3, 1)
    x, bigram = 30 * x + 200, 50 * bigram + 120
    expected = mmi(x[0].double(), {tuple(targets[0])}, lambda string: bigram_score(bigram.double(), string))
    assert_close(lfmmi_loss(kernels.tensor(x), [4], targets, kernels.tensor(bigram)), expected[None])


def test_no_frames_and_no_utterances(kernels):
    bigram = kernels.tensor(torch.full((3, 3), -1.0))
    loss, grad, _ = loss_and_gradients(kernels.tensor(torch.zeros(2, 0, 3)), [0, 0], [[], [1]], bigram, 0.5)
    assert loss.tolist() == [0.5, np.inf] and grad.shape == (2, 0, 3)
    assert lfmmi_loss(kernels.tensor(torch.zeros(0, 4, 3)), [], [], bigram).shape == (0,)


def test_the_number_of_threads_changes_no_bit():
    x, targets, bigram = random_batch(9, 40, 20, 10)
    before, results = torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(loss_and_gradients(x, range(31, 40), targets, bigram)[:2])
    torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


def test_without_a_gradient_the_value_is_the_same(kernels):
    x, targets, bigram = random_batch(frames=6)
    x, bigram = kernels.tensor(x), kernels.tensor(bigram)
    with torch.no_grad():
        value = lfmmi_loss(x, [6, 5, 4], targets, bigram)
    assert_close(value, lfmmi_loss(x, [6, 5, 4], targets, bigram), 1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": [[1], [5]]}, r"targets\[1\] holds token 5, but tokens run from 1 to 4"),
        ({"targets": [[-1], [1]]}, r"targets\[0\] holds token -1"),
        ({"targets": [[1, 0], [1]]}, r"targets\[0\] holds blank"),
        ({"targets": [[1]]}, "targets has 1 entries"),
        ({"targets": [1, 2]}, r"targets\[0\] must be a one-dimensional sequence"),
        ({"targets": [[1.5], [1]]}, r"targets\[0\] must be .* integers"),
        ({"lengths": [4, 5]}, r"lengths\[1\] is 5, but log_probs has 4 frames"),
        ({"lengths": [-1, 4]}, r"lengths\[0\] is -1"),
        ({"lengths": [4]}, "lengths has 1 entries"),
        ({"lengths": torch.tensor([4.0, 4.0])}, "lengths must be .* integers"),
        ({"log_probs": torch.zeros(4, 5)}, "log_probs must have shape"),
        ({"log_probs": torch.zeros(2, 4, 5, dtype=torch.long)}, "log_probs must be a floating-point"),
        ({"bigram": torch.zeros(4, 4)}, "bigram has shape"),
        ({"bigram": torch.full((5, 5), np.nan)}, "bigram holds NaN"),
        ({"den_scale": np.nan}, "den_scale must be finite"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {
        "log_probs": torch.zeros(2, 4, 5),
        "lengths": [4, 4],
        "targets": [[1], [2]],
        "bigram": torch.zeros(5, 5),
    }
    with pytest.raises(ValueError, match=message):
        lfmmi_loss(**{**arguments, **change})


def test_it_imports_without_lhotse():
    code = "import sys; sys.modules.update(lhotse=None, kaldifst=None, yaml=None); import asrkit.fsa, asrkit.losses"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
