"""What makes a step quick or small without changing its result: compilation, CUDA graphs and checkpointing."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.data.batch_shapes import Shape
from asrkit.fsa.gpu.toolchain import why_triton_cannot_run
from asrkit.models.acoustic import find_blocks
from asrkit.recipe.train.captured_encoder import CapturedEncoder, PlainPasses
from asrkit.recipe.train.training_model import TrainingModel
from asrkit.training.callbacks import FROM_ANY_RANK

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


_SHAPES = 12
_TRIAL_SHAPE = Shape(frames=200, rows=2)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AccelerationConfig:
    batch_shapes: int | None = bounded(None, 0, 100)
    """Pad the training batches to this many fixed shapes. With 0, each batch has a shape of its own. By default 12
    on a GPU or with cuda_graphs, and otherwise 0."""
    cuda_graphs: bool | None = None
    """Capture the encoder's passes once for each shape, and replay them. By default on a GPU, unless batch_shapes is
    0 or gradient_checkpointing or torchscript is on. On a CPU a stand-in runs the same logic, and is no faster."""
    compile: bool | None = None
    """Run each of the encoder's blocks through torch.compile. By default on a GPU where Triton can run."""
    gradient_checkpointing: bool = False
    """Keep only each block's input for the backward pass, and run the block again there. It takes a third more time."""

    def __post_init__(self) -> None:
        if self.cuda_graphs and self.batch_shapes == 0:
            raise AsrkitError("cuda_graphs needs fixed shapes. Leave out batch_shapes, or raise it.")
        if self.cuda_graphs and self.gradient_checkpointing:
            raise AsrkitError("cuda_graphs and gradient_checkpointing cannot be combined. Keep one.")

    def resolve(self, on_gpu: bool, scripted: bool) -> AccelerationConfig:
        """Return these settings with nothing left to the device."""
        shapes = self.batch_shapes
        if shapes is None:
            shapes = _SHAPES if on_gpu or self.cuda_graphs else 0
        graphs = self.cuda_graphs
        if graphs is None:
            graphs = on_gpu and shapes > 0 and not (scripted or self.gradient_checkpointing)
        compiled = self.compile
        if compiled is None:
            compiled = on_gpu and not scripted and not why_triton_cannot_run()
        return AccelerationConfig(shapes, graphs, compiled, self.gradient_checkpointing)


def training_blocks(model: TrainingModel, config: AccelerationConfig) -> list[TrainingBlock]:
    """Return the encoder's blocks, set up for training."""
    blocks = find_blocks(model.acoustic.encoder)
    if config.gradient_checkpointing and not blocks:
        raise AsrkitError(
            "gradient_checkpointing needs an encoder whose blocks are in a list called blocks or layers, and this "
            "one has none. Leave it out, and lower --max-duration."
        )
    return [TrainingBlock(block, config.gradient_checkpointing) for block in blocks]


def _cause(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).partition("\n")[0].rstrip(".")


def _compile(
    blocks: Sequence[TrainingBlock], plain: PlainPasses, shapes: Sequence[Shape], chunks_ms: Sequence[int]
) -> None:
    """Compile now for every shape, so that a failure cannot end the run later."""
    _log.info(f"compiling {len(blocks)} block(s), which can take some minutes; --compile false does without")
    try:
        for block in blocks:
            block.compile()
        for shape in shapes:
            for chunk_ms in chunks_ms:
                encoded = plain.forward(*plain.trial_batch(shape), chunk_ms)
                plain.backward(encoded, torch.zeros_like(encoded))
    except Exception as error:
        _log.warning(
            f"the encoder runs without compilation, which failed: {_cause(error)}", extra=FROM_ANY_RANK
        )
        for block in blocks:
            block.compiled = None


def _capture(plain: PlainPasses, shapes: Sequence[Shape], chunks_ms: Sequence[int]) -> CapturedEncoder | None:
    started = time.perf_counter()
    try:
        captured = CapturedEncoder(plain, shapes, chunks_ms)
    except Exception as error:  # a fault that is not the capture's will show again in the first step
        _log.warning(f"the encoder runs without CUDA graphs: {_cause(error)}", extra=FROM_ANY_RANK)
        return None
    seconds = time.perf_counter() - started
    _log.info(
        f"captured the encoder in {len(shapes)} shape(s) in {seconds:.0f} s; a replay equals the plain pass"
    )
    return captured


def accelerate(
    model: TrainingModel,
    blocks: Sequence[TrainingBlock],
    config: AccelerationConfig,
    shapes: Sequence[Shape],
    dtype: torch.dtype | None,
) -> None:
    """Compile and capture as the resolved `config` says, for batches of these `shapes` and autocast to `dtype`."""
    plain = PlainPasses(model.acoustic, model.layer_reader, dtype)
    if not plain.weights or not (config.compile or config.cuda_graphs):
        return
    shapes = [Shape(shape.frames, shape.rows * model.views) for shape in shapes]
    chunks_ms = sorted(set(model.chunks_ms)) or [0]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    with plain.fork_rng():
        if config.compile:
            blocks = blocks or [TrainingBlock(model.acoustic.encoder, checkpointing=False)]
            _compile(blocks, plain, shapes or [_TRIAL_SHAPE], chunks_ms)
        if config.cuda_graphs:
            model.captured = _capture(plain, shapes, chunks_ms)
    for buffer, values in buffers:  # the trials may have moved a batch norm's statistics
        buffer.copy_(values)
