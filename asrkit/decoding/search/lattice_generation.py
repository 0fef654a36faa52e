"""Lattice generation: from the search's links between hypotheses to a lattice of words.

Links that are on no path within the lattice beam are pruned. Each remaining link that outputs a word then becomes
lattice arcs: one from each earlier lattice node that reaches it by links without a word, along the best such route.
"""

from __future__ import annotations

import heapq
from typing import NamedTuple

import numpy as np

from asrkit.core.kernels import in_place_kernel, kernel, subroutine
from asrkit.decoding.lattices import Lattice, LatticeScales
from asrkit.fsa.trellis import group_starts
from asrkit.lang.graphs.decoding_graph import DecodingGraph

_MOST_LINKS_PER_FRAME = 500
_MOST_LINKS_IF_SHORT = 20_000
"""The lattice beam is narrowed if it would keep more links than both limits, as with an untrained model."""
_ROUNDING = 1e-6


class SearchTrace(NamedTuple):
    """The records and links of a finished search. `beam_search` defines both."""

    first_record: np.ndarray
    """[steps + 1]"""
    forward: np.ndarray
    """Each record's best score from the start."""
    first_link: np.ndarray
    """Each step's first link from the step before, and its first link of an epsilon arc, [steps + 1, 2]."""
    link_ends: np.ndarray
    """The source record, the target record and the move, [links, 3]."""
    link_weights: np.ndarray
    final_scores: np.ndarray
    """What ending adds to each record of the last step; -inf if it cannot end."""
    final_costs: np.ndarray
    """The graph's part of that, before scaling."""


class _Links(NamedTuple):
    """The links that survive pruning, sorted by source. Records are renumbered, and a new last one ends all paths."""

    first: np.ndarray
    """Each record's first link, [records + 1]."""
    target: np.ndarray
    label: np.ndarray
    makes_arc: np.ndarray
    """Whether it outputs a word or ends a path."""
    score: np.ndarray
    lm: np.ndarray


class _Routes(NamedTuple):
    """Paths of links from a lattice node, in which only the last link makes an arc. Each becomes an arc."""

    source: np.ndarray
    last_link: np.ndarray
    score: np.ndarray
    lm: np.ndarray


@subroutine
def _relax(ends: np.ndarray, weights: np.ndarray, first: int, last: int, backward: np.ndarray) -> bool:
    """Return whether the links from `first` up to `last` raised any of the `backward` scores."""
    raised = False
    for link in range(first, last):
        value = weights[link] + backward[ends[link, 1]]
        if value > backward[ends[link, 0]]:
            backward[ends[link, 0]] = value
            raised = True
    return raised


@in_place_kernel
def _measure_gaps(trace: SearchTrace, backward: np.ndarray, gaps: np.ndarray) -> None:
    """Write to `gaps` how far each link's best path is behind the best of all.

    `backward` holds each record's best score to the end. Only the last step's is given; the rest is filled in.
    """
    first_link = trace.first_link
    ends = trace.link_ends
    weights = trace.link_weights
    for step in range(len(first_link) - 2, -1, -1):
        # Epsilon links are in no order, so they are relaxed until nothing changes.
        while _relax(ends, weights, first_link[step, 1], first_link[step + 1, 0], backward):
            pass
        _relax(ends, weights, first_link[step, 0], first_link[step, 1], backward)
    for link in range(len(ends)):
        gaps[link] = backward[0] - (trace.forward[ends[link, 0]] + weights[link] + backward[ends[link, 1]])


@in_place_kernel
def _sort_topologically(
    first_link: np.ndarray, target: np.ndarray, links_in: np.ndarray, order: np.ndarray
) -> None:
    """Write the records to `order`. `links_in` is the number of links into each, and is used up."""
    count = 0
    for record in range(len(links_in)):
        if not links_in[record]:
            order[count] = record
            count += 1
    for done in range(len(order)):
        for link in range(first_link[order[done]], first_link[order[done] + 1]):
            links_in[target[link]] -= 1
            if not links_in[target[link]]:
                order[count] = target[link]
                count += 1


@kernel
def _best_routes(
    links: _Links,
    order: np.ndarray,
    rank: np.ndarray,
    is_node: np.ndarray,
    forward: np.ndarray,
    backward: np.ndarray,
    floor: float,
) -> _Routes:
    """Return the best route from each node to each link that makes an arc, if a path through it reaches `floor`.

    `order` is topological, and `rank` is each record's place in it.
    """
    score = np.empty(len(rank))
    lm = np.empty(len(rank))
    reached_from = np.full(len(rank), -1)
    sources = []
    last_links = []
    route_scores = []
    route_lms = []
    for node in order:
        if not is_node[node]:
            continue
        score[node] = 0
        lm[node] = 0
        heap = [rank[node]]
        while len(heap):
            record = order[heapq.heappop(heap)]
            for link in range(links.first[record], links.first[record + 1]):
                reached = links.target[link]
                value = score[record] + links.score[link]
                if forward[node] + value + backward[reached] < floor:
                    continue
                if links.makes_arc[link]:
                    sources.append(node)
                    last_links.append(link)
                    route_scores.append(value)
                    route_lms.append(lm[record] + links.lm[link])
                elif reached_from[reached] != node or value > score[reached]:
                    if reached_from[reached] != node:
                        heapq.heappush(heap, rank[reached])
                    reached_from[reached] = node
                    score[reached] = value
                    lm[reached] = lm[record] + links.lm[link]
    return _Routes(np.array(sources), np.array(last_links), np.array(route_scores), np.array(route_lms))


