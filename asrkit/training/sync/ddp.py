"""Synchronous data parallelism: the gradients are all-reduced at every step, during the backward pass."""

# DistributedDataParallel checks a hook's annotations, so they are not postponed here.

import inspect
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from asrkit.training.optim.optimization import Optimizer
from asrkit.training.ranks import Ranks
from asrkit.training.sync.strategy import Strategy, StrategyConfig, flat, nothing


class _OrNothing(nn.Module):
    """Called without arguments, it gives every weight a zero gradient, the last weight first."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *arguments: Any, **named: Any) -> Any:
        if arguments or named:
            return self.model(*arguments, **named)
        return nothing(weight for weight in self.model.parameters() if weight.requires_grad)


class Ddp(Strategy):
    def __init__(self, model: nn.Module, optimizer: Optimizer, ranks: Ranks, config: StrategyConfig) -> None:
        super().__init__(model, optimizer, ranks, config)
        self._awaited: dict[int, Tensor] = {}
        """The weights whose gradients the all-reduce under way still needs."""
        if ranks.world_size == 1:
            return
        # A convolution of one input channel sets this off, though a stride over one item means nothing.
        warnings.filterwarnings("ignore", r"(?s)Grad strides do not match.*grad\.sizes\(\) = \[\d+, 1,")
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        own_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        wrapped = DistributedDataParallel(
            _OrNothing(model), init_sync=False, gradient_as_bucket_view=True, **own_buffers
        )
        self.wrapped = wrapped
        wrapped.register_comm_hook(None, self._hook)
        # DDP regroups its buckets after its first pass, and the grouping decides how sums round. Two empty
        # passes settle it, so that the first step after a resume is like any other.
        self._settled = False
        for _ in range(2):
            wrapped().backward()
        model.zero_grad()
        self._settled = True
        wrapped.register_forward_hook(self._expect_gradients)
        for weight in self.weights:
            weight.register_post_accumulate_grad_hook(self._note_gradient)

    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        """Start to average a bucket of gradients over the ranks."""
        return allreduce_hook(dist.group.WORLD, bucket)  # type: ignore[arg-type]

    def _hook(self, _: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        if self._settled:
            return self.reduce(bucket)
        device = self.ranks.device
        done: Future[Tensor] = Future(devices=[device] if device.type == "cuda" else None)
        done.set_result(bucket.buffer())
        return done

    def _expect_gradients(self, wrapped: Any, *_: Any) -> None:
        if wrapped.require_backward_grad_sync:
            self._awaited = {id(weight): weight for weight in self.weights}

    def _note_gradient(self, weight: Tensor) -> None:
        self._awaited.pop(id(weight), None)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        if last or not isinstance(self.wrapped, DistributedDataParallel):
            return nullcontext()
        return self.wrapped.no_sync()

    def abandon(self) -> None:
        if self.ranks.world_size == 1:
            super().abandon()
        elif self._awaited:  # the backward pass broke off
            self.optimizer.backward(nothing(list(self._awaited.values())))
        else:
            self.optimizer.backward(self.wrapped())

    def step(self, step: int, divisor: float, norm: float) -> None:
        self.optimizer.step(divisor, norm)

    def differs(self) -> bool:
        buffers = self._buffers()
        if not buffers or self.ranks.world_size == 1:
            return False
        own = flat(buffers).double()
        mean = self.ranks.all_reduce(own.clone()) / self.ranks.world_size
        equal_on_every_rank = self.ranks.minimum(torch.equal(own, mean))
        return not equal_on_every_rank
