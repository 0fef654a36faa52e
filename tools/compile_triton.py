#!/usr/bin/env python3
"""Compile every variant of the Triton kernels for sm_80 and sm_90. Needs no GPU.

The variants are taken from real calls of the losses and layers, whose launches are recorded instead of run. They are
told apart as Triton does before a launch, so --count shows how often a run with many shapes would compile.
"""

import argparse
import importlib
import pkgutil
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from asrkit.fsa import gpu
from asrkit.fsa.backoff import find_backoff
from asrkit.fsa.denominator import bigram_trellis
from asrkit.fsa.gpu.backend import DeviceBackend
from asrkit.fsa.path_sum import path_sum
from asrkit.fsa.terms import BigramTerm, Term, TokenGraphTerm, TrellisTerm
from asrkit.fsa.token_graphs import TokenGraphs
from asrkit.fsa.transducer import triton_kernels
from asrkit.fsa.weighing import bigram_weights
from asrkit.models.layers import triton_depthwise

_TARGETS = [GPUTarget("cuda", capability, 32) for capability in (80, 90)]


class _Variant(NamedTuple):
    name: str
    source: ASTSource
    options: dict[str, Any]


def _record(kernel: Any, variants: dict[str, _Variant]) -> None:
    """Make a launch of `kernel` note its variant, under Triton's own key, and do nothing else."""
    bind = create_function_from_signature(kernel.signature, kernel.params, make_backend(_TARGETS[-1]))

    def run(*arguments: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
        _, specialization, options = bind(*arguments, **keywords)
        key = f"{kernel.__name__} {specialization} {options}"
        if key not in variants:
            kinds = dict(zip(kernel.arg_names, specialization))
            signature = {name: kind for name, (kind, _) in kinds.items()}
            constants = {name: value for name, (kind, value) in kinds.items() if kind == "constexpr"}
            title = " ".join([kernel.__name__, *(f"{name}={value}" for name, value in constants.items())])
            variants[key] = _Variant(title, ASTSource(kernel, signature, constants), options)

    kernel.run = run


def _record_all() -> dict[str, _Variant]:
    """Return the variants that have been launched; it fills as they are."""
    variants: dict[str, _Variant] = {}
    modules = [
        importlib.import_module(f"{gpu.__name__}.{each.name}") for each in pkgutil.iter_modules(gpu.__path__)
    ]
    for module in (*modules, triton_kernels, triton_depthwise):
        for name, value in vars(module).items():
            if isinstance(value, JITFunction) and name.endswith("_kernel"):
                _record(value, variants)
    return variants


def _call_loss(
    rng: np.random.Generator, classes: int, as_trellis: bool, learn_outputs: bool, learn_weights: bool
) -> None:
    """Call LF-MMI on a batch of a random shape. `as_trellis` gives P the form that a back-off model has."""
    batch = int(rng.integers(1, 40))
    span = int(rng.integers(1, 50))
    x = torch.zeros(batch, span, classes, requires_grad=learn_outputs)
    bigram = torch.zeros(classes, classes, requires_grad=learn_weights)
    counts = rng.integers(0, rng.choice([20, 200, 700]), batch)
    graphs = TokenGraphs.linear(rng.integers(1, classes, counts.sum()), counts)
    denominator: Term = BigramTerm(bigram)
    if as_trellis:
        trellis = bigram_trellis(np.ones((classes, classes), bool))
        denominator = TrellisTerm([trellis], trellis.arc_weights(bigram))
    terms = [denominator, TokenGraphTerm(graphs, bigram_weights(graphs, bigram), -1.0)]
    value, _ = path_sum(terms, x, np.full(batch, span), torch.inf, DeviceBackend(triton=True))
    if learn_weights:
        value.sum().backward()


def _call_backoff() -> None:
    bigram = torch.zeros(200, 200)
    term = BigramTerm(bigram, backoff=find_backoff(bigram))
    path_sum([term], torch.zeros(1, 2, 200), np.array([2]), torch.inf, DeviceBackend(triton=True))


def _call_transducer() -> None:
    logits = torch.zeros(7, 5)
    norms = triton_kernels.normalize(logits, torch.ones(7, dtype=torch.int64))
    triton_kernels.logit_gradient(logits, norms, norms)
    for arcs in (2, 10):  # without durations, and with Parakeet's
        triton_kernels.forward_backward(torch.zeros(1, 7, 3, arcs), torch.tensor([7]), torch.tensor([2]))


def _call_depthwise() -> None:
    x = torch.zeros(2, 40, 64, dtype=torch.bfloat16, requires_grad=True)
    triton_depthwise.depthwise_conv(x, torch.zeros(31, 64), 1).sum().backward()


def _count(batches: int) -> None:
    variants = _record_all()
    rng = np.random.default_rng(0)
    for title, classes, as_trellis in (("phones", 72, False), ("BPE", 500, False), ("back-off", 30, True)):
        variants.clear()
        for number in range(batches):
            validating = number % 10 == 9
            _call_loss(rng, classes, as_trellis, learn_outputs=not validating, learn_weights=False)
        counts = Counter(variant.name.partition("_kernel")[0] for variant in variants.values())
        each = ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))
        print(f"{title}: {len(variants)} compilations in {batches} batches ({each})")


def _compile() -> None:
    variants = _record_all()
    rng = np.random.default_rng(0)
    for classes, as_trellis in ((3, False), (100, False), (200, False), (3, True), (50, True)):
        for learn_outputs, learn_weights in ((False, False), (True, False), (True, True)):
            _call_loss(rng, classes, as_trellis, learn_outputs, learn_weights)
    _call_backoff()
    _call_transducer()
    _call_depthwise()
    for target in _TARGETS:
        for variant in variants.values():
            compiled = triton.compile(variant.source, target, variant.options)
            size = f"{len(compiled.asm['cubin']):,} bytes, {compiled.metadata.shared:,} of shared memory"
            cores = ", tensor cores" if "mma" in compiled.asm["ptx"] else ""
            print(f"sm_{target.arch} {variant.name}: {size}{cores}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, metavar="N", help="only count the variants that N batches need")
    args = parser.parse_args()
    if args.count:
        _count(args.count)
    else:
        _compile()


if __name__ == "__main__":
    main()
