"""LF-MMI beside torch's `ctc_loss`, on a batch of 600 s: 40 utterances of 375 output frames."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asrkit.fsa.token_lm import TokenLm
from asrkit.lang.graphs.transcript_graphs import Spellings
from asrkit.models import MmiConfig, MmiHead
from tools.gpu_check.parts import Figure, Setting

_LARGEST_ERROR = 1e-3
"""In a posterior. It is what the tests allow against k2's values."""


class _Case(NamedTuple):
    name: str
    classes: int
    tokens: int
    """In each transcript."""
    has_bar: bool


_CASES = [_Case("72 phones", 72, 150, True), _Case("500 BPE tokens", 500, 70, False)]


def _milliseconds(loss: Callable[[Tensor], Tensor], x: Tensor, calls: int) -> float:
    """Return the median time of a loss with its gradient, the host's part included, after a first call."""
    times = []
    for _ in range(1 + calls):
        started = time.perf_counter()
        torch.autograd.grad(loss(x), x)
        if x.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times[1:])


def _time_case(case: _Case, setting: Setting) -> Iterator[Figure]:
    batch = 2 if setting.cpu else 40
    frames = 20 if setting.cpu else 375
    tokens = 5 if setting.cpu else case.tokens
    calls = 1 if setting.cpu else 20

    torch.manual_seed(0)
    on_host = (3 * torch.randn(batch, frames, case.classes)).log_softmax(2).requires_grad_()
    x = on_host.detach().to(setting.device).requires_grad_()
    lengths = torch.full((batch,), frames)
    targets = torch.randint(1, case.classes, (batch, tokens))
    target_lengths = torch.full((batch,), tokens)
    targets_on_device = targets.to(setting.device)

    # Word w is token w + 1.
    spellings = Spellings.build([[[token]] for token in range(1, case.classes)], silence=0)
    words: list[np.ndarray] = list(targets.numpy() - 1)
    lm = TokenLm.from_bigram(torch.randn(case.classes, case.classes).log_softmax(1).numpy())
    loss = MmiHead(MmiConfig(ctc_weight=0), case.classes, lm)
    graphs = spellings.graphs(words)
    (expected,) = torch.autograd.grad(loss(on_host, lengths, graphs).sum(), on_host)
    loss.to(setting.device)

    numerators = loss.numerators(graphs, x.device)  # in training, a worker has done this

    def mmi(x: Tensor) -> Tensor:
        return loss(x, lengths, numerators).sum()

    def ctc(x: Tensor) -> Tensor:
        return torch.nn.functional.ctc_loss(
            x.transpose(0, 1), targets_on_device, lengths, target_lengths, reduction="sum"
        )

    (found,) = torch.autograd.grad(mmi(x), x)
    error = (found.cpu() - expected).abs().max().item()
    name = f"{case.name}: the gradient's distance from the CPU's"
    yield Figure(name, f"{error:.0e}", f"under {_LARGEST_ERROR:g}", error < _LARGEST_ERROR)

    ours = _milliseconds(mmi, x, calls)
    theirs = _milliseconds(ctc, x, calls)
    figure = Figure(
        f"{case.name}: LF-MMI / `ctc_loss`", f"{ours:.2f} / {theirs:.2f} ms = {ours / theirs:.2f}"
    )
    yield figure._replace(bar="at most 1.5", met=ours <= 1.5 * theirs) if case.has_bar else figure


def time_losses(setting: Setting) -> Iterator[Figure]:
    for case in _CASES:
        yield from _time_case(case, setting)
