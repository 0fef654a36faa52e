"""Parakeet's ONNX graphs. They have the inputs and outputs of NeMo's own exports, in which blank is the last class."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.core.mapped_arrays import save_arrays
from asrkit.inference.exported import SEARCH_WEIGHTS
from asrkit.inference.parakeet import ParakeetNetwork
from asrkit.lang.symbols import write_symbols
from asrkit.models.precision import read_weights
from asrkit.recipe.export.forms import Forms, OnnxGraph, SherpaCall, forms_of, special_token_bias

_STATES = ("states_1", "states_2")


class _Encoder(nn.Module):
    def __init__(self, network: ParakeetNetwork) -> None:
        super().__init__()
        self.model = network.build_module()
        weights = dict(read_weights(network.weight_files, ("encoder", "ctc_head")))
        self.model.load_state_dict(weights, assign=True)
        self.order = torch.tensor(network.order)
        self.bias = special_token_bias(network.tokens) + torch.from_numpy(network.language_bias)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
        outputs, lengths = self.model(features.transpose(1, 2), lengths)
        if self.model.is_ctc:
            return ((outputs[:, :, self.order.roll(-1)] + self.bias.roll(-1)).log_softmax(2),)
        return outputs.transpose(1, 2), lengths


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


class _Predictor(nn.Module):
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(weights["decoder.embedding.weight"].roll(-1, 0))
        own = {name.removeprefix("decoder.lstm."): weights[name] for name in weights if ".lstm." in name}
        width = self.embedding.embedding_dim
        self.lstm = nn.LSTM(width, width, len(own) // 4, batch_first=True)
        self.lstm.load_state_dict(own)
        self.projector = _linear(
            *(weights[f"decoder.decoder_projector.{name}"] for name in ("weight", "bias"))
        )

    def forward(self, tokens: Tensor, lengths: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
        x, (hidden, cell) = self.lstm(self.embedding(tokens), (hidden, cell))
        # The exporter would drop an input that nothing reads.
        return self.projector(x).transpose(1, 2), lengths + 0, hidden, cell


class _Joiner(nn.Module):
    def __init__(self, weights: Mapping[str, Tensor], token_bias: Tensor) -> None:
        super().__init__()
        classes = len(token_bias)
        bias = weights["joint.head.bias"] + F.pad(token_bias, [0, len(weights["durations"])])
        rows = [*range(1, classes), 0, *range(classes, len(bias))]
        self.output = _linear(weights["joint.head.weight"][rows], bias[rows])

    def forward(self, encoded: Tensor, predicted: Tensor) -> tuple[Tensor]:
        """Return [batch, frames, tokens, classes + durations] for [batch, width, frames] and [batch, width, tokens]."""
        joint = encoded.transpose(1, 2)[:, :, None] + predicted.transpose(1, 2)[:, None]
        return (self.output(joint.relu()),)


@forms_of.register(ParakeetNetwork)
class ParakeetForms(Forms[ParakeetNetwork]):
    onnx_network = "parakeet"
    onnx_interface = (
        "The graphs have the inputs and outputs of NeMo's exports. `model.onnx` takes `audio_signal`, log mel features "
        "[batch, bins, frames] that are normalised over the utterance, and `length`. Blank is the last of `tokens.txt`."
    )

    def sherpa_call(self) -> SherpaCall:
        network = self.network
        options = {"feature_dim": network.num_mel_bins}
        if network.is_ctc:
            return SherpaCall("from_nemo_ctc", {"model": "model"}, options)
        durations = network.settings["durations"]
        if durations != list(range(len(durations))):
            raise AsrkitError(
                f"sherpa-onnx takes the durations to be 0, 1, 2..., and {network.name} has {durations}. "
                "Leave out --sherpa-onnx."
            )
        graphs = {"encoder": "model", "decoder": "decoder", "joiner": "joiner"}
        return SherpaCall("from_transducer", graphs, options | {"model_type": "nemo_transducer"})

    def graphs(self) -> Iterator[OnnxGraph]:
        network = self.network
        metadata = {
            "model_type": "EncDecCTCModelBPE",
            "vocab_size": len(network.tokens),
            "subsampling_factor": network.subsampling,
            "normalize_type": "per_feature",
            "feat_dim": network.num_mel_bins,
        }
        axes = {"audio_signal": {0: "batch", 2: "frames"}, "length": {0: "batch"}}
        if network.is_ctc:
            axes["logprobs"] = {0: "batch", 1: "output_frames"}
        else:
            weights = {
                name: torch.from_numpy(np.array(each)) for name, each in network.head_weights().items()
            }
            predictor = _Predictor(weights)
            yield from self._head_graphs(predictor, _Joiner(weights, special_token_bias(network.tokens)))
            axes |= {"outputs": {0: "batch", 2: "output_frames"}, "encoded_lengths": {0: "batch"}}
            metadata |= {
                "model_type": "EncDecRNNTBPEModel",
                "vocab_size": len(network.tokens) - 1,
                "pred_rnn_layers": predictor.lstm.num_layers,
                "pred_hidden": predictor.lstm.hidden_size,
                "url": "tdt",  # this is where sherpa-onnx looks to tell a TDT from a plain transducer
            }

        def inputs(size: int) -> dict[str, Tensor]:
            frames = 37 * size
            features = torch.randn(2, network.num_mel_bins, frames)
            return {"audio_signal": features, "length": torch.tensor([frames, frames - 11])}

        yield OnnxGraph("model", _Encoder(network), inputs, list(axes)[2:], axes, metadata)

    @staticmethod
    def _head_graphs(predictor: _Predictor, joiner: _Joiner) -> Iterator[OnnxGraph]:
        layers, width = predictor.lstm.num_layers, predictor.lstm.hidden_size

        def predictor_inputs(batch: int) -> dict[str, Tensor]:
            ones = torch.ones(batch, dtype=torch.int32)
            states = {f"input_{name}": torch.randn(layers, batch, width) for name in _STATES}
            return {"targets": ones[:, None], "target_length": ones.clone(), **states}

        def joiner_inputs(batch: int) -> dict[str, Tensor]:
            return {name: torch.randn(batch, width, 1) for name in ("encoder_outputs", "decoder_outputs")}

        outputs = ["decoder_outputs", "decoder_lengths", *(f"output_{name}" for name in _STATES)]
        axes = {name: {int("states" in name): "batch"} for name in (*predictor_inputs(1), *outputs)}
        yield OnnxGraph("decoder", predictor, predictor_inputs, outputs, axes)
        axes = {name: {0: "batch"} for name in (*joiner_inputs(1), "outputs")}
        yield OnnxGraph("joiner", joiner, joiner_inputs, ["outputs"], axes)

    def write_tokens(self, folder: Path) -> dict[str, Any]:
        write_symbols(folder / "tokens.txt", [*self.network.tokens[1:], "<blk>"])
        if weights := self.network.head_weights():
            save_arrays(folder / SEARCH_WEIGHTS, weights)
        return {}
