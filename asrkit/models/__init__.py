"""Encoders, heads, and the acoustic model that wraps an encoder."""

from asrkit.models.encoders.registry import register_encoder
from asrkit.models.feature_norm import register_feature_norm
from asrkit.models.heads.head import BatchTranscripts, Head, HeadContext, ModelOutput
from asrkit.models.heads.registry import register_head

__all__ = [
    "BatchTranscripts",
    "Head",
    "HeadContext",
    "ModelOutput",
    "register_encoder",
    "register_feature_norm",
    "register_head",
]
