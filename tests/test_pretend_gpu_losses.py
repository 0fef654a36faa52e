"""What the sequence losses ask of a GPU, with Triton and without."""

import numpy as np
import pytest
import torch

from asrkit.fsa.token_lm import TokenLm
from asrkit.fsa.transducer.sums import arc_scores, lattice_total
from asrkit.lang.graphs.transcript_graphs import Spellings
from asrkit.losses.sequence import MmiConfig, MmiHead
from tests.enumeration import assert_close
from tests.fsa.test_triton import noise
from tests.pretend_gpu import pretend_gpu


def mmi_with_ctc(device):
    """Return a function that gives the loss of a batch and its gradient."""
    lm = TokenLm.from_bigram(noise(5, 5).log_softmax(1).numpy())
    spellings = Spellings.build([[[1, 2]], [[3], [3, 3]]], silence=4)
    loss = MmiHead(MmiConfig(ctc_weight=0.2), 5, lm).to(device)
    numerators = loss.numerators(spellings.graphs([np.array([0, 1]), np.array([1])]), torch.device(device))
    x = noise(2, 6, 5).to(device).requires_grad_()

    def both_passes():
        total = loss(x, torch.tensor([6, 4]), numerators)
        return total, *torch.autograd.grad(total.sum(), x)

    return both_passes


def transducer(device):
    logits = noise(2, 60, 3, 5).to(device).requires_grad_()
    tokens = torch.tensor([1, 2, 0]).expand(2, 60, 3).to(device)
    frames, counts = torch.tensor([[60, 40], [2, 2]]).to(device)

    def both_passes():
        total, _ = lattice_total(arc_scores(logits, tokens), frames, counts)
        return total, *torch.autograd.grad(total.sum(), logits)

    return both_passes


@pytest.mark.parametrize(
    ("loss", "mode", "most"),
    [(mmi_with_ctc, "interpreted", 49), (mmi_with_ctc, "missing", 49), (transducer, "missing", 59)],
)
def test_a_gpu_gives_the_cpus_loss_in_few_launches_and_waits_only_without_triton(triton, loss, mode, most):
    """The transducer has fewer launches than frames."""
    expected = loss("cpu")()
    with pretend_gpu(triton=mode) as gpu:
        both_passes = loss("cuda")
        gpu.launches.clear()
        gpu.waits.clear()
        found = both_passes()
        assert gpu.launches.total() <= most, gpu.launches
        assert bool(gpu.waits) == (mode == "missing")
        assert all(tensor.is_cuda for tensor in found)
        found = [tensor.cpu() for tensor in found]
    for actual, wanted in zip(found, expected):
        assert_close(actual, wanted)
