"""L∘G, built directly: each state of G becomes a prefix tree of the words that leave it.

That is what determinising the composition gives, without the composition's size. An arc into a subtree
pays what the subtree's cheapest word costs, so the search sees the LM early. A word is output as soon as
it is alone in its subtree, and the rest of its spelling is shared by all histories that lead to the
same state of G. So a word's label always lies on one of its own tokens.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from asrkit.core.compute.kernels import kernel
from asrkit.core.errors import AsrkitError
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.graphs.transcript_graphs import Spellings

_FIRST, _LAST, _DEPTH = range(3)
_TAIL = -1


@kernel
def _entries(first_arc: Any, word: Any, first_spelling: Any, rank: Any) -> Any:
    """Return an entry for each word arc and spelling, in alphabetical order within each state."""
    size = 0
    for each in word:
        size += first_spelling[each + 1] - first_spelling[each]
    first_entry, arcs, spellings = (
        np.zeros_like(first_arc),
        np.empty(size, np.int32),
        np.empty(size, np.int32),
    )
    for state in range(len(first_arc) - 1):
        first = last = first_entry[state]
        for arc in range(first_arc[state], first_arc[state + 1]):
            for spelling in range(first_spelling[word[arc]], first_spelling[word[arc] + 1]):
                arcs[last], spellings[last] = arc, spelling
                last += 1
        first_entry[state + 1] = last
        if last - first > 1:
            order = first + np.argsort(rank[spellings[first:last]])
            for column in (arcs, spellings):
                for i, value in enumerate(column[order]):
                    column[first + i] = value
    return first_entry, arcs, spellings


@kernel
def _trees(grammar: Any, entries: Any, first_token: Any, token: Any, silence: int, room: int) -> Any:
    """Return the first arc of each state, and the target, input, output and cost of each arc."""
    g_first, g_target, g_word, g_cost = grammar
    first_entry, entry_arc, entry_spelling = entries
    roots = states = len(g_first) - 1
    # Pages that are never written take no memory.
    subtree, paid = np.empty((room, 3), np.int32), np.empty(room, np.float32)
    first_arc, cost = np.empty(room + 1, np.int64), np.empty(room, np.float32)
    target, input, output = np.empty(room, np.int32), np.empty(room, np.int32), np.empty(room, np.int32)
    tails = {-1: np.int32(0)}
    state = arcs = 0
    while state < states:
        first_arc[state] = arcs
        if state < roots:
            first, last, depth, so_far = first_entry[state], first_entry[state + 1], 0, np.float32(0)
            for arc in range(g_first[state], g_first[state + 1]):
                if not g_word[arc]:
                    target[arcs], input[arcs], output[arcs], cost[arcs] = g_target[arc], 0, 0, g_cost[arc]
                    arcs += 1
            if silence:
                target[arcs], input[arcs], output[arcs], cost[arcs] = state, silence, 0, 0
                arcs += 1
        else:
            first, last, depth = subtree[state, _FIRST], subtree[state, _LAST], subtree[state, _DEPTH]
            so_far = paid[state]
        in_tail = last == _TAIL
        last = first + 1 if in_tail else last
        while first < last:
            arc, at = entry_arc[first], first_token[entry_spelling[first]] + depth
            ends, stop, cheapest = at + 1 == first_token[entry_spelling[first] + 1], first + 1, g_cost[arc]
            while not ends and stop < last and token[first_token[entry_spelling[stop]] + depth] == token[at]:
                stop, cheapest = stop + 1, min(cheapest, g_cost[entry_arc[stop]])
            alone = stop == first + 1
            if ends:
                to = g_target[arc]
            else:
                to = tails.setdefault(at * roots + g_target[arc], np.int32(states)) if alone else states
            if to == states:
                subtree[to, _FIRST], subtree[to, _LAST] = first, _TAIL if alone else stop
                subtree[to, _DEPTH], paid[to] = depth + 1, cheapest
                states += 1
            target[arcs], input[arcs], cost[arcs] = to, token[at], cheapest - so_far
            output[arcs] = g_word[arc] if alone and not in_tail else 0
            first, arcs = stop, arcs + 1
        state += 1
    first_arc[states] = arcs
    return first_arc[: states + 1], target[:arcs], input[:arcs], output[:arcs], cost[:arcs]


def compile_lg(spellings: Spellings, grammar: Fst) -> Fst:
    """Return L∘G. Word 0 must have no spelling, and the states of G keep their numbers.

    Silence may repeat at every word boundary. Back-off is epsilon, and a state's epsilon arcs come first.
    """
    if grammar.output.max(initial=0) >= len(spellings.first_spelling) - 1:
        raise ValueError("grammar has a word that is not in spellings")
    tokens, bounds = spellings.token.tolist(), spellings.first_token.tolist()
    rank = np.argsort(sorted(range(len(bounds) - 1), key=lambda s: tokens[bounds[s] : bounds[s + 1]]))
    entries = _entries(grammar.first_arc, grammar.output, spellings.first_spelling, rank)
    if not len(entries[1]) or not (grammar.final_cost < np.inf).any():
        raise AsrkitError(
            "the decoding graph is empty: the LM allows no sentence made of words in the lexicon. "
            "Check that they are in the same language and that the LM can end a sentence."
        )
    room = int(np.diff(spellings.first_token) @ np.bincount(entries[2], minlength=len(rank)))
    room += len(grammar.target) + len(grammar.final_cost)
    arrays = (grammar.first_arc, grammar.target, grammar.output, grammar.cost)
    first_arc, *columns = _trees(
        arrays, entries, spellings.first_token, spellings.token, spellings.silence, room
    )
    final_cost = np.full(len(first_arc) - 1, np.inf, np.float32)
    final_cost[: len(grammar.final_cost)] = grammar.final_cost
    target, input, output, cost = columns
    return Fst(grammar.start, first_arc, target, input, output, cost, final_cost)
