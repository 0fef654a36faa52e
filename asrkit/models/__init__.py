"""Encoders, the attention decoder, and the acoustic model that wraps an encoder."""

from asrkit.models.encoders.registry import register_encoder
from asrkit.models.feature_norm import register_feature_norm

__all__ = ["register_encoder", "register_feature_norm"]
