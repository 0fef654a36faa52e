"""The encoders that `--model-type` can name, the user's own among them."""

import dataclasses

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import register
from asrkit.models.encoders.conformer import ConformerConfig
from asrkit.models.encoders.contextnet import ContextNetConfig
from asrkit.models.encoders.convnet import ConvNetConfig
from asrkit.models.encoders.deepspeech2 import DeepSpeech2Config
from asrkit.models.encoders.quartznet import QuartzNetConfig
from asrkit.models.encoders.tdnn_lstm import TdnnLstmConfig
from asrkit.models.encoders.transformer import TransformerConfig
from asrkit.models.encoders.wavenet import WaveNetConfig
from asrkit.models.encoders.zipformer import ZipformerConfig

ENCODERS: dict[str, type] = {
    "conformer": ConformerConfig,
    "transformer": TransformerConfig,
    "contextnet": ContextNetConfig,
    "convnet": ConvNetConfig,
    "tdnn_lstm": TdnnLstmConfig,
    "deepspeech2": DeepSpeech2Config,
    "quartznet": QuartzNetConfig,
    "wavenet": WaveNetConfig,
    "zipformer": ZipformerConfig,
}


def register_encoder(name: str, settings: type) -> None:
    """Make an encoder available as `--model-type name`.

    `settings` is a dataclass with a default for every field; each field becomes a flag. Its method
    `build(num_features)` returns a module with:

    - `forward(features, lengths) -> (encoded, lengths)`, batch first. The input's padding is zero, and
      must not affect the frames within a length. `lengths` may be on the CPU while `features` is not;
    - `output_dim`, the width of `encoded`;
    - `subsampling`: n input frames give ceil(n / subsampling) output frames. An encoder with another
      rule, such as one whose convolutions have no padding, says so in a method `output_lengths(lengths)`;
    - to stream, a third argument `chunks` for `models/layers/chunks.py`, and `chunk_multiple`: the input frames
      of its shortest chunk.

    On a GPU its passes are replayed as CUDA graphs, with `lengths` on the GPU, if it never copies a value to
    the host. The members of a list called `blocks` or `layers` are compiled, and checkpointed, one by one.
    """
    if not dataclasses.is_dataclass(settings) or not hasattr(settings, "build"):
        raise AsrkitError(
            f'the settings of the encoder "{name}" must be a dataclass with a method build(num_features).'
        )
    register(ENCODERS, name, settings, "an encoder")
