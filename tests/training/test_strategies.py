"""Each strategy on three real ranks, against its rule written out for one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from asrkit.core import AsrkitError
from asrkit.core.flags import parse_settings
from asrkit.training.faults import Requests
from asrkit.training.optim.config import OptimizerConfig
from asrkit.training.optim.optimization import Optimizer
from asrkit.training.step import _all_reduce_sums
from asrkit.training.sync import STRATEGIES, StrategyConfig, SyncConfig, send_significant
from tests.training.toy import on_ranks

RANKS, STEPS, RATE, TAU = 3, 14, 0.05, 3
LAYER = torch.repeat_interleave(torch.tensor([5 * 7, 8 * 7, 8 * 2]))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 2)).double()


def loss(model, step, rank):
    x = torch.randn(5, 4, generator=torch.Generator().manual_seed(100 * step + rank), dtype=torch.float64)
    return (model(x) - x[:, :2]).square().sum()


def gradient(weights, step, rank):
    model = network()
    vector_to_parameters(weights, model.parameters())
    return torch.cat(
        [each.ravel() for each in torch.autograd.grad(loss(model, step, rank) / 5, model.parameters())]
    )


def by_the_rule(name, threshold):
    """Return the replicas, the model to save, and what each rank has not sent."""
    centre = parameters_to_vector(network().parameters()).detach()
    x, unsent = centre.repeat(RANKS, 1), torch.zeros(RANKS, len(centre), dtype=torch.float64)
    for step in range(STEPS):
        g = torch.stack([gradient(x[rank], step, rank) for rank in range(RANKS)])
        if name in ("compress", "asp"):
            x = x - RATE * g * (name == "asp")
            unsent = unsent + (g if name == "compress" else -RATE * g)
            sent = unsent * (unsent.abs() > threshold * x.abs())
            unsent = unsent - sent
            x = x - RATE * sent.mean(0) if name == "compress" else x - sent + sent.mean(0)
        elif name.startswith("easgd"):
            x = x - RATE * g
            d = (x - centre) * ((step + LAYER * (name == "easgd")) % TAU == 0)
            x, centre = x - 0.9 / RANKS * d, centre + 0.9 / RANKS * d.sum(0)
        else:
            x = x - RATE * g.mean(0)
    return x, centre if name.startswith("easgd") else x.mean(0), unsent


def by_the_strategy(ranks, name, threshold):
    model, strategy = network(), STRATEGIES[name]
    config = OptimizerConfig("sgd", momentum=0, weight_decay=0, grad_clip=0, amp=False)
    optimizer = Optimizer(config, model, [], ranks, strategy.local)
    sync = strategy(model, optimizer, ranks, StrategyConfig(threshold, TAU, powersgd_rank=7))
    optimizer.set_lr(RATE)
    for step in range(STEPS):
        optimizer.backward(loss(sync.wrapped, step, ranks.rank))
        sync.step(step, 5, optimizer.unscale().item())
    with sync.model_to_save():
        agreed = parameters_to_vector(model.parameters()).detach()
    own, state = parameters_to_vector(model.parameters()).detach(), sync.state_dict()
    return own, agreed, state["residual"] if name == "compress" else own - state.get("common", own)


@pytest.mark.parametrize(
    ("name", "threshold", "tolerance"),
    [
        *((name, 0, 1e-12) for name in ("ddp", "easgd", "easgd_0", "powersgd")),
        *(("compress", threshold, 1e-12) for threshold in (0.01, 3)),  # dense messages, and sparse ones
        *(("asp", threshold, 1e-12) for threshold in (0.001, 0.1)),
        ("fp16", 0, 3e-4),
        ("bf16", 0, 3e-3),
    ],
)
def test_a_strategy_follows_its_rule(name, threshold, tolerance):
    own, agreed, unsent = map(torch.stack, zip(*on_ranks(RANKS, by_the_strategy, name, threshold)))
    replicas, saved, residuals = by_the_rule(name, threshold)
    torch.testing.assert_close(
        (own, agreed, unsent), (replicas, saved.expand(RANKS, -1), residuals), rtol=0, atol=tolerance
    )
    assert torch.equal(agreed[0], agreed[1]) and unsent.any() == (threshold > 0)


def exchanging(ranks, threshold):
    """Return the bytes given to the collectives, all that was added, what is left, and the means received."""
    given = []
    for name, position in (("all_reduce", 0), ("all_gather", 1)):
        real = getattr(dist, name)
        setattr(
            dist, name, lambda *args, real=real, at=position: (given.append(args[at].nbytes), real(*args))
        )
    torch.manual_seed(ranks.rank)
    updates, pending = (
        torch.randint(-8, 9, (10, 5000)).float(),
        torch.zeros(5000),
    )  # whole numbers add exactly
    means = [send_significant(pending.add_(update), torch.ones(5000), threshold, ranks) for update in updates]
    return sum(given), updates.sum(0), pending, sum(means)


@pytest.mark.parametrize(("threshold", "least", "most"), [(0, 1, 1.01), (25, 0.001, 0.1), (1000, 0, 0.001)])
def test_no_update_is_lost_and_a_message_is_never_larger_than_the_dense_one(threshold, least, most):
    sizes, totals, residuals, received = zip(*on_ranks(2, exchanging, threshold))
    assert torch.equal(2 * received[0] + sum(residuals), sum(totals)) and torch.equal(*received)
    assert least <= sizes[0] / (10 * 5000 * 4) < most


def test_names_may_be_in_capitals():
    assert parse_settings(SyncConfig, ["--sync", "EASGD_0"]).sync == "easgd_0"
    with pytest.raises(AsrkitError, match=r'one of ddp, compress, asp, easgd, easgd_0.*not "gossip"'):
        parse_settings(SyncConfig, ["--sync", "gossip"])


def many_figures(ranks, short_of_memory):
    model = network()
    sync = STRATEGIES["asp"](
        model, Optimizer(OptimizerConfig(), model, [], ranks, True), ranks, StrategyConfig()
    )
    sums = {} if ranks.rank == short_of_memory else {str(n): n + ranks.rank for n in range(100)}
    return _all_reduce_sums(sums, 0.0, sync, Requests())[:2]


def test_a_task_may_have_more_figures_than_a_steps_message_holds():
    assert on_ranks(2, many_figures, None) == [([], {str(n): 2 * n + 1 for n in range(100)})] * 2
    assert on_ranks(2, many_figures, 1) == [(["ran out of memory"], {"steps skipped": 1})] * 2
