"""Running a large FastConformer quickly: its precision is chosen by the processor, and its weights converted once.

Nearly all of the work is in the linear layers. In int8 each output channel of a weight has its own scale, and so has
each frame of its input. A frame's result therefore depends on no other frame, and needs no calibration data. A few
large values would leave no precision for the rest, so inputs and weights first get the same Hadamard rotation, which
spreads them out (Ashkboos et al. 2024). The converted weights are mapped from the cache in the layout that oneDNN
multiplies, so a start copies nothing.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from asrkit.core.cache import cached, user_cache_folder
from asrkit.core.errors import AsrkitError, some
from asrkit.core.fingerprint import fingerprint
from asrkit.core.kernels import inline, kernel
from asrkit.core.machine import fast_float32_products, faster_in_bfloat16, keep_freed_memory
from asrkit.fsa.cpu.simd import LANES, load, store
from asrkit.models.encoders.fast_conformer import (
    FastConformer,
    Pointwise,
    ProjectedFastConformer,
    RelativeAttention,
)
from asrkit.models.layers.masking import strided_lengths

_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "int8": torch.int8}
_FORMAT_VERSION = 2
_MOST_PADDING = 300
"""The input frames of padding in a batch. On a CPU, one more batch costs about as much as this many."""
_NEAREST = 16
"""The rotation mixes values that are a multiple of this far apart, so its loops are vectorised."""
_log = logging.getLogger(__name__)


def choose_precision(device: torch.device) -> str:
    """Return ASRKIT_PRECISION if it is set, and else the quickest precision of `device`."""
    allowed = ["float32", "bfloat16", "int8" if device.type == "cpu" else "float16"]
    asked = os.environ.get("ASRKIT_PRECISION")
    if asked and asked not in allowed:
        raise AsrkitError(
            f"ASRKIT_PRECISION is {asked}. On {device.type} it must be one of {', '.join(allowed)}."
        )
    if asked:
        return asked
    if device.type != "cpu":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    cpuinfo = Path("/proc/cpuinfo")
    # Without these instructions, torch multiplies int8 matrices in a plain loop.
    return "int8" if cpuinfo.is_file() and "avx512_vnni" in cpuinfo.read_text().split() else "float32"


@inline
def _rotate(x: np.ndarray) -> None:
    """Apply a Walsh-Hadamard transform in place. It is orthogonal, so it keeps the dot products of rotated rows."""
    span = len(x)
    while span % (4 * _NEAREST) == 0:
        step = span // 4
        for first in range(0, len(x), span):
            for at in range(first, first + step, LANES):
                a, b, c, d = load(x, at), load(x, at + step), load(x, at + 2 * step), load(x, at + 3 * step)
                a, b, c, d = a + b, a - b, c + d, c - d
                store(x, at, (a + c) * 0.5)
                store(x, at + step, (b + d) * 0.5)
                store(x, at + 2 * step, (a - c) * 0.5)
                store(x, at + 3 * step, (b - d) * 0.5)
        span = step


@kernel
def _quantize_rows(x: np.ndarray, quantized: np.ndarray, scales: np.ndarray) -> None:
    """Write int8 `quantized` and `scales` so that the rotated x[i] ≈ quantized[i] · scales[i]."""
    width = x.shape[1]
    row = np.empty(width, np.float32)
    bits = row.view(np.int32)
    largest = scales.view(np.int32)
    for i in range(len(x)):
        for j in range(width):
            row[j] = x[i, j]
        _rotate(row)
        top = np.int32(0)  # magnitudes compare as their bits do, and a maximum of integers is vectorised
        for j in range(width):
            top = np.int32(max(top, np.int32(bits[j] & 0x7FFFFFFF)))
        largest[i] = top
        scales[i] = max(scales[i] / np.float32(127), np.float32(1e-30))
        inverse = np.float32(1) / scales[i]
        for j in range(width):
            quantized[i, j] = np.int32(np.rint(row[j] * inverse))


@kernel
def _rescale(
    sums: np.ndarray, row_scales: np.ndarray, scales: np.ndarray, bias: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(sums)):
        row_scale = row_scales[i]
        for j in range(sums.shape[1]):
            out[i, j] = np.float32(sums[i, j]) * row_scale * scales[j] + bias[j]


def _quantize(x: Tensor) -> tuple[Tensor, np.ndarray]:
    """Return the rows of `x` in int8, and the scale of each."""
    rows = x.float().contiguous().numpy()
    quantized = torch.empty(rows.shape, dtype=torch.int8)
    scales = np.empty(len(rows), np.float32)
    _quantize_rows(rows, quantized.numpy(), scales)
    return quantized, scales


class Int8Linear(nn.Module):
    """A linear layer on the CPU. `weight` is int8 [inputs, outputs], and `scales` is [outputs]."""

    def __init__(self, weight: Tensor, scales: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._weight = weight
        self._scales = scales.numpy()
        self._bias = np.zeros_like(self._scales) if bias is None else bias.numpy()

    def forward(self, x: Tensor) -> Tensor:
        quantized, row_scales = _quantize(x.flatten(0, -2))
        sums = torch._int_mm(quantized, self._weight)
        out = torch.empty(sums.shape)
        _rescale(sums.numpy(), row_scales, self._scales, self._bias, out.numpy())
        return out.view(*x.shape[:-1], -1)


class _CachedPositions(nn.Module):
    """Projects the sinusoids of the longest input so far. Those of a shorter input are their middle."""

    def __init__(self, projection: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.projection = projection
        self._dtype = dtype
        self._longest = torch.empty(1, 0)

    def forward(self, positions: Tensor) -> Tensor:
        longest = self._longest
        if longest.shape[1] < positions.shape[1]:
            longest = self._longest = self.projection(positions).to(self._dtype)
        return longest.narrow(1, (longest.shape[1] - positions.shape[1]) // 2, positions.shape[1])


class _EachAlone(nn.Module):
    """Subsamples a batch one utterance at a time. That needs no masks, and the images stay in the CPU's cache."""

    def __init__(self, subsampling: nn.Module) -> None:
        super().__init__()
        self.subsampling = subsampling

    def forward(self, features: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if lengths is None:
            return self.subsampling(features, None)
        outputs = [
            self.subsampling(each[None, :length], None)[0][0] for each, length in zip(features, lengths)
        ]
        return nn.utils.rnn.pad_sequence(outputs, batch_first=True), torch.tensor(
            [len(each) for each in outputs]
        )


def read_weights(files: Sequence[Path], prefixes: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors whose names have one of `prefixes`. Each has its own mapping, which ends with it."""
    for path in files:
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name.startswith(prefixes)]  # noqa: SIM118
        for name in names:
            with safe_open(path, "pt") as file:
                tensor = file.get_tensor(name)
            yield name, tensor.float() if tensor.is_floating_point() else tensor


def _linear_layers(encoder: FastConformer, prefix: str = "encoder.layers") -> list[str]:
    """Return the names of the layers whose weights are converted."""
    layers = encoder.layers.named_modules(prefix=prefix)
    return [name for name, layer in layers if isinstance(layer, nn.Linear | Pointwise)]


def _converted_weights(
    module: ProjectedFastConformer, files: Sequence[Path], precision: str
) -> dict[str, Tensor]:
    prefixes = tuple(f"{name}." for name, _ in module.named_children())
    mapped = {name: weight for path in files for name, weight in load_file(path).items()}
    shapes = {name: weight.shape for name, weight in mapped.items() if name.startswith(prefixes)}
    expected = {name: weight.shape for name, weight in module.state_dict().items()}
    if wrong := sorted({name for name, _ in shapes.items() ^ expected.items()}):
        raise AsrkitError(
            f"the weights in {files[0].parent} do not match its config.json: {some(wrong)}. Restore both."
        )
    if precision == "float32":
        return {name: mapped[name].float() for name in shapes}
    linear = {f"{name}.weight" for name in _linear_layers(module.encoder)}

    def convert(path: Path) -> None:
        _log.info(f"converting the weights to {precision}, once")
        weights = {}
        for name, weight in read_weights(files, prefixes):
            if name in linear and precision == "int8":
                quantized, scales = _quantize(weight.flatten(1))
                weights[name] = quantized.T.contiguous()
                weights[name.removesuffix("weight") + "scales"] = torch.from_numpy(scales)
            else:
                weights[name] = weight.to(_TYPES[precision] if name in linear else weight.dtype, copy=True)
        save_file(weights, path)

    # Hashing gigabytes would take longer than the rest of a start, so the files count by size and date.
    versions = [(path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    name = f"weights-{fingerprint([str(path.resolve()) for path in files])}-{precision}.safetensors"
    inputs = {"versions": versions, "format": _FORMAT_VERSION}
    return load_file(cached(user_cache_folder() / name, inputs, convert, keep_older=False))


def batch_frames(device: torch.device) -> int:
    """Return the most input frames in a batch, with its padding. A longer utterance is a batch of its own."""
    return 4500 if device.type == "cpu" else 30_000


def _autocast_type(precision: str) -> torch.dtype:
    """Return the type of attention and convolutions."""
    if precision == "int8":
        return torch.bfloat16 if faster_in_bfloat16() else torch.float32
    return _TYPES[precision]


def _set_up_inference(encoder: FastConformer, device: torch.device, dtype: torch.dtype) -> None:
    for layer in list(encoder.modules()):
        if isinstance(layer, RelativeAttention):
            layer.relative_k_proj = _CachedPositions(layer.relative_k_proj, dtype)
        elif isinstance(layer, nn.Conv2d):
            layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if device.type == "cpu":
        encoder.set_submodule("subsampling", _EachAlone(encoder.subsampling))
    keep_freed_memory()


def convert_in_memory(encoder: FastConformer, device: torch.device) -> torch.dtype:
    """Convert an encoder that has its weights and needs no gradient as `QuickEncoder` does. Return autocast's type."""
    precision = choose_precision(device)
    for name in _linear_layers(encoder, "layers"):
        layer: Any = encoder.get_submodule(name)
        if precision == "int8":
            quantized, scales = _quantize(layer.weight.flatten(1))
            encoder.set_submodule(
                name, Int8Linear(quantized.T.contiguous(), torch.from_numpy(scales), layer.bias)
            )
        else:
            layer.to(_TYPES[precision])
    _set_up_inference(encoder, device, _autocast_type(precision))
    return _autocast_type(precision)


class QuickEncoder:
    """Runs `module`, which is on the meta device, with the weights of safetensors `files`."""

    def __init__(
        self, module: ProjectedFastConformer, files: Sequence[Path], device: torch.device, precision: str
    ) -> None:
        # oneDNN keeps the code for its last 1,024 shapes, 300 MB of it, and a shape seldom recurs after its batch.
        for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(variable, "64")
        self.device = device
        self.batch_frames = batch_frames(device)
        weights = _converted_weights(module, files, precision)
        self._autocast = _autocast_type(precision)
        if precision == "int8":
            for name in _linear_layers(module.encoder):
                weight, scales = weights.pop(f"{name}.weight"), weights.pop(f"{name}.scales")
                module.set_submodule(name, Int8Linear(weight, scales, weights.pop(f"{name}.bias", None)))
        module.load_state_dict(weights, assign=True)
        _set_up_inference(module.encoder, device, self._autocast)
        self._module = module.eval().requires_grad_(False).to(device)

    def __call__(self, features: Sequence[np.ndarray], subsampling: int) -> list[np.ndarray]:
        """Return [frames / `subsampling`, outputs] for each [frames, bins]. Those of similar length share a batch."""
        waiting = sorted(range(len(features)), key=lambda index: -len(features[index]))
        outputs: dict[int, np.ndarray] = {}
        while waiting:
            longest = len(features[waiting[0]])
            batch = waiting[: max(1, self.batch_frames // longest)]
            if self.device.type == "cpu":  # a padded frame costs as much as any other
                padding = np.cumsum([longest - len(features[index]) for index in batch])
                batch = batch[: np.count_nonzero(padding <= _MOST_PADDING)]
            outputs.update(zip(batch, self._run([features[index] for index in batch], subsampling)))
            del waiting[: len(batch)]
        return [outputs[index] for index in range(len(features))]

    def _run(self, features: Sequence[np.ndarray], subsampling: int) -> list[np.ndarray]:
        lengths = torch.tensor([len(each) for each in features])
        padded = nn.utils.rnn.pad_sequence([torch.from_numpy(each) for each in features], batch_first=True)
        is_mixed = self._autocast != torch.float32
        with (
            torch.inference_mode(),
            fast_float32_products(),
            torch.autocast(self.device.type, self._autocast, is_mixed),
        ):
            outputs, _ = self._module(padded.to(self.device), lengths if len(features) > 1 else None)
        return [
            each[:length]
            for each, length in zip(outputs.cpu().numpy(), strided_lengths(lengths, subsampling))
        ]
