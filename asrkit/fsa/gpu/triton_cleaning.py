# mypy: disable-error-code="no-untyped-def"
"""`terms.mask_invalid` in one launch."""

import torch
import triton.language as tl
from torch import Tensor

from asrkit.fsa.cpu.simd import IMPOSSIBLE
from asrkit.fsa.gpu.triton_jit import kernel


@kernel
def cleaning_kernel(x, frames, clean, spoilt, impossible, span, classes, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    first = row * span * classes
    last = first + tl.load(frames + row) * classes
    faults = tl.zeros([TILE], tl.int32)
    while first < last:
        at = first + tl.arange(0, TILE)
        values = tl.load(x + at, at < last, 0.0)
        finite_or_less = values < float("inf")
        tl.store(
            clean + at, tl.where(finite_or_less & (values > impossible), values, float("-inf")), at < last
        )
        faults = tl.where(finite_or_less, faults, 1)
        first += TILE
    tl.store(spoilt + row, tl.max(faults) > 0)


def mask_invalid(x: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
    """What lies past an utterance's length is not written, as no kernel reads it."""
    batch, span, classes = x.shape
    clean = torch.empty_like(x)
    spoilt = x.new_empty(batch, dtype=torch.bool)
    cleaning_kernel[(batch,)](
        x.detach(), frames, clean, spoilt, IMPOSSIBLE, span, classes, TILE=4096, num_warps=16
    )
    return clean, spoilt
