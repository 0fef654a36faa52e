"""Encoders, and the acoustic model that wraps one."""

__all__: list[str] = []
