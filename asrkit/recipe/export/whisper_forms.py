"""Whisper's ONNX graphs, in sherpa-onnx's interface: an encoder that gives the cross-attention's keys and values, and
one step of the decoder with a cache. transformers has no exporter, and Optimum's graphs have another interface.
"""

from __future__ import annotations

import base64
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.atomic import write_lines
from asrkit.core.machine import onnx_session
from asrkit.core.progress import progress
from asrkit.data.audio.resampling import resample
from asrkit.data.utterances import Utterance
from asrkit.inference.downloads import fetch_weights
from asrkit.inference.huggingface import load_model
from asrkit.inference.parakeet import FORBIDDEN
from asrkit.inference.whisper import WhisperNetwork, whisper_features
from asrkit.models.encoders.whisper import SAMPLING_RATE, mel_filters
from asrkit.recipe.export.forms import Forms, OnnxGraph, SherpaCall, forms_of

_CROSS = ["n_layer_cross_k", "n_layer_cross_v"]
_CACHES = ["n_layer_self_k_cache", "n_layer_self_v_cache"]


class _Encoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.model
        self.frames = 2 * model.config.max_source_positions

    def forward(self, mel: Tensor) -> tuple[Tensor, ...]:
        """`mel` is [batch, bins, frames]. sherpa-onnx pads it with zeros, which become 30 s of Whisper's silence."""
        mel = F.pad(mel, [0, self.frames])[:, :, : self.frames]
        silence = mel.amax((1, 2), keepdim=True) - 2
        mel = torch.where(mel.abs().amax(1, keepdim=True) == 0, silence, mel)
        encoded = self.model.encoder(mel).last_hidden_state
        attentions = [layer.encoder_attn for layer in self.model.decoder.layers]
        return (
            torch.stack([each.k_proj(encoded) for each in attentions]),
            torch.stack([each.v_proj(encoded) for each in attentions]),
        )


