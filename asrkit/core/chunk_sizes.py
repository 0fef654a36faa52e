"""The chunk sizes that a streaming model accepts."""

from __future__ import annotations

from asrkit.core.errors import AsrkitError

DEFAULT_CHUNK_MS = 320
LONGEST_CHUNK_MS = 10_000
FRAME_MS = 10


def check_chunk_frames(chunk_ms: int, multiple: int, model_name: str) -> int:
    """Return `chunk_ms` in input frames, rounded down to a `multiple`. A model that cannot stream has multiple 0."""
    if not multiple:
        raise AsrkitError(
            f"{model_name} was trained on whole utterances, and cannot stream. Leave out --chunk-ms. "
            "Only a convnet, a Zipformer or a Conformer with rotary positions can be trained with --streaming."
        )
    shortest_ms = FRAME_MS * multiple
    if not shortest_ms <= chunk_ms <= LONGEST_CHUNK_MS:
        raise AsrkitError(
            f"{model_name} takes chunks of {shortest_ms} to {LONGEST_CHUNK_MS} ms, not {chunk_ms}."
        )
    return int(chunk_ms) // shortest_ms * multiple
