"""Handing tensors to the numba kernels with which the layers train on a CPU.

torch's matrix products run near a CPU's peak, but its other operations are slow in bfloat16, and each makes a pass
over memory. A kernel makes one pass, and computes in float32.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from asrkit.core.kernels import for_each

_VALUES_AT_ONCE = 2**18


def on_cpu(x: Tensor) -> bool:
    """Return whether a kernel can take `x`."""
    return x.is_cpu and x.dtype in (torch.float32, torch.bfloat16) and not torch.compiler.is_compiling()


def as_array(x: Tensor) -> np.ndarray:
    """Return the memory of `x`. bfloat16 is shown as int16, as `simd.load` and `simd.store` take it."""
    x = x.detach()
    return (x.view(torch.int16) if x.dtype == torch.bfloat16 else x).numpy()


def count_pieces(x: Tensor) -> int:
    """Return the number of pieces to share among the threads. It depends on `x` alone, and so do the results."""
    return max(1, min(len(x), x.numel() // _VALUES_AT_ONCE))


def run_by_rows(kernel: Callable[..., None], tensors: list[Tensor], *shared: object) -> None:
    """Call `kernel(piece's number, the piece of each tensor, *shared)` for pieces of contiguous tensors' first axis."""
    arrays = [as_array(tensor) for tensor in tensors]
    pieces = count_pieces(tensors[0])
    starts = [len(arrays[0]) * piece // pieces for piece in range(pieces + 1)]
    for_each(
        lambda piece: kernel(piece, *(array[starts[piece] : starts[piece + 1]] for array in arrays), *shared),
        range(pieces),
    )
