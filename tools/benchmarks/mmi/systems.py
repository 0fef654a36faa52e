"""Time one system on one case, in a process of its own. Also runs in k2's environment, on Python 3.9.

Usage: python -m tools.benchmarks.mmi.systems SYSTEM CASE.npz RESULT.npz DEVICE THREADS
"""

from __future__ import annotations

import functools
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asrkit.core.machine import available_memory, resident_megabytes
from asrkit.fsa.token_lm import TokenLm
from asrkit.lang.graphs.transcript_graphs import Spellings
from asrkit.losses import lfmmi_loss
from asrkit.losses.sequence import MmiConfig, MmiHead

Case = Mapping[str, np.ndarray]
Loss = Callable[[Tensor], Tensor]
LM_ARRAYS = ("source", "target", "label", "weight", "backoff", "backoff_weight")
_SECONDS = 2.0
"""Calls are repeated for about this long."""


def _targets(case: Case) -> list[list[int]]:
    return [part.tolist() for part in np.split(case["targets"], np.cumsum(case["target_lengths"])[:-1])]


def _token_lm(case: Case) -> TokenLm:
    if "bigram" in case:
        return TokenLm.from_bigram(case["bigram"])
    return TokenLm(case["x"].shape[2], *(case[name] for name in LM_ARRAYS))


def _asrkit(case: Case, device: str, beam: float | None = None) -> Loss:
    lengths = torch.from_numpy(case["lengths"])
    targets = _targets(case)
    classes = case["x"].shape[2]
    if "bigram" in case:
        bigram = torch.from_numpy(case["bigram"]).to(device)
        return lambda x: lfmmi_loss(x, lengths, targets, bigram).sum()
    config = MmiConfig(ctc_weight=0, use_pruned_intersect=beam is not None, den_beam=beam or 1)
    head = MmiHead(config, classes, _token_lm(case))
    spellings = Spellings.build([[[c]] for c in range(1, classes)], 0)
    words = [np.array(target, np.int64) - 1 for target in targets]
    return lambda x: head(x, lengths, spellings.graphs(words)).sum()


def _ctc(case: Case, device: str) -> Loss:
    targets = torch.from_numpy(case["targets"]).to(device)
    lengths = torch.from_numpy(case["lengths"])
    counts = torch.from_numpy(case["target_lengths"])
    return lambda x: torch.nn.functional.ctc_loss(
        x.transpose(0, 1), targets, lengths, counts, reduction="sum"
    )


def _k2_p(lm: TokenLm) -> Any:
    """Return P without back-off arcs, as k2 needs it, with routes to the same state merged."""
    import k2

    lines = []
    for state in range(lm.num_states):
        arcs: dict[tuple[int, int], float] = defaultdict(lambda: -np.inf)
        history = state
        factor = 0.0
        while history >= 0:
            for arc in range(lm.first_arc[history], lm.first_arc[history + 1]):
                key = (lm.target[arc], lm.label[arc]) if lm.label[arc] else (lm.num_states, -1)
                arcs[key] = np.logaddexp(arcs[key], factor + lm.weight[arc])
            factor += lm.backoff_weight[history]
            history = lm.backoff[history]
        lines += [f"{state} {target} {label} {weight}" for (target, label), weight in arcs.items()]
    return k2.arc_sort(k2.Fsa.from_str("\n".join([*lines, str(lm.num_states)])))


def _k2(case: Case, device: str, pruned: bool) -> Loss:
    """Return the loss by k2's own graphs and calls, with icefall's beams. Building them is not timed, unlike ours."""
    import k2

    topology = k2.arc_sort(k2.ctc_topo(case["x"].shape[2] - 1).invert_())
    p = _k2_p(_token_lm(case))

    def with_topology(strings: Any) -> Any:
        joined = k2.intersect(topology, k2.add_epsilon_self_loops(strings), treat_epsilons_specially=False)
        return k2.arc_sort(k2.connect(joined).invert()).to(device)

    targets = _targets(case)
    order = np.argsort(-case["lengths"], kind="stable")
    weighted = (k2.connect(k2.intersect(p, k2.linear_fsa(targets[row]))) for row in order)
    numerators = k2.create_fsa_vec([with_topology(k2.arc_sort(strings)) for strings in weighted])
    denominator = k2.create_fsa_vec([with_topology(p)])
    segments = torch.tensor([[row, 0, case["lengths"][row]] for row in order], dtype=torch.int32)

    def loss(x: Tensor) -> Tensor:
        dense = k2.DenseFsaVec(x, segments)
        if pruned:
            lattice = k2.intersect_dense_pruned(denominator, dense, 20.0, 8.0, 30, 10_000)
        else:
            copies = k2.index_fsa(denominator, torch.zeros(len(x), dtype=torch.int32, device=device))
            lattice = k2.intersect_dense(copies, dense, 10.0)
        numerator = k2.intersect_dense(numerators, dense, 10.0)
        return (lattice.get_tot_scores(True, True) - numerator.get_tot_scores(True, True)).sum()

    return loss


def _builder(system: str) -> Callable[[Case, str], Loss]:
    if system.startswith("k2"):
        import k2  # noqa: F401 (before memory is measured)

        return functools.partial(_k2, pruned=system == "k2 pruned")
    if system.startswith("asrkit beam"):
        return functools.partial(_asrkit, beam=float(system.split()[-1]))
    return _ctc if system == "ctc_loss" else _asrkit


def _memory(device: str, peak: bool) -> float:
    """Return megabytes in use, and start a new peak; or the peak since then."""
    if device != "cpu":
        used = torch.cuda.max_memory_allocated() if peak else torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return used / 1e6
    megabytes = resident_megabytes(peak)
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes


def main(system: str, case_path: str, result_path: str, device: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    if device == "cpu":
        resource.setrlimit(resource.RLIMIT_DATA, (int(0.8 * available_memory()),) * 2)
    build = _builder(system)
    dtype = torch.float64 if system == "exact" else torch.float32
    after_imports = _memory(device, peak=False)
    case = dict(np.load(case_path))
    x = torch.from_numpy(case["x"]).to(device, dtype).requires_grad_()
    loss = build(case, device)
    if system.startswith("asrkit"):  # loads the compiled kernels, which takes memory and time once
        two_frames = {**case, "x": case["x"][:, :2], "lengths": np.minimum(case["lengths"], 2)}
        build(two_frames, device)(x[:, :2]).backward()
        x.grad = None
    building = _memory(device, peak=True)
    before_calls = _memory(device, peak=False)
    clock = (
        time.process_time if (device, threads) == ("cpu", "1") else time.perf_counter
    )  # steady on a busy CPU
    times: list[float] = []
    while sum(times) < _SECONDS and not (times and system == "exact"):
        grad = None
        started = clock()
        value = loss(x)
        (grad,) = torch.autograd.grad(value, x)
        value.item(), grad[0, 0, 0].item()  # a GPU has finished only when these arrive
        times.append(clock() - started)
    assert grad is not None
    peak = _memory(device, peak=True)
    np.savez(
        result_path,
        seconds=np.median(times),
        memory=max(peak, building) - after_imports,
        working_memory=peak - before_calls,
        loss=value.item(),
        grad=grad.cpu().numpy(),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
