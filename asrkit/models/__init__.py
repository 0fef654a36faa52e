"""Encoders, heads, and the acoustic model that wraps an encoder."""

from asrkit.losses.head import BatchTranscripts, Head, HeadContext, LayerOutput, ModelOutput
from asrkit.losses.sequence import CtcConfig, CtcHead, MmiConfig, MmiHead
from asrkit.models.acoustic import AcousticModel
from asrkit.models.encoders.registry import register_encoder
from asrkit.models.feature_norm import register_feature_norm
from asrkit.models.heads.registry import register_head

__all__ = [
    "AcousticModel",
    "BatchTranscripts",
    "CtcConfig",
    "CtcHead",
    "Head",
    "HeadContext",
    "LayerOutput",
    "MmiConfig",
    "MmiHead",
    "ModelOutput",
    "register_encoder",
    "register_feature_norm",
    "register_head",
]
