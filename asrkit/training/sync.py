"""Strategies that keep the ranks' models in step. A new one is a subclass of `Strategy` and a line in `STRATEGIES`."""

# DistributedDataParallel checks a hook's annotations, so this file does not postpone their evaluation.

import inspect
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from asrkit.core.settings import bounded, named
from asrkit.training.optim.optimization import Optimizer
from asrkit.training.ranks import Ranks


@dataclass(frozen=True)
class StrategyConfig:
    threshold: float = bounded(0.01, 0)
    """For compress and asp: an entry is sent once its magnitude exceeds this times that of its weight."""
    tau: int = bounded(5, 1)
    """For easgd and easgd_0: the steps between two exchanges of a layer."""
    powersgd_rank: int = bounded(4, 1)
    """For powersgd: the rank of the approximation to each matrix's gradient."""


def _flatten(tensors: Iterable[Tensor]) -> Tensor:
    """Return a copy of the tensors as one vector."""
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _assign(tensors: Sequence[Tensor], vector: Tensor) -> None:
    """Copy a vector in the layout of `_flatten` back into `tensors`."""
    for tensor, part in zip(tensors, vector.split([tensor.numel() for tensor in tensors])):
        tensor.detach().copy_(part.view(tensor.shape))


def _zero_loss(parameters: Iterable[Tensor]) -> Tensor:
    """Return a loss that gives each of `parameters` a gradient of zero."""
    return 0 * torch.stack([parameter.sum() for parameter in parameters]).sum()


