"""The acoustic model in forms that run without asrkit: TorchScript and ONNX."""

import io
import logging
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.core.machine import onnx_session
from asrkit.models.acoustic import AcousticModel

Forward = Callable[[Tensor, Tensor], tuple[Tensor, ...]]
"""From features and lengths to log probabilities and lengths, and the encoder's output if the search needs it."""
TRACED_FRAMES = 50
EXTERNAL_WEIGHTS = ".onnx.data"
"""The ending of the file beside a graph that holds its weights, if they are too large for one ONNX file."""
_MOST_ONNX_BYTES = 2 * 10**9
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # torch 2.16 has none


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the deprecated exporters' many warnings. The exported model is checked against eager mode instead."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def script_model(model: AcousticModel) -> Any:
    """Return the model as TorchScript, sharing its weights."""
    if not HAS_TORCHSCRIPT:
        raise AsrkitError(
            f"torch {torch.__version__} has no TorchScript. Do without it, or install torch 2.14 or older."
        )
    with _quietly():
        try:
            return torch.jit.script(model)
        except (RuntimeError, torch.jit.frontend.FrontendError) as error:
            raise AsrkitError(
                f"the encoder cannot be scripted. Change it, or do without TorchScript:\n{error}"
            ) from None


def save_scripted(path: Path, model: AcousticModel, tokens: list[str]) -> None:
    """Write the model without TorchScript's debugging records, which hold the paths of its source files."""
    module = script_model(model)
    whole = io.BytesIO()
    with _quietly():
        torch.jit.save(module, whole, _extra_files={"tokens.txt": "\n".join(tokens)})
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as target:
        for member in source.infolist():
            if not member.filename.endswith(".debug_pkl"):
                target.writestr(member, source.read(member))


def load_scripted(path: Path) -> Forward:
    """Load the TorchScript that was just written, to check it. It is code, so never call this on a user's file."""
    with _quietly():
        return torch.jit.load(str(path))


class _WithEncoded(nn.Module):
    def __init__(self, model: AcousticModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        encoded, lengths = self.model.encode(features, lengths)
        return self.model.classify(encoded), lengths, encoded


class OneChunk(nn.Module):
    """One streaming step, with the whole state flattened into a vector, [batch, size], that starts as zeros."""

    def __init__(self, model: AcousticModel) -> None:
        super().__init__()
        self.model = model
        self.shapes = [part.shape for part in model.initial_state()]
        self.sizes = [shape.numel() for shape in self.shapes]

    def forward(
        self, features: Tensor, lengths: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        past = [part.view(-1, *shape[1:]) for part, shape in zip(state.split(self.sizes, 1), self.shapes)]
        encoded, lengths, parts = self.model.forward_chunk(features, lengths, past)
        return (
            self.model.classify(encoded),
            lengths,
            encoded,
            torch.cat([part.flatten(1) for part in parts], 1),
        )


def trace_onnx(
    path: Path,
    module: nn.Module,
    inputs: dict[str, Tensor],
    outputs: list[str],
    axes: dict[str, Any],
    metadata: Mapping[str, Any] = {},
) -> None:
    import onnx

    with tempfile.TemporaryDirectory(dir=path.parent) as folder, _quietly(), torch.no_grad():
        traced = str(Path(folder, path.name))  # over 2 GB, the exporter writes a file for each weight
        try:
            # The newer exporter unrolls recurrent layers over the example's frames.
            torch.onnx.export(
                module.eval(),
                tuple(inputs.values()),
                traced,
                input_names=list(inputs),
                output_names=outputs,
                dynamic_axes=axes,
                dynamo=False,
            )
        except RuntimeError as error:
            raise AsrkitError(f"the encoder has no ONNX form. Export with --onnx false:\n{error}") from None
        model = onnx.load(traced, load_external_data=False)
        if sum(each.stat().st_size for each in Path(folder).iterdir()) > _MOST_ONNX_BYTES:
            _gather_weights(model, Path(folder), path.with_suffix(EXTERNAL_WEIGHTS))
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    # sherpa-onnx reads the number of classes from the output's shape.
    if "vocab_size" in metadata and outputs[0] in ("log_probs", "logprobs"):
        model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = metadata["vocab_size"]
    onnx.save(model, path)


def _gather_weights(model: Any, source: Path, path: Path) -> None:
    """Move the graph's weights from its files in `source` into the one file `path`, one at a time."""
    from onnx import TensorProto, external_data_helper, numpy_helper

    constants = [each.t for node in model.graph.node for each in node.attribute if each.HasField("t")]
    for tensor in filter(external_data_helper.uses_external_data, constants):
        external_data_helper.load_external_data_for_tensor(tensor, str(source))
    with path.open("wb") as file:
        for tensor in model.graph.initializer:
            copy = TensorProto()
            copy.CopyFrom(tensor)
            weight = numpy_helper.to_array(copy, str(source))
            if weight.size < 1024:  # ONNX Runtime reads shapes and indices only from the graph's own file
                tensor.CopyFrom(numpy_helper.from_array(weight, tensor.name))
                continue
            place = {"location": path.name, "offset": file.tell(), "length": weight.nbytes}
            file.write(weight.tobytes() + bytes(-weight.nbytes % 4096))  # aligned, so that it can be mapped
            tensor.ClearField("raw_data")
            tensor.ClearField("external_data")
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))


