"""From the search's links to a lattice of words."""

from __future__ import annotations

import heapq
from typing import Any

import numpy as np

from asrkit.core.compute.kernels import kernel
from asrkit.decoding.lattice.word_lattice import Lattice
from asrkit.decoding.search.graph import DecodingGraph
from asrkit.fsa.trellis import group_starts

_MOST_LINKS_A_FRAME, _MOST_LINKS_ANYWAY = 500, 20_000
"""Where the beam would keep more, as with an untrained model, it is narrowed."""
_ROUNDING = 1e-6


@kernel
def _near_best(links: Any, weights: Any, blocks: Any, forward: Any, backward: Any, beam: float) -> Any:
    """Fill in `backward` from the last frame's. Return the links within `beam`, and how far behind each is."""
    for frame in range(len(blocks) - 2, -1, -1):
        for first, last, repeats in (
            (blocks[frame, 1], blocks[frame + 1, 0], True),
            (blocks[frame, 0], blocks[frame, 1], False),
        ):
            again = True
            while again:
                again = False
                for link in range(first, last):
                    value = weights[link] + backward[links[link, 1]]
                    if value > backward[links[link, 0]]:
                        backward[links[link, 0]], again = value, repeats
    kept, behind = [0][:0], [0.0][:0]
    for link in range(len(links)):
        gap = backward[0] - (forward[links[link, 0]] + weights[link] + backward[links[link, 1]])
        if gap <= beam:
            kept.append(link)
            behind.append(gap)
    return np.array(kept), np.array(behind)


@kernel
def _topological_order(first_link: Any, target: Any) -> Any:
    waiting = np.zeros(len(first_link) - 1, np.int64)
    for record in target:
        waiting[record] += 1
    order, done = [record for record in range(len(waiting)) if not waiting[record]], 0
    while done < len(order):
        for record in target[first_link[order[done]] : first_link[order[done] + 1]]:
            waiting[record] -= 1
            if not waiting[record]:
                order.append(record)
        done += 1
    return np.array(order)


@kernel
def _join(links: Any, order: Any, rank: Any, is_node: Any, forward: Any, backward: Any, floor: float) -> Any:
    """From each node, follow the best routes without a label up to a link with one.

    Return each route's node, last link, score and LM score.
    """
    first_link, target, labelled, weight, lm = links
    score, lm_score, reached_from = np.zeros(len(rank)), np.zeros(len(rank)), np.full(len(rank), -1)
    nodes, last_links, scores, lm_scores = [0][:0], [0][:0], [0.0][:0], [0.0][:0]
    for node in order:
        if not is_node[node]:
            continue
        heap, score[node], lm_score[node] = [rank[node]], 0, 0
        while heap:
            record = order[heapq.heappop(heap)]
            for link in range(first_link[record], first_link[record + 1]):
                to, value = target[link], score[record] + weight[link]
                if forward[node] + value + backward[to] < floor:
                    continue
                if labelled[link]:
                    nodes.append(node)
                    last_links.append(link)
                    scores.append(value)
                    lm_scores.append(lm_score[record] + lm[link])
                elif reached_from[to] != node or value > score[to]:
                    if reached_from[to] != node:
                        heapq.heappush(heap, rank[to])
                    reached_from[to], score[to], lm_score[to] = node, value, lm_score[record] + lm[link]
    return np.array(nodes), np.array(last_links), np.array(scores), np.array(lm_scores)


def word_lattice(
    graph: DecodingGraph, searched: Any, complete: bool, beam: float, lm_scale: float, word_penalty: float
) -> Lattice:
    """Every word sequence whose best path is within `beam` of the best of all is kept, with that path's score."""
    links, weights, blocks, forward, bases, ending, last_cost = searched
    end, last_frame = bases[-1], np.arange(bases[-2], bases[-1])
    backward = np.concatenate([np.full(bases[-2], -np.inf), ending, [0]])
    kept, behind = _near_best(links, weights, blocks, forward, backward, beam + _ROUNDING)
    if len(kept) > (most := max(_MOST_LINKS_ANYWAY, _MOST_LINKS_A_FRAME * len(bases))):
        beam = np.partition(behind, most)[most]
        kept = kept[behind <= beam + _ROUNDING]
    floor = backward[0] - beam - 2 * _ROUNDING
    finals = np.flatnonzero(forward[last_frame] + ending >= floor)
    arc = links[kept, 2]
    label = np.append(np.where(arc >= 0, graph.arcs.output[np.maximum(arc, 0)], 0), np.zeros_like(finals))
    lm = -np.append(np.where(arc >= 0, graph.arcs.cost[np.maximum(arc, 0)], 0), last_cost[finals])
    weight = np.append(weights[kept], ending[finals])
    ends = [links[kept, 0], last_frame[finals], links[kept, 1], np.full_like(finals, end)]
    records, numbered = np.unique(np.concatenate(ends), return_inverse=True)
    by_source = np.argsort(numbered[: len(label)], kind="stable")
    source, target, label, lm, weight = (
        column[by_source] for column in (*numbered.reshape(2, -1), label, lm, weight)
    )

    first_link, labelled = group_starts(source, len(records)), (label > 0) | (records[target] == end)
    order = _topological_order(first_link, target)
    order = np.append(order[records[order] != end], len(records) - 1)
    is_node = np.zeros(len(records), bool)
    is_node[target[labelled]] = is_node[0] = True
    node, link, score, lm = _join(
        (first_link, target, labelled, weight, lm),
        order,
        np.argsort(order),
        is_node,
        np.append(forward[records[:-1]], 0),
        backward[records],
        floor,
    )

    nodes, number = order[is_node[order]], np.zeros(len(records), np.int64)
    number[nodes] = np.arange(len(nodes))
    columns = np.stack([number[node], number[target[link]], label[link]])
    best = np.lexsort((-score, *columns[::-1]))
    best = best[np.diff(columns[:, best], prepend=-1).any(0)]
    source, target, label = (column[best] for column in columns)
    starts_word = (label > 0) & (label < graph.first_suffix)
    acoustic = score[best] - lm_scale * lm[best] + word_penalty * starts_word
    frame = np.maximum(np.searchsorted(bases, records[nodes], "right") - 2, 0)
    lattice = Lattice(source, target, label, starts_word, acoustic, lm[best], frame, complete)
    # A record's best route may not be one that ends in a label, so some arcs looked better than they are.
    behind, ahead = (
        lattice.forward(score[best], summing=False)[0],
        lattice.backward(score[best], summing=False),
    )
    near = behind[source] + score[best] + ahead[target] >= floor - _ROUNDING
    source, target, label, starts_word, acoustic, lm = (column[near] for column in lattice[:6])
    return Lattice(source, target, label, starts_word, acoustic, lm, frame, complete)
