"""What makes a step quick or small without changing its result: compilation, CUDA graphs and checkpointing."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.data.batches.shapes import Shape
from asrkit.fsa.gpu.toolchain import why_triton_cannot_run
from asrkit.models.acoustic import find_blocks
from asrkit.recipe.train.acceleration.blocks import TrainingBlock
from asrkit.recipe.train.acceleration.captured_encoder import CapturedEncoder, PlainPasses
from asrkit.recipe.train.training_model import TrainingModel
from asrkit.training.callbacks import FROM_ANY_RANK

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

    def settled(self, on_gpu: bool, scripted: bool) -> AccelerationConfig:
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
    """Compile and capture as the settled `config` says, for batches of these `shapes` and autocast to `dtype`."""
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
