"""The transducer losses, with their gradients, beside their peers in the same process.

python tools/benchmarks/bench_transducer.py exact                                # needs torchaudio
PYTHONPATH=. "$(tools/k2_env.sh)" tools/benchmarks/bench_transducer.py pruned    # needs k2
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.losses import transducer_loss
from asrkit.losses.pruned_transducer import Lattices, choose_windows, pruned_loss, simple_loss
from asrkit.losses.transducer import next_tokens

_CLASSES = 500
_FRAMES = 300
_TOKENS = 50
"""Twelve seconds of speech in BPE pieces."""
_JOINER_DIM = 512
_WINDOW = 5
_REPEATS = 3
_Losses = dict[str, Callable[[], Tensor]]


def _exact(tokens: Tensor) -> _Losses:
    from torchaudio.functional import rnnt_loss

    batch = len(tokens)
    logits = torch.randn(batch, _FRAMES, _TOKENS + 1, _CLASSES, requires_grad=True)
    frames = torch.full([batch], _FRAMES, dtype=torch.int32)
    counts = torch.full([batch], _TOKENS, dtype=torch.int32)
    return {
        "asrkit": lambda: transducer_loss(logits, frames, tokens.tolist()).sum(),
        "torchaudio": lambda: rnnt_loss(logits, tokens.int(), frames, counts, blank=0, reduction="sum"),
    }


def _pruned(tokens: Tensor) -> _Losses:
    import k2

    batch = len(tokens)
    acoustic = torch.randn(batch, _FRAMES, _CLASSES, requires_grad=True)
    linguistic = torch.randn(batch, _TOKENS + 1, _CLASSES, requires_grad=True)
    encoded = torch.randn(batch, _FRAMES, _JOINER_DIM, requires_grad=True)
    predicted = torch.randn(batch, _TOKENS + 1, _JOINER_DIM, requires_grad=True)
    joiner = nn.Sequential(nn.Tanh(), nn.Linear(_JOINER_DIM, _CLASSES))
    counts = np.full(batch, _TOKENS)
    padded = next_tokens(tokens.numpy().ravel(), counts, _TOKENS + 1)
    lattices = Lattices(padded, torch.full([batch], _FRAMES), torch.from_numpy(counts))
    boundary = torch.tensor([[0, 0, _TOKENS, _FRAMES]] * batch)
    common = {"termination_symbol": 0, "boundary": boundary, "rnnt_type": "modified", "reduction": "sum"}

    def ours() -> Tensor:
        simple, posteriors = simple_loss(acoustic, linguistic, lattices, 0.25)
        first = choose_windows(posteriors, lattices, _WINDOW)
        return (0.5 * simple + pruned_loss(joiner, encoded, predicted, lattices, first, _WINDOW)).sum()

    def theirs() -> Tensor:
        simple, (by_token, by_blank) = k2.rnnt_loss_smoothed(
            linguistic, acoustic, tokens, lm_only_scale=0.25, am_only_scale=0, return_grad=True, **common
        )
        ranges = k2.get_rnnt_prune_ranges(by_token, by_blank, boundary, _WINDOW)
        frames, states = k2.do_rnnt_pruning(encoded, predicted, ranges)
        return 0.5 * simple + k2.rnnt_loss_pruned(joiner(frames + states), tokens, ranges, **common)

    return {"asrkit": ours, "k2": theirs}


def peak_megabytes(loss: Callable[[], Tensor]) -> float:
    """Return the most that torch holds at once during both passes, beyond what it held before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        loss().backward()
    assert profile.profiler is not None and profile.profiler.kineto_results is not None
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return float(np.cumsum([event.nbytes() for event in changes]).max() / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loss", choices=("exact", "pruned"))
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    tokens = torch.randint(1, _CLASSES, (arguments.batch, _TOKENS))
    losses = _exact(tokens) if arguments.loss == "exact" else _pruned(tokens)

    seconds: dict[str, list[float]] = {name: [] for name in losses}
    values = {}
    for _ in range(1 + _REPEATS):
        for name, loss in losses.items():
            started = time.process_time()
            value = loss()
            value.backward()
            seconds[name].append(time.process_time() - started)
            values[name] = value.item()
    for name, loss in losses.items():
        best = min(seconds[name])
        print(
            f"{name}: {1000 * best:.0f} CPU ms, {best / min(seconds['asrkit']):.2f} times asrkit's; "
            f"{peak_megabytes(loss):.0f} MB; loss {values[name]:.2f}"
        )


if __name__ == "__main__":
    main()