def _attend(attention: Any, x: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    heads = [
        each.reshape(each.shape[0], -1, attention.num_heads, attention.head_dim).transpose(1, 2)
        for each in (attention.q_proj(x), keys, values)
    ]
    scores = (heads[0] * attention.head_dim**-0.5) @ heads[1].transpose(2, 3)
    weights = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(3)
    return attention.out_proj((weights @ heads[2]).transpose(1, 2).flatten(2))


class _Decoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.bias = torch.zeros(model.config.vocab_size)
        self.bias[model.generation_config.suppress_tokens or []] = FORBIDDEN

    def forward(
        self, tokens: Tensor, past_k: Tensor, past_v: Tensor, cross_k: Tensor, cross_v: Tensor, offset: Tensor
    ) -> tuple[Tensor, ...]:
        """The caches and the encoder's outputs are [layers, batch, length, width]. `offset` tokens are cached."""
        decoder = self.model.model.decoder
        positions = offset + torch.arange(tokens.shape[1])
        all_positions = torch.arange(offset[0] + tokens.shape[1])  # type: ignore[call-overload]
        is_visible = all_positions <= positions[:, None]
        x = decoder.embed_tokens(tokens) + decoder.embed_positions.weight[positions]
        keys, values = [], []
        for index, layer in enumerate(decoder.layers):
            normed = layer.self_attn_layer_norm(x)
            keys.append(torch.cat([past_k[index, :, : offset[0]], layer.self_attn.k_proj(normed)], 1))
            values.append(torch.cat([past_v[index, :, : offset[0]], layer.self_attn.v_proj(normed)], 1))
            x = x + _attend(layer.self_attn, normed, keys[-1], values[-1], is_visible)
            x = x + _attend(
                layer.encoder_attn, layer.encoder_attn_layer_norm(x), cross_k[index], cross_v[index]
            )
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        return self.model.proj_out(decoder.layer_norm(x)) + self.bias, torch.stack(keys), torch.stack(values)


@forms_of.register(WhisperNetwork)
class WhisperForms(Forms[WhisperNetwork]):
    onnx_interface = (
        "The graphs have the inputs and outputs that sherpa-onnx expects. `model.onnx` is the encoder, for the "
        "features of up to 30 s, and `decoder.onnx` is one step of the decoder. `tokens.txt` is in Base64."
    )

    @cached_property
    def _model(self) -> Any:
        name = self.network.name
        folder = fetch_weights(name, ["generation_config.json"])[0].parent
        return load_model(name, "WhisperForConditionalGeneration", folder)[0]

    def _prompt(self, language: str) -> list[int]:
        task = [language, "transcribe"] if self.network.is_multilingual else []
        return [self.network.token_id(each) for each in ("startoftranscript", *task)]

    def sherpa_call(self) -> SherpaCall:
        options = {"language": self.network.language or ""}
        return SherpaCall("from_whisper", {"encoder": "model", "decoder": "decoder"}, options)

    def graphs(self) -> Iterator[OnnxGraph]:
        network = self.network
        config = self._model.config
        languages = network.languages if network.is_multilingual else []
        specials = {"sot": "startoftranscript", "eot": "endoftext", "no_timestamps": "notimestamps"}
        metadata = {
            "model_type": "whisper",
            "n_mels": config.num_mel_bins,
            "n_text_layer": config.decoder_layers,
            "n_text_ctx": config.max_target_positions,
            "n_text_state": config.d_model,
            "n_vocab": config.vocab_size,
            **{key: network.token_id(name) for key, name in specials.items()},
            **{task: network.token_id(task) for task in ("translate", "transcribe")},
            "no_speech": network.token_id("notimestamps") - 1,  # its name differs between versions
            "blank_id": network.tokenizer.encode(" ", add_special_tokens=False).ids[0],
            "is_multilingual": int(network.is_multilingual),
            "sot_sequence": ",".join(map(str, self._prompt("en"))),
            "all_language_tokens": ",".join(str(network.token_id(each)) for each in languages),
            "all_language_codes": ",".join(languages),
        }

        def encoder_inputs(size: int) -> dict[str, Tensor]:
            return {"mel": torch.randn(1, config.num_mel_bins, 300 * size)}

        def decoder_inputs(size: int) -> dict[str, Tensor]:
            names = [*(f"in_{name}" for name in _CACHES), *_CROSS]
            states = {name: torch.randn(config.decoder_layers, 1, 2 * size, config.d_model) for name in names}
            return {"tokens": torch.arange(size)[None], **states, "offset": torch.tensor([size])}

        axes = {"mel": {0: "batch", 2: "frames"}} | {name: {1: "batch", 2: "encoded"} for name in _CROSS}
        yield OnnxGraph("model", _Encoder(self._model), encoder_inputs, _CROSS, axes, metadata)
        del axes["mel"]
        axes |= {name: {0: "batch", 1: "tokens"} for name in ("tokens", "logits")}
        axes |= {f"{side}_{name}": {1: "batch", 2: side} for side in ("in", "out") for name in _CACHES}
        outputs = ["logits", *(f"out_{name}" for name in _CACHES)]
        yield OnnxGraph("decoder", _Decoder(self._model), decoder_inputs, outputs, axes)

    def write_tokens(self, folder: Path) -> dict[str, Any]:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
        pieces = map(self.network.tokenizer.id_to_token, range(self.network.token_id("endoftext")))
        encoded = (base64.b64encode(bytes(map(byte_of.__getitem__, each or ""))).decode() for each in pieces)
        write_lines(folder / "tokens.txt", (f"{each} {index}" for index, each in enumerate(encoded) if each))
        return {}

    def transcribe_int8(self, export: Path, utterances: Sequence[Utterance]) -> list[str]:
        """Search greedily, as sherpa-onnx does."""
        network = self.network
        encoder, decoder = (onnx_session(export / f"{name}.int8.onnx") for name in ("model", "decoder"))
        filters = mel_filters(self._model.config.num_mel_bins)
        end = network.token_id("endoftext")

        def transcribe(samples: np.ndarray, rate: int) -> str:
            samples = resample(samples, rate, SAMPLING_RATE)
            cross = encoder.run(None, {"mel": whisper_features(samples, filters)[None].astype(np.float32)})
            names = [each.name for each in decoder.get_inputs()]

            def step(tokens: list[int], caches: Sequence[np.ndarray], offset: int) -> list[np.ndarray]:
                return decoder.run(
                    None, dict(zip(names, [np.array([tokens]), *caches, *cross, np.array([offset])]))
                )

            language = network.language or "en"
            if network.is_multilingual and not network.language:
                logits = step(self._prompt(language)[:1], cross, 0)[0][0, 0]
                language = max(network.languages, key=lambda each: logits[network.token_id(each)])
            tokens = [*self._prompt(language), network.token_id("notimestamps")]
            caches, offset = cross, 0  # nothing is read from the first caches
            while tokens[-1] != end and len(tokens) < self._model.config.max_target_positions // 2:
                logits, *caches = step(tokens[offset:], caches, offset)
                offset = len(tokens)
                tokens.append(int(logits[0, -1].argmax()))
            return network.tokenizer.decode([token for token in tokens if token < end])

        return [
            transcribe(*each.load_audio()) for each in progress(utterances, "transcribing", unit="utterances")
        ]

    def pipeline_arguments(self) -> tuple[str, str]:
        language = self.network.is_multilingual and self.network.language
        choice = f', generate_kwargs={{"language": "{language}"}}' if language else ""
        return "", f", return_timestamps=True{choice}"