def _prune(trace: SearchTrace, beam: float) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the links to keep, each record's best score to the end, and the lowest score of a path to keep."""
    before_last_step = np.full(trace.first_record[-2], -np.inf)
    backward = np.concatenate([before_last_step, trace.final_scores, [0]])
    gaps = np.empty(len(trace.link_ends))
    _measure_gaps(trace, backward, gaps)
    kept = np.flatnonzero(gaps <= beam + _ROUNDING)
    most = max(_MOST_LINKS_IF_SHORT, _MOST_LINKS_PER_FRAME * len(trace.first_record))
    if len(kept) > most:
        beam = np.partition(gaps[kept], most)[most]
        kept = kept[gaps[kept] <= beam + _ROUNDING]
    return kept, backward, backward[0] - beam - 2 * _ROUNDING


def _kept_links(
    graph: DecodingGraph, trace: SearchTrace, kept: np.ndarray, floor: float
) -> tuple[_Links, np.ndarray]:
    """Return the `kept` links plus links to an added end record, and the old number of each renumbered record."""
    end = trace.first_record[-1]
    last_step = np.arange(trace.first_record[-2], end)
    finals = np.flatnonzero(trace.forward[last_step] + trace.final_scores >= floor)

    moves = trace.link_ends[kept, 2]
    arcs = np.maximum(moves, 0)
    label = np.append(np.where(moves >= 0, graph.outputs(arcs), 0), np.zeros_like(finals))
    cost = np.append(np.where(moves >= 0, graph.lm_costs(arcs), 0), trace.final_costs[finals])
    score = np.append(trace.link_weights[kept], trace.final_scores[finals])
    source = np.append(trace.link_ends[kept, 0], last_step[finals])
    target = np.append(trace.link_ends[kept, 1], np.full_like(finals, end))
    makes_arc = (label > 0) | (target == end)

    records, renumbered = np.unique(np.append(source, target), return_inverse=True)
    source, target = renumbered.reshape(2, -1)
    by_source = np.argsort(source, kind="stable")
    links = _Links(
        first=group_starts(source[by_source], len(records)),
        target=target[by_source],
        label=label[by_source],
        makes_arc=makes_arc[by_source],
        score=score[by_source],
        lm=-cost[by_source],
    )
    return links, records


def _best_of_parallel(
    source: np.ndarray, target: np.ndarray, label: np.ndarray, score: np.ndarray
) -> np.ndarray:
    """Return the index of the best arc for each source, target and label, sorted by those three."""
    order = np.lexsort((-score, label, target, source))
    keys = np.stack([source, target, label])[:, order]
    return order[np.diff(keys, prepend=-1).any(0)]


def generate_lattice(
    graph: DecodingGraph, trace: SearchTrace, complete: bool, beam: float, weights: LatticeScales
) -> Lattice:
    """Return the lattice of every word sequence whose best path is within `beam` of the best of all.

    `weights` are the search's scales. They are needed to separate the acoustic scores from the total scores.
    """
    kept, backward, floor = _prune(trace, beam)
    links, records = _kept_links(graph, trace, kept, floor)

    end = len(records) - 1
    order = np.zeros(len(records), np.int64)
    _sort_topologically(links.first, links.target, np.bincount(links.target, minlength=len(records)), order)
    order = np.append(order[order != end], end)
    is_node = np.zeros(len(records), bool)
    is_node[0] = True
    is_node[links.target[links.makes_arc]] = True
    forward = np.append(trace.forward[records[:end]], 0)
    routes = _best_routes(links, order, np.argsort(order), is_node, forward, backward[records], floor)

    nodes = order[is_node[order]]
    node_of_record = np.zeros(len(records), np.int64)
    node_of_record[nodes] = np.arange(len(nodes))
    steps = np.searchsorted(trace.first_record, records[nodes], "right") - 1
    label = links.label[routes.last_link]
    starts_word = graph.starts_word(label)
    lattice = Lattice(
        source=node_of_record[routes.source],
        target=node_of_record[links.target[routes.last_link]],
        label=label,
        starts_word=starts_word,
        acoustic=routes.score - weights.rescoring_scale * routes.lm + weights.rescoring_penalty * starts_word,
        lm=routes.lm,
        frame=np.maximum(steps - 1, 0),
        complete=complete,
    )
    best = _best_of_parallel(lattice.source, lattice.target, label, routes.score)
    lattice = lattice.with_arcs(best)

    # Prune again: a record's forward score may come from a path that does not end in a label, and so be too high.
    scores = routes.score[best]
    before = lattice.forward(scores, summing=False)[lattice.source]
    after = lattice.backward(scores, summing=False)[lattice.target]
    return lattice.with_arcs(before + scores + after >= floor - _ROUNDING)
