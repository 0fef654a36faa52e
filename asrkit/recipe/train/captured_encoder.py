"""The encoder's forward and backward passes, captured once for each shape of batch and then replayed.

A replay is one launch in place of a thousand. To autograd it is one operation on the encoder's weights, so gradient
accumulation, loss scaling and every sync strategy see what they see without it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._utils import _unflatten_dense_tensors
from torch.autograd.function import once_differentiable

from asrkit.data.batch_shapes import Shape
from asrkit.models.acoustic import AcousticModel, LayerReader, output_lengths
from asrkit.models.layers.masking import frame_mask
from asrkit.training.capture import CannotCapture, Function, recorder_for
from asrkit.training.optim.optimization import autocast

_TOLERANCE = 0.03
"""Relative. The two passes run the same kernels, but some of those add in any order, in half precision."""


class PlainPasses:
    """The two passes as training runs them, apart from any loss."""

    def __init__(self, model: AcousticModel, layers: LayerReader, dtype: torch.dtype | None) -> None:
        """`dtype` is autocast's, or None."""
        self.model = model
        self.device = model.output.weight.device
        self.weights = [
            weight
            for name, weight in model.named_parameters()
            if weight.requires_grad and not name.startswith("output.")
        ]
        self._layers = layers
        self._dtype = dtype

    def forward(self, features: Tensor, lengths: Tensor, chunk_ms: int) -> Tensor:
        with torch.enable_grad(), autocast(self.device, self._dtype):
            return self._layers.encode(self.model, features, lengths, chunk_ms)[0]

    def backward(self, encoded: Tensor, upstream: Tensor, out: Tensor | None = None) -> Tensor:
        """Return the weights' gradients, end to end."""
        gradients = torch.autograd.grad(encoded, self.weights, upstream, materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients], out=out)

    def fork_rng(self) -> Any:
        """Return a context that restores the random generators, so that a trial pass does not change the run."""
        return torch.random.fork_rng([self.device] if self.device.type == "cuda" else [])

    def trial_batch(self, shape: Shape) -> tuple[Tensor, Tensor]:
        """Return random features of this shape, and their lengths, which are on the host."""
        lengths = torch.randint(shape.frames // 2 + 1, shape.frames + 1, [shape.rows])
        features = torch.randn(shape.rows, shape.frames, self.model.num_features, device=self.device)
        return features * frame_mask(lengths, features), lengths


class _Pass:
    """One shape and one size of chunk. Its tensors are views of buffers that all shapes share."""

    def __init__(
        self, plain: PlainPasses, chunk_ms: int, buffers: Sequence[Tensor], gradient: Tensor
    ) -> None:
        self.plain = plain
        self.features, self.lengths, self.output, self.upstream = buffers
        self.gradient = gradient
        self._chunk_ms = chunk_ms
        self._encoded: Any = None
        self.forward: Function = self._forward
        self.backward: Function = self._backward

    def _forward(self) -> None:
        self._encoded = None
        self._encoded = self.plain.forward(self.features, self.lengths, self._chunk_ms)
        self.output.copy_(self._encoded.detach())

    def _backward(self) -> None:
        encoded, self._encoded = self._encoded, None
        self.plain.backward(encoded, self.upstream, self.gradient)

    def both(self) -> None:
        self._forward()
        self._backward()


def _fill(buffer: Tensor, rows: Tensor) -> None:
    buffer[: len(rows)] = rows
    if len(rows) < len(buffer):
        buffer[len(rows) :].zero_()


class _Replay(torch.autograd.Function):
    """Rows beyond the batch's own hold silence and get no gradient. Results are copied out of the shared buffers."""

    @staticmethod
    def forward(ctx: Any, passes: _Pass, features: Tensor, lengths: Tensor, *weights: Tensor) -> Tensor:
        ctx.passes = passes
        rows, frames, _ = passes.features.shape
        _fill(passes.features, features)
        passes.lengths.copy_(F.pad(lengths, [0, rows - len(lengths)], value=frames), non_blocking=True)
        passes.forward()
        return passes.output[: len(features)].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        passes = ctx.passes
        _fill(passes.upstream, upstream)
        passes.backward()
        return None, None, None, *_unflatten_dense_tensors(passes.gradient.clone(), passes.plain.weights)


def _shared_views(sizes: Sequence[Sequence[int]], like: Tensor) -> list[Tensor]:
    buffer = like.new_zeros(max(map(math.prod, sizes)))
    return [buffer[: math.prod(size)].view(size) for size in sizes]


class CapturedEncoder:
    """It must be made before DistributedDataParallel, whose hooks tie the weights to the default stream."""

    def __init__(self, plain: PlainPasses, shapes: Sequence[Shape], chunks_ms: Sequence[int]) -> None:
        """Raise `CannotCapture` unless a replay gives what the plain passes give."""
        self._plain = plain
        recorder = recorder_for(plain.device)
        features, lengths = plain.trial_batch(shapes[0])
        with recorder.warming_up(), plain.fork_rng():
            expected = plain.forward(features, lengths, chunks_ms[-1])
            upstream = 0.01 * torch.randn_like(expected)
            expected_gradient = plain.backward(expected, upstream)
            expected = expected.detach()

        self._passes = self._on_shared_buffers(shapes, chunks_ms, features, expected, expected_gradient)
        # The largest comes first, so that the others find room in the memory that it has taken.
        by_size = sorted(self._passes.values(), key=lambda each: -each.features.numel())
        with recorder.warming_up(), plain.fork_rng():
            for each in by_size:
                each.both()
                recorder.check(each.both)
        for each in by_size:
            each.forward = recorder.capture(each.forward)
            each.backward = recorder.capture(each.backward)

        with plain.fork_rng():
            found = self(features, lengths, chunks_ms[-1])
            found_gradient = plain.backward(found, upstream)
        for name, one, other in (
            ("output", found, expected),
            ("gradient", found_gradient, expected_gradient),
        ):
            error = (one.detach().float() - other).norm().item()
            size = other.float().norm().item()
            if not error <= _TOLERANCE * size:
                raise CannotCapture(
                    f"a replay's {name} differs from the plain one by {error:.2g} in {size:.2g}"
                )

    def _on_shared_buffers(
        self,
        shapes: Sequence[Shape],
        chunks_ms: Sequence[int],
        features: Tensor,
        output: Tensor,
        gradient: Tensor,
    ) -> dict[tuple[int, int], _Pass]:
        """Return the passes by frames and chunk size. The three tensors are examples of what the buffers hold."""
        output_frames = output_lengths(
            self._plain.model.encoder, torch.tensor([each.frames for each in shapes])
        )
        output_sizes = [(each.rows, n, output.shape[2]) for each, n in zip(shapes, output_frames.tolist())]
        buffers = zip(
            _shared_views([(each.rows, each.frames, features.shape[2]) for each in shapes], features),
            [torch.full([each.rows], each.frames, device=features.device) for each in shapes],
            _shared_views(output_sizes, output),
            _shared_views(output_sizes, output),
        )
        gradient = torch.empty_like(gradient)
        return {
            (shape.frames, chunk_ms): _Pass(self._plain, chunk_ms, own_buffers, gradient)
            for shape, own_buffers in zip(shapes, buffers)
            for chunk_ms in chunks_ms
        }

    def takes(self, features: Tensor, chunk_ms: int) -> bool:
        passes = self._passes.get((features.shape[1], chunk_ms))
        return passes is not None and len(features) <= len(passes.features)

    def __call__(self, features: Tensor, lengths: Tensor, chunk_ms: int) -> Tensor:
        """Return the encoder's output. Its backward pass, if there is one, must come before the next call."""
        return _Replay.apply(
            self._passes[features.shape[1], chunk_ms], features, lengths, *self._plain.weights
        )
