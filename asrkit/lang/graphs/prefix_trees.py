"""L∘G, built directly: each state of G becomes a prefix tree of the words that leave it.

The result is what determinising the composition would give, but the large composition is never built. LM weights are
pushed: an arc into a subtree pays for the subtree's cheapest word, so that the search can prune early. A word is output
as soon as it is alone in its subtree, so its label is always on one of its own tokens. The rest of its spelling, the
tail, is shared by all histories that lead to the same state of G.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.kernels import kernel
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.graphs.transcript_graphs import Spellings

_FIRST, _LAST, _DEPTH = range(3)
"""A tree state covers the entries from FIRST up to LAST, and has read DEPTH of their tokens."""
_TAIL = -1
"""As the value of LAST: the state is in the tail of one entry, whose word has been output."""


class _TreeEntries(NamedTuple):
    """One entry for each word arc of G and each spelling of its word. A state's entries are sorted by spelling."""

    first: np.ndarray
    """[states of G + 1]"""
    arc: np.ndarray
    spelling: np.ndarray


@kernel
def _list_entries(
    first_arc: np.ndarray, word: np.ndarray, first_spelling: np.ndarray, rank: np.ndarray
) -> _TreeEntries:
    """Return the entries of G. `rank` is each spelling's place in alphabetical order."""
    size = 0
    for each in word:
        size += first_spelling[each + 1] - first_spelling[each]
    first_entry = np.zeros_like(first_arc)
    arcs = np.empty(size, np.int32)
    spellings = np.empty(size, np.int32)
    for state in range(len(first_arc) - 1):
        first = first_entry[state]
        last = first
        for arc in range(first_arc[state], first_arc[state + 1]):
            for spelling in range(first_spelling[word[arc]], first_spelling[word[arc] + 1]):
                arcs[last] = arc
                spellings[last] = spelling
                last += 1
        first_entry[state + 1] = last
        if last - first > 1:
            order = first + np.argsort(rank[spellings[first:last]])
            for column in (arcs, spellings):
                for offset, value in enumerate(column[order]):
                    column[first + offset] = value
    return _TreeEntries(first_entry, arcs, spellings)


@kernel
def _grow_trees(grammar: Fst, entries: _TreeEntries, spellings: Spellings, room: int) -> Any:
    """Return the first arc of each state, and the target, input, output and cost of each arc.

    States are expanded in the order of their numbers, those of G first. `room` bounds the states and the arcs.
    """
    first_token = spellings.first_token
    token = spellings.token
    num_roots = len(grammar.first_arc) - 1
    # Pages that are never written take no memory.
    subtree = np.empty((room, 3), np.int32)
    paid = np.empty(room, np.float32)  # the cost from the root to each state
    first_arc = np.empty(room + 1, np.int64)
    target = np.empty(room, np.int32)
    input = np.empty(room, np.int32)
    output = np.empty(room, np.int32)
    cost = np.empty(room, np.float32)
    tails = {-1: np.int32(0)}  # (position in a spelling, target state in G) -> tail state

    num_states = num_roots
    num_arcs = 0
    state = 0
    while state < num_states:
        first_arc[state] = num_arcs
        if state < num_roots:
            first = entries.first[state]
            last = entries.first[state + 1]
            depth = 0
            paid_so_far = np.float32(0)
            for arc in range(grammar.first_arc[state], grammar.first_arc[state + 1]):
                if not grammar.output[arc]:  # back-off
                    target[num_arcs] = grammar.target[arc]
                    input[num_arcs] = 0
                    output[num_arcs] = 0
                    cost[num_arcs] = grammar.cost[arc]
                    num_arcs += 1
            if spellings.silence:
                target[num_arcs] = state
                input[num_arcs] = spellings.silence
                output[num_arcs] = 0
                cost[num_arcs] = 0
                num_arcs += 1
        else:
            first = subtree[state, _FIRST]
            last = subtree[state, _LAST]
            depth = subtree[state, _DEPTH]
            paid_so_far = paid[state]
        in_tail = last == _TAIL
        if in_tail:
            last = first + 1

        # Each run of entries with the same next token gets one arc. A spelling that ends gets its own.
        while first < last:
            arc = entries.arc[first]
            place = first_token[entries.spelling[first]] + depth
            word_ends = place + 1 == first_token[entries.spelling[first] + 1]
            stop = first + 1
            cheapest = grammar.cost[arc]
            while not word_ends and stop < last:
                if token[first_token[entries.spelling[stop]] + depth] != token[place]:
                    break
                cheapest = min(cheapest, grammar.cost[entries.arc[stop]])
                stop += 1
            is_alone = stop == first + 1

            if word_ends:
                next_state = grammar.target[arc]
            elif is_alone:
                next_state = tails.setdefault(place * num_roots + grammar.target[arc], np.int32(num_states))
            else:
                next_state = num_states
            if next_state == num_states:
                subtree[next_state, _FIRST] = first
                subtree[next_state, _LAST] = _TAIL if is_alone else stop
                subtree[next_state, _DEPTH] = depth + 1
                paid[next_state] = cheapest
                num_states += 1
            target[num_arcs] = next_state
            input[num_arcs] = token[place]
            output[num_arcs] = grammar.output[arc] if is_alone and not in_tail else 0
            cost[num_arcs] = cheapest - paid_so_far
            num_arcs += 1
            first = stop
        state += 1
    first_arc[num_states] = num_arcs
    return (
        first_arc[: num_states + 1],
        target[:num_arcs],
        input[:num_arcs],
        output[:num_arcs],
        cost[:num_arcs],
    )


def _alphabetical_ranks(spellings: Spellings) -> np.ndarray:
    tokens = spellings.token.tolist()
    bounds = spellings.first_token.tolist()
    in_order = sorted(range(len(bounds) - 1), key=lambda index: tokens[bounds[index] : bounds[index + 1]])
    return np.argsort(in_order)


def compile_lg(spellings: Spellings, grammar: Fst) -> Fst:
    """Return L∘G. Word 0 must have no spelling, and the states of G keep their numbers.

    Silence may repeat at every word boundary. Back-off is epsilon, and a state's epsilon arcs come first.
    """
    if grammar.output.max(initial=0) >= len(spellings.first_spelling) - 1:
        raise ValueError("grammar has a word that is not in spellings")
    ranks = _alphabetical_ranks(spellings)
    entries = _list_entries(grammar.first_arc, grammar.output, spellings.first_spelling, ranks)
    if not len(entries.arc) or not (grammar.final_cost < np.inf).any():
        raise AsrkitError(
            "the decoding graph is empty: the LM allows no sentence made of words in the lexicon. "
            "Check that they are in the same language and that the LM can end a sentence."
        )
    tokens_of_entries = np.diff(spellings.first_token) @ np.bincount(entries.spelling, minlength=len(ranks))
    room = int(tokens_of_entries) + len(grammar.target) + len(grammar.final_cost)
    first_arc, target, input, output, cost = _grow_trees(grammar, entries, spellings, room)
    final_cost = np.full(len(first_arc) - 1, np.inf, np.float32)
    final_cost[: len(grammar.final_cost)] = grammar.final_cost
    return Fst(grammar.start, first_arc, target, input, output, cost, final_cost)
