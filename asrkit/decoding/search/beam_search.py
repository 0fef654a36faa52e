"""The compiled Viterbi beam search over H∘graph, with H applied on the fly.

A hypothesis is a state of the graph and the token that it is inside, 0 for blank. From one frame to the
next it may go to blank, stay in its token, or take an arc with another token. Epsilon arcs are followed
within the frame, and keep the token. Every hypothesis of every frame gets a numbered record. For a
lattice, each move that is nearly as good as the best into its hypothesis is kept as a link between two.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from asrkit.core.compute.kernels import inline, kernel

TO_BLANK, STAY = -1, -2
"""The moves that take no arc."""
_STATE, _TOKEN, _BUCKET, _QUEUED = range(4)
_MOVE, _PARENT = range(2)
_NO_ROOM_FOR_HYPOTHESES, _NO_ROOM_FOR_LINKS = -1, -2
_BEAM_MARGIN = 1.0
"""When max_active cuts a frame, the next one's beam is this much wider than that cut."""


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
    table[bucket & mask], hyps[count, _BUCKET] = count, bucket & mask
    hyps[count, _STATE], hyps[count, _TOKEN], hyps[count, _QUEUED] = state, token, 0
    return count


@kernel
def _advance(
    x: Any, graph: Any, scales: Any, beam: float, old: Any, new: Any, trail: Any, base: int, lattice: Any
) -> Any:
    """Extend the hypotheses `old` by the frame `x`. Return how many there are, the cutoff and the links used."""
    first_arc, target, input, output, cost, first_suffix = graph
    lm_scale, word_penalty = scales
    (old_hyps, old_scores, order, old_base), (hyps, scores, table, _) = old, new
    links, weights, used, lattice_beam = lattice
    count, cutoff, bonus, loudest = 0, -np.inf, max(0.0, -word_penalty), x[1:].max()
    for i in order:
        state, inside, score = np.uint32(old_hyps[i, _STATE]), old_hyps[i, _TOKEN], old_scores[i]
        first = last = 0
        # Most frames are surely blank, and then the graph need not be touched.
        if score + loudest + bonus > cutoff:
            first, last = first_arc[state], first_arc[state + np.uint32(1)]
        if count + last - first + 2 > len(hyps):
            return _NO_ROOM_FOR_HYPOTHESES, cutoff, used
        if lattice_beam and used + last - first + 2 > len(links):
            return _NO_ROOM_FOR_LINKS, cutoff, used
        for arc in range(first - (2 if inside else 1), last):
            if arc < first:
                move, to, token = arc - first, np.int32(state), inside if arc - first == STAY else 0
                value = score + x[np.uint32(token)]
            else:
                at = np.uint64(arc)
                token = input[at]
                value = score + x[np.uint32(token)]
                if value + bonus <= cutoff or token == 0 or token == inside:
                    continue
                move, to = arc, target[at]
                value -= lm_scale * cost[at] + (word_penalty if 0 < output[at] < first_suffix else 0.0)
            if value > cutoff:
                slot = np.uint64(_slot(table, hyps, count, to, token))
                record = np.uint64(base) + slot
                if slot == np.uint64(count) or value > scores[slot]:
                    count += slot == np.uint64(count)
                    scores[slot], cutoff = value, max(cutoff, value - beam)
                    trail[record, _MOVE], trail[record, _PARENT] = move, old_base + i
                if lattice_beam and value >= scores[slot] - lattice_beam:
                    links[used, 0], links[used, 1], links[used, 2] = old_base + i, record, move
                    weights[used], used = value - score, used + 1
    return count, cutoff, used


@kernel
def _follow_epsilons(
    graph: Any, scales: Any, cutoff: float, count: int, new: Any, trail: Any, base: int, lattice: Any
) -> Any:
    """Add what epsilon arcs reach. Return how many hypotheses there are then, and the links used."""
    first_arc, target, input, output, cost, first_suffix = graph
    (lm_scale, word_penalty), (hyps, scores, table, stack) = scales, new
    links, weights, used, lattice_beam = lattice
    # Links are made in a second round, when no score can improve any more.
    for linking in range(2 if lattice_beam else 1):
        waiting = 0
        for i in range(count):
            if scores[i] > cutoff:
                stack[waiting], hyps[i, _QUEUED] = i, 1
                waiting += 1
        while waiting:
            waiting -= 1
            i = stack[waiting]
            state, hyps[i, _QUEUED] = np.uint32(hyps[i, _STATE]), 0
            for arc in range(first_arc[state], first_arc[state + np.uint32(1)]):
                if input[arc]:
                    break
                weight = -lm_scale * cost[arc] - (word_penalty if 0 < output[arc] < first_suffix else 0.0)
                value = scores[i] + weight
                if not value > cutoff:
                    continue
                if count == len(hyps):
                    return _NO_ROOM_FOR_HYPOTHESES, used
                slot = _slot(table, hyps, count, target[arc], hyps[i, _TOKEN])
                if linking:
                    if used == len(links):
                        return _NO_ROOM_FOR_LINKS, used
                    links[used, 0], links[used, 1], links[used, 2] = base + i, base + slot, arc
                    weights[used], used = weight, used + 1
                elif slot == count or value > scores[slot]:
                    count += slot == count
                    scores[slot], trail[base + slot, _MOVE], trail[base + slot, _PARENT] = (
                        value,
                        arc,
                        base + i,
                    )
                    if not hyps[slot, _QUEUED]:
                        stack[waiting], hyps[slot, _QUEUED] = slot, 1
                        waiting += 1
    for i in range(count):
        table[hyps[i, _BUCKET]] = -1
    return count, used


