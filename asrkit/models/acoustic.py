"""The acoustic model: feature normalisation, an encoder chosen by name, and the output layer."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.chunk_sizes import FRAME_MS
from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded, named, variant
from asrkit.losses.head import LayerOutput
from asrkit.models.encoders.huggingface import HuggingFaceConfig
from asrkit.models.encoders.registry import ENCODERS
from asrkit.models.feature_norm import FEATURE_NORMS
from asrkit.models.layers.chunks import Chunks
from asrkit.models.layers.masking import strided_lengths

MODEL_TYPES: ChainMap[str, type] = ChainMap(ENCODERS, {"huggingface": HuggingFaceConfig})
"""The registered encoders, and Hugging Face's, which needs `--init-from`."""
_MEMORY_FRAMES = 2000.0
"""The time constant of a stream's running means, in input frames."""
_PROBE_FRAMES = 48
"""The output frames of the input with which a layer is measured. Every usual stride divides this number."""


@dataclass(frozen=True)
class ModelConfig:
    model_type: str = "conformer"
    """The encoder: conformer, zipformer, transformer, contextnet, convnet, tdnn_lstm, deepspeech2, quartznet, wavenet,
    huggingface (with --init-from) or one from --plugin. Add it to --help to see that encoder's settings."""
    encoder: Any = variant("model_type", MODEL_TYPES)
    feature_norm: str = named("utterance", FEATURE_NORMS)
    """Feature normalisation: by each utterance's statistics (utterance), by the training set's (global), or by the
    mean of the frames so far (running). With --streaming, the default is running."""
    streaming: bool = False
    """Train on chunks of random sizes, so that the model can recognise live, at any latency, and whole files too.
    The encoder must be a Conformer, a Zipformer or a convnet."""
    left_context_ms: int = bounded(2560, 0, 60_000)
    """The left context of a streaming model's attention, before the start of the chunk."""

    @property
    def is_open(self) -> bool:
        """Whether the encoder is an open model's. It then normalises its own input, and has no TorchScript form."""
        return isinstance(self.encoder, HuggingFaceConfig)

    @property
    def decodes_quickened(self) -> bool:
        """Whether a trained model runs in the form that the encoder's `quicken` gives, and not in float32."""
        return self.is_open and self.encoder.description["model_type"] == "parakeet_encoder"


@torch.no_grad()
def check_encoder(encoder: Any, num_features: int, name: str) -> None:
    """Raise an error if the encoder's output does not match its attributes. `register_encoder` has the rules."""
    for attribute in ("output_dim", "subsampling"):
        if not isinstance(getattr(encoder, attribute, None), int):
            raise AsrkitError(f'the encoder "{name}" needs a whole number as its attribute {attribute}.')
    lengths = torch.tensor([4 * encoder.subsampling + 1, 1])
    features = torch.zeros(2, int(lengths[0]), num_features)
    encoder.eval()
    encoded, found = encoder(features, lengths)
    encoder.train()
    promised = output_lengths(encoder, lengths).tolist()
    promised_shape = [2, promised[0], encoder.output_dim]
    if found.tolist() != promised or list(encoded.shape) != promised_shape:
        raise AsrkitError(
            f'the encoder "{name}" maps lengths {lengths.tolist()} to {found.tolist()} with shape '
            f"{list(encoded.shape)}, but its subsampling and output_dim promise {promised} and {promised_shape}."
        )


def output_lengths(encoder: Any, lengths: Tensor) -> Tensor:
    """Return the encoder's output lengths for these input `lengths`, without running it."""
    if hasattr(encoder, "output_lengths"):
        return encoder.output_lengths(lengths)
    return strided_lengths(lengths, encoder.subsampling)


