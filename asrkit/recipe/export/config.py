"""The settings of asrkit export."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from asrkit.core.settings import bounded
from asrkit.models.portable import HAS_TORCHSCRIPT
from asrkit.recipe.decode.main import CheckpointConfig


@dataclass(frozen=True)
class ExportConfig(CheckpointConfig):
    """What an export holds, besides the decoding settings."""

    HELP_GROUPS: ClassVar[dict[str, tuple[str, ...]]] = {
        "Most exports need only these": (
            "epoch",
            "avg",
            "data_dir",
            "method",
            "sherpa_onnx",
            "hugging_face",
            "max_size",
            "chunk_ms",
        )
    }

    torchscript: bool = HAS_TORCHSCRIPT
    """Also write the acoustic model as model.script.pt. Off if this torch has no TorchScript."""
    onnx: bool = True
    """Also write model.onnx and model.int8.onnx. A streaming model also gets both for chunks of --chunk-ms, or 320."""
    sherpa_onnx: bool = False
    """Also write OUT/sherpa-onnx/, which sherpa-onnx runs without asrkit."""
    hugging_face: bool = False
    """Also write OUT/hugging-face/, which transformers loads without asrkit. An open model's export always has it."""
    language: str | None = None
    """For an open model: hold every form to this language, such as de."""
    max_size: float | None = bounded(None, 0, above=True)
    """Fit the export into this many MB: as far as needed, keep only the 8-bit model, compress the graph and prune the
    LM. sherpa-onnx/ is fitted into as many MB of its own, and a fine-tuned model's hugging-face/ does not count.
    If unset, it is 40 for the streaming student of a --teacher."""
    max_wer_loss: float = bounded(0.15, 0)
    """Refuse an 8-bit model, or a transducer for sherpa-onnx, if its WER on the tuning set rises by more than this
    relative amount and by more than one point."""
