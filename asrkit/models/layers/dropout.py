"""Dropout whose mask is a hash of the position and of one key, which comes from torch's generator.

torch's dropout draws a random number for each entry. That is slow on a CPU, where it also keeps a float for each,
and in a compiled block on a GPU it takes longer than the memory traffic. The backward pass computes the hash again.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from asrkit.core.kernels import for_each, kernel
from asrkit.models.layers.cpu_kernels import as_array, on_cpu

_CHUNK = 2**18


@kernel
def _fill(values: Any, first: int, key: int, threshold: int, filler: Any) -> None:
    """Put `filler` in the entries whose position, counted from `first`, hashes below `threshold`.

    The hash is MurmurHash3's finaliser. Every cast keeps the arithmetic in 32 bits, which vectorises.
    """
    word = np.uint32
    for i in range(len(values)):
        h = word(word(word(first + i) * word(0x9E3779B1)) ^ word(key))
        h = word(word(h ^ word(h >> word(16))) * word(0x85EBCA6B))
        h = word(word(h ^ word(h >> word(13))) * word(0xC2B2AE35))
        values[i] = values[i] if h >= word(threshold) else filler


def apply_mask(x: Tensor, rate: float, key: int, value: float = 0.0) -> Tensor:
    """Set a share `rate` of the contiguous `x` to `value`, and return `x`. `key` decides which entries."""
    if rate:
        values = as_array(x.view(-1))
        filler = as_array(x.new_full([1], value))[0]
        threshold = int(rate * 2**32)
        starts = range(0, len(values), _CHUNK)
        for_each(lambda first: _fill(values[first : first + _CHUNK], first, key, threshold, filler), starts)
    return x


def draw_key() -> int:
    return int(torch.randint(2**32, ()))


def is_compiling_for_gpu(x: Tensor) -> bool:
    return x.is_cuda and torch.compiler.is_compiling()


def _fusable_dropout(x: Tensor, rate: float) -> Tensor:
    """Return dropout with a hash like `_fill`'s, as int32 operations that torch.compile fuses with their neighbours."""
    key = torch.randint(2**31, (), dtype=torch.int32, device=x.device)
    h = torch.arange(x.numel(), dtype=torch.int32, device=x.device).view(x.shape) ^ key
    h = h * (0x9E3779B1 - 2**32) + key
    h = (h ^ (h >> 16)) * (0x85EBCA6B - 2**32)
    h = (h ^ (h >> 13)) * (0xC2B2AE35 - 2**32)
    return torch.where(h >> 8 >= (rate - 0.5) * 2**24, x / (1 - rate), 0)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float) -> Tensor:
        ctx.rate = rate
        ctx.key = draw_key()
        scaled = x.detach() / (1 - rate)
        return apply_mask(scaled.contiguous(), rate, ctx.key)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        scaled = upstream / (1 - ctx.rate)
        return apply_mask(scaled.contiguous(), ctx.rate, ctx.key), None


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript skips only a condition that stands alone
            if self.training and self.p and on_cpu(x):
                return _Dropout.apply(x, self.p)
            if self.training and self.p and is_compiling_for_gpu(x):
                return _fusable_dropout(x, self.p)
        return F.dropout(x, self.p, self.training)
