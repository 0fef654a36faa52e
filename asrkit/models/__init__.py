"""Encoders, the attention decoder, and the acoustic model that wraps an encoder."""

from asrkit.models.encoders import register_encoder

__all__ = ["register_encoder"]
