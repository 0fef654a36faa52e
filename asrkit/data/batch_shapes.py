"""Batches in a few fixed shapes, so that a GPU can replay one captured step for each."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

FRAMES_MULTIPLE = 8
"""Lengths are rounded up to this. With few distinct shapes, the math libraries can reuse their compiled kernels."""
_SPARE_FRAMES = 2
"""Features that are computed from audio can be a frame longer than their manifest says."""
_MOST_CANDIDATES = 512


class Shape(NamedTuple):
    frames: int
    rows: int


def _least_padding(lengths: np.ndarray, counts: np.ndarray, most: int) -> list[int]:
    """Choose up to `most` of the ascending `lengths`, including the last, so that padding up to them costs least.

    `counts` says how many utterances have each length. With k + 1 chosen lengths, of which the longest is lengths[j]:

    cost(k, j) = min over i < j of cost(k − 1, i) + lengths[j] · (the count of the lengths after i, up to j)

    >>> _least_padding(np.array([8, 16, 24, 80]), np.array([1, 50, 1, 1]), 2)
    [16, 80]
    """
    totals = counts.cumsum()
    padded = lengths * (totals - totals[:, None]).astype(float)  # [i, j]
    padded[np.tril_indices(len(lengths))] = np.inf
    cost = lengths * totals.astype(float)
    previous = []
    for _ in range(min(most, len(lengths)) - 1):
        through = cost[:, None] + padded
        previous.append(through.argmin(0))
        cost = through.min(0)
    chosen = [len(lengths) - 1]
    for best_before in reversed(previous):
        chosen.append(best_before[chosen[-1]])
    return lengths[chosen[::-1]].tolist()


def choose_shapes(
    frames: np.ndarray, stretch: float, count: int, most_frames: float, most_rows: float
) -> list[Shape]:
    """Return up to `count` shapes, shortest first, for utterances whose tempo may change by the share `stretch`.

    Each has as many rows as `most_frames` and `most_rows` allow, but at least one.
    """
    lengths, counts = np.unique(frames, return_counts=True)
    tempos = np.linspace(1 - stretch, 1 + stretch, 9)
    needed = np.ceil(lengths / tempos[:, None]).astype(np.int64).ravel() + _SPARE_FRAMES
    step = FRAMES_MULTIPLE * -(-int(needed.max()) // (FRAMES_MULTIPLE * _MOST_CANDIDATES))
    by_step = np.bincount(-(-needed // step), np.tile(counts, len(tempos)))
    steps = np.flatnonzero(by_step)
    widths = _least_padding(steps * step, by_step[steps], count)
    return [Shape(width, max(1, int(min(most_frames / width, most_rows)))) for width in widths]


def padded_frames(shapes: Sequence[Shape], frames: int) -> int:
    """Return the frames of the shortest shape that holds `frames`, or else `frames` rounded up."""
    index = bisect.bisect_left(shapes, (frames, 0))
    return shapes[index].frames if index < len(shapes) else -(-frames // FRAMES_MULTIPLE) * FRAMES_MULTIPLE


def plan_shaped_batches(
    frames: np.ndarray, shapes: Sequence[Shape], world_size: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return groups as `plan_batches` does, each of which fills one shape on every rank.

    The last group of a shape is filled up with utterances of the next shorter one, so only one group is not full.
    """
    shape_of = np.searchsorted([shape.frames for shape in shapes], frames + _SPARE_FRAMES).astype(np.int16)
    shuffled = rng.permutation(len(frames))
    order = shuffled[np.argsort(-shape_of[shuffled], kind="stable")]
    groups = []
    start = 0
    while start < len(order):
        size = shapes[shape_of[order[start]]].rows * world_size
        groups.append(order[start : start + size])
        start += size
    return [groups[i] for i in rng.permutation(len(groups))]
