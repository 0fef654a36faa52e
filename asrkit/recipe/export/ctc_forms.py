"""The ONNX graph of any CTC model that transformers runs. Its classes are in asrkit's order, blank first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.inference.downloads import fetch_config
from asrkit.inference.huggingface import CtcNetwork, load_extractor
from asrkit.lang.symbols import BLANK, write_symbols
from asrkit.models.encoders.huggingface import ignores_level, normalize_samples
from asrkit.recipe.export.forms import Forms, OnnxGraph, SherpaCall, forms_of, special_token_bias

_SAMPLES = "input_values"


class _Ctc(nn.Module):
    """One utterance, so nothing is padded. A waveform is normalised here, so that running it needs no extractor."""

    def __init__(self, network: CtcNetwork, input_name: str, normalize: bool) -> None:
        super().__init__()
        self.model = network.model.cpu()
        self.input_name = input_name
        self.normalize = normalize
        blank = network.tokens.index(BLANK)
        self.order = torch.tensor([blank, *(each for each in range(len(network.tokens)) if each != blank)])
        self.bias = special_token_bias(network.table.tokens)

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, ...]:
        if lengths is not None:
            x = x[:, : lengths[0]]
        logits = self.model(**{self.input_name: normalize_samples(x) if self.normalize else x}).logits
        log_probs = (logits[:, :, self.order] + self.bias).log_softmax(2)
        return (log_probs,) if lengths is None else (log_probs, torch.zeros_like(lengths) + logits.shape[1])


@forms_of.register(CtcNetwork)
class CtcForms(Forms[CtcNetwork]):
    onnx_network = "ctc"

    @cached_property
    def _extractor(self) -> Any:
        return load_extractor(self.network.name)

    @property
    def _takes_samples(self) -> bool:
        return type(self._extractor).__name__ == "Wav2Vec2FeatureExtractor"

    @property
    def onnx_interface(self) -> str:  # type: ignore[override]
        rate = self._extractor.sampling_rate
        takes = (
            f"`{_SAMPLES}`, one utterance's samples at {rate} Hz, [1, samples]"
            if self._takes_samples
            else "what the feature extractor in `hugging-face/` gives for one utterance, and its length"
        )
        return f"`model.onnx` takes {takes}. It gives `log_probs` over `tokens.txt`, in which blank is first."

    def sherpa_call(self) -> SherpaCall:
        name = self.network.name
        extractor = self._extractor
        if extractor.sampling_rate == 16000:
            if self._takes_samples and ignores_level(fetch_config(name) | extractor.to_dict()):
                return SherpaCall("from_omnilingual_asr_ctc", {"model": "model"})
            is_stacked = (getattr(extractor, "num_mel_bins", 0), getattr(extractor, "stride", 0)) == (80, 2)
            if type(extractor).__name__ == "SeamlessM4TFeatureExtractor" and is_stacked:
                return SherpaCall("from_w2v_bert_ctc", {"model": "model"})
        raise AsrkitError(
            f"sherpa-onnx does not compute the input that {name} takes. Leave out --sherpa-onnx."
        )

    def graphs(self) -> Iterator[OnnxGraph]:
        network = self.network
        extractor = self._extractor
        rate = extractor.sampling_rate
        name = extractor.model_input_names[0]

        def inputs(size: int) -> dict[str, Tensor]:
            samples = np.random.default_rng(size).normal(0, 0.1, round(0.43 * size * rate)).astype(np.float32)
            x = extractor(samples, sampling_rate=rate, return_tensors="pt")[name]
            return (
                {name: x} if self._takes_samples else {name: x, "input_lengths": torch.tensor([x.shape[1]])}
            )

        outputs = ["log_probs"] if self._takes_samples else ["log_probs", "log_probs_lengths"]
        metadata: dict[str, Any] = {"vocab_size": len(network.tokens)}
        if not self._takes_samples:
            subsampling = round(100 * network.frame_seconds)
            metadata |= {"model_type": "w2v-bert-ctc", "version": 2, "subsampling_factor": subsampling}
        module = _Ctc(network, name, self._takes_samples and extractor.do_normalize)
        axes = {name: {1: "frames"}, "log_probs": {1: "output_frames"}}
        yield OnnxGraph("model", module, inputs, outputs, axes, metadata)

    def write_tokens(self, folder: Path) -> dict[str, Any]:
        table = self.network.table
        write_symbols(folder / "tokens.txt", ["<blk>", *table.tokens[1:]])
        return {
            "sampling_rate": self._extractor.sampling_rate,
            "takes_samples": self._takes_samples,
            "frame_seconds": self.network.frame_seconds,
            "has_separator": bool(table.lead),
        }

    def pipeline_arguments(self) -> tuple[str, str]:
        return (f', model_kwargs={{"target_lang": "{self.language}"}}' if self.language else ""), ""

    def write_hugging_face(self, folder: Path, more_files: Sequence[str] = ()) -> None:
        super().write_hugging_face(folder, [f"adapter.{self.language}.safetensors"] if self.language else [])
