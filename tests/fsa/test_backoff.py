"""The bigram denominator through its back-off structure, against the float64 sum over the whole matrix."""

import numpy as np
import pytest
import torch

from asrkit.fsa.backoff import find_backoff
from asrkit.lang.graphs.token_lm_files import from_ngram, read_token_lm, write_token_lm
from asrkit.lang.graphs.transcript_graphs import Spellings
from asrkit.lang.lm import kneser_ney
from asrkit.losses import lfmmi_loss
from asrkit.losses.sequence import MmiConfig, MmiHead
from tests.enumeration import assert_close
from tests.fsa.test_triton import noise

CLASSES = 131
NAMES = [f"t{c}" for c in range(CLASSES)]
ZIPF = 1 / np.arange(1, CLASSES) / (1 / np.arange(1, CLASSES)).sum()
TEXT = np.random.default_rng(0).choice(CLASSES - 1, (200, 20), p=ZIPF)


@pytest.fixture(scope="module")
def lm():
    return from_ngram(kneser_ney.estimate(list(TEXT), NAMES[1:], 2, (0, 0)), NAMES)


def with_holes(bigram):
    """Token 7 never comes, nothing follows 8, 9 never follows 3, row 11 has no back-off, and no token repeats."""
    bigram = bigram.clone().fill_diagonal_(-torch.inf)
    bigram[:, 7] = bigram[8] = bigram[3, 9] = -torch.inf
    bigram[11] = noise(CLASSES).log_softmax(0)
    return bigram


def test_a_stored_p_has_extras_only_for_the_pairs_of_its_text(lm, tmp_path):
    write_token_lm(tmp_path / "P.fst.txt", lm)
    backoff = MmiHead(MmiConfig(), CLASSES, read_token_lm(tmp_path / "P.fst.txt", NAMES)).backoff
    padded = np.pad(TEXT + 1, [(0, 0), (1, 1)])
    pairs = {(a, c) for line in padded for a, c in zip(line, line[1:]) if a != c}
    assert np.isfinite(backoff.weight).sum() == 2 * len(pairs)


def test_a_matrix_without_the_structure_is_left_dense():
    assert find_backoff(noise(CLASSES, CLASSES)) is None
    assert find_backoff(torch.full((CLASSES, CLASSES), -torch.inf)) is None


def assert_equals_the_dense_sum(x, lengths, bigram, device="cpu"):
    assert find_backoff(bigram) is not None
    targets = [[1, 2][: length // 2] for length in lengths]
    results = []
    for values, matrix in ((x.to(device), bigram), (x.double(), bigram.double())):
        leaves = values.clone().requires_grad_(), matrix.clone().requires_grad_()
        losses = lfmmi_loss(leaves[0], lengths, targets, leaves[1])
        results.append([losses, *torch.autograd.grad(losses.sum(), leaves)])
    for actual, wanted in zip(*results):
        assert_close(actual.cpu(), wanted)


@pytest.mark.parametrize("change", [torch.clone, with_holes, torch.zeros_like])
@pytest.mark.parametrize("sharpness", [1, 8, 80])
def test_the_cpu_gives_the_dense_sum_and_its_gradients(lm, change, sharpness):
    """There are more utterances than lanes."""
    lengths = [30 - row for row in range(18)] + [1]
    assert_equals_the_dense_sum(
        sharpness * noise(19, 30, CLASSES), lengths, change(torch.from_numpy(lm.as_bigram()))
    )


@pytest.mark.parametrize("kernels", ["triton"], indirect=True)
def test_triton_gives_the_dense_sum_and_its_gradients(lm, kernels):
    x = noise(2, 3, CLASSES) * torch.tensor([1, 80])[:, None, None]
    assert_equals_the_dense_sum(x, [2, 3], with_holes(torch.from_numpy(lm.as_bigram())), kernels.device)


def test_a_head_on_a_gpu_uses_the_structure_without_waiting_on_the_pretend_gpu(lm, triton):
    graphs = Spellings.build([[[1]]], 0).graphs([np.array([0])])
    head = MmiHead(MmiConfig(), CLASSES, lm)
    x = noise(1, 2, CLASSES)
    expected = head(x.double(), torch.tensor([2]), graphs)
    from tests.pretend_gpu import pretend_gpu  # k2's torch is too old to import it

    with pretend_gpu(triton="interpreted") as gpu:
        head, x = head.to("cuda"), x.to("cuda")
        gpu.waits.clear()
        found = head(x, torch.tensor([2]), graphs)
        assert not gpu.waits and any("backoff" in str(name) for name in gpu.launches)
        found = found.cpu()
    assert_close(found, expected)