@kernel
def _room(size: int) -> Any:
    return (
        np.empty((size, 4), np.int32),
        np.empty(size),
        np.full(4 * size, -1, np.int32),
        np.empty(size, np.int32),
    )


@kernel
def _survivors(scores: Any, beam: float, max_active: int) -> Any:
    """Return the hypotheses to extend, and the next frame's beam.

    The best comes first, so that the cutoff is tight at once. The cut for `max_active` is read from a
    histogram, and those in its last bin stay as far as there is room.
    """
    best = np.argmax(scores)
    top, lowest = scores[best], scores.min()
    span, room, bins = min(beam, top - lowest), max_active - 1, 256
    last_bin, bins_a_nat = bins, (bins - 1) / max(span, 1e-9)
    if len(scores) > max_active:
        counts = np.zeros(bins, np.int64)
        for i in range(len(scores)):
            if i != best and top - scores[i] <= span:
                counts[int((top - scores[i]) * bins_a_nat)] += 1
        last_bin = 0
        while last_bin < bins and counts[last_bin] <= room:
            room, last_bin = room - counts[last_bin], last_bin + 1
    kept, count = np.empty(len(scores), np.int64), 1
    kept[0] = best
    for i in range(len(scores)):
        if i != best and top - scores[i] <= span:
            place = int((top - scores[i]) * bins_a_nat)
            if place < last_bin or (place == last_bin and room):
                kept[count], count, room = i, count + 1, room - (place == last_bin)
    return kept[:count], beam if last_bin == bins else min(beam, last_bin / bins_a_nat + _BEAM_MARGIN)


@inline
def _doubled(array: Any) -> Any:
    larger = np.empty((2 * len(array), *array.shape[1:]), array.dtype)
    old, new = array.ravel(), larger.ravel()
    for i in range(len(old)):
        new[i] = old[i]
    return larger


@kernel
def run(
    x: Any,
    start: int,
    graph: Any,
    final_cost: Any,
    scales: Any,
    beam: float,
    max_active: int,
    lattice_beam: float,
) -> Any:
    """Search `x`, which is [frames, tokens] with blank first. `graph` must have no cycle of epsilon arcs.

    Return whether a final state was reached; the best path's moves, the frame of each, its score and its
    final cost; and what `lattice_building` needs, which is empty if `lattice_beam` is 0.
    """
    size, frame, used, narrowed = 2048, 0, 0, beam
    new, trail, forward = _room(size), np.empty((64 * size, 2), np.int32), np.empty(size)
    links, weights = np.empty((size, 3), np.int32), np.empty(size)
    # Where each frame's records begin, and its links from the frame before, and its links of epsilon arcs.
    bases, blocks = np.zeros(len(x) + 2, np.int64), np.zeros((len(x) + 2, 2), np.int64)
    hyps, scores, order = np.empty((0, 4), np.int32), np.empty(0), np.empty(0, np.int64)
    while frame <= len(x):
        base, used = bases[frame], blocks[frame, 0]
        while base + size > len(trail):
            trail = _doubled(trail)
        if frame == 0:
            count, cutoff = _slot(new[2], new[0], 0, start, 0) + 1, -np.inf
            new[1][0], trail[0, _MOVE], trail[0, _PARENT] = 0.0, TO_BLANK, -1
        else:
            old, lattice = (hyps, scores, order, bases[frame - 1]), (links, weights, used, lattice_beam)
            count, cutoff, used = _advance(
                x[frame - 1], graph, scales, narrowed, old, new, trail, base, lattice
            )
        blocks[frame, 1] = used
        if count > 0:
            lattice = (links, weights, used, lattice_beam)
            count, used = _follow_epsilons(graph, scales, cutoff, count, new, trail, base, lattice)
        if count == _NO_ROOM_FOR_LINKS:
            links, weights = _doubled(links), _doubled(weights)
        if count < 0:
            size *= 2 if count == _NO_ROOM_FOR_HYPOTHESES else 1
            new = _room(size)
            continue
        if count == 0:
            break
        hyps, scores = new[0][:count].copy(), new[1][:count].copy()
        while lattice_beam and base + count > len(forward):
            forward = _doubled(forward)
        for i in range(count if lattice_beam else 0):
            forward[base + i] = scores[i]
        order, narrowed = _survivors(scores, beam, max_active)
        bases[frame + 1], blocks[frame + 1, 0] = base + count, used
        frame += 1

    last_cost, ending, top = np.zeros(len(scores)), np.full(len(scores), -np.inf), scores.max()
    for i in range(len(scores)):
        if final_cost[hyps[i, _STATE]] < np.inf and scores[i] >= top - beam:
            last_cost[i] = final_cost[hyps[i, _STATE]]
            ending[i] = -scales[0] * last_cost[i]
    complete = frame > len(x) and ending.max() > -np.inf
    if not complete:
        last_cost[:], ending[:] = 0, 0
    best = np.argmax(scores + ending)
    searched = (
        links[: blocks[frame, 0]],
        weights,
        blocks[: frame + 1],
        forward,
        bases[: frame + 1],
        ending,
        last_cost,
    )
    moves, frames, record = [0][:0], [0][:0], bases[frame - 1] + best
    while record > 0:
        while record < bases[frame]:
            frame -= 1
        moves.append(trail[record, _MOVE])
        frames.append(frame - 1)
        record = trail[record, _PARENT]
    path = (np.array(moves)[::-1], np.array(frames)[::-1], scores[best] + ending[best], last_cost[best])
    return complete, path, searched
