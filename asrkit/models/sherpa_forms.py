"""Writing the networks as ONNX files with the inputs, outputs and metadata that sherpa-onnx expects.

sherpa-onnx supports a fixed list of architectures, but checks only a file's interface. So every encoder is declared as
a Zipformer or an LSTM, and its real state is flattened into that architecture's state tensors.
"""

from __future__ import annotations

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.models.acoustic import AcousticModel
from asrkit.models.heads.transducer import Transducer
from asrkit.models.portable import TRACED_FRAMES, OneChunk, trace_onnx

_BATCH = 2
_DUMMY_WIDTH = 4
_CONTEXT_SIZE = 2


def _blank_bias(classes: int, blank_penalty: float) -> Tensor:
    bias = torch.zeros(classes)
    bias[0] = -blank_penalty
    return bias


class CtcTop(nn.Module):
    def __init__(self, model: AcousticModel, blank_penalty: float) -> None:
        super().__init__()
        self.model = model
        self.bias = _blank_bias(model.output.out_features, blank_penalty)

    def forward(self, encoded: Tensor) -> Tensor:
        return self.model.classify(encoded) + self.bias


class _Whole(nn.Module):
    def __init__(self, model: AcousticModel, top: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.top = top

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        encoded, lengths = self.model.encode(features, lengths)
        return self.top(encoded), lengths


class _OfSamples(_Whole):
    def forward(self, samples: Tensor) -> Tensor:  # type: ignore[override]
        """`samples` is [1, samples]. They are cut into frames, and the last is filled with zeros."""
        size = self.model.num_features
        frames = F.pad(samples, [0, size // 2 + size])[:, : (samples.shape[1] + size // 2) // size * size]
        frames = frames.reshape(1, -1, size)
        return super().forward(frames, torch.zeros(1, dtype=torch.int64) + frames.shape[1])[0]


class _Chunk(nn.Module):
    def __init__(self, model: AcousticModel, top: nn.Module, frames: int) -> None:
        super().__init__()
        self.chunk = OneChunk(model)
        self.top = top
        self.frames = frames
        self.size = sum(self.chunk.sizes)

    def step(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        lengths = torch.full_like(features[:, 0, 0], self.frames).long()
        _, _, encoded, state = self.chunk(features, lengths, state)
        return self.top(encoded), state


class _AsZipformer(_Chunk):
    """The state is packed into a Zipformer's two convolution caches, each [batch, `_DUMMY_WIDTH`, `cache_length`]."""

    @property
    def cache_length(self) -> int:
        return math.ceil(self.size / (2 * _DUMMY_WIDTH))

    def forward(self, features: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        row = torch.cat([states[4], states[5]], 1).flatten(1)
        log_probs, state = self.step(features, row[:, : self.size])
        row = F.pad(state, [0, 2 * _DUMMY_WIDTH * self.cache_length - self.size])
        first, second = row.view(-1, 2 * _DUMMY_WIDTH, self.cache_length).split(_DUMMY_WIDTH, 1)
        unused = [state * 1 for state in states]  # the exporter would drop an input that nothing reads
        return log_probs, *unused[:4], first, second, *unused[6:]


class _AsLstm(_Chunk):
    def forward(self, features: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        projected, state = self.step(features, hidden[0])
        return projected, state[None], cell * 1


class _Predictor(nn.Module):
    def __init__(self, transducer: Transducer) -> None:
        super().__init__()
        self.transducer = transducer

    def forward(self, context: Tensor) -> Tensor:
        """`context` is the last two tokens, [batch, 2]. Before the first token it holds -1, which counts as blank."""
        state = self.transducer.predict(F.pad(context, [0, 1]))[:, -1]
        return self.transducer.from_predictor(state)


class _Joiner(nn.Module):
    def __init__(self, transducer: Transducer, blank_penalty: float) -> None:
        super().__init__()
        self.transducer = transducer
        self.bias = _blank_bias(transducer.output.out_features, blank_penalty)

    def forward(self, projected: Tensor, predicted: Tensor) -> Tensor:
        return self.transducer.join(projected + predicted) + self.bias


def save_whole(path: Path, model: AcousticModel, top: nn.Module) -> None:
    """Write the non-streaming encoder followed by `top`, which is a `CtcTop` or a transducer's encoder projection."""
    inputs = {
        "x": torch.randn(_BATCH, TRACED_FRAMES, model.num_features),
        "x_lens": torch.tensor([TRACED_FRAMES, TRACED_FRAMES - 9]),
    }
    outputs = ["log_probs" if isinstance(top, CtcTop) else "encoder_out", "output_lens"]
    axes = {
        "x": {0: "batch", 1: "frames"},
        "x_lens": {0: "batch"},
        outputs[0]: {0: "batch", 1: "output_frames"},
        outputs[1]: {0: "batch"},
    }
    metadata = {
        "model_type": "zipformer2_ctc" if isinstance(top, CtcTop) else "zipformer2",
        "subsampling_factor": model.encoder.subsampling,
        "vocab_size": model.output.out_features,
    }
    trace_onnx(path, _Whole(model, top), inputs, outputs, axes, metadata)


def save_waveform_ctc(path: Path, model: AcousticModel, top: CtcTop) -> None:
    """Write a wav2vec2 encoder followed by `top`, declared as one of Omnilingual ASR's, which is a wav2vec2 too."""
    inputs = {"x": torch.randn(1, TRACED_FRAMES * model.num_features + 1)}
    axes = {"x": {1: "samples"}, "log_probs": {1: "frames"}}
    trace_onnx(
        path, _OfSamples(model, top), inputs, ["log_probs"], axes, {"vocab_size": model.output.out_features}
    )


def save_ctc_chunk(path: Path, model: AcousticModel, top: CtcTop, frames: int) -> None:
    module = _AsZipformer(model, top, frames)
    cache = (_BATCH, _DUMMY_WIDTH, module.cache_length)
    shapes = {
        "key": (1, _BATCH, 1),
        "nonlinear": (1, _BATCH, 1, 3 * _DUMMY_WIDTH // 4),
        "value1": (1, _BATCH, 1),
        "value2": (1, _BATCH, 1),
        "conv1": cache,
        "conv2": cache,
        "embed": (_BATCH, 128, 3, 19),
    }
    states = {name: torch.zeros(shape) for name, shape in shapes.items()}
    states["processed"] = torch.zeros(_BATCH, dtype=torch.int64)
    axes = {"x": {0: "batch"}, "log_probs": {0: "batch"}}
    for index, name in enumerate(states):
        axes[name] = axes[f"new_{name}"] = {1 if index < 4 else 0: "batch"}
    metadata = {
        "model_type": "zipformer2",
        "vocab_size": model.output.out_features,
        "T": frames,
        "decode_chunk_len": frames,
        "encoder_dims": _DUMMY_WIDTH,
        "cnn_module_kernels": 2 * module.cache_length + 1,
    }
    ones = ("num_encoder_layers", "left_context_len", "query_head_dims", "value_head_dims", "num_heads")
    inputs = {"x": torch.randn(_BATCH, frames, model.num_features), **states}
    outputs = ["log_probs", *(f"new_{name}" for name in states)]
    trace_onnx(path, module, inputs, outputs, axes, metadata | dict.fromkeys(ones, 1))


def save_transducer_chunk(path: Path, model: AcousticModel, transducer: Transducer, frames: int) -> None:
    module = _AsLstm(model, transducer.from_encoder, frames)
    inputs = {
        "x": torch.randn(_BATCH, frames, model.num_features),
        "h": torch.zeros(1, _BATCH, module.size),
        "c": torch.zeros(1, _BATCH, 1),
    }
    axes = {"x": {0: "batch"}, "encoder_out": {0: "batch"}}
    axes |= {name: {1: "batch"} for name in ("h", "c", "new_h", "new_c")}
    metadata = {
        "model_type": "lstm",
        "T": frames,
        "decode_chunk_len": frames,
        "num_encoder_layers": 1,
        "d_model": module.size,
        "rnn_hidden_size": 1,
    }
    trace_onnx(path, module, inputs, ["encoder_out", "new_h", "new_c"], axes, metadata)


def save_predictor(path: Path, transducer: Transducer) -> None:
    inputs = {"y": torch.zeros(_BATCH, _CONTEXT_SIZE, dtype=torch.int64)}
    axes = {"y": {0: "batch"}, "decoder_out": {0: "batch"}}
    metadata = {"vocab_size": transducer.output.out_features, "context_size": _CONTEXT_SIZE}
    trace_onnx(path, _Predictor(transducer), inputs, ["decoder_out"], axes, metadata)


def save_joiner(path: Path, transducer: Transducer, blank_penalty: float) -> None:
    size = transducer.output.in_features
    inputs = {"encoder_out": torch.zeros(_BATCH, size), "decoder_out": torch.zeros(_BATCH, size)}
    axes = {name: {0: "batch"} for name in (*inputs, "logit")}
    trace_onnx(path, _Joiner(transducer, blank_penalty), inputs, ["logit"], axes, {"joiner_dim": size})
