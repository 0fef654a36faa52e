"""How an encoder's blocks run in training: compiled, checkpointed, and with their weights cast together."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_MOST_COMPILATIONS = 64
"""Of one function. Each width of block, size of chunk and batch of one row takes its own."""


def _copies(tensors: tuple[Tensor, ...], dtype: torch.dtype) -> tuple[Tensor, ...]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, tensors)
    return tuple(copies)


class _CastTogether(torch.autograd.Function):
    """Autocast's casts of float32 weights, in one kernel for each pass in place of one for each weight."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        return _copies(weights, dtype)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_copies(tuple(each.contiguous() for each in upstream), torch.float32)


class TrainingBlock:
    """Takes the place of a block's `forward`. Outside training, the block runs as it is written."""

    def __init__(self, block: nn.Module, checkpointing: bool) -> None:
        self._block = block
        self._plain = block.forward
        self.checkpointing = checkpointing
        self.compiled: Callable[..., Any] | None = None
        # Another author's block might use a linear layer outside autocast.
        is_own = type(block).__module__.startswith("asrkit.models.")
        layers = [layer for layer in block.modules() if is_own and isinstance(layer, nn.Linear)]
        self._weights = [
            (layer._parameters, name, weight)
            for layer in layers
            for name, weight in layer.named_parameters()
            if weight.requires_grad
        ]
        block.forward = self

    def compile(self) -> None:
        import torch._inductor.config

        torch._dynamo.config.recompile_limit = _MOST_COMPILATIONS
        # In torch 2.11 this analysis fails an assertion on dynamic shapes.
        options = {"triton.coalesce_tiling_analysis": False}
        known = {key: value for key, value in options.items() if key in torch._inductor.list_options()}
        self.compiled = torch.compile(self._plain, dynamic=True, options=dict(known))

    @contextmanager
    def _weights_in_half_precision(self) -> Iterator[None]:
        weights = [weight for _, _, weight in self._weights]
        if weights and torch.is_autocast_enabled(kind := weights[0].device.type):
            halves = _CastTogether.apply(torch.get_autocast_dtype(kind), *weights)
            for (parameters, name, _), half in zip(self._weights, halves):
                parameters[name] = half
        try:
            yield
        finally:
            for parameters, name, weight in self._weights:
                parameters[name] = weight

    def _run(self, *arguments: Any, **named: Any) -> Any:
        with self._weights_in_half_precision():
            return (self.compiled or self._plain)(*arguments, **named)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if not self._block.training:
            return self._plain(*arguments, **named)
        if self.checkpointing:
            return checkpoint(self._run, *arguments, use_reentrant=False, **named)
        return self._run(*arguments, **named)
