#!/usr/bin/env python3
"""Compile every variant of the Triton kernels for sm_80 and sm_90. Needs no GPU.

The variants, with their argument types and warps, are taken from real calls of the loss, whose launches
are recorded instead of run.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from asrkit.fsa.denominator import bigram_trellis
from asrkit.fsa.gpu import triton_bigram, triton_trellis
from asrkit.fsa.gpu.backend import DeviceBackend
from asrkit.fsa.path_sum import path_sum
from asrkit.fsa.terms import Bigram, Trellises

_TYPES = {
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int32: "*i32",
    torch.int64: "*i64",
    float: "fp32",
    int: "i32",
}


class _Recorder:
    def __init__(self, kernel: Any, launches: dict[str, Any]) -> None:
        self.kernel, self.launches = kernel, launches

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def record(*arguments: Any, num_warps: int = 4, **constants: Any) -> None:
            kinds = [_TYPES[getattr(argument, "dtype", type(argument))] for argument in arguments]
            signature = dict(zip(self.kernel.arg_names, kinds)) | dict.fromkeys(constants, "constexpr")
            name = " ".join([self.kernel.__name__, *(f"{key}={value}" for key, value in constants.items())])
            self.launches[name] = (ASTSource(self.kernel, signature, constants), num_warps)

        return record


def main() -> None:
    launches: dict[str, Any] = {}
    for module, name in (
        (triton_bigram, "bigram_kernel"),
        (triton_bigram, "counts_kernel"),
        (triton_trellis, "trellis_kernel"),
    ):
        setattr(module, name, _Recorder(getattr(module, name), launches))
    for classes in (3, 100):
        graph = bigram_trellis(torch.ones(classes, classes, dtype=torch.bool).numpy())
        for learn_outputs, learn_weights in ((False, False), (True, False), (True, True)):
            x = torch.zeros(2, 5, classes, requires_grad=learn_outputs)
            weights = torch.zeros(classes, classes, requires_grad=learn_weights)
            terms = (Bigram(weights), Trellises([graph], graph.arc_weights(weights)))
            value, _ = path_sum(terms, x, torch.tensor([5, 5]).numpy(), torch.inf, DeviceBackend(triton=True))
            if learn_weights:
                value.sum().backward()
    for capability in (80, 90):
        for name, (source, warps) in launches.items():
            compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": warps})
            print(f"sm_{capability} {name}: {len(compiled.asm['cubin']):,} bytes", flush=True)


if __name__ == "__main__":
    main()
