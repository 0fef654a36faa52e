"""Chunked streaming: layers whose right context ends with their chunk.

One piece of code serves training, which takes all chunks of an utterance at once, and a stream, which takes one at
a time. Whatever a layer needs from before a call's first frame it gets from `with_past` or `running_sum`, and that
is zero at the start of an utterance. Without `Chunks`, each layer sees the whole utterance.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Chunks(NamedTuple):
    """The chunking and the cached state of one call. Sizes are in frames, at the frame rate of the layer."""

    size: int
    left: int
    """Attention's left context, before the start of a chunk."""
    memory: float
    """In a running sum, a chunk this long ago has 1/e of its weight."""
    past: list[Tensor]
    """The `state` of the call before. Empty at the start."""
    state: list[Tensor]
    """The state for the next call. The layers append to it, always in the same order."""


def coarser(chunks: Chunks | None, factor: int) -> Chunks | None:
    """Return the same chunks for layers with `factor` times fewer frames."""
    if chunks is None:
        return None
    return Chunks(
        chunks.size // factor, chunks.left // factor, chunks.memory / factor, chunks.past, chunks.state
    )


def _next_past(like: Tensor, frames: int, chunks: Chunks) -> Tensor:
    if len(chunks.past) > 0:
        return chunks.past[len(chunks.state)]
    return like.new_zeros([like.shape[0], frames, like.shape[2]])


def with_past(x: Tensor, frames: int, chunks: Chunks) -> Tensor:
    """Return [batch, frames + its own, size]: `x` after the frames that came before it."""
    if frames == 0:
        return x
    joined = torch.cat([_next_past(x, frames, chunks), x], 1)
    chunks.state.append(joined[:, -frames:])
    return joined


def _filled_up(x: Tensor, chunks: Chunks) -> Tensor:
    """Return `x` with zeros up to the end of its last chunk."""
    return F.pad(x, [0, 0, 0, (chunks.size - x.shape[1] % chunks.size) % chunks.size])


def windows(x: Tensor, reach: int, chunks: Chunks) -> Tensor:
    """Return [batch, chunks, reach + size, channels]: each chunk of `x` after the `reach` frames before it."""
    x = _filled_up(x, chunks)
    starts = torch.arange(0, x.shape[1], chunks.size, device=x.device)
    frames = starts[:, None] + torch.arange(reach + chunks.size, device=x.device)
    chosen = with_past(x, reach, chunks).index_select(1, frames.flatten())
    return chosen.view(x.shape[0], -1, reach + chunks.size, x.shape[2])


def as_utterances(
    features: Tensor, lengths: Tensor, reach: int, chunks: Chunks | None
) -> tuple[Tensor, Tensor]:
    """Return each of the `windows` as an utterance of its own, with its length, for any front end to take."""
    if chunks is None:
        return features, lengths
    divided = windows(features, reach, chunks)
    starts = torch.arange(divided.shape[1], device=lengths.device) * chunks.size
    own_lengths = (lengths[:, None] - starts).clamp(0, chunks.size) + reach
    return divided.flatten(0, 1), own_lengths.flatten()


def join_chunks(x: Tensor, features: Tensor, stride: int, reach: int, chunks: Chunks | None) -> Tensor:
    """Return [batch, frames, width] from what a front end with this `stride` made of `as_utterances`."""
    if chunks is None:
        return x
    frames = (features.shape[1] - 1) // stride + 1
    return x[:, reach // stride :].reshape(features.shape[0], -1, x.shape[2])[:, :frames]


def running_sum(x: Tensor, chunks: Chunks) -> Tensor:
    """Return [batch, chunks, size] in float32: the exponentially decaying sum of the frames up to each chunk's end.

    sum[c] = exp(−size / memory) · sum[c − 1] + Σ of the frames of chunk c
    """
    own = _filled_up(x.float(), chunks).view(x.shape[0], -1, chunks.size, x.shape[2]).sum(2)
    terms = torch.cat([_next_past(own, 1, chunks), own], 1)
    places = torch.arange(terms.shape[1], device=x.device)
    ages = places[1:, None] - places
    weights = torch.exp(-chunks.size / chunks.memory * ages.clamp(min=0)) * (ages >= 0)
    sums = (weights @ terms).float()
    chunks.state.append(sums[:, -1:])
    return sums


def by_frame(values: Tensor, frames: int, chunks: Chunks) -> Tensor:
    """Return [batch, frames, size], in which each frame has its chunk's row of `values`."""
    return values[:, :, None].expand(-1, -1, chunks.size, -1).flatten(1, 2)[:, :frames]


def visible_keys(valid: Tensor, chunks: Chunks | None) -> Tensor:
    """Return which keys each frame may attend to, [batch, 1, frames or 1, keys]. The keys are `as_keys`'s."""
    if chunks is None:
        return valid[:, None, None, :]
    exists = with_past(valid[:, :, None].float(), chunks.left, chunks)[:, :, 0] > 0
    queries = torch.arange(valid.shape[1], device=valid.device)[:, None]
    keys = torch.arange(-chunks.left, valid.shape[1], device=valid.device)
    starts = queries - queries % chunks.size
    in_reach = (keys >= starts - chunks.left) & (keys < starts + chunks.size)
    # A padded frame attends to itself, so that its softmax has a key.
    return (in_reach & exists[:, None, None, :]) | (keys == queries)


def as_keys(x: Tensor, chunks: Chunks | None) -> Tensor:
    """Return keys or values, [batch, keys, size], with the left context before them."""
    if chunks is None:
        return x
    return with_past(x, chunks.left, chunks)