class AcousticModel(nn.Module):
    def __init__(self, config: ModelConfig, num_features: int, num_classes: int) -> None:
        super().__init__()
        self.encoder = config.encoder.build(num_features)
        self.output = nn.Linear(self.encoder.output_dim, num_classes)
        self.takes_waveform: bool = getattr(self.encoder, "takes_waveform", False)
        self.is_open = config.is_open
        self.feature_norm = None if self.is_open else FEATURE_NORMS[config.feature_norm](num_features)
        self.keeps_frames = False
        """Whether training reads the kept output of the frozen layers in place of features."""
        self.model_type = config.model_type
        self.streaming = config.streaming
        self.num_features = num_features
        self.left_frames = config.left_context_ms // FRAME_MS
        if config.streaming:
            self._check_streaming(config)

    def _check_streaming(self, config: ModelConfig) -> None:
        if not getattr(self.encoder, "chunk_multiple", 0):
            raise AsrkitError(
                f'the encoder "{config.model_type}" cannot stream as it is set up. Choose zipformer, convnet, or '
                "conformer with rotary_positions and without is_espnet_structure; or leave out --streaming."
            )
        if not hasattr(self.feature_norm, "in_chunks"):
            raise AsrkitError(
                f"feature_norm {config.feature_norm} needs the whole utterance, and so cannot stream. "
                "Choose running or global."
            )

    def remove_output_layer(self) -> None:
        """Leave the output layer no classes, for a head that does not read it."""
        self.output.out_features = 0
        for name, weight in list(self.output.named_parameters()):
            setattr(self.output, name, nn.Parameter(weight.detach()[:0].clone(), requires_grad=False))

    def chunk_frames(self, chunk_ms: int) -> int:
        """Return `chunk_ms` in input frames, rounded down to a size that the encoder supports, or its smallest size."""
        multiple = self.encoder.chunk_multiple
        return max(1, chunk_ms // FRAME_MS // multiple) * multiple

    def encode_chunks(
        self, features: Tensor, lengths: Tensor, size: int, past: Sequence[Tensor] = ()
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Encode in chunks of `size` input frames, with no look-ahead past a chunk. Also return the streaming state."""
        norm: Any = self.feature_norm
        chunks = Chunks(size, self.left_frames, _MEMORY_FRAMES, list(past), [])
        encoded, lengths = self.encoder(norm.in_chunks(features, lengths, chunks), lengths, chunks)
        return encoded, lengths, chunks.state

    @torch.no_grad()
    def initial_state(self) -> list[Tensor]:
        """Return the streaming state before the first chunk. Its shapes are the same for every chunk size."""
        size = self.encoder.chunk_multiple
        features = self.output.weight.new_zeros(1, size, self.num_features)
        _, _, state = self.encode_chunks(features, torch.tensor([size]), size)
        return [torch.zeros_like(part) for part in state]

    def forward_chunk(
        self, features: Tensor, lengths: Tensor, state: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return one chunk's encoding, its lengths and the next state. Only the last chunk may have padding."""
        return self.encode_chunks(features, lengths, int(features.shape[1]), state)

    def encode(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the encoder's output, [batch, frames, width], and its lengths, for [batch, input frames, bins]."""
        if self.feature_norm is not None:
            features = self.feature_norm(features, lengths)
        return self.encoder(features, lengths)

    def encode_at_latency(self, features: Tensor, lengths: Tensor, chunk_ms: int) -> tuple[Tensor, Tensor]:
        """Encode in chunks of about `chunk_ms`. With 0, encode the whole utterance at once."""
        if not chunk_ms:
            return self.encode(features, lengths)
        return self.encode_chunks(features, lengths, self.chunk_frames(chunk_ms))[:2]

    def classify(self, encoded: Tensor) -> Tensor:
        """Return log probabilities in float32, [batch, frames, classes]."""
        return self.output(encoded).float().log_softmax(2)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return log probabilities, [batch, frames, classes], and their lengths."""
        encoded, lengths = self.encode(features, lengths)
        return self.classify(encoded), lengths

    def layer_width(self, index: int) -> int:
        """Return the output width of the encoder's layer with this index. It runs the encoder to find out."""
        return _measure_layer(self, index).width


def find_blocks(encoder: nn.Module) -> list[nn.Module]:
    """Return the encoder's layers: the members of its outermost lists called `blocks` or `layers`, if it has any."""
    blocks: list[nn.Module] = []
    for name, child in encoder.named_children():
        is_list = name in ("blocks", "layers") and isinstance(child, nn.ModuleList | nn.Sequential)
        blocks += child.children() if is_list else find_blocks(child)
    return blocks


@contextmanager
def _record_outputs(blocks: Sequence[nn.Module]) -> Iterator[dict[nn.Module, Tensor]]:
    """Collect each block's output, or the first of its outputs, while the encoder runs."""
    outputs: dict[nn.Module, Tensor] = {}

    def record(block: nn.Module, _: Any, output: Any) -> None:
        outputs[block] = output if isinstance(output, Tensor) else output[0]

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(record))
        yield outputs


class _Layer(NamedTuple):
    block: nn.Module
    axes: tuple[int, int]
    """The batch axis and the time axis of the block's output. The other axes together are its width."""
    width: int
    subsampling: int


@torch.no_grad()
def _measure_layer(model: AcousticModel, index: int) -> _Layer:
    """Find the layout of a layer's output, by comparing its shapes for one long input and for two short ones."""
    encoder = model.encoder
    blocks = find_blocks(encoder)
    if not 0 <= index < len(blocks):
        raise AsrkitError(
            f"the head reads layer {index}, but the encoder has {len(blocks)} layer(s), counted from 0. Its layers "
            "are the members of a list called blocks or layers."
        )
    block = blocks[index]
    frames = _PROBE_FRAMES * encoder.subsampling
    was_training = encoder.training
    encoder.eval()
    shapes = []
    for rows, length in ((1, 2 * frames), (2, frames)):
        with _record_outputs([block]) as outputs:
            encoder(
                model.output.weight.new_zeros(rows, length, model.num_features), torch.full([rows], length)
            )
        shapes.append(outputs[block].shape if outputs else torch.Size())
    encoder.train(was_training)

    long, short = shapes
    batch_axes = [axis for axis, sizes in enumerate(zip(long, short)) if sizes == (1, 2)]
    time_axes = [axis for axis, sizes in enumerate(zip(long, short)) if sizes[0] > sizes[1]]
    if len(batch_axes) != 1 or len(time_axes) != 1:
        raise AsrkitError(
            f"the head cannot read the encoder's layer {index}: it gives no output with one batch axis and one "
            "time axis. Choose another layer."
        )
    own_frames = long[time_axes[0]]
    subsampling = round(2 * frames / own_frames)
    return _Layer(block, (batch_axes[0], time_axes[0]), long.numel() // own_frames, subsampling)


class LayerReader:
    """Runs an encoder, and also returns the outputs of some of its layers.

    `encode` appends those outputs to the encoder's along the width, because a CUDA graph replays a single tensor.
    `split` separates them again. With no layers, neither adds an operation.
    """

    def __init__(self, model: AcousticModel, indices: Sequence[int]) -> None:
        self._layers = {index: _measure_layer(model, index) for index in indices}
        self._subsampling = model.encoder.subsampling
        self._width = model.encoder.output_dim

    def _stacked_frames(self, layer: _Layer) -> int:
        """Return how many of the layer's frames are packed into one output frame."""
        return -(-self._subsampling // layer.subsampling)

    def encode(
        self, model: AcousticModel, features: Tensor, lengths: Tensor, chunk_ms: int
    ) -> tuple[Tensor, Tensor]:
        """Return the packed outputs, [batch, frames, total width], and their lengths."""
        with _record_outputs([layer.block for layer in self._layers.values()]) as outputs:
            if chunk_ms:
                encoded, lengths = model.encode_at_latency(features, lengths, chunk_ms)
            else:  # a TorchScript model has only this method
                encoded, lengths = model.encode(features, lengths)
        if not self._layers:
            return encoded, lengths
        batch, frames, _ = encoded.shape
        pieces = [encoded]
        for layer in self._layers.values():
            x = outputs[layer.block].movedim(layer.axes, (0, 1)).flatten(2)
            padding = self._stacked_frames(layer) * frames - x.shape[1]
            pieces.append(F.pad(x, [0, 0, 0, padding]).reshape(batch, frames, -1))
        return torch.cat(pieces, 2), lengths

    def split(
        self, packed: Tensor, lengths: Tensor, input_lengths: Tensor
    ) -> tuple[Tensor, dict[int, LayerOutput]]:
        """Return the encoder's output and the layers' outputs, from what `encode` returned."""
        if not self._layers:
            return packed, {}
        widths = [self._stacked_frames(layer) * layer.width for layer in self._layers.values()]
        encoded, *pieces = packed.split([self._width, *widths], 2)
        outputs = {}
        for (index, layer), piece in zip(self._layers.items(), pieces):
            x = piece.reshape(len(packed), -1, layer.width)
            if layer.subsampling == self._subsampling:
                outputs[index] = LayerOutput(x, lengths)
            else:
                own_lengths = strided_lengths(input_lengths, layer.subsampling)
                if layer.subsampling % self._subsampling == 0:  # the input may be a frozen layer's output
                    own_lengths = strided_lengths(lengths, layer.subsampling // self._subsampling)
                outputs[index] = LayerOutput(x[:, : int(own_lengths.max())], own_lengths)
        return encoded, outputs