class Strategy:
    """A subclass needs only `step`, and `state_dict` and `load_state_dict` if `step` keeps any state."""

    local = False
    """Whether each rank's optimiser takes its own steps, so that the replicas differ."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, ranks: Ranks, config: StrategyConfig) -> None:
        self.model = model
        self.optimizer = optimizer
        self.ranks = ranks
        self.config = config
        self.wrapped = model
        """The module that a training step calls."""
        self.weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.layout = type(self).__name__
        """Stored in checkpoints. A rank's state is restored only into a strategy with the same layout."""
        self._saved_names = set(model.state_dict())
        if ranks.world_size > 1:
            for tensor in model.state_dict().values():
                dist.broadcast(tensor, 0)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Return the context for one batch's forward and backward pass. `last` marks the step's last batch."""
        return nullcontext()

    def finish_failed_pass(self) -> None:
        """After running out of memory, supply zero gradients, so that no other rank waits for this one's."""
        self.optimizer.backward(_zero_loss(self.weights))

    def step(self, step: int, divisor: float, norm: float) -> None:
        """Update the model. This rank's gradient is finite, has the norm `norm`, and is yet to be divided."""
        raise NotImplementedError

    def skip(self) -> None:
        """Discard the gradient. All ranks call this in place of `step`."""
        self.optimizer.discard()

    def weights_to_save(self) -> Tensor | None:
        """Return the flattened weights to validate and save, or None if every replica already has them."""
        return None

    def _buffers(self) -> list[Tensor]:
        return [buffer for name, buffer in self.model.named_buffers() if name in self._saved_names]

    @contextmanager
    def model_to_save(self) -> Iterator[None]:
        """Within the block, every rank's model has `weights_to_save`, and buffers averaged over the ranks."""
        originals: list[tuple[list[Any], Tensor]] = []
        weights = self.weights_to_save()
        if weights is not None:
            originals.append((self.weights, _flatten(self.weights)))
            _assign(self.weights, weights)
        buffers = [buffer for buffer in self._buffers() if buffer.is_floating_point()]
        if buffers:
            originals.append((buffers, _flatten(buffers)))
            _assign(buffers, self.ranks.all_reduce(_flatten(buffers).double()) / self.ranks.world_size)
        try:
            yield
        finally:
            for tensors, vector in originals:
                _assign(tensors, vector)

    def state_dict(self) -> dict[str, Any]:
        """Return what this rank needs for an exact resume, besides the saved model and rank 0's optimiser."""
        state: dict[str, Any] = {"buffers": self._buffers(), "scaler": self.optimizer.scaler.state_dict()}
        if self.local:
            state |= {"weights": _flatten(self.weights), "optimizer": self.optimizer.state_dict()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for buffer, values in zip(self._buffers(), state["buffers"]):
            buffer.copy_(values)
        if state["scaler"]:
            self.optimizer.scaler.load_state_dict(state["scaler"])
        if self.local:
            _assign(self.weights, state["weights"])
            self.optimizer.load_state_dict(state["optimizer"])

    def has_rank_state(self) -> bool:
        """Return whether `state_dict` holds anything that a checkpoint lacks. All ranks get the same answer."""
        return True


class _ModelOrZeroLoss(nn.Module):
    """Calls the model. Without arguments, it returns a loss that gives every weight a zero gradient."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return self.model(*args, **kwargs)
        return _zero_loss(weight for weight in self.model.parameters() if weight.requires_grad)


class Ddp(Strategy):
    """Synchronous data parallelism: the gradients are all-reduced at every step, during the backward pass."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, ranks: Ranks, config: StrategyConfig) -> None:
        super().__init__(model, optimizer, ranks, config)
        self._awaited: dict[int, Tensor] = {}
        """The weights whose gradients the current all-reduce still needs, by their ids."""
        if ranks.world_size == 1:
            return
        # A convolution with one input channel triggers this warning, though the stride of that axis is irrelevant.
        warnings.filterwarnings("ignore", r"(?s)Grad strides do not match.*grad\.sizes\(\) = \[\d+, 1,")
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        own_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        wrapped = DistributedDataParallel(
            _ModelOrZeroLoss(model), init_sync=False, gradient_as_bucket_view=True, **own_buffers
        )
        self.wrapped = wrapped
        wrapped.register_comm_hook(None, self._hook)
        # DDP rebuilds its buckets after its first pass, and the buckets decide how sums are rounded. Two dummy
        # passes fix the buckets now, so that the first step after a resume rounds like any other.
        self._buckets_are_fixed = False
        for _ in range(2):
            wrapped().backward()
        model.zero_grad()
        self._buckets_are_fixed = True
        wrapped.register_forward_hook(self._expect_gradients)
        for weight in self.weights:
            weight.register_post_accumulate_grad_hook(self._note_gradient)

    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        """Start to average a bucket of gradients over the ranks."""
        return default_hooks.allreduce_hook(dist.group.WORLD, bucket)  # type: ignore[arg-type]

    def _hook(self, _: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        if self._buckets_are_fixed:
            return self.reduce(bucket)
        done: Future[Tensor] = Future(devices=[self.ranks.device] if self.ranks.on_gpu else None)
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

    def finish_failed_pass(self) -> None:
        if self.ranks.world_size == 1:
            super().finish_failed_pass()
        elif self._awaited:  # the backward pass had begun
            self.optimizer.backward(_zero_loss(list(self._awaited.values())))
        else:
            self.optimizer.backward(self.wrapped())

    def step(self, step: int, divisor: float, norm: float) -> None:
        self.optimizer.step(divisor, norm)

    def has_rank_state(self) -> bool:
        buffers = self._buffers()
        if not buffers or self.ranks.world_size == 1:
            return False
        own = _flatten(buffers).double()
        mean = self.ranks.all_reduce(own.clone()) / self.ranks.world_size
        equal_on_every_rank = self.ranks.minimum(torch.equal(own, mean))
        return not equal_on_every_rank


class Float16(Ddp):
    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        return default_hooks.fp16_compress_hook(dist.group.WORLD, bucket)  # type: ignore[arg-type]


class Bfloat16(Ddp):
    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        return default_hooks.bf16_compress_hook(dist.group.WORLD, bucket)  # type: ignore[arg-type]


class PowerSgd(Ddp):
    """DDP with torch's PowerSGD hook (Vogels et al. 2019): low-rank gradients, with error feedback."""

    _DENSE_STEPS = 10
    _HOOK_TENSORS = ("error_dict", "p_memory_dict", "q_memory_dict")

    def __init__(self, model: nn.Module, optimizer: Optimizer, ranks: Ranks, config: StrategyConfig) -> None:
        super().__init__(model, optimizer, ranks, config)
        self.layout += f" of rank {config.powersgd_rank}"
        # The epsilon keeps a matrix whose gradient is zero from becoming NaN.
        self._state = PowerSGDState(
            None, config.powersgd_rank, self._DENSE_STEPS, orthogonalization_epsilon=1e-8
        )
        self._last_good_state = self._snapshot()

    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        reduced = powerSGD_hook(self._state, bucket)
        if not self.ranks.on_gpu:
            reduced.wait()  # or gloo's threads could send two buckets' later messages in either order
        return reduced

    def _snapshot(self) -> dict[str, Any]:
        """Return a copy of the state that the hook carries from one step to the next."""
        snapshot: dict[str, Any] = {"iter": self._state.iter}
        for name in self._HOOK_TENSORS:
            snapshot[name] = {key: tensor.clone() for key, tensor in getattr(self._state, name).items()}
        return snapshot

    def _restore(self) -> None:
        self._state.iter = self._last_good_state["iter"]
        self._state.rng = np.random.RandomState(0)
        for name in self._HOOK_TENSORS:
            tensors = self._last_good_state[name].items()
            setattr(self._state, name, {key: each.to(self.ranks.device, copy=True) for key, each in tensors})

    def step(self, step: int, divisor: float, norm: float) -> None:
        super().step(step, divisor, norm)
        self._last_good_state = self._snapshot()

    def skip(self) -> None:
        super().skip()
        self._restore()  # the hook has already added the bad gradient to its error and its factors

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"powersgd": self._last_good_state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._last_good_state = state["powersgd"]
        self._restore()

    def has_rank_state(self) -> bool:
        return True


_BLOCK = 255
"""A sparse message numbers its entries within blocks, so that a block's count and an offset each fit one byte."""


def _pack(indices: Tensor, values: Tensor, blocks: int, size: int) -> Tensor:
    """Return a message of `size` bytes: the values, their offsets, each block's count, and padding."""
    counts = torch.bincount(indices // _BLOCK, minlength=blocks)
    message = torch.cat([values.view(torch.uint8), (indices % _BLOCK).byte(), counts.byte()])
    return nn.functional.pad(message, [0, size - len(message)])


def _unpack_and_add(total: Tensor, message: Tensor, count: int, blocks: int) -> None:
    """Add the `count` values of a message from `_pack` to `total`, at their indices."""
    sizes = [count * total.element_size(), count, blocks]
    values, offsets, counts = message[: sum(sizes)].split(sizes)
    block = torch.repeat_interleave(counts.long(), output_size=count)
    total.index_add_(0, block * _BLOCK + offsets, values.clone().view(total.dtype))


def send_significant(pending: Tensor, weights: Tensor, threshold: float, ranks: Ranks) -> Tensor:
    """Return the mean over the ranks of the entries with |pending| > threshold · |weight|, and zero them in `pending`.

    Sent sparsely, a float32 entry costs 5 bytes to each other rank. A ring all-reduce costs 8 / ranks bytes for
    every weight. The cheaper of the two is used, and the result is the same on all ranks.
    """
    significant = pending.abs() > weights.abs().mul_(threshold)
    (indices,) = significant.nonzero(as_tuple=True)
    values = pending[indices]
    total = torch.zeros_like(pending)
    pending[indices] = 0
    counts = ranks.all_gather(torch.tensor([len(indices)], device=pending.device))[:, 0].tolist()
    blocks = math.ceil(len(pending) / _BLOCK)
    size = max(counts) * (pending.element_size() + 1) + blocks  # bytes of the longest message
    if size * ranks.world_size >= 2 * pending.nbytes:
        total[indices] = values
        ranks.all_reduce(total)
    elif max(counts):
        messages = ranks.all_gather(_pack(indices, values, blocks, size))
        for count, message in zip(counts, messages):
            _unpack_and_add(total, message, count, blocks)
    return total.div_(ranks.world_size)


class Compress(Strategy):
    """Sparse gradients: entries that are too small to send accumulate in a residual. The replicas stay equal."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, ranks: Ranks, config: StrategyConfig) -> None:
        super().__init__(model, optimizer, ranks, config)
        self.residual = torch.zeros_like(_flatten(self.weights))

    def step(self, step: int, divisor: float, norm: float) -> None:
        gradient = _flatten(
            torch.zeros_like(each) if each.grad is None else each.grad for each in self.weights
        )
        self.residual += gradient / divisor
        mean = send_significant(self.residual, _flatten(self.weights), self.config.threshold, self.ranks)
        for weight, part in zip(self.weights, mean.split([weight.numel() for weight in self.weights])):
            weight.grad = torch.empty_like(weight).copy_(part.view(weight.shape))
        self.optimizer.step(1.0, mean.norm().item())

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"residual": self.residual}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.residual.copy_(state["residual"])


class Asp(Strategy):
    """Approximate synchronous parallel, with Gaia's significance filter (Hsieh et al. 2017).

    A replica is the common weights plus the changes that its rank has not yet sent. The replicas' mean is
    validated and saved: it is the model that all ranks would hold if every change were sent.
    """

    local = True

    def __init__(self, model: nn.Module, optimizer: Optimizer, ranks: Ranks, config: StrategyConfig) -> None:
        super().__init__(model, optimizer, ranks, config)
        self.common = _flatten(self.weights)

    def step(self, step: int, divisor: float, norm: float) -> None:
        self.optimizer.step(divisor, norm)
        own = _flatten(self.weights)
        unsent = own - self.common
        self.common += send_significant(unsent, own, self.config.threshold, self.ranks)
        _assign(self.weights, unsent.add_(self.common))

    def weights_to_save(self) -> Tensor:
        return self.ranks.all_reduce(_flatten(self.weights)) / self.ranks.world_size

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"common": self.common}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.common.copy_(state["common"])


class Easgd(Strategy):
    """Elastic averaging (Zhang et al. 2015). The centre is validated and saved, and each rank holds a slice of it.

    With d = x − centre on each rank: x −= αd and centre += α Σ d, where α = 0.9 / ranks. A layer is a module with
    weights of its own, and layer i exchanges when (step + i) mod tau = 0.
    """

    local = True
    staggered = True
    _ALPHA_TIMES_RANKS = 0.9

    def __init__(self, model: nn.Module, optimizer: Optimizer, ranks: Ranks, config: StrategyConfig) -> None:
        super().__init__(model, optimizer, ranks, config)
        self.layout += f" with tau {config.tau}"
        layers: dict[str, int] = {}
        self._weights_of_phase: dict[int, list[Tensor]] = defaultdict(list)
        """The weights that are exchanged in each phase, which is the step modulo tau."""
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                layer = layers.setdefault(name.rpartition(".")[0], len(layers))
                self._weights_of_phase[-layer % config.tau if self.staggered else 0].append(weight)
        self.centre = {
            phase: self._slice(weights)[ranks.rank].clone()
            for phase, weights in self._weights_of_phase.items()
        }

    def _slice(self, weights: list[Tensor]) -> Tensor:
        """Return [ranks, entries / ranks]: the weights, padded with zeros and cut into a slice for each rank."""
        values = _flatten(weights)
        slices = self.ranks.world_size
        return nn.functional.pad(values, [0, -len(values) % slices]).view(slices, -1)

    def step(self, step: int, divisor: float, norm: float) -> None:
        self.optimizer.step(divisor, norm)
        phase = step % self.config.tau
        if phase in self.centre:
            weights = self._weights_of_phase[phase]
            own = self._slice(weights)
            centre = self.ranks.all_gather(self.centre[phase])
            pull = self._ALPHA_TIMES_RANKS / self.ranks.world_size * (own - centre)
            entries = sum(weight.numel() for weight in weights)
            _assign(weights, (own - pull).view(-1)[:entries])
            self.centre[phase] += self.ranks.all_to_all(pull).sum(0)

    def weights_to_save(self) -> Tensor:
        parts: dict[int, Tensor] = {}
        for phase, weights in self._weights_of_phase.items():
            sizes = [weight.numel() for weight in weights]
            centre = self.ranks.all_gather(self.centre[phase]).view(-1)[: sum(sizes)]
            for weight, part in zip(weights, centre.split(sizes)):
                parts[id(weight)] = part
        return _flatten(parts[id(weight)] for weight in self.weights)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"centre": self.centre}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for phase, values in self.centre.items():
            values.copy_(state["centre"][phase])


class UnstaggeredEasgd(Easgd):
    """Elastic averaging in which all layers exchange when step mod tau = 0."""

    staggered = False


STRATEGIES: dict[str, type[Strategy]] = {
    "ddp": Ddp,
    "compress": Compress,
    "asp": Asp,
    "easgd": Easgd,
    "easgd_0": UnstaggeredEasgd,
    "fp16": Float16,
    "bf16": Bfloat16,
    "powersgd": PowerSgd,
}


@dataclass(frozen=True)
class SyncConfig:
    sync: str = named("ddp", STRATEGIES)
    """How the ranks keep their models in step."""
    strategy: StrategyConfig = field(default_factory=StrategyConfig)