def save_onnx(path: Path, model: AcousticModel, num_features: int, with_encoded: bool = False) -> None:
    """An encoder that takes the waveform is written for one utterance at a time."""
    lengths = torch.tensor([TRACED_FRAMES, TRACED_FRAMES - 9][model.takes_waveform :])
    inputs = {"features": torch.randn(len(lengths), int(lengths[0]), num_features), "lengths": lengths}
    axes = {
        "features": {0: "batch", 1: "frames"},
        "lengths": {0: "batch"},
        "log_probs": {0: "batch", 1: "output_frames"},
        "output_lengths": {0: "batch"},
    }
    if with_encoded:
        axes["encoded"] = axes["log_probs"]
    if model.takes_waveform:
        axes = {name: {axis: own[axis] for axis in own if axis} for name, own in axes.items()}
    trace_onnx(path, _WithEncoded(model) if with_encoded else model, inputs, list(axes)[2:], axes)


def save_chunk_onnx(path: Path, model: AcousticModel, frames: int) -> None:
    """Write a streaming model for one chunk of `frames` input frames."""
    module = OneChunk(model)
    size = sum(module.sizes)
    inputs = {
        "features": torch.randn(1, frames, model.num_features),
        "lengths": torch.tensor([frames]),
        "state": torch.zeros(1, size),
    }
    trace_onnx(path, module, inputs, ["log_probs", "output_lengths", "encoded", "next_state"], {})


def quantize_onnx(source: Path, path: Path) -> None:
    """Quantise the matrices to 8 bits. Convolutions stay float32, since ONNX Runtime's integer ones are slower."""
    if source.with_suffix(EXTERNAL_WEIGHTS).exists():
        _quantize_large_onnx(source, path)
        return
    with _quietly(), tempfile.TemporaryDirectory() as folder:
        from onnxruntime.quantization import quantize_dynamic

        copy = Path(folder, "model.onnx")
        copy.write_bytes(source.read_bytes())  # the quantiser writes beside its input
        # Without VNNI, full-range weights overflow the 16-bit sums.
        quantize_dynamic(copy, path, ["MatMul", "LSTM"], per_channel=True, reduce_range=True)


def _quantize_large_onnx(source: Path, path: Path) -> None:
    """Do what `quantize_dynamic` does, one matrix at a time. That function holds three copies of all weights."""
    import onnx
    from onnx import helper, numpy_helper

    model = onnx.load(source, load_external_data=False)
    graph = model.graph
    products = [node for node in graph.node if node.op_type == "MatMul"]
    others = {name for node in graph.node for name in node.input[: 1 if node.op_type == "MatMul" else None]}
    for tensor in list(graph.initializer):
        name = tensor.name
        copy = onnx.TensorProto()
        copy.CopyFrom(tensor)
        weight = numpy_helper.to_array(copy, str(source.parent))
        if weight.ndim == 2 and name not in others:
            scale = np.maximum(np.abs(weight).max(0), 1e-30) / 64
            weight = np.rint(weight / scale).astype(np.int8)
            graph.initializer.append(numpy_helper.from_array(scale.astype(np.float32), f"{name}.scale"))
            for node in products:
                if node.input[1] == name:
                    node.op_type, node.domain = "DynamicQuantizeMatMul", "com.microsoft"
                    node.input.append(f"{name}.scale")
        tensor.CopyFrom(numpy_helper.from_array(weight, name))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    is_large = sum(len(each.raw_data) for each in graph.initializer) > _MOST_ONNX_BYTES
    onnx.save(model, path, save_as_external_data=is_large, location=path.with_suffix(EXTERNAL_WEIGHTS).name)


def load_onnx(path: Path) -> Forward:
    """Return a function that runs the ONNX model on the CPU, as `AcousticModel.forward` runs."""
    session = onnx_session(path)

    def forward(features: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
        inputs = {"features": features.cpu().numpy(), "lengths": np.asarray(lengths)}
        return tuple(map(torch.from_numpy, session.run(None, inputs)))

    return forward
