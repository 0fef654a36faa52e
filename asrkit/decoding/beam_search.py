"""The compiled Viterbi beam search over H∘graph, with H applied on the fly.

A hypothesis is a state of the graph and the token that it is inside, 0 for blank. From one frame to the
next it may go to blank, stay in its token, or take an arc with another token. Epsilon arcs are followed
within the frame, and keep the token.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from asrkit.fsa.cpu.simd import inline, kernel

_STATE, _TOKEN, _BUCKET, _QUEUED = range(4)
_ARC, _PARENT = range(2)


@inline
def _slot(table: Any, hyps: Any, count: int, state: int, token: int) -> Any:
    """Return the place of a hypothesis, which is `count` if it is new."""
    mask = np.uint64(len(table) - 1)
    bucket = (
        np.uint64(state) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(token) * np.uint64(0xC2B2AE3D27D4EB4F)
    ) >> np.uint64(36)
    while table[bucket & mask] >= 0:
        found = np.uint32(table[bucket & mask])
        if hyps[found, _STATE] == state and hyps[found, _TOKEN] == token:
            return np.int64(found)
        bucket += np.uint64(1)
    table[bucket & mask] = count
    hyps[count, _STATE], hyps[count, _TOKEN], hyps[count, _BUCKET], hyps[count, _QUEUED] = (
        state,
        token,
        bucket & mask,
        0,
    )
    return count


@kernel
def _advance(
    x: Any, graph: Any, scales: Any, old: Any, new: Any, table: Any, stack: Any, trail: Any, base: int
) -> int:
    """Extend the hypotheses `old` by the frame `x`. Return how many there are, or -1 if `new` is too small.

    Hypothesis i of this frame records how it arose in `trail[base + i]`.
    """
    first_arc, target, input, output, cost = graph
    beam, lm_scale, word_penalty = scales
    (old_hyps, old_scores, order, old_base), (hyps, scores) = old, new
    count, cutoff, loudest = 0, -np.inf, x[1:].max()
    for i in order:
        state, inside, score = old_hyps[i, _STATE], old_hyps[i, _TOKEN], old_scores[i]
        first, last = first_arc[state], first_arc[state + 1]
        if count + last - first + 2 > len(hyps):
            return -1
        # The two moves that take no arc come first.
        for arc in range(first - (2 if inside else 1), last):
            if arc < first:
                to, token = state, inside if arc < first - 1 else 0
                value = score + x[np.uint32(token)]
            else:
                at = np.uint64(arc)
                to, token = target[at], input[at]
                value = score - lm_scale * cost[at] - (word_penalty if output[at] else 0.0)
                if value + loudest <= cutoff or token == 0 or token == inside:
                    continue
                value += x[np.uint32(token)]
            if value > cutoff:
                slot = _slot(table, hyps, count, to, token)
                if slot == count or value > scores[slot]:
                    count += slot == count
                    scores[slot], cutoff = value, max(cutoff, value - beam)
                    trail[base + slot, _ARC], trail[base + slot, _PARENT] = (
                        arc if arc >= first else -1,
                        old_base + i,
                    )
    return _follow_epsilons(graph, scales, cutoff, count, new, table, stack, trail, base)


@kernel
def _follow_epsilons(
    graph: Any,
    scales: Any,
    cutoff: float,
    count: int,
    new: Any,
    table: Any,
    stack: Any,
    trail: Any,
    base: int,
) -> int:
    first_arc, target, input, output, cost = graph
    _, lm_scale, word_penalty = scales
    hyps, scores = new
    for i in range(count):
        stack[i], hyps[i, _QUEUED] = i, 1
    waiting = count
    while waiting:
        waiting -= 1
        i = stack[waiting]
        hyps[i, _QUEUED] = 0
        if scores[i] <= cutoff:
            continue
        for arc in range(first_arc[hyps[i, _STATE]], first_arc[hyps[i, _STATE] + 1]):
            if input[arc]:
                break
            value = scores[i] - lm_scale * cost[arc] - (word_penalty if output[arc] else 0.0)
            if value > cutoff:
                if count == len(hyps):
                    return -1
                slot = _slot(table, hyps, count, target[arc], hyps[i, _TOKEN])
                if slot == count or value > scores[slot]:
                    count += slot == count
                    scores[slot], trail[base + slot, _ARC], trail[base + slot, _PARENT] = value, arc, base + i
                    if not hyps[slot, _QUEUED]:
                        stack[waiting], hyps[slot, _QUEUED] = slot, 1
                        waiting += 1
    for i in range(count):
        table[hyps[i, _BUCKET]] = -1
    return count


@inline
def _room(size: int) -> Any:
    return (
        (np.empty((size, 4), np.int32), np.empty(size)),
        np.full(4 * size, -1, np.int32),
        np.empty(size, np.int32),
    )


@inline
def _survivors(scores: Any, beam: float, max_active: int) -> Any:
    """Return the hypotheses to extend, the best first so that the next frame's cutoff is tight at once."""
    best = np.argmax(scores)
    kept = np.flatnonzero(scores >= scores[best] - beam)
    if len(kept) > max_active:
        kept = kept[
            scores[kept] >= np.partition(scores[kept], len(kept) - max_active)[len(kept) - max_active]
        ]
    kept[np.searchsorted(kept, best)], kept[0] = kept[0], best
    return kept


@kernel
def best_path(x: Any, start: int, graph: Any, final_cost: Any, scales: Any, max_active: int) -> Any:
    """Return the best path's arcs, the frame of each, its score, its last state and whether that is final.

    `x` is [frames, tokens] with blank first. `graph` must have no cycle of epsilon arcs.
    """
    size, frame = 2048, 0
    new, table, stack = _room(size)
    trail, bases = np.empty((64 * size, 2), np.int32), np.zeros(len(x) + 2, np.int64)
    hyps, scores, order = np.empty((0, 4), np.int32), np.empty(0), np.empty(0, np.int64)
    while frame <= len(x):
        base = bases[frame]
        if base + size > len(trail):
            trail = np.concatenate((trail, np.empty((len(trail) + size, 2), np.int32)))
        if frame == 0:
            _slot(table, new[0], 0, start, 0)
            new[1][0], trail[0] = 0.0, -1
            count = _follow_epsilons(graph, scales, -np.inf, 1, new, table, stack, trail, 0)
        else:
            count = _advance(
                x[frame - 1],
                graph,
                scales,
                (hyps, scores, order, bases[frame - 1]),
                new,
                table,
                stack,
                trail,
                base,
            )
        if count < 0:
            size *= 2
            new, table, stack = _room(size)
            continue
        if count == 0:
            break
        hyps, scores = new[0][:count].copy(), new[1][:count].copy()
        order = _survivors(scores, scales[0], max_active)
        bases[frame + 1] = base + count
        frame += 1

    ending = scores - scales[1] * final_cost[hyps[:, _STATE]]
    ending[np.isnan(ending) | (scores < scores.max() - scales[0])] = -np.inf
    complete = frame > len(x) and ending.max() > -np.inf
    best = np.argmax(ending if complete else scores)
    arcs, frames = [0][:0], [0][:0]
    record = bases[frame - 1] + best
    while record >= 0:
        while record < bases[frame]:
            frame -= 1
        if trail[record, _ARC] >= 0:
            arcs.append(trail[record, _ARC])
            frames.append(max(0, frame - 1))
        record = trail[record, _PARENT]
    score = (ending if complete else scores)[best]
    return np.array(arcs)[::-1], np.array(frames)[::-1], score, hyps[best, _STATE], complete
